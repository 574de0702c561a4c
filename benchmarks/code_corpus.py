"""A large text that needs no network: the Python and C sources that are installed here."""

import hashlib
import json
import sysconfig
from collections.abc import Iterator
from pathlib import Path

SUFFIXES = {".py", ".pyi", ".pyx", ".h", ".hpp", ".cuh", ".cmake", ".md", ".rst"}
SIZES = range(200, 300_000)  # bytes
LONGEST_MEAN_LINE = 120  # past this, a file is probably generated
HELD_OUT = 100  # one folder in so many, since the files of a folder resemble each other


def sources() -> Iterator[tuple[str, str]]:
    """Yield each file's folder and text."""
    for root in (Path(sysconfig.get_path(name)) for name in ("purelib", "stdlib", "include")):
        for path in sorted(x for x in root.rglob("*") if x.suffix in SUFFIXES and x.is_file()):
            if len(content := path.read_bytes()) in SIZES and (
                len(content) <= LONGEST_MEAN_LINE * len(content.splitlines())
            ):
                yield path.parent.relative_to(root).as_posix(), content.decode(errors="replace")


def write_corpus(folder: Path) -> tuple[Path, Path]:
    """Write the training and the validation text. The pipeline removes the copies."""
    train, val = folder / "train.jsonl", folder / "val.jsonl"
    with train.open("w") as to_train, val.open("w") as to_val:
        for name, text in sources():
            is_held_out = int(hashlib.sha256(name.encode()).hexdigest(), 16) % HELD_OUT == 0
            print(json.dumps({"text": text}), file=to_val if is_held_out else to_train)
    return train, val
