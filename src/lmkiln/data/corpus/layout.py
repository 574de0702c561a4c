"""Tell a file's format and split from the names and sizes of a source's files."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Literal

JSON_FORMATS = (".jsonl", ".ndjson", ".json")
CSV_FORMATS = (".csv", ".tsv")
COLUMNAR_FORMATS = (".parquet", ".arrow", ".feather")
RECORD_FORMATS = (*JSON_FORMATS, *CSV_FORMATS, *COLUMNAR_FORMATS)
TEXT_FORMATS = (".txt", ".md", *RECORD_FORMATS)
PAGE_FORMATS = (".html", ".htm", ".xhtml")
BINARY_DOCUMENTS = (".pdf", ".docx", ".pptx", ".epub")
DOCUMENT_FORMATS = (*BINARY_DOCUMENTS, *PAGE_FORMATS)
UNREAD_DOCUMENTS = (".doc", ".ppt", ".xls", ".xlsx", ".odt", ".odp", ".ods", ".pages", ".msg")
CRAWL_FORMATS = (".warc", ".wet")
WIKI = ".wikiextractor"  # its <doc> elements. Such files have no extension of their own
ARCHIVE_FORMATS = (".zip", ".tar", ".tgz")
SHARD_FORMAT = ".bin"
DATA_FORMATS = (*TEXT_FORMATS, *CRAWL_FORMATS, *ARCHIVE_FORMATS, SHARD_FORMAT)
COMPRESSIONS = (".gz", ".zst", ".zstd", ".gzip", ".xz", ".bz2", ".lz4")

Role = Literal["train", "val", "test", "card"]  # a card is a README or licence beside the splits

_SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation)?)?|dev)"
    r"|(?P<test>test(?:ing)?|eval(?:uation)?))(?![a-z])"
)
_SPLIT_FORMATS = {*TEXT_FORMATS, *ARCHIVE_FORMATS, ".raw", ".tokens", ""} - {".md"}  # not train.py
_CARD = re.compile(r"(readme|licen[sc]e)(\.md|\.txt)?|dataset_infos?\.json")
_SAVED_BESIDE = re.compile(r"(state|dataset_info|dataset_dict)\.json|cache-\w+\.arrow")


def format_of(name: str) -> str:
    """Return the extension that tells a file's format: `.jsonl` for `A.JSONL.gz`."""
    path = PurePosixPath(name.lower())
    return (path.with_suffix("") if path.suffix in COMPRESSIONS else path).suffix


def is_card(name: str) -> bool:
    """Return whether a file is a README, a licence or the like."""
    return bool(_CARD.fullmatch(PurePosixPath(name.lower()).name))


def is_code(names: Collection[str]) -> bool:
    """Return whether most files are neither text nor documents. Pages have some assets anyway."""
    if any(format_of(name) in PAGE_FORMATS for name in names):
        names = [x for x in names if not x.lower().endswith((".css", ".svg", ".map", ".min.js"))]
    prose = *TEXT_FORMATS, *DOCUMENT_FORMATS, *CRAWL_FORMATS, WIKI
    return 2 * sum(format_of(name) not in prose for name in names) > len(names)


def not_text(sizes: Mapping[str, int]) -> dict[str, str]:
    """Return the files that only accompany the text, each with a description."""
    found: dict[str, str] = {}
    if any(format_of(name) == ".arrow" for name in sizes):
        saved = (name for name in sizes if _SAVED_BESIDE.fullmatch(PurePosixPath(name).name))
        found |= dict.fromkeys(saved, "files that describe a saved data set")
    archives = [name for name in sizes if format_of(name) in ARCHIVE_FORMATS]
    if 2 * sum(map(sizes.__getitem__, archives)) < sum(sizes.values()):  # a backup, or unpacked
        found |= dict.fromkeys(archives, "archives beside the text")
    return found


def split_roles(sizes: Mapping[str, int]) -> dict[str, Role]:
    """Tell training, validation and test files apart. A file is for training by default.

    A word such as `test` counts if a sibling has `train` in its place and such files are most of
    the text, or if it is the whole name of a top-level file. So "blood test.txt" is an essay.
    """
    words = {name: list(_split_words(name)) for name in sizes}
    trained = {start for found in words.values() for start, role in found if role == "train"}
    paired = {
        name: next((role for role in reversed(named) if role != "train"), named[0])
        for name, found in words.items()
        if (named := [role for start, role in found if start in trained])
    }
    if 2 * sum(map(sizes.__getitem__, paired)) <= sum(sizes.values()):
        paired = {}
    roles: dict[str, Role] = dict.fromkeys(sizes, "train")
    for name, found in words.items():
        if found and re.fullmatch(r"[a-z]+([-_]\d[\w-]*)?\.[a-z0-9.]+", name.lower()):
            roles[name] = found[0][1] if not found[0][0] else "train"
    roles |= paired
    if set(roles.values()) != {"train"}:
        roles |= dict.fromkeys(filter(is_card, sizes), "card")
    return roles if "train" in roles.values() else dict.fromkeys(sizes, "train")


def _split_words(name: str) -> Iterator[tuple[str, Role]]:
    """Yield each word of a path that may name a split, with the text before it."""
    name = name.lower()
    roles: tuple[Role, ...] = ("train", "val", "test")
    for word in _SPLIT_WORD.finditer(name):
        if "/" in name[word.end() :] or format_of(name) in _SPLIT_FORMATS:
            yield name[: word.start()], next(role for role in roles if word[role])
