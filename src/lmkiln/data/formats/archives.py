"""Unpack a source's zip and tar archives."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lmkiln.data.corpus.layout import ARCHIVE_FORMATS, format_of
from lmkiln.data.corpus.local import Files, readable_files
from lmkiln.data.corpus.tally import Tally
from lmkiln.errors import LmkilnError


@contextmanager
def unpacked(files: Files, near: Path, tally: Tally) -> Iterator[Files]:
    """Yield the files, with each archive replaced by its content, which is unpacked in `near`."""
    with tempfile.TemporaryDirectory(prefix=".unpacked-", dir=near) as folder:
        found: Files = {}
        for number, (name, path) in enumerate(files.items()):
            if format_of(name) in ARCHIVE_FORMATS:
                top = _extract(path, name, Path(folder, str(number)))
                within = readable_files(top, tally, is_archive=True)
                found |= {f"{name}/{own}": file for own, file in within.items()}
            else:
                found[name] = path
        yield found


def _extract(path: Path, name: str, folder: Path) -> Path:
    from datasets.utils.extract import Extractor

    for layer in ("outer", "inner"):  # a .tar.zst has two
        try:
            if (kind := Extractor.infer_extractor_format(path)) is None:
                break
            Extractor.extract(path, path := folder / layer, kind)
        except Exception as error:  # each kind of archive raises its own
            raise LmkilnError(f"Cannot unpack {name}: {error}") from None
        if path.is_dir():
            return path
    raise LmkilnError(f"Cannot unpack {name}: it is damaged, or is not a zip or tar archive.")
