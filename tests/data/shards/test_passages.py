"""No passage of the validation text reaches the training shards, and nothing else is lost."""

import random
import textwrap

import numpy as np
import pytest

from lmkiln.data.clean import clean
from lmkiln.data.config import DataConfig
from lmkiln.data.download import download
from lmkiln.data.shards import passages
from lmkiln.data.shards.encoding import tokenize
from lmkiln.data.shards.format import open_streams, read_cuts
from lmkiln.data.shards.passages import Passages
from lmkiln.errors import LmkilnError
from tests.helpers import write_lines


def prose(seed, words=300, letters="abcdefghij"):
    draw = random.Random(seed)
    return " ".join("".join(draw.choices(letters, k=5)) for _ in range(words))


def kept(val, train):
    return [x.strip() for group in Passages(val).without([train], []) for x in group]


def squeezed(text):
    return "".join(text.split())


def windows(documents, length=200):
    texts = map(squeezed, documents)
    return {text[n : n + length] for text in texts for n in range(len(text) - length + 1)}


@pytest.fixture
def prepared(tmp_path, tokenizer):
    def run(limit=None, **keys):
        config, text, edits = DataConfig(**keys), tmp_path / "text", tmp_path / "edits"
        download(config, text, tmp_path)
        clean(config, text, edits)
        found = {"val": [], "train": []}
        for split, documents in found.items():
            tokenize(text, split, tokenizer, tmp_path / split, limit and limit[split], edits)
            for stream in open_streams(tmp_path / split, tokenizer.hash).values():
                ids = stream.read(0, len(stream))
                parts = np.split(ids, np.flatnonzero(ids == tokenizer.end_of_text))[1:]
                documents += [tokenizer.decode(part[1:].tolist()) for part in parts]
        return found["val"], found["train"]

    return run


@pytest.mark.parametrize("batch", [3, 2**15])
def test_forty_words_are_cut_wherever_they_stand_and_thirty_nine_are_not(batch, monkeypatch):
    monkeypatch.setattr(passages, "BATCH", batch)
    words = (val := prose(0)).split()
    for n in range(1, 40):
        short, long = ("<" * n + " ".join(words[n : n + k]) + ">" for k in (39, 40))
        assert kept([val], [short, long, "last"]) == [short, "<" * n, ">", "last"]


@pytest.mark.parametrize("letters", ["abcdefghij", "абвгдежзий", "日本語今天气很好公园"])
@pytest.mark.parametrize("space", ["\r\n", "  \t", "\xa0", "\u3000", ""])
def test_white_space_makes_no_difference_and_no_character_is_split(letters, space):
    val, (one, other) = prose(0, letters=letters[2:]), letters[:2]
    train = f"é\xa0{one}{val.replace(' ', space)}{one}\u2003é"
    assert kept([other + val + other], [train]) == [f"é\xa0{one}", f"{one}\u2003é"]


def test_a_short_validation_document_is_cut_only_whole():
    sentence, more = prose(1, 13), prose(2, 20)
    train = [f"A {sentence} Z", f"A {more[:-1]} Z", "Yes, sir.", "Yes,\nsir. ", "No. Yes, sir."]
    assert kept([sentence, more, "Yes, sir."], train) == ["A", "Z", train[1], train[4]]


def test_what_every_document_has_is_no_leak():
    documents = [f"{prose(0, 80)} {prose(n, 50)}" for n in range(1, 200)]
    assert kept(documents[:10], documents[10:]) == documents[10:]
    assert kept(["-" * 999], ["-" * 10**6]) == ["-" * 10**6]


@pytest.mark.parametrize("keys", [{}, {"sampling": "head", "dedup": "none"}])
@pytest.mark.parametrize("width", [None, 60])
def test_a_long_file_that_is_there_twice(keys, width, prepared, tmp_path):
    (tmp_path / "books").mkdir()
    (tmp_path / "books/book.txt").write_text(book := textwrap.fill(prose(0, 5000), 70))
    (tmp_path / "books/book (1).txt").write_text(textwrap.fill(book, width) if width else book)
    val, train = prepared(source="books", val_tokens=1000, **keys)
    assert windows(val) and not windows(val) & windows(train)
    held, trained = (len(squeezed("".join(side))) for side in (val, train))
    assert trained == (25_000 - held) * (2 if width else 1)


@pytest.mark.parametrize("dedup", ["none", "near"])
def test_the_users_validation_text_is_cut_out_of_its_document(dedup, prepared, tmp_path):
    before, within, after = map(prose, range(3))
    (tmp_path / "a.txt").write_text(f"{before}\n{within}\n{after}")
    (tmp_path / "b.txt").write_text(within)
    val, train = prepared(source="a.txt", val_source="b.txt", dedup=dedup)
    assert (val, train) == ([within], [before, f"\n{after}"])
    assert read_cuts(tmp_path / "train") == {"passages": 1, "bytes": 1800, "first": within[:100]}


def test_a_cut_beyond_the_budget_is_not_recorded(prepared, tmp_path):
    (tmp_path / "a.txt").write_text(f"{prose(0)} {prose(1)} {prose(2)}")
    (tmp_path / "b.txt").write_text(prose(1))
    prepared({"val": None, "train": 500}, source="a.txt", val_source="b.txt")
    assert read_cuts(tmp_path / "train") == {}


def test_no_source_of_a_mixture_has_the_validation_text_of_another(prepared, tmp_path):
    pages = list(map(prose, range(20)))
    write_lines(tmp_path / "a.jsonl", pages)
    write_lines(tmp_path / "b.jsonl", [prose(99), " ".join(pages).replace(" ", "\n")])
    mix = [{"name": name, "source": f"{name}.jsonl"} for name in "ab"]
    val, train = prepared(mix=mix, val_tokens=400, sampling="head", dedup="none")
    assert val == [pages[0], prose(99)]
    assert list(map(squeezed, train)) == [*map(squeezed, pages[1:]), squeezed("".join(pages[1:]))]


def test_training_text_that_is_all_validation_text_is_refused(prepared, tmp_path):
    (tmp_path / "a.txt").write_text(prose(0))
    (tmp_path / "b.txt").write_text(textwrap.fill(prose(0)))
    with pytest.raises(LmkilnError, match=r"a\.txt .*data\.val_source"):
        prepared(source="a.txt", val_source="b.txt")
