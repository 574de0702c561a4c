"""The text of Word, PowerPoint and EPUB files, each of which is a zip archive."""

import io
import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree
from zipfile import ZipFile

from lmkiln.data.corpus.tally import Unreadable
from lmkiln.data.formats.pages import plain_text
from lmkiln.data.formats.streams import allowed_bytes

LOCKED = "locked documents skipped (save a copy without the password or DRM)"
OFFICE_LOCK = "EncryptedPackage".encode("utf-16-le")  # a locked file is no zip, and has this part
EPUB_LOCKS = "META-INF/encryption.xml"
SLIDE_FURNITURE = ("SLIDE_NUMBER", "FOOTER", "DATE", "HEADER")


def docx_text(content: bytes) -> str:
    """Return the text with its tables and footnotes, as it is with tracked changes accepted."""
    import mammoth

    _archive(content)
    html = mammoth.convert_to_html(io.BytesIO(content), convert_image=lambda image: []).value
    return plain_text(_cells_on_one_line(html), "a[href^='#footnote'], a[href^='#endnote']")


def _cells_on_one_line(html: str) -> str:
    for cell in ("td", "th"):
        html = html.replace(f"<{cell}><p>", f"<{cell}>").replace(f"</p></{cell}>", f"</{cell}>")
    return html


def pptx_text(content: bytes) -> str:
    """Return each slide's title, its other text from the top down, and its speaker's notes."""
    from pptx import Presentation

    _archive(content)
    slides = []
    for slide in Presentation(io.BytesIO(content)).slides:
        title = slide.shapes.title
        shapes = sorted(slide.shapes, key=lambda x: (x != title, x.top or 0, x.left or 0))
        notes = slide.notes_slide.notes_text_frame if slide.has_notes_slide else None
        parts = *_shape_texts(shapes), notes.text if notes else ""
        slides.append("\n".join(filter(None, map(str.strip, parts))))
    return "\n\n".join(filter(None, slides)).replace("\v", "\n")


def _shape_texts(shapes: Iterable[Any]) -> Iterator[str]:
    for shape in shapes:
        if shape.is_placeholder and shape.placeholder_format.type.name in SLIDE_FURNITURE:
            continue
        if shape.has_text_frame:
            yield shape.text_frame.text
        elif getattr(shape, "has_table", False):
            yield from ("\t".join(cell.text for cell in row.cells) for row in shape.table.rows)
        else:  # a group
            yield from _shape_texts(getattr(shape, "shapes", ()))


def epub_text(content: bytes) -> str:
    """Return the chapters in reading order, without the table of contents."""
    book = _archive(content)

    def elements(file: str, tag: str) -> list[dict[str, str]]:
        return [
            x.attrib for x in ElementTree.fromstring(book.read(file)).iterfind(f".//{{*}}{tag}")
        ]

    package = elements("META-INF/container.xml", "rootfile")[0]["full-path"]
    folder = posixpath.dirname(package)
    files = {
        item["id"]: posixpath.normpath(posixpath.join(folder, unquote(item["href"])))
        for item in elements(package, "item")
    }
    chapters = [files[item["idref"]] for item in elements(package, "itemref")]
    locks = elements(EPUB_LOCKS, "CipherReference") if EPUB_LOCKS in book.namelist() else []
    if any(unquote(item["URI"]) in chapters for item in locks):  # and not only its fonts
        raise Unreadable(LOCKED)
    texts = (plain_text(_as_html(book.read(file).decode()), "nav") for file in chapters)
    return "\n\n".join(filter(None, texts))


def _as_html(xhtml: str) -> str:
    """Close `<title/>` and its like, which in HTML would take the rest of the page as theirs."""
    return re.sub(r"<(title|script|style)\b[^<>]*/>", "", xhtml)


def _archive(content: bytes) -> ZipFile:
    if not content.startswith(b"PK") and OFFICE_LOCK in content:
        raise Unreadable(LOCKED)
    archive = ZipFile(io.BytesIO(content))
    if sum(item.file_size for item in archive.infolist()) > allowed_bytes(len(content)):
        raise Unreadable("documents that expand more than real ones do skipped")
    return archive
