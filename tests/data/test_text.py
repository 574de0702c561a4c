import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmkiln.data.config import DataConfig
from lmkiln.data.download import download
from lmkiln.data.shards.encoding import tokenize
from lmkiln.data.shards.format import open_stream
from lmkiln.data.tokenizer.sources import gpt2_tokenizer, train_tokenizer
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.errors import LmkilnError
from tests.helpers import corpus_documents as documents


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo") / "text"
    download(DataConfig(tokens=50_000, val_tokens=20_000, sampling="head"), folder)
    return folder


@pytest.fixture(scope="module")
def tokenizer(text):
    return train_tokenizer(iter(documents(text, "train")), 512)


def test_validation_does_not_depend_on_the_amount_and_is_never_trained_on(text, tmp_path):
    download(DataConfig(val_tokens=20_000, sampling="head"), tmp_path / "all")
    val, train = documents(tmp_path / "all", "val"), documents(tmp_path / "all", "train")
    assert val == documents(text, "val")
    assert len(val) + len(train) == 249
    assert 80_000 <= len("".join(val).encode()) <= 100_000
    assert not set(val) & set(train)


def test_validation_may_not_take_everything(tmp_path):
    with pytest.raises(LmkilnError, match=r"data\.val_tokens"):
        download(DataConfig(val_tokens=10**8), tmp_path / "text")
    assert not list(tmp_path.iterdir())


@settings(derandomize=True, deadline=None)
@given(text=st.text() | st.just("a <|endoftext|> b"))
def test_any_text_comes_back_and_never_holds_the_separator(tokenizer, text):
    first, *ids = tokenizer.encode_document(text).tolist()
    assert first == tokenizer.end_of_text == 511
    assert 511 not in ids
    assert tokenizer.decode(ids) == text


def test_a_tokenizer_is_reproducible_and_checked_when_loaded(text, tokenizer, tmp_path):
    train_tokenizer(iter(documents(text, "train")), 512).save(tmp_path)
    assert load_tokenizer(tmp_path).hash == tokenizer.hash
    (tmp_path / "tokenizer.tiktoken").write_text("AA== 0\n")
    with pytest.raises(LmkilnError, match="damaged"):
        load_tokenizer(tmp_path)


def test_a_vocabulary_larger_than_the_text_allows_is_refused():
    with pytest.raises(LmkilnError, match="only 258 tokens"):
        train_tokenizer(iter(["ab"]), 1000)


def test_shards_hold_the_documents_up_to_the_limit(text, tokenizer, tmp_path):
    tokenize(text, "train", tokenizer, tmp_path / "train", limit=50_000)
    stream = open_stream(tmp_path / "train", tokenizer.hash)
    wanted = [i for doc in documents(text, "train") for i in (511, *tokenizer.encode(doc))]
    assert stream.read(0, len(stream)).tolist() == wanted[:50_000]


@pytest.mark.slow
def test_gpt2s_tokenizer_gives_gpt2s_ids():
    from transformers import AutoTokenizer

    text = "Hello world, it's 2024: naïve 日本語 🙂   spaced\n\n out"
    ours = gpt2_tokenizer()
    assert ours.encode(text) == AutoTokenizer.from_pretrained("openai-community/gpt2").encode(text)
    assert (ours.vocab_size, ours.end_of_text) == (50_257, 50_256)
