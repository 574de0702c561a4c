import hashlib
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmkiln.data.config import DataConfig, TokenizerConfig
from lmkiln.data.download import download
from lmkiln.data.shards.encoding import tokenize
from lmkiln.data.shards.format import TokenStream, open_stream, write_shards
from lmkiln.data.tokenizer.fast_encoder import GroupEncoder, gigatoken_encoder
from lmkiln.data.tokenizer.sources import existing_tokenizer, gpt2_tokenizer, train_tokenizer
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.errors import LmkilnError


@pytest.fixture(scope="module")
def tokenizer(web_pages):
    return train_tokenizer(iter(web_pages[:200]), 2000)


@pytest.fixture(scope="module")
def encoder(tokenizer):
    return GroupEncoder(tokenizer)


def by_reference(tokenizer, documents):
    return np.concatenate([tokenizer.encode_document(document) for document in documents])


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text() | st.text(" \n\t'sa1é語<|>", min_size=5), min_size=1, max_size=5))
def test_the_fast_encoder_gives_tiktokens_ids(tokenizer, encoder, documents):
    assert np.array_equal(encoder(documents), by_reference(tokenizer, documents))
    assert encoder.use_fast


@pytest.mark.parametrize("run", [" ", "a", "\n", "語"])
def test_a_million_of_one_character_lose_nothing(run, tokenizer, encoder):
    text = "Start " + run * 10**6 + "x end"
    ids = tokenizer.encode_document(text)
    assert tokenizer.decode(ids.tolist()) == text
    assert np.array_equal(encoder([text]), ids) and encoder.use_fast


def test_a_fast_encoder_that_differs_or_panics_is_turned_off(tokenizer, web_pages, capsys):
    def off_by_one(tokenizer):
        return lambda pieces: [ids + 1 for ids in gigatoken_encoder(tokenizer)(pieces)]

    def panics(_):
        raise BaseException("panicked")

    for faulty, reason in ((off_by_one, "tiktoken's"), (panics, "panicked")):
        ids = GroupEncoder(tokenizer, faulty)(web_pages[:20])
        assert np.array_equal(ids, by_reference(tokenizer, web_pages[:20]))
        assert reason in capsys.readouterr().out


def test_shards_are_the_same_for_any_number_of_threads(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    download(DataConfig(tokens=500_000), tmp_path / "text")
    script = (
        "from pathlib import Path as P; from lmkiln.stage import load_tokenizer, tokenize; "
        "tokenize(P('text'), 'train', load_tokenizer(P()), P('train'))"
    )
    digests = set()
    for threads in ("1", "5"):
        variables = os.environ | {"RAYON_NUM_THREADS": threads}
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=variables, check=True)
        digests.add(hashlib.sha256((tmp_path / "train/train_000000.bin").read_bytes()).digest())
    assert len(digests) == 1


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 20), min_size=1, max_size=8).filter(sum), st.data())
def test_a_stream_reads_like_one_array(lengths, data):
    whole = np.arange(sum(lengths))
    stream = TokenStream(np.split(whole, np.cumsum(lengths)[:-1]))
    start, length = data.draw(st.integers(0, len(whole) - 1)), data.draw(st.integers(1, 60))
    assert np.array_equal(stream.read(start, length), whole[start : start + length])


