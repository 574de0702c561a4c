"""Files as people save them give the same documents as clean ones, or an error that says where."""

import bz2
import gzip
import io
import json
import lzma
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmkiln.data.config import DataConfig
from lmkiln.data.corpus.layout import split_roles
from lmkiln.data.corpus.local import find_files
from lmkiln.data.corpus.splits import read_manifest, split_validation
from lmkiln.data.corpus.tally import Tally
from lmkiln.data.download import download
from lmkiln.data.formats import streams
from lmkiln.data.formats.documents import read_file
from lmkiln.errors import LmkilnError
from tests.helpers import corpus_documents

DOCS = ['Café, "déjà" vu;\nsecond line', "It costs 5 € <|endoftext|> here"]
TXT = "\n<|endoftext|>\n".join(DOCS) + "\n"
JSONL = "".join(json.dumps({"id": 1, "text": doc}, ensure_ascii=False) + "\n" for doc in DOCS)
CELLS = ['"' + doc.replace('"', '""') + '"' for doc in DOCS]
CSV = f"id,text\n1,{CELLS[0]}\n2,{CELLS[1]}\n"


def as_parquet(**columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file)
    return file.getvalue()


def read(tmp_path, name, content, tally=None, **keys):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_file(tmp_path / name, name, DataConfig(**keys), tally or Tally()))


SAVES = {
    "plain": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "blank lines": lambda text: f"\n\n{text}\n\n".encode(),
    "gzip in two members": lambda text: (
        gzip.compress(text[:9].encode()) + gzip.compress(text[9:].encode())
    ),
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
    "lz4": lambda text: pa.compress(text.encode(), "lz4", asbytes=True),
    "xz": lambda text: lzma.compress(text.encode()),
    "bz2": lambda text: bz2.compress(text.encode("utf-16")),
}
FORMATS = {
    "a.TXT": TXT,
    "a.jsonl": JSONL,
    "a.json": JSONL,
    "b.json": json.dumps(DOCS, indent=1),
    "b.jsonl": json.dumps(DOCS, indent=1),
    "a.csv.gz": CSV,
}


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_every_text_format_however_it_was_saved(save, tmp_path):
    for name, text in FORMATS.items():
        assert read(tmp_path, name, save(text)) == DOCS, name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", f"My export\n\nID;Text\n1;{CELLS[0]}\n;\n\n2;{CELLS[1]}\n3;\n"),
        ("a.csv", f"sep=|\ncontent|n\n{CELLS[0]}|1\n{CELLS[1]}|2\n"),
        ("a.csv", f'Text\n"id", "text"\n1, {CELLS[0]}\n2, {CELLS[1]}'),
        ("a.csv", f"text\n{CELLS[0]}\n{CELLS[1]}"),
        ("a.tsv", f"id\tbody\n1\t{CELLS[0]}\n2\t{DOCS[1]}\n"),
        ("a.json", json.dumps({"name": "x", "rows": [{"Content": doc} for doc in DOCS]})),
        ("a.jsonl", '{"id": 0}\n{"text": null}\n{"text": NaN}\n' + JSONL + '{"id": 9}\n'),
        ("a.jsonl", "".join(json.dumps({"poem": doc}) + "\n" for doc in DOCS)),
        ("a.parquet", as_parquet(id=[1, 2, 3], Text=[DOCS[0], None, DOCS[1]])),
        ("a.csv", f"id,text,more\n1,{CELLS[0]}\nid,text,more\n2,{CELLS[1]},,,\n"),
    ],
    ids=range(10),
)
def test_tables_as_programs_write_them(name, content, tmp_path):
    assert read(tmp_path, name, content) == DOCS


@pytest.mark.parametrize(
    ("encoding", "named", "text"),
    [
        ("cp1250", "Windows-1250", "Příliš žluťoučký kůň úpěl ďábelské ódy, a šel domů spát."),
        ("cp1251", "Windows-1251", "Сегодня хорошая погода, и мы идём гулять в парк."),
        (
            "cp1252",
            "Windows-1252",
            "Le café où nous sommes allés était très agréable — et pas cher.",
        ),
        ("cp1254", "Windows-1254", "Bugün hava çok güzel, ağaçların altında yürüyüşe çıkıyoruz."),  # noqa: RUF001
        ("gbk", "GB18030", "今天天气很好我们一起去公园散步然后回家吃饭。"),
    ],
)
def test_another_encoding_is_detected_and_named(encoding, named, text, tmp_path):
    text, tally = f"{text}\n" * 9 + text, Tally()
    assert read(tmp_path, "a.txt", text.encode(encoding), tally) == [text]
    assert list(tally.items) == [f"files read as {named}"]


