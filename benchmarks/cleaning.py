"""Near deduplication beside datatrove's, if that is installed, and how the data stages scale.

Give it a file of documents, such as a sample of FineWeb. A tenth get a near copy. For larger
sizes, the letters of each further round are exchanged, so that its documents are new.
"""

import argparse
import contextlib
import io
import json
import random
import resource
import string
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

from lmkiln.console import say, size, table
from lmkiln.data.clean import clean
from lmkiln.data.config import DataConfig
from lmkiln.data.corpus.edits import clean_groups
from lmkiln.data.corpus.tally import Tally
from lmkiln.data.download import download
from lmkiln.data.formats.documents import read_file
from lmkiln.hardware.host import cores

MARK = "NEARCOPY"
CHANGED = 0.01  # of a copy's words


def with_copies(documents: list[str], rounds: int) -> Iterator[str]:
    for seed in range(rounds):
        chance, letters = random.Random(seed), string.ascii_lowercase
        exchange = str.maketrans(letters, "".join(chance.sample(letters, 26)) if seed else letters)
        texts = [document.translate(exchange) for document in documents]
        yield from texts
        for words in (text.split(" ") for text in texts[::10]):
            for place in chance.sample(range(len(words)), max(1, round(CHANGED * len(words)))):
                words[place] = MARK
            yield " ".join(words)


def by_datatrove(root: Path) -> None:
    """Its four stages with their defaults, which are FineWeb's, on one core."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.dedup import minhash
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter
    from datatrove.utils.logging import logger

    logger.disable("datatrove")
    signatures, pairs, removed, kept = (str(root / name) for name in ("s", "p", "r", "kept"))
    read = partial(JsonlReader, str(root), glob_pattern="all.jsonl")
    write = JsonlWriter(kept, "kept.jsonl", compression=None)
    for number, (steps, tasks) in enumerate(
        [
            ([read(), minhash.MinhashDedupSignature(signatures)], 1),
            ([minhash.MinhashDedupBuckets(signatures, pairs)], minhash.MinhashConfig().num_buckets),
            ([minhash.MinhashDedupCluster(pairs, removed)], 1),
            ([read(), minhash.MinhashDedupFilter(removed), write], 1),
        ]
    ):
        LocalPipelineExecutor(steps, tasks, 1, logging_dir=str(root / f"log{number}")).run()


def _measured(work: Callable[[], object]) -> tuple[float, int]:
    with contextlib.redirect_stdout(io.StringIO()):
        started = time.perf_counter()
        work()
        seconds = time.perf_counter() - started
    own = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return seconds, 1024 * max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)


def measured(work: Callable[[], object]) -> tuple[float, int]:
    """Seconds, and the peak bytes of the largest process. It is a new one, so no cache is warm."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_measured, work).result()


def row(what: str, work: Callable[[], object], n_bytes: int) -> list[str]:
    seconds, peak = measured(work)
    return [what, size(n_bytes), f"{seconds:.1f} s", f"{n_bytes / seconds / 1e6:.1f}", size(peak)]


def outcome(before: list[str], after: list[str]) -> str:
    copies, left = (sum(MARK in text for text in texts) for texts in (before, after))
    others = len(before) - len(after) - (copies - left)
    return f"{copies - left:,} of {copies:,} copies, and {others:,} others"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    path = parser.parse_args().file
    documents = list(read_file(path, path.name, DataConfig(), Tally()))
    rows = [["", "text", "time", "MB/s", "peak memory", "dropped"]]
    for rounds in (1, 10, 100):
        with tempfile.TemporaryDirectory() as name:
            root, n_bytes = Path(name), 0
            text, edits = root / "text", root / "edits"
            (root / "val.txt").write_text("held out")
            with (root / "all.jsonl").open("w") as file:
                for document in with_copies(documents, rounds):
                    n_bytes += len(document.encode())
                    print(json.dumps({"text": document}), file=file)
            config = DataConfig(source="all.jsonl", val_source="val.txt", dedup="near")
            if rounds > 1:
                spread = config.model_copy(update={"sampling": "spread"})
                rows.append([*row("download", partial(download, spread, text, root), n_bytes), ""])
                work = partial(clean, config, text, edits, workers=cores())
                rows.append([*row(f"near, {cores()} cores", work, n_bytes), ""])
                continue
            measured(partial(download, config, text, root))
            before = list(with_copies(documents, rounds))
            rows.append(row("near, 1 core", partial(clean, config, text, edits), n_bytes))
            rows[-1].append(
                outcome(before, [x for g in clean_groups(text, edits, "train") for x in g])
            )
            if find_spec("datatrove"):
                rows.append(row("datatrove, 1 core", partial(by_datatrove, root), n_bytes))
                lines = (root / "kept/kept.jsonl").read_bytes().splitlines()
                rows[-1].append(outcome(before, [json.loads(line)["text"] for line in lines]))
            else:
                say("datatrove is not installed, so it is left out.")
    table(rows)


if __name__ == "__main__":
    main()
