"""Documents, pages and crawls give their text, and those that cannot are named with the reason."""

import gzip
import json
import os
import random
from functools import partial

import pytest

from lmkiln.data.config import DataConfig
from lmkiln.data.corpus.local import find_files
from lmkiln.data.corpus.splits import read_manifest
from lmkiln.data.corpus.tally import Tally
from lmkiln.data.download import download
from lmkiln.data.formats import extraction
from lmkiln.data.formats.documents import read_files
from lmkiln.data.formats.extraction import Extraction
from lmkiln.errors import LmkilnError
from tests.data.corpus.test_files import SAVES, as_parquet
from tests.data.documents import (
    SCAN,
    crawl,
    docx,
    epub,
    locked,
    paragraph,
    pdf,
    pptx,
    record,
    response,
    web_page,
    zipped,
)
from tests.helpers import corpus_documents

LEAVE = "Everyone at Müller gets 25 days of leave."
PAGE = web_page(f"<p>{LEAVE}</p>")


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def read(folder, files, how=None, **keys):
    found = find_files(".", write(folder, files), tally := Tally())
    return list(read_files(found, DataConfig(**keys), tally, how)), tally


def named(tally):
    return {name: what for what, item in tally.items.items() for name in item.names}


def test_every_format_gives_its_text_whatever_its_name(tmp_path):
    files = {
        "a.PDF": pdf(LEAVE),
        "b.pdf.gz": gzip.compress(pdf(LEAVE)),
        "download": pdf(LEAVE),
        "c.docx": docx(paragraph(LEAVE)),
        "d.epub": epub(f"<p>{LEAVE}</p>"),
        "e.htm": PAGE,
        "page.php?id=3": PAGE,
        **{f"{name}.html": save(PAGE) for name, save in SAVES.items()},
    }
    texts, tally = read(tmp_path, files)
    assert texts == [LEAVE] * len(files) and not tally.items


def test_a_pdf_has_whole_paragraphs_and_no_running_heads(tmp_path):
    wrapped = "A paragraph that is long enough to be wrapped goes\non in the next line, about {}."
    bodies = [f"On {x}\n{wrapped.format(x)}\nSo much for {x}." for x in ("ab", "cd", "ef", "gh")]
    pages = [f"Acme handbook\n{x}\nPage {n} of 40" for n, x in enumerate(bodies, start=7)]
    texts, _ = read(tmp_path, {"a.pdf": pdf(*pages)})
    assert texts == ["\n".join(bodies).replace("goes\non", "goes on")]


def test_word_slides_and_books_keep_all_their_text_in_order(tmp_path):
    changed = """<w:p><w:ins><w:r><w:t>New.</w:t></w:r></w:ins>
        <w:del><w:r><w:delText>Old.</w:delText></w:r></w:del>
        <w:r><w:footnoteReference w:id="1"/></w:r></w:p>"""
    cells = "".join(f"<w:tc>{paragraph(x)}</w:tc>" for x in ("Grade", "a &lt;b&gt;"))
    control = f"<w:sdt><w:sdtContent>{paragraph('Field')}</w:sdtContent></w:sdt>"
    files = {
        "a.docx": docx(f"{changed}<w:tbl><w:tr>{cells}</w:tr></w:tbl>{control}", "A note"),
        "b.pptx": pptx("Title", "Body\vline", "Grouped", ["A", "B"], "Notes"),
        "c.epub": epub("<nav>Contents</nav><h1>One</h1>", "<p>Two</p>"),
    }
    word, slides, book = read(tmp_path, files)[0]
    assert word.split() == ["New.", "Grade", "a", "<b>", "Field", "1.", "A", "note"]
    assert slides == "Title\nBody\nline\nGrouped\nA\tB\nNotes"
    assert book == "One\n\nTwo"


def test_a_page_keeps_what_only_resembles_a_menu(tmp_path):
    content = """<header><h1>Lun&shy;ch</h1></header><ul class="menu"><li>Soup<li>Fish</ul>
        <aside class="sidebar">Ask about <a href="/nuts">nuts</a>.</aside><pre>a\n  b</pre>"""
    (text,), _ = read(tmp_path, {"a.html": web_page(content)})
    assert text.split() == ["Lunch", "•", "Soup", "•", "Fish", "Ask", "about", "nuts.", "a", "b"]
    assert "a\n  b" in text


def test_a_site_loses_its_scripts_and_a_folder_of_code_keeps_its_pages_whole(tmp_path):
    saved = {f"a_files/{n}.js.download": "var x;" for n in range(9)}
    site = {"a.html": PAGE, "b.html": PAGE, "app.js": "var y;", "a.css": "p {}", "b.css": "b {}"}
    assert read(tmp_path / "site", site | saved)[0] == [LEAVE, LEAVE]
    code = {"a.html": PAGE, "a.py": "x = 1", "b.js": "var y;"}
    assert read(tmp_path / "code", code)[0] == list(code.values())