@pytest.mark.parametrize("word", ["café", "£5", "½", "“so”", "Señor"])
@pytest.mark.parametrize("lines", [1, 2**16])
def test_one_late_character_of_windows_1252_is_read_as_it_always_was(word, lines, tmp_path):
    text = "The state of our Union is strong.\n" * lines + f"It is {word} that we want."
    assert read(tmp_path, "a.txt", text.encode("cp1252")) == [text]


LANGUAGES = {
    "cp1250": "Příliš žluťoučký kůň úpěl ďábelské ódy, a šel domů spát.",
    "cp1251": "Сегодня хорошая погода, и мы идём гулять в парк.",
    "cp1252": "The state of our Union is strong, and it is a café that we want.",
    "gbk": "今天天气很好我们一起去公园散步然后回家吃饭。",
}


@pytest.mark.parametrize(("encoding", "line"), LANGUAGES.items(), ids=LANGUAGES)
def test_a_named_code_page_leaves_utf_8_as_it_is(encoding, line, tmp_path):
    text = f"{line}\n" * 9 + line
    for content in (text.encode(encoding), text.encode()):
        assert read(tmp_path, "a.txt", content, encoding=encoding) == [text]


@pytest.mark.parametrize("line", LANGUAGES.values(), ids=LANGUAGES)
@pytest.mark.parametrize("name", ["a.txt", "a.rst"])
def test_a_stray_byte_is_refused_by_its_line(line, name, tmp_path):
    half = f"{line}\n".encode() * 20
    with pytest.raises(LmkilnError, match=f"{name}, line 21: it is not utf-8"):
        read(tmp_path, name, half + b"\x92" + half)


def test_a_stray_byte_long_before_the_first_letter_of_utf_8_is_refused(tmp_path):
    with pytest.raises(LmkilnError, match="line 1: it is not utf-8"):
        read(tmp_path, "a.txt", b"It\x92s\n" + b"Plain text.\n" * 10**5 + "Привет".encode())


def test_an_encoding_that_names_itself_is_read(tmp_path):
    text = "今日は天気がいいので、公園を散歩します。"
    assert read(tmp_path, "a.txt", text.encode("iso-2022-jp")) == [text]


@pytest.mark.parametrize("name", FORMATS)
def test_any_number_of_blank_lines_may_come_first(name, tmp_path):
    lines = 10**6 if name == "b.json" else 10**5  # in quadratic time, these would take minutes
    assert read(tmp_path, name, "\n" * lines + FORMATS[name]) == DOCS


def test_keys_settle_what_a_file_leaves_open(tmp_path):
    assert read(tmp_path, "a.txt", "Привет мир".encode("cp1251"), encoding="cp1251") == [
        "Привет мир"
    ]
    nested = '{"text": "no", "page": {"body": "yes"}}'
    assert read(tmp_path, "a.jsonl", nested, text_column="page.body") == ["yes"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "é\nfine\n".encode() + "é".encode("cp1252"), "a.txt, line 3: it is not utf-8"),
        ("a.txt", "é\n".encode() * 2**19 + b"\xe9 x", "line 524289: it is not utf-8"),
        ("a.txt", b"\x89PNG\0\0\0\0\0\0", "line 1: it is not utf-8"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": ["b"]}', "line 2: the text is"),
        ("a.jsonl", '{"title": "a", "poem": "b"}', "one of: 'title', 'poem'"),
        ("a.json", "[" * 200 + "]" * 200, "at most 100 levels"),
        ("a.json", "[" * 10**6, "at most 100 levels"),
        ("a.csv", "id,text\n1,fine\n2,one, two\n", "a.csv, line 3: 3 cells"),
        ("a.csv", "id,text\n1,broken\nline\n", "a.csv, line 3: 1 cells"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', "a.csv, line 2"),
        ("a.csv", "text,text\na,b\n", "two columns"),
        ("a.csv", "\n" * 99 + "id,text\n1,one, two\n", "a.csv, line 101: 3 cells"),
        ("a.csv", "a;b\n1;2\n", "one of: 'a', 'b'"),
        ("a.txt.gz", gzip.compress(TXT.encode())[:-12], "damaged or cut short"),
        ("a.txt.gz", gzip.compress(b"a\n" * 2**19) * 1000, "expands to more than 200 times"),
        ("a.parquet", b"PAR1", "Cannot read a.parquet"),
        ("a.arrow", b"not arrow", "Cannot read a.arrow"),
        ("a.txt.zst", pa.compress(TXT.encode(), "zstd", asbytes=True)[:-9], "cut short"),
        ("a.txt.xz", lzma.compress(TXT.encode())[:-20], "cut short"),
        ("a.tsv", 'id\ttext\n1\t"a ""b"""\n2\t"c," said d\n', "ambiguous.*data.quoted"),
    ],
    ids=range(21),
)
def test_what_is_ambiguous_or_broken_is_refused_with_its_place(name, content, message, tmp_path):
    with pytest.raises(LmkilnError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize("name", ["a.txt", "a.json", "a.jsonl", "a.csv", "a.tsv"])
def test_a_blank_file_has_no_documents(name, tmp_path):
    assert read(tmp_path, name, "") == read(tmp_path, name, "\n \n") == []


def test_a_document_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "DOCUMENT_LIMIT", 100)
    for text in ("a" * 101, "a\n" * 51):
        with pytest.raises(LmkilnError, match="at most 100 characters"):
            read(tmp_path, "a.txt", text)


