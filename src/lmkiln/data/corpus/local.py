"""Find the files that a user's path, folder or glob names."""

import codecs
import glob
import unicodedata
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from lmkiln.data.corpus.layout import (
    ARCHIVE_FORMATS,
    COMPRESSIONS,
    CRAWL_FORMATS,
    DOCUMENT_FORMATS,
    PAGE_FORMATS,
    SHARD_FORMAT,
    TEXT_FORMATS,
    UNREAD_DOCUMENTS,
    format_of,
    is_card,
    not_text,
    split_roles,
)
from lmkiln.data.corpus.tally import Tally
from lmkiln.data.corpus.walk import HIDDEN, IGNORED, TOOLS, WORKSPACES, Walk
from lmkiln.errors import LmkilnError

SHARD_MAGIC = (20240520, 20240801)  # llm.c's, for 16 and 32 bits
HEADERLESS = ("train.bin", "val.bin")  # nanoGPT's; any other shard without a header is damaged
TEXT_STARTS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"%PDF-", b"WARC/")
UNREAD = "documents that lmkiln does not read skipped (save them as .docx, .pptx, .csv or PDF)"

Files = dict[str, Path]


def find_files(source: str, base: Path, tally: Tally | None = None) -> dict[str, Path] | None:
    """Find a source's files, in the same order on every system. None if it is not on this machine.

    A folder with shards in it is read as shards alone. A folder with only tools' files, as in a
    clone without the data, counts as absent.
    """
    own, path = Tally(), base / Path(source).expanduser()
    if path.is_dir():
        files = readable_files(path, own)
    elif path.is_file():
        files = _readable({_name(path, path.parent): path}, own)
    elif path.exists():
        raise LmkilnError(f"{path} is not an ordinary file. Save its content in one.")
    else:
        matches = glob.glob(str(Path(source).expanduser()), root_dir=base, recursive=True)  # noqa: PTH207
        top = next(parent for parent in path.parents if parent.is_dir())
        files = readable_files(top, own, [(base / x).relative_to(top) for x in matches])
    if files:
        (tally or Tally()).add(own)
        return files
    if own.items.keys() <= {HIDDEN, WORKSPACES, TOOLS} and (own.items or not path.exists()):
        return None
    raise LmkilnError(
        f"{source} has no file that lmkiln reads: any text file, PDF, .docx, .pptx, .epub, "
        f"WARC, parquet or Arrow, also compressed or in an archive; or shards, as {SHARD_FORMAT}."
        + "".join(f" There were {what}, as {item.first}." for what, item in own.items.items())
        + " A file or folder that you name itself is read." * (IGNORED in own.items)
    )


def readable_files(
    top: Path, tally: Tally, found: Sequence[Path] = (Path(),), *, is_archive: bool = False
) -> Files:
    """List the files that hold text or tokens, at or under the paths `found` within `top`.

    If no more than a README is left, the data itself is ignored by git or is all links. Then
    those rules are relaxed.
    """
    top, tries = top.resolve(), []
    for follows_links, hides_data in product((False, not is_archive), (True, False)):
        walk = Walk(top, hides_data, follows_links, is_archive)
        listed = {_name(path, top): path for path in walk.files([top / path for path in found])}
        tries.append((files := _readable(listed, walk.tally), walk.tally))
        if not all(map(is_card, files)):
            break
    files, own = max(tries, key=lambda tried: (not all(map(is_card, tried[0])), bool(tried[0])))
    tally.add(own)
    return files


def _name(path: Path, top: Path) -> str:
    return unicodedata.normalize("NFC", path.relative_to(top).as_posix())


def _readable(files: Files, tally: Tally) -> Files:
    texts = {name: path for name, path in files.items() if _may_hold_text(name, path)}
    shards = {name: path for name, path in files.items() if name.lower().endswith(SHARD_FORMAT)}
    if shards and (not texts or any(map(_is_shard, shards.values()))):
        skipped = dict.fromkeys(files.keys() - shards.keys(), "files beside the shards")
    else:
        skipped = dict.fromkeys(files.keys() - texts.keys(), "binary files")
        skipped |= not_text(_sizes(texts))
        skipped |= dict.fromkeys(_saved_with_pages(texts), "scripts and styles of saved pages")
    for name, what in sorted(skipped.items()):
        n_bytes = files.pop(name).stat().st_size
        if format_of(name) in UNREAD_DOCUMENTS:
            tally.name(UNREAD, name)
        else:
            tally.note(f"{what} skipped", name, n_bytes)
    return dict(sorted(files.items()))


def _saved_with_pages(files: Files) -> list[str]:
    """List what a browser puts in NAME_files when it saves NAME.html."""
    pages = (name for name in files if format_of(name) in PAGE_FORMATS)
    folders = {f"{name.rpartition('.')[0]}_files" for name in pages}
    return [name for name in files if name.rpartition("/")[0] in folders]


def by_split(files: Files, tally: Tally) -> tuple[Files, Files]:
    """Return the training files and the validation files. A test split is left out."""
    roles = split_roles(sizes := _sizes(files))
    notes = {
        "val": "files of the validation split, not trained on",
        "test": "files of the test split left out",
        "card": "files that describe the splits skipped",
    }
    for name, role in roles.items():
        if role in notes:
            tally.note(notes[role], name, sizes[name])
    train, val = ({n: files[n] for n in files if roles[n] == role} for role in ("train", "val"))
    return train, val


def used_files(files: Files) -> Files:
    """Return the files that the corpus is made from, which its recipe lists."""
    if format_of(next(iter(files))) == SHARD_FORMAT:
        return files
    train, val = by_split(files, Tally())
    return dict(sorted((train | val).items()))


def _sizes(files: Files) -> dict[str, int]:
    return {name: path.stat().st_size for name, path in files.items()}


def _start(path: Path, length: int) -> bytes:
    with path.open("rb") as file:
        return file.read(length)


def _may_hold_text(name: str, path: Path) -> bool:
    """Judge a file by its extension, or else as git does: a zero byte near its start is binary."""
    if (kind := format_of(name)) == SHARD_FORMAT:
        return False
    known = *TEXT_FORMATS, *DOCUMENT_FORMATS, *CRAWL_FORMATS, *ARCHIVE_FORMATS
    if kind in known or name.lower().endswith(COMPRESSIONS):
        return True
    start = _start(path, 8000)
    return b"\0" not in start or start.startswith(TEXT_STARTS)


def _is_shard(path: Path) -> bool:
    magic = int.from_bytes(_start(path, 4), "little")
    return magic in SHARD_MAGIC or path.name.lower() in HEADERLESS