def test_each_file_that_gives_no_text_is_named_and_the_rest_are_read(tmp_path):
    drm = '<e xmlns="urn:e"><CipherReference URI="OPS/part%209.xhtml"/></e>'
    bad = {
        "scan 1.pdf": (pdf(SCAN), "scanned"),
        "scan 2.pdf": (pdf(SCAN, "2"), "scanned"),
        "locked.pdf": (locked(pdf(LEAVE)), "locked"),
        "locked.docx": (b"\xd0\xcf\x11\xe0" + "EncryptedPackage".encode("utf-16-le"), "locked"),
        "locked.epub": (epub("<p>x</p>", encryption=drm), "DRM"),
        "cut.pdf": (pdf(LEAVE)[:400], "damaged"),
        "cut.docx": (docx(paragraph(LEAVE))[:200], "damaged"),
        "empty.pptx": (b"", "damaged"),
        "bomb.docx": (zipped({"word/document.xml": " " * 2**27}), "expand"),
        "menu.html": (web_page(""), "no text"),
        "old.doc": (b"\xd0\xcf\x11\xe0\0", "save them as .docx"),
    }
    good = {"part scan.pdf": pdf(LEAVE, SCAN), "z.html": PAGE}
    texts, tally = read(tmp_path, {name: content for name, (content, _) in bad.items()} | good)
    assert texts == [LEAVE, LEAVE]
    reasons = named(tally)
    assert "only pictures" in reasons.pop("part scan.pdf") and reasons.keys() == bad.keys()
    assert [name for name, (_, reason) in bad.items() if reason not in reasons[name]] == []


def test_the_stage_names_them_and_says_why_a_source_has_no_text(tmp_path, capsys):
    write(tmp_path / "in", {"a.pdf": pdf(SCAN), "b.pdf": pdf(SCAN)})
    with pytest.raises(LmkilnError, match=r"holds no text.*scanned PDFs.*OCR"):
        download(DataConfig(source="in"), tmp_path / "text", tmp_path, tmp_path / "downloads")
    assert "a.pdf, b.pdf" in capsys.readouterr().out


@pytest.mark.parametrize("sampling", ["head", "spread"])
def test_validation_is_a_share_of_the_text_and_not_of_the_files(sampling, tmp_path):
    padding = f"<script>{'x' * 10**5}</script>"
    write(tmp_path / "in", {f"{n}.html": f"{padding}<p>{n} {LEAVE}" for n in range(50)})
    config = DataConfig(source="in", sampling=sampling)
    download(config, out := tmp_path / "text", tmp_path, tmp_path / "downloads", workers=2)
    assert 4 <= read_manifest(out)["val"]["documents"] <= 6
    assert len(corpus_documents(out, "train")) + read_manifest(out)["val"]["documents"] == 50


def test_crawls_give_their_pages_without_headers(tmp_path):
    page = f"<nav><a href=/>Home</a></nav><script>x()</script><p>{LEAVE}</p>"
    warc = crawl(
        record("request", b"GET / HTTP/1.1\r\n\r\n", "application/http; msgtype=request"),
        response(page.encode()),
        response(page.encode("cp1252"), "text/html; charset=windows-1252"),
        response(gzip.compress(page.encode()), more="Content-Encoding: gzip\r\n"),
        response(b"not gzip", more="Content-Encoding: gzip\r\n"),
        response(b"<p>Not found</p>", status="404 Not Found"),
        response(b"\x89PNG", "image/png"),
        response(LEAVE.encode(), "text/plain"),
        response(page.encode(), "text/html; charset=misspelt"),
        response(page.encode("cp1252")),
        response(
            (korean := "오늘은 날씨가 아주 좋습니다. 공원에 산책하러 갑시다.").encode("euc_kr")
        ),
    )
    wet = crawl(*[record("conversion", f"{LEAVE}\n".encode(), "text/plain")] * 3)
    files = {"a.warc.gz": warc, "b.warc.wet.gz": wet, "c": gzip.decompress(wet)}
    texts, tally = read(tmp_path, files)
    assert texts == [*[LEAVE] * 6, korean, *[LEAVE] * 6]
    assert [x.first for x in tally.items.values()] == [f"a.warc.gz, record {n}" for n in (6, 7, 8)]