def test_a_folder_is_read_in_order_and_all_that_is_left_out_is_counted(tmp_path, capsys):
    files = {
        "a.md": "held out",
        "b/c.jsonl": '{"text": "bad \\ud800 half"}\n{"text": ""}\n{"text": "held out"}',
        "b/d.txt": "last",
        "b/picture.png": "12\x0045",
        ".hidden/e.txt": "unseen",
    }
    for name, text in files.items():
        (tmp_path / "my données" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "my données" / name).write_text(text)
    (tmp_path / "my données/b/loop").symlink_to(tmp_path / "my données")
    download(
        DataConfig(source="my données", val_tokens=2, sampling="head"), tmp_path / "text", tmp_path
    )
    assert corpus_documents(tmp_path / "text", "val") == ["held out"]
    assert corpus_documents(tmp_path / "text", "train") == ["bad \ufffd half", "last"]
    notes = read_manifest(tmp_path / "text")["notes"]
    assert {what: (note["count"], note["bytes"]) for what, note in notes.items()} == {
        "hidden files and folders skipped": (1, 0),
        "binary files skipped": (1, 5),
        "lone surrogates replaced": (1, 0),
        "documents without text skipped": (1, 0),
        "copies of validation documents skipped": (1, 8),
    }
    assert "b/c.jsonl, line 2" in capsys.readouterr().out
    assert list(find_files("my données/*/*.txt", tmp_path)) == ["b/d.txt"]
    assert find_files("my données/*.csv", tmp_path) is None


@pytest.mark.parametrize(
    "texts",
    [
        ['"Come in," said the miller.', "plain", "last"],
        ['"Come in, said one', "row between", 'and went out."', "last"],
        ['"Never closed', "plain"],
        ['"All of it."', 'He said "no" twice.'],
    ],
)
def test_a_tsv_that_does_not_quote_keeps_every_row_and_mark(texts, tmp_path):
    table, tally = "id\ttext\n" + "".join(f"{n}\t{t}\n" for n, t in enumerate(texts)), Tally()
    assert read(tmp_path, "a.tsv", table, tally) == texts
    assert "unquoted" in next(iter(tally.items))


def test_a_tsv_from_a_spreadsheet_loses_its_quotes_and_a_key_overrules(tmp_path):
    texts = ['"Come in," said the miller.', "two\nlines", "a\ttab", 'ends in "this"']
    cells = ['"' + text.replace('"', '""') + '"' for text in texts]
    for header, row in (("id\ttext", "1\t{}"), ("text\tid", "{}\t1"), ("text", "{}")):
        assert read(tmp_path, "a.tsv", "\n".join([header, *map(row.format, cells)])) == texts
    assert read(tmp_path, "a.tsv", 'text\n"Hello."', tally := Tally()) == ["Hello."]
    assert "data.quoted=false" in next(iter(tally.items))
    assert read(tmp_path, "a.tsv", 'text\n"Hello."', quoted=False) == ['"Hello."']


@pytest.mark.parametrize("layout", ["{}<|endoftext|>\n", "<|endoftext|>{}\n", "{} <|endoftext|> "])
def test_a_marker_at_either_end_of_a_line_separates_documents(layout, tmp_path):
    found = read(tmp_path, "a.txt", "".join(map(layout.format, ["one", "two", "three"])))
    assert list(map(str.strip, found)) == ["one", "two", "three"]


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def prepared(tmp_path, source, **keys):
    config = DataConfig(source=source, sampling="head", **{"val_tokens": 4} | keys)
    download(config, tmp_path / "text", tmp_path)
    return [corpus_documents(tmp_path / "text", split) for split in ("train", "val")]


