"""Scripts with combining marks, and SentencePiece's models."""

import io
import json

import numpy as np
import pytest
import sentencepiece
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers.pre_tokenizers import Sequence, Split

from lmkiln.data.config import TokenizerConfig
from lmkiln.data.tokenizer.fast_encoder import GroupEncoder
from lmkiln.data.tokenizer.sources import existing_tokenizer, train_tokenizer
from lmkiln.data.tokenizer.tokenizers import DEEPSEEK_PATTERN, BpeTokenizer, load_tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.interop.export.tokenizer import tokenizer_json

BYTES = BpeTokenizer({bytes([n]): n for n in range(256)}, DEEPSEEK_PATTERN)
MARKED = ["हिन्दी", "भाषा", "ที่นี่", "தமிழ்", "vie\u0323\u0302t"]


def test_a_word_keeps_its_marks_in_every_encoder(web_pages):
    texts = [*web_pages[:20], *[" " + " ".join(MARKED) + " It's マイケル・ジャクソン/\n12345"] * 99]
    tokenizer = train_tokenizer(iter(texts), 1000, DEEPSEEK_PATTERN)
    assert [len(tokenizer.encode(f" {word}")) for word in MARKED] == [1] * len(MARKED)
    encoder, wanted = GroupEncoder(tokenizer), [tokenizer.encode_document(x) for x in texts]
    assert np.array_equal(encoder(texts), np.concatenate(wanted)) and encoder.use_fast
    exported = tokenizers.Tokenizer.from_str(json.dumps(tokenizer_json(tokenizer)))
    assert all(exported.encode(text).ids == tokenizer.encode(text) for text in texts)


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.text(" \n\r\t'.$sA1é語・゙ि\u200d\0\xa0🙂") | st.text(max_size=20))
def test_one_expression_splits_as_deepseeks_three_passes_do(text):
    def pieces(*patterns):
        splits = [Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
        return Sequence(splits).pre_tokenize_str(text)

    words = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    rest = r" ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    passes = r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", f"{words}|{rest}"
    assert pieces(DEEPSEEK_PATTERN) == pieces(*passes)
    assert BYTES.decode(BYTES.encode(text)) == text


def test_hindi_needs_under_two_tokens_a_word_and_english_hardly_more(real_data):
    def tokens_a_word(language, *pattern):
        lines = (real_data / f"languages/{language}.jsonl").read_bytes().splitlines()
        texts = [json.loads(line)["text"] for line in lines]
        tokenizer = train_tokenizer(iter(texts[::2] + texts[1::4]), 4096, *pattern)
        unseen = " ".join(texts[3::4])
        return len(tokenizer.encode(unseen)) / len(unseen.split())

    assert tokens_a_word("hi", DEEPSEEK_PATTERN) <= 2.0
    assert tokens_a_word("en", DEEPSEEK_PATTERN) <= 1.02 * tokens_a_word("en")


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "unigram"},
        {"model_type": "bpe", "eos_id": -1},
        {  # as Llama's
            "model_type": "bpe",
            "byte_fallback": True,
            "normalization_rule_name": "identity",
            "remove_extra_whitespaces": False,
        },
    ],
    ids=["unigram", "no end token", "bytes"],
)
def test_a_sentencepiece_model_gives_its_own_ids_here_and_exported(options, web_pages, tmp_path):
    lines = iter("\n".join(web_pages[:30]).splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=(model := io.BytesIO()), vocab_size=500, **options
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    existing_tokenizer(TokenizerConfig(source="tokenizer.model"), tmp_path).save(tmp_path / "saved")
    ours = load_tokenizer(tmp_path / "saved")
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    exported = tokenizers.Tokenizer.from_str(json.dumps(tokenizer_json(ours)))
    assert (ours.vocab_size, ours.end_of_text) == ((501, 500) if "eos_id" in options else (500, 2))
    assert exported.token_to_id(ours.setting["end_of_text"]) == ours.end_of_text
    for text in (" Two  spaces,\n語 and naïve ", *(page[:300] for page in web_pages[40:60])):
        assert ours.encode(text) == theirs.encode(text) == exported.encode(text).ids
    assert exported.decode(ids := ours.encode("the state of it")) == ours.decode(ids)
    assert GroupEncoder(ours)(["a </s> b <|endoftext|>"]).tolist().count(ours.end_of_text) == 1


def test_a_model_file_may_hold_ranks_or_be_damaged(tokenizer, tmp_path):
    config = TokenizerConfig(source="tokenizer.model")
    (tmp_path / config.source).write_text(tokenizer.definition)
    assert existing_tokenizer(config, tmp_path).hash == tokenizer.hash
    (tmp_path / config.source).write_bytes(b"\xff\0" * 9)
    with pytest.raises(LmkilnError, match="SentencePiece"):
        existing_tokenizer(config, tmp_path)
