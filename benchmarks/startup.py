"""What a run costs apart from its steps: `lmkiln run` on a tiny model, in a new workspace.

A cold run has an empty LMKILN_CACHE, so the machine is probed. A warm one has the cold one's cache.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from lmkiln.console import say, table

TINY = (
    *("data.tokens=60K", "data.val_tokens=1K", "tokenizer.vocab_size=300", "sample.max_tokens=8"),
    *("model.layers=1", "model.width=32", "model.context=32"),
    *("train.batch_tokens=256", "train.tokens=7680"),  # 30 steps
)
LMKILN = (sys.executable, "-m", "lmkiln")
OTHER, TOTAL = "after the last stage", "in all"


def timed_run(checkout: Path, root: Path, cache: Path) -> dict[str, float]:
    """Return the seconds from the line of one stage that ran to the next, and those in all."""
    variables = os.environ | {"PYTHONPATH": str(checkout / "src"), "LMKILN_CACHE": str(cache)}
    subprocess.run([*LMKILN, "init", root], env=variables, check=True, capture_output=True)
    subprocess.run(
        [*LMKILN, "set", *TINY], env=variables, cwd=root, check=True, capture_output=True
    )
    seconds, marks = {}, [time.perf_counter()]
    with subprocess.Popen(
        [*LMKILN, "run"], env=variables, cwd=root, stdout=subprocess.PIPE, text=True
    ) as run:
        for line in run.stdout or ():
            if " done in " in line:
                marks.append(time.perf_counter())
                seconds[line.split()[0]] = marks[-1] - marks[-2]
    if run.returncode:
        raise RuntimeError(f"The run of {checkout} ended with code {run.returncode}.")
    end = time.perf_counter()
    return seconds | {OTHER: end - marks[-1], TOTAL: end - marks[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="takes turns with this")
    parser.add_argument("--repeats", type=int, default=3, help="of which the median is shown")
    options = parser.parse_args()
    checkouts = {"this": Path(__file__).resolve().parent.parent}
    if options.against:
        checkouts["other"] = options.against.resolve()
    for checkout in checkouts.values():  # as an installation is
        subprocess.run([sys.executable, "-m", "compileall", "-q", checkout / "src"], check=True)

    columns = [(state, name) for state in ("cold", "warm") for name in checkouts]
    found: dict[str, dict[tuple[str, str], list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(options.repeats):
        with tempfile.TemporaryDirectory() as folder:
            for state, name in columns:
                root, cache = Path(folder, f"{name}-{state}"), Path(folder, name)
                for stage, seconds in timed_run(checkouts[name], root, cache).items():
                    found[stage][state, name].append(seconds)

    rows = [("seconds", *(f"{state}, {name}" for state, name in columns))]
    for stage in sorted(found, key=lambda stage: (stage == TOTAL, stage == OTHER)):
        rows.append((stage, *(f"{statistics.median(found[stage][x] or [0]):.2f}" for x in columns)))
    table(rows)
    for state in ("cold", "warm") if options.against else ():
        pairs = zip(found[TOTAL][state, "this"], found[TOTAL][state, "other"], strict=True)
        say(f"{state}, this over other: {', '.join(f'{a / b:.2f}' for a, b in pairs)}")


if __name__ == "__main__":
    main()