@pytest.mark.parametrize(
    ("pattern", "packed"),
    [
        ("{}.jsonl", None),
        ("{}.jsonl", "zip"),
        ("data/{}-00000-of-00001.jsonl", None),
        ("{}/part.jsonl", "gztar"),
        ("wiki.{}.jsonl", None),
        ("My_{}.JSONL", "zip"),
    ],
)
def test_splits_are_kept_apart(pattern, packed, tmp_path):
    files = {
        pattern.format(split): "".join(f'"{split} {n:04}"\n' for n in range(5))
        for split in ("train", "valid", "test")
    }
    write_files(tmp_path / "set", files | {"README.md": "A card"})
    source = shutil.make_archive(tmp_path / "set", packed, tmp_path / "set") if packed else "set"
    train, val = prepared(tmp_path, source, val_tokens=100)
    assert [train, val] == [[f"{split} {n:04}" for n in range(5)] for split in ("train", "valid")]
    notes = read_manifest(tmp_path / "text")["notes"]
    assert notes["files of the test split left out"]["count"] == 1


@pytest.mark.parametrize(
    "names",
    [
        ["test.jsonl"],
        ["blood test.txt", "dog training.txt", "dev diary.txt"],
        ["train.py", "test.py", "tests/test_model.py"],
        ["training notes.txt", "test results.txt", "a.txt", "b.txt", "c.txt"],
    ],
)
def test_a_word_in_a_name_makes_no_split(names):
    assert set(split_roles(dict.fromkeys(names, 1)).values()) == {"train"}


def test_a_folder_of_code_gives_each_text_file_whole(tmp_path):
    texts = {
        "src/a.py": '\nMARKER = """\n<|endoftext|>\n"""\n',
        "src/b.c": "int main;\n",
        "src/test_a.py": "assert a\n",
        "Makefile": "all:\n\ttrue\n",
        "package.json": '{"name": "x", "version": 1}',
    }
    binary = {"a.pyc": b"\0\1", "w.bin": b"\1\0" * 9, "a.png": b"\x89PNG\r\n\x1a\n\0"}
    write_files(tmp_path / "code", texts | binary | {".git/config": "x", "old.zip": b"PK"})
    train, val = prepared(tmp_path, "code")
    assert sorted(train + val) == sorted(texts.values())
    notes = read_manifest(tmp_path / "text")["notes"]
    assert notes["binary files skipped"]["count"] == 3
    assert notes["hidden files and folders skipped"]["first"] == ".git"


def test_what_datasets_and_pandas_save_is_read(tmp_path):
    import datasets

    sets = {
        split: [f"{split} {n}" for n in range(300)] for split in ("train", "validation", "test")
    }
    saved = {
        split: datasets.Dataset.from_dict({"n": range(300), "Text": x}) for split, x in sets.items()
    }
    datasets.DatasetDict(saved).save_to_disk(tmp_path / "all [1]")
    assert prepared(tmp_path, "all [1]", val_tokens=9999) == [sets["train"], sets["validation"]]
    saved["test"].to_pandas().to_feather(tmp_path / "a.feather")
    for source in ("all [1]/test", "a.feather"):
        train, val = prepared(tmp_path, source)
        assert sorted(val + train) == sorted(sets["test"])


def test_the_users_validation_text_is_used_whole_and_never_trained_on(tmp_path):
    write_files(tmp_path, {"t/a.txt": "first", "t/b.txt": "second", "t/held.txt": "held " * 50})
    train, val = prepared(tmp_path, "t", val_source="t/held.txt")
    assert (train, val) == (["first", "second"], [("held " * 50).strip()])


def test_validation_is_whole_documents_unless_there_are_too_few():
    large, small = "word " * 100, [f"page {n:05}" for n in range(5)]
    assert split_validation(iter([large, *small]), 30) == (small[:3], [large])
    assert split_validation(iter([large]), 32) == (["word " * 6], ["word " * 94])


def test_one_big_document_and_stories_between_markers(real_data, tmp_path):
    config = DataConfig(source="tinyshakespeare.txt", val_tokens=20_000, sampling="head")
    download(config, tmp_path / "text", real_data)
    (val,), (train,) = (corpus_documents(tmp_path / "text", split) for split in ("val", "train"))
    assert val + train == (real_data / "tinyshakespeare.txt").read_text().rstrip()
    assert 79_900 < len(val) <= 80_000 and val.endswith("\n")
    for name, documents in (("tinystories_train_head.txt", 2316), ("fineweb_rows_10.parquet", 10)):
        assert len(list(read_file(real_data / name, name, DataConfig(), Tally()))) == documents
