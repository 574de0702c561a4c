"""The text of a PDF, as paragraphs, without its running heads and page numbers."""

import re
from collections import Counter
from contextlib import closing

import pypdfium2 as pdfium
from pypdfium2 import raw

from lmkiln.data.corpus.tally import Tally, Unreadable

SCANNED_LETTERS = 20  # a scanned page may still have its number or a stamp as text
MARGIN_LINES, MARGIN_LETTERS, LEAST_PAGES = 2, 100, 4  # where a running head may be
_UNMAPPED = re.compile("[\x00-\x08\x0b\x0e-\x1f\ue000-\uf8ff\ufffd]")
_NUMBER = re.compile(r"(?<![\w.,])\d{1,5}(?![\w.,])")
_HYPHEN = re.compile("[\x02\ufffe]\n?")  # pdfium's mark where a word was broken between lines
_WRAPPED = re.compile(r"(?<=[^\n]{40}[^\s.:;!?{}]) ?\n(?=([^\W\d_]))")


def pdf_text(content: bytes, tally: Tally) -> str:
    try:
        document = pdfium.PdfDocument(content)
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise Unreadable("locked PDFs skipped (save a copy without the password)") from None
        raise
    pages, scanned = [], 0
    with closing(document):
        for page in document:
            with closing(page):
                text = page.get_textpage().get_text_range().replace("\r\n", "\n")
                is_bare = len(text.strip()) < SCANNED_LETTERS
                scanned += is_bare and any(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]))
            pages.append(_HYPHEN.sub("", text))
    if scanned and all(len(text.strip()) < SCANNED_LETTERS for text in pages):
        raise Unreadable("scanned PDFs skipped (run OCR on them, for example with ocrmypdf)")
    text, unmapped = _UNMAPPED.subn("", "\n".join(_without_margins(pages)))
    if 4 * unmapped > len(text):
        raise Unreadable("PDFs whose fonts do not map to text skipped (run OCR on them)")
    if scanned:
        tally.name("PDFs read without their pages that are only pictures", "")
    return _WRAPPED.sub(lambda found: found[0] if found[1].isupper() else " ", text).strip()


def _without_margins(pages: list[str]) -> list[str]:
    """Drop the first and last lines of a page that have its number, or that many pages repeat."""
    lines = [page.strip().split("\n") for page in pages]
    marks = [_margin_marks(own, page) for page, own in enumerate(lines)]
    counts = Counter(mark for own in marks for mark in set().union(*own.values()))
    common = {mark for mark, n in counts.items() if n >= max(LEAST_PAGES, len(pages) / 3)}
    return [
        line
        for own, margin in zip(lines, marks, strict=True)
        for index, line in enumerate(own)
        if common.isdisjoint(margin.get(index, ()))
    ]


def _margin_marks(lines: list[str], page: int) -> dict[int, set[str | int]]:
    """Return the text of each line in the margins, and how far its numbers are from the page's."""
    indices = {*range(len(lines))[:MARGIN_LINES], *range(len(lines))[-MARGIN_LINES:]}
    return {
        n: {lines[n].strip(), *(int(x) - page for x in _NUMBER.findall(lines[n]))}
        for n in indices
        if len(lines[n]) <= MARGIN_LETTERS and len(lines) > 2 * MARGIN_LINES  # unlike a slide
    }
