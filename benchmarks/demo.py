"""The demo in a new workspace: its time, memory and result, beside `lmkiln plan`'s forecast."""

import json
import os
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from lmkiln.console import say, size
from lmkiln.runner.workspaces import create_workspace
from lmkiln.workspace import dvc, paths


def measured(root: Path, *command: str) -> tuple[float, int]:
    """Seconds, and the peak memory of all the command's processes together, shared pages once."""
    started, peak = time.perf_counter(), 0
    with psutil.Popen(command, cwd=root, stdout=subprocess.DEVNULL) as process:
        while True:
            with suppress(psutil.TimeoutExpired):
                if process.wait(0.5):
                    raise RuntimeError(f"{command} failed")
                return time.perf_counter() - started, peak
            with suppress(psutil.Error):
                family = (process, *process.children(recursive=True))
                infos = (member.memory_full_info() for member in family)
                peak = max(peak, sum(getattr(info, "pss", info.rss) for info in infos))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "demo")
        os.environ.update(dvc.environment(), LMKILN_CACHE=f"{folder}/cache")  # nothing is warm
        create_workspace(root, "demo")
        seconds, peak = measured(root, "lmkiln", "run")
        scores = json.loads((root / paths.EVAL_METRICS).read_bytes())
        say(f"first run: {seconds:.0f} s, {size(peak)}, {scores['val_bpb']:.3f} bits per byte")
        for command in (("lmkiln", "run"), ("dvc", "repro")):
            say(f"{' '.join(command)}, cached: {measured(root, *command)[0]:.1f} s")
        say(f"lmkiln --help: {measured(root, 'lmkiln', '--help')[0]:.2f} s")

        training = json.loads((root / paths.TRAIN / "metrics.json").read_bytes())
        log = (root / paths.TRAIN / "log.jsonl").read_text().splitlines()
        stepping = sum(2048 / json.loads(line)["tokens_per_second"] for line in log)
        say(
            f"training took {stepping:.0f} s in steps, at {training['tokens_per_second']:,} "
            f"tokens/s, and {size(training['peak_memory_gb'] * 2**30)} in its process"
        )
        subprocess.run(["lmkiln", "plan"], cwd=root, check=True)


if __name__ == "__main__":
    main()
