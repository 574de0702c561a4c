"""Train a SentencePiece tokenizer, laid out as llama2.c expects."""

import base64
import io
from collections.abc import Iterator

from lmkiln.data.tokenizer.special import END_OF_TEXT, SpecialTokens
from lmkiln.data.tokenizer.tokenizers import SentencePieceTokenizer
from lmkiln.errors import LmkilnError

SENTENCE = 4096  # characters; the trainer takes text in short parts


def train_sentencepiece(documents: Iterator[str], vocab_size: int) -> SentencePieceTokenizer:
    """Train BPE over characters, with bytes for the rare ones. No text is normalised.

    End-of-text is id 1, with which llama2.c starts a text and at which it stops. The bytes follow
    from id 3.
    """
    import sentencepiece

    model = io.BytesIO()
    parts = (text[n : n + SENTENCE] for text in documents for n in range(0, len(text), SENTENCE))
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=parts,
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            max_sentence_length=4 * SENTENCE,  # bytes
            byte_fallback=True,
            split_digits=True,
            allow_whitespace_only_pieces=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            eos_id=1,
            eos_piece=END_OF_TEXT,
            bos_id=2,
            minloglevel=2,
        )
    except RuntimeError as error:
        reason = str(error).rpartition("] ")[2]
        raise LmkilnError(f"tokenizer.vocab_size does not suit the text: {reason}") from None
    tokenizer = SentencePieceTokenizer(base64.b64encode(model.getvalue()).decode())
    return tokenizer.with_special(SpecialTokens(begin=tokenizer.end_of_text))
