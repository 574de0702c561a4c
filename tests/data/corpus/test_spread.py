"""Validation and budgets that are spread over a source, and validation's size in tokens."""

import json
from itertools import pairwise

import pytest

from lmkiln.data.config import DataConfig
from lmkiln.data.corpus import shuffle
from lmkiln.data.download import download
from lmkiln.data.shards.encoding import tokenize
from lmkiln.data.shards.format import open_stream
from tests.helpers import corpus_documents

BY_TOPIC = [f"{n // 500} of the people, number {n}" for n in range(2000)]


def spread(tmp_path, documents, **keys):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, documents)))
    config = DataConfig(source="a.jsonl", sampling="spread", **{"val_tokens": 300} | keys)
    download(config, tmp_path / "text", tmp_path)
    return [corpus_documents(tmp_path / "text", split) for split in ("val", "train")]


def tokenized(tmp_path, tokenizer, split):
    tokenize(tmp_path / "text", split, tokenizer, tmp_path / split)
    return open_stream(tmp_path / split, tokenizer.hash)


def test_every_topic_is_validated_and_trained_on_whatever_the_order_and_budget(tmp_path):
    val, train = spread(tmp_path, BY_TOPIC, tokens=1000)
    assert {text[0] for text in val} == {text[0] for text in train[:50]} == set("0123")
    all_val, all_train = spread(tmp_path, BY_TOPIC[::-1])
    assert all_val == val and all_train[: len(train)] == train
    assert sorted(val + all_train) == sorted(BY_TOPIC)
    assert spread(tmp_path, BY_TOPIC, seed=1)[0] != val


def test_the_order_is_fixed_and_the_same_through_the_disk(tmp_path, monkeypatch):
    def order(documents, *wanted):
        with shuffle.shuffled(documents, 0, tmp_path, *wanted) as shuffled:
            return list(shuffled)

    whole, repeated = order(BY_TOPIC), order(BY_TOPIC[:200] * 3)
    assert sorted(repeated) == sorted(BY_TOPIC[:200] * 3)
    assert sum(a == b for a, b in pairwise(repeated)) < 40, "of 400 copies"
    monkeypatch.setattr(shuffle, "BUFFER_BYTES", 5000)
    assert order(BY_TOPIC) == whole and order(BY_TOPIC[:200] * 3) == repeated
    part = order(BY_TOPIC, 6000)
    assert part == whole[: len(part)] and 6000 <= len("".join(part)) < 6500
    assert not list(tmp_path.iterdir())
    assert [BY_TOPIC.index(text) for text in whole[:3]] == [1903, 176, 616]


@pytest.mark.parametrize("length", [300, 30_000, 10**6], ids=["short", "long", "one"])
def test_validation_has_the_tokens_asked_for_and_no_text_is_lost(
    length, web_pages, tokenizer, tmp_path
):
    text = "".join(web_pages)[:400_000]
    documents = [text[start : start + length] for start in range(0, len(text), length)]
    spread(tmp_path, documents, val_tokens=4000)
    val, train = (tokenized(tmp_path, tokenizer, split) for split in ("val", "train"))
    texts = [tokenizer.decode(stream.read(0, len(stream)).tolist()) for stream in (val, train)]
    assert len(val) == pytest.approx(4000, rel=0.2) and val.text_bytes == len(texts[0].encode())
    assert sorted("".join(texts)) == sorted(text)


def test_validation_that_the_documents_do_not_allow_is_announced(tokenizer, tmp_path, capsys):
    spread(tmp_path, [f"{n} " + "q" * 300 for n in range(99)], val_tokens=200)
    assert len(tokenized(tmp_path, tokenizer, "val")) > 300
    assert "data.val_tokens" in capsys.readouterr().out
