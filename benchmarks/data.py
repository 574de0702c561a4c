"""Tokenizing against the usual script, how it scales, and the loader alone.

Give it a file of documents, such as a sample of FineWeb. It is repeated to reach each size.
"""

import argparse
import contextlib
import io
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import chain, cycle
from pathlib import Path

import numpy as np
import tiktoken

from lmkiln.console import count, say, size
from lmkiln.data.config import DataConfig
from lmkiln.data.corpus import splits
from lmkiln.data.corpus.tally import Tally
from lmkiln.data.formats.documents import read_file
from lmkiln.data.shards import format
from lmkiln.data.shards.encoding import tokenize
from lmkiln.data.shards.order import DataOrder
from lmkiln.data.tokenizer.sources import gpt2_tokenizer
from lmkiln.data.tokenizer.tokenizers import load_tokenizer, parse_ranks
from lmkiln.files import write_versioned
from lmkiln.hardware.host import cores


@cache
def _encoding(folder: Path) -> tiktoken.Encoding:
    from tiktoken_ext.openai_public import r50k_pat_str

    ranks = parse_ranks((folder / "tokenizer.tiktoken").read_bytes())
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})


def _encode(document: str) -> format.Ids:
    return np.array([50_256, *_encoding(Path()).encode_ordinary(document)], np.uint16)


def usual(text: Path) -> None:
    """tiktoken's `encode_ordinary` in a process pool."""
    with multiprocessing.get_context("fork").Pool(cores()) as pool:
        documents = chain.from_iterable(splits.read_groups(text, "train"))
        format.write_shards(pool.imap(_encode, documents, 16), Path("usual/train"), 50_257, "")


def ours(text: Path) -> None:
    tokenize(text, "train", load_tokenizer(Path()), Path("ours/train"))


def _timed(work: Callable[[Path], None], text: Path) -> tuple[float, int]:
    with contextlib.chdir(text.parent), contextlib.redirect_stdout(io.StringIO()):
        started = time.perf_counter()
        work(text)
        seconds = time.perf_counter() - started
    status = Path("/proc/self/status").read_text()
    return seconds, 1024 * int(status.partition("VmHWM:")[2].split()[0])


def timed(work: Callable[[Path], None], text: Path) -> tuple[float, int]:
    """Seconds and peak bytes, in a new process so that no cache is warm."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_timed, work, text).result()


def write_text(documents: list[str], n_bytes: int, folder: Path) -> Path:
    folder.mkdir()
    config = DataConfig(tokens=n_bytes // splits.TRAIN_BYTES_PER_TOKEN, val_tokens=2)
    with contextlib.redirect_stdout(io.StringIO()):
        manifest = splits.write_corpus(
            chain(["held out"], cycle(documents)), config, 0, folder, Tally()
        )
    write_versioned(folder / splits.MANIFEST, splits.VERSION, {"source": "text", **manifest})
    return folder


def loader(folder: Path) -> None:
    """100 sparse shards of 100M tokens. Their holes measure the loader and not the disk."""
    names = [f"train_{index:06d}.bin" for index in range(100)]
    for name in names:
        with (folder / name).open("wb") as file:
            file.write(np.array([20240520, 1, format.SHARD_TOKENS], "<i4").tobytes())
            file.truncate(format.HEADER_BYTES + 2 * format.SHARD_TOKENS)
    manifest = {"tokenizer": "", "text_bytes": None, "shards": names}
    write_versioned(folder / "manifest.json", format.VERSION, manifest)
    started = time.perf_counter()
    order = DataOrder(
        format.open_stream(folder, "", scattered=True), context=1024, sequences=512, seed=0
    )
    order.read(15_000, range(512))
    opened = time.perf_counter()
    for step in range(100):
        order.read(step, range(512))
    rate = 100 * 512 * 1024 / (time.perf_counter() - opened)
    say(
        f"loader: opens 10B tokens and reads step 15,000 in {opened - started:.2f} s; "
        f"{count(rate)} tokens/s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    path = parser.parse_args().file
    documents = list(read_file(path, path.name, DataConfig(), Tally()))
    distinct = sum(len(document.encode()) for document in documents)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        gpt2_tokenizer().save(root)
        for label, n_bytes in (("distinct", distinct), ("repeated", 200 * 10**6)):
            text = write_text(documents, n_bytes, root / label)
            (before, _), (after, peak) = timed(usual, text), timed(ours, text)
            written = [
                [p.read_bytes() for p in sorted(root.glob(f"{who}/*/*.bin"))]
                for who in ("usual", "ours")
            ]
            say(
                f"{size(n_bytes)}, {label}: {before:.1f} s against {after:.1f} s, "
                f"{before / after:.1f} times as fast; {size(peak)}; "
                f"{'identical' if written[0] == written[1] else 'DIFFERENT'} shards"
            )
        larger, peak = timed(ours, write_text(documents, 10 * n_bytes, root / "tenfold"))
        say(f"ten times that: {larger / after:.1f} times as long; {size(peak)}")
        loader(root)


if __name__ == "__main__":
    main()