def test_nanogpts_files_are_checked_against_the_tokenizer(tokenizer, tmp_path):
    def prepare(**keys):
        download(DataConfig(source="bins", val_tokens=50, **keys), tmp_path / "text", tmp_path)
        for split in ("val", "train"):
            tokenize(tmp_path / "text", split, tokenizer, tmp_path / split)
        return [open_stream(tmp_path / split, tokenizer.hash) for split in ("val", "train")]

    (tmp_path / "bins").mkdir()
    np.arange(2000, dtype="<u2").tofile(tmp_path / "bins/train.bin")
    assert [s.read(0, 3).tolist() for s in prepare()] == [[0, 1, 2], [50, 51, 52]]
    np.arange(60, 120, dtype="<u2").tofile(tmp_path / "bins/val.bin")
    val, train = prepare(tokens=700)
    assert (len(val), val.text_bytes, len(train), train.read(0, 1)[0]) == (50, 49, 700, 0)

    np.arange(2001, dtype="<u2").tofile(tmp_path / "bins/train.bin")
    with pytest.raises(LmkilnError, match=r"2,000.*tokenizer\.source"):
        prepare()
    write_shards([np.arange(9)], tmp_path / "wide", 70_000, "")
    (tmp_path / "wide/wide_000000.bin").replace(tmp_path / "bins/train.bin")
    with pytest.raises(LmkilnError, match="16 and 32 bits"):
        prepare()


def test_llm_c_shards_come_through_whole_with_their_tokenizer(real_data, tmp_path):
    tokenizer = existing_tokenizer(TokenizerConfig(source="race/bpe4096.tiktoken"), real_data)
    download(DataConfig(source="race"), tmp_path / "text", real_data)
    tokenize(tmp_path / "text", "train", tokenizer, tmp_path / "train")
    original = (real_data / "race/race_train_000001.bin").read_bytes()
    assert (tmp_path / "train/train_000000.bin").read_bytes() == original
    ids = np.frombuffer(original, "<u2", offset=1024)
    first = ids[: np.flatnonzero(ids == 4095)[1]].tolist()
    assert tokenizer.encode_document(tokenizer.decode(first)).tolist() == first


@pytest.mark.parametrize(
    ("name", "content", "keys", "message"),
    [
        ("a.tiktoken", "not base64", {}, "lines of base64"),
        ("a.tiktoken", "YQ== 0", {}, "every single byte"),
        ("a.tiktoken", None, {"pattern": "cl100k"}, "drops text"),
        ("tokenizer.json", "{", {}, "nor a tokenizer.json"),
        ("tokenizer.json", '{"added_tokens": []}', {}, "no token to separate documents"),
    ],
)
def test_a_bad_tokenizer_file_is_refused(name, content, keys, message, tokenizer, tmp_path):
    (tmp_path / name).write_text(content or tokenizer.definition)
    with pytest.raises(LmkilnError, match=message):
        existing_tokenizer(TokenizerConfig(source=name, **keys), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "google-t5/t5-small", "google-bert/bert-base-cased"]
)
def test_hub_tokenizers_give_transformers_ids_and_travel(name, web_pages, tmp_path):
    from transformers import AutoTokenizer

    existing_tokenizer(TokenizerConfig(source=f"hf:{name}"), tmp_path).save(tmp_path)
    ours, theirs = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(name)
    text = "It's 2024, and the naïve café serves 12 kinds of tea."
    assert ours.encode(text) == theirs.encode(text, add_special_tokens=False)
    assert ours.end_of_text == (theirs.eos_token_id or theirs.sep_token_id)
    ids = GroupEncoder(ours)(["a <|endoftext|> b </s> c [SEP] d", web_pages[0]])
    assert (ids == ours.end_of_text).sum() == 2
    assert existing_tokenizer(TokenizerConfig(source="tokenizer.json"), tmp_path).hash == ours.hash


@pytest.mark.slow
def test_openwebtext_decodes_and_encodes_to_the_same_ids(real_data):
    tokenizer = gpt2_tokenizer()
    ids = np.fromfile(real_data / "openwebtext_gpt2_tokens_u16.bin", "<u2")
    documents = np.split(ids, np.flatnonzero(ids == 50_256)[:-1] + 1)
    texts, encoder = [tokenizer.decode(d.tolist()) for d in documents], GroupEncoder(tokenizer)
    assert len(texts) == 1000
    for again in (encoder(texts), by_reference(tokenizer, texts)):
        assert np.array_equal(again[1:], ids[:-1])  # nanoGPT puts end-of-text after, not before
    assert encoder.use_fast
