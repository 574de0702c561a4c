"""Common Crawl's WARC files, which hold web pages, and its WET files, which hold their text."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fastwarc.warc import ArchiveIterator, WarcRecord, WarcRecordType
from resiliparse.parse.encoding import bytes_to_str, map_encoding_to_html5

from lmkiln.data.corpus.tally import Tally
from lmkiln.data.formats.pages import crawled_text
from lmkiln.data.formats.streams import DOCUMENT_LIMIT
from lmkiln.files import detect_encoding

WITH_CONTENT = WarcRecordType.response | WarcRecordType.resource | WarcRecordType.conversion
TEXT_TYPES = ("text/html", "application/xhtml+xml", "text/plain")


class Page(NamedTuple):
    content: bytes
    is_html: bool
    charset: str | None

    def text(self) -> str:
        declared = self.charset and map_encoding_to_html5(self.charset, fallback_utf8=False)
        text = bytes_to_str(self.content, declared or detect_encoding(self.content) or "utf-8")
        return crawled_text(text) if self.is_html else text.strip()


def crawled_pages(path: Path, tally: Tally) -> Iterator[Page]:
    """Yield a crawl's pages, or those before any damage. The tally's places lack its name."""
    with path.open("rb") as file:  # fastwarc decompresses it
        try:
            for number, record in enumerate(ArchiveIterator(file, parse_http=False), start=1):
                if "Content-Length" not in record.headers:
                    raise EOFError
                is_wanted = (
                    record.record_type & WITH_CONTENT and record.content_length < DOCUMENT_LIMIT
                )
                if is_wanted and (page := _page(record, f", record {number}", tally)):
                    yield page
        except Exception:  # of the decompressor, or of fastwarc
            tally.name("crawls that are damaged or cut short, read up to there", "")


def _page(record: WarcRecord, where: str, tally: Tally) -> Page | None:
    if len(content := record.reader.read()) < record.content_length:
        raise EOFError  # which fastwarc passes over
    kind = record.headers.get("Content-Type") or ""
    charset = "utf-8" if record.record_type == WarcRecordType.conversion else None
    if record.is_http:
        try:
            record.set_bytes_content(content)
            record.parse_http(auto_decode="all", quirks_mode=True)
            kind, charset = record.http_content_type or "", record.http_charset
            if record.http_headers.status_code != 200:
                tally.note("errors and redirects in a crawl skipped", where)
                return None
            content = record.reader.read(DOCUMENT_LIMIT)
        except (OSError, ValueError):
            tally.note("pages in a crawl that cannot be decoded skipped", where)
            return None
    if not kind.lower().startswith(TEXT_TYPES):
        tally.note("pictures and other files in a crawl skipped", where, len(content))
        return None
    return Page(content, "html" in kind.lower(), charset)
