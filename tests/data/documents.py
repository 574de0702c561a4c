"""Small documents, written as their programs lay them out."""

import gzip
import io
from zipfile import ZIP_DEFLATED, ZipFile

from matplotlib import rc_context
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from pptx import Presentation

SCAN = object()  # a page that is only a picture
WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"


def zipped(files):
    with ZipFile(content := io.BytesIO(), "w", ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def pdf(*pages):
    with rc_context({"pdf.fonttype": 42}), PdfPages(content := io.BytesIO()) as file:
        for page in pages:
            figure = Figure((8, 11))
            if page is SCAN:
                figure.figimage([[0, 1], [1, 0]])
            else:
                figure.text(0.1, 0.9, page, va="top")
            file.savefig(figure)
    return content.getvalue()


def locked(content):
    lock = b"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <%s> /U <%s> >>" % (2 * (b"ab" * 32,))
    return content.replace(b"trailer\n<<", b"trailer\n<< /ID [<00> <00>] " + lock)


def paragraph(text):
    return f'<w:p><w:r><w:t xml:space="preserve">{text}</w:t></w:r></w:p>'


def docx(body, footnote=""):
    note = f'<w:footnote w:id="1">{paragraph(footnote)}</w:footnote>'
    body = f"<w:body>{body}</w:body>"
    return zipped(
        {
            "word/document.xml": f'<w:document xmlns:w="{WORD}">{body}</w:document>',
            "word/footnotes.xml": f'<w:footnotes xmlns:w="{WORD}">{note}</w:footnotes>',
        }
    )


def pptx(title, body, grouped, cells, notes):
    deck = Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[1])
    table = slide.shapes.add_table(1, len(cells), 0, 6_000_000, 900_000, 100_000).table
    for cell, text in zip(table.rows[0].cells, cells, strict=True):
        cell.text = text
    slide.shapes.add_group_shape().shapes.add_textbox(0, 5_000_000, 9, 9).text = grouped
    slide.shapes.title.text, slide.placeholders[1].text = title, body
    slide.notes_slide.notes_text_frame.text = notes
    deck.save(content := io.BytesIO())
    return content.getvalue()


def epub(*chapters, **others):
    """The chapters' names sort against their reading order."""
    names = [f"part {9 - n}.xhtml" for n in range(len(chapters))]
    items = "".join(f'<item id="{n}" href="{x.replace(" ", "%20")}"/>' for n, x in enumerate(names))
    spine = "".join(f'<itemref idref="{n}"/>' for n in range(len(names)))
    page = '<?xml version="1.0"?><html><head><title/></head><body>{}</body></html>'
    return zipped(
        {
            "META-INF/container.xml": '<c xmlns="urn:c"><rootfile full-path="OPS/a.opf"/></c>',
            "OPS/a.opf": f'<package xmlns="urn:p">{items}<spine>{spine}</spine></package>',
            **{f"OPS/{x}": page.format(text) for x, text in zip(names, chapters, strict=True)},
            **{f"META-INF/{name}.xml": text for name, text in others.items()},
        }
    )


def web_page(content):
    return f"""<!DOCTYPE html><html><head><meta charset="utf-8"><title>Acme</title>
<style>p {{ color: red }}</style><script>track("visit")</script></head><body>
<div><a href="/">Home</a> | <a href="/shop">Shop</a> | <a href="/jobs">Jobs</a></div>
<nav>Browse <a href="/a">everything</a></nav><div id="cookieBanner">We use cookies.</div>
<div class="breadcrumbs">You are here: <a href="/">Acme</a> / <a href="/hr">HR</a> / Leave</div>
<div class="has-menu">{content}</div><footer>All rights reserved.</footer></body></html>"""


def record(kind, content, content_type):
    head = f"WARC/1.0\r\nWARC-Type: {kind}\r\nContent-Type: {content_type}\r\n"
    return f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content + b"\r\n\r\n"


def response(body, content_type="text/html", status="200 OK", more=""):
    head = f"HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\n{more}\r\n"
    return record("response", head.encode() + body, "application/http; msgtype=response")


def crawl(*records):
    """As Common Crawl does, compress each record on its own."""
    about = record("warcinfo", b"isPartOf: a crawl\r\n", "application/warc-fields")
    return b"".join(map(gzip.compress, (about, *records)))