@pytest.mark.parametrize("name", ["a.warc.gz", "a.warc", "a.wet.gz", "a.wet"])
def test_a_crawl_that_is_cut_anywhere_gives_whole_texts_and_is_named(name, tmp_path):
    whole = [random.Random(n).randbytes(300).hex() for n in range(3)]
    make = partial(record, "conversion", content_type="text/plain") if "wet" in name else response
    pack = bytes if name.endswith(".gz") else gzip.decompress
    content, last = (pack(crawl(*(make(x.encode()) for x in whole[:n]))) for n in (3, 2))
    for end in range(len(last) + 100, len(content) - 30, 37):
        texts, tally = read(tmp_path, {name: content[:end]})
        assert texts == whole[:2] and "cut short" in named(tally)[name], end


@pytest.mark.parametrize("how", ["plain", "mark", "utf-16", "windows", "blank lines", "bz2"])
def test_wikiextractor_files_give_only_their_articles(how, tmp_path):
    save, end = SAVES[how], ".bz2" * (how == "bz2")
    lines = "".join(json.dumps({"id": n, "url": "u", "text": LEAVE}) + "\n" for n in range(2))
    tagged = f'<doc id="1" url="u" title="T">\n{LEAVE}\n\n</doc>\n' * 2
    files = {
        f"AA/wiki_00{end}": save(lines),
        f"AA/wiki_01{end}": save(tagged),
        "wiki.txt": save(lines),
    }
    assert read(tmp_path, files)[0] == [LEAVE] * 6


def test_other_markup_is_never_prose_in_silence(tmp_path):
    files = {
        "a.xml": "<a>b</a>",
        "b": '{"id": 1}\n{"id": 2}\n',
        "c.txt": r"{\rtf1 x}",
        "d.eml": "To: x",
        "d.md": '{"text": "Front matter"}\nThen prose.',
    }
    assert named(read(tmp_path, files | {"e.txt": LEAVE})[1]).keys() == files.keys()


TICKETS = [
    {"Subject": "Printer", "id": 1, "body": "It jams. "},
    {"Subject": "", "id": 2, "body": "Hi"},
]


@pytest.mark.parametrize(
    "file",
    [
        {"a.csv": "Tickets\nbody;id;Subject\nIt jams. ;1;Printer\nHi;2;\n"},
        {"a.json": json.dumps(TICKETS)},
        {"a": '{"subject": "Printer", "body": "It jams."}\n{"body": "Hi"}\n'},
        {"a.parquet": as_parquet(**{key: [x[key] for x in TICKETS] for key in TICKETS[0]})},
    ],
    ids=lambda file: next(iter(file)),
)
def test_several_columns_are_joined_in_the_order_named(file, tmp_path):
    assert read(tmp_path, file, text_column=["subject", "body"])[0] == ["Printer\n\nIt jams.", "Hi"]
    with pytest.raises(LmkilnError, match="no column is named bodi"):
        read(tmp_path, file, text_column=["subject", "bodi"])


def test_only_new_content_is_extracted_and_the_result_is_the_same(tmp_path, monkeypatch):
    files = {"a.pdf": pdf(LEAVE), "b.pdf": pdf(SCAN), "c.warc.gz": crawl(response(PAGE.encode()))}
    how, done, jobs = Extraction(tmp_path / "kept"), [], extraction._jobs
    monkeypatch.setattr(extraction, "_jobs", lambda *x: done.append(x[1]) or jobs(*x))
    assert read(tmp_path / "in", files, how) == read(tmp_path / "in", {}, how)
    assert done == list(files)
    (tmp_path / "in/b.pdf").rename(tmp_path / "in/e.pdf")
    texts, tally = read(tmp_path / "in", {"a.pdf": pdf("Edited"), "d.html": "New"}, how)
    assert done[3:] == ["a.pdf", "d.html"] and list(named(tally)) == ["e.pdf"]
    assert (texts[0], texts[2]) == ("Edited", "New")
    for n, kept in enumerate(how.folder.iterdir()):  # as after a power cut
        kept.write_bytes(kept.read_bytes()[: n % 2 * 20])
    assert read(tmp_path / "in", {}, how) == (texts, tally)


def test_workers_keep_the_order_and_outlive_a_file_that_kills_one(tmp_path, monkeypatch):
    pages = [f"<p>Page {n}</p>" for n in range(40)]
    files = {f"{n:02}.html": x for n, x in enumerate(pages)}
    files["all.warc.gz"] = crawl(*(response(x.encode()) for x in pages))
    jobs = extraction._jobs
    monkeypatch.setattr(extraction, "JOB_BYTES", 50)
    monkeypatch.setattr(
        extraction, "_jobs", lambda *x: [partial(os._exit, 1)] if x[1] == "07.html" else jobs(*x)
    )
    texts, tally = read(tmp_path / "in", files, how := Extraction(tmp_path / "kept", workers=2))
    assert texts == [f"Page {n}" for n in (*range(7), *range(8, 40), *range(40))]
    assert named(tally) == {"07.html": extraction.CRASHED}
    assert len(list(how.folder.iterdir())) == len(files) - 1
