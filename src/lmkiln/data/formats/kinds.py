"""Tell how each of a source's files is to be read, by its name, its start and its neighbours."""

import io
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from lmkiln.data.config import SourceConfig
from lmkiln.data.corpus.layout import (
    BINARY_DOCUMENTS,
    CRAWL_FORMATS,
    PAGE_FORMATS,
    RECORD_FORMATS,
    TEXT_FORMATS,
    WIKI,
    format_of,
    is_code,
)
from lmkiln.data.formats.records import key_of
from lmkiln.data.formats.streams import open_bytes
from lmkiln.errors import LmkilnError

# Most kinds are the usual extension of a format. These are the rest.
WHOLE = "whole"  # code, or any other text
MARKUP = "markup"  # structured, in a way that lmkiln does not read
ASSET = "asset"  # a web site's scripts and styles
ASSETS = (".css", ".svg", ".map", ".js", ".mjs")
MARKUP_FORMATS = (".xml", ".rtf", ".eml", ".mbox", ".mht", ".mhtml", ".ipynb", ".yaml", ".yml")
FIRST_LINE = 2**24  # characters
_STARTS = {
    ".pdf": r"%PDF-\d",
    ".warc": r"WARC/\d\.\d+\n",
    WIKI: r'<doc id="',
    ".html": r"(?is)(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)?<(!doctype html|html)[\s>]",
    MARKUP: r'<\?xml|\{\\rtf|(\[\s*)?\{\s*"[^"\n]*"\s*:|From \S+ \w{3} \w{3} ',
}


def kinds_of(files: dict[str, Path], config: SourceConfig) -> dict[str, str]:
    kinds = {name: _kind(path, name, config) for name, path in files.items()}
    # A page that a server made may have any name, as may WikiExtractor's files.
    if is_code([x if kind == WHOLE else x + kind for x, kind in kinds.items() if kind != MARKUP]):
        return {x: WHOLE if kind in (".html", MARKUP) else kind for x, kind in kinds.items()}
    if ".html" in kinds.values():
        kinds |= {name: ASSET for name in files if format_of(name) in ASSETS}
    return kinds


def _kind(path: Path, name: str, config: SourceConfig) -> str:
    if (kind := format_of(name)) in (*RECORD_FORMATS, *BINARY_DOCUMENTS, *CRAWL_FORMATS):
        return kind
    if kind in PAGE_FORMATS:
        return ".html"
    with suppress(LmkilnError, OSError), open_bytes(path, name, 2**12) as file:  # reading says why
        text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "replace")
        start = text.read(2**10).lstrip()
        if start.startswith("{") and _is_json_lines(start, text, config):
            return ".jsonl"
        if found := next((x for x, pattern in _STARTS.items() if re.match(pattern, start)), None):
            return found
    return kind if kind in TEXT_FORMATS else MARKUP if kind in MARKUP_FORMATS else WHOLE


def _is_json_lines(start: str, rest: TextIO, config: SourceConfig) -> bool:
    """Return whether the first line is a record with text, and no prose follows it."""
    first, _, later = (start + rest.readline(FIRST_LINE) + rest.read(2**10)).partition("\n")
    with suppress(ValueError, RecursionError):
        has_text = key_of(json.loads(first, strict=False), config.text_columns[0]) is not None
        return has_text and later.lstrip()[:1] in ("{", "")
    return False
