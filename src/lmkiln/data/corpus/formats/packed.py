"""Layouts that the `datasets` library reads: Arrow, as `save_to_disk` writes it, and archives."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lmkiln.data.corpus.formats.columns import require_column
from lmkiln.data.corpus.formats.records import Located
from lmkiln.data.corpus.layout import ARCHIVE_FORMATS, format_of
from lmkiln.data.corpus.local import Files, readable_files
from lmkiln.data.corpus.tally import Tally
from lmkiln.errors import LmkilnError


def read_arrow(path: Path, name: str, wanted: str) -> Iterator[Located]:
    """Yield the text column of an Arrow stream or file."""
    import datasets
    from datasets.packaged_modules.arrow.arrow import Arrow

    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # it logs what it then raises
    with tempfile.TemporaryDirectory(prefix="lmkiln-") as folder:
        (link := Path(folder, "rows.arrow")).symlink_to(path.resolve())  # a name may be a glob
        try:
            # Unlike `load_dataset`, a builder reports nothing to the hub.
            builder = Arrow(cache_dir=folder, data_files=str(link))
            rows, row = builder.as_streaming_dataset("train"), 0
            column = require_column(list(rows.features), wanted, name)
            for batch in rows.select_columns([column]).with_format("arrow").iter(256):
                for row, value in enumerate(batch[0].to_pylist(), start=row + 1):  # noqa: B020
                    yield value, f"{name}, row {row}"
        except ValueError as error:
            raise LmkilnError(f"Cannot read {name}: {error}") from None


@contextmanager
def unpacked(files: Files, near: Path, tally: Tally) -> Iterator[Files]:
    """Yield the files, with each archive replaced by its content. That is unpacked in `near`."""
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
        except Exception as error:  # each kind of archive has its own
            raise LmkilnError(f"Cannot unpack {name}: {error}") from None
        if path.is_dir():
            return path
    raise LmkilnError(f"Cannot unpack {name}: it is damaged, or no zip or tar archive.")
