"""Any of lmkiln's tokenizers as a tokenizer.json, from which every format takes its own."""

import json
from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import Any

from lmkiln.data.tokenizer.special import END_OF_TEXT as END_OF_TEXT
from lmkiln.data.tokenizer.tokenizers import (
    DEEPSEEK_PATTERN,
    GPT2_PATTERN,
    BpeTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
    parse_ranks,
)
from lmkiln.errors import LmkilnError
from lmkiln.interop.export.config import FOR_LLAMA2C
from lmkiln.interop.export.pieces import scored_pieces

# Llama 3's pattern, with the most digits in a token left open, and llama.cpp's names for it.
_DIGITS_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPLITTERS = {
    "deepseek-v3": DEEPSEEK_PATTERN,
    "llama-bpe": _DIGITS_PATTERN % "{1,3}",
    "qwen2": _DIGITS_PATTERN % "",
}

# Byte-level vocabularies are written with a visible character for every byte.
_INVISIBLE = [*range(33), *range(127, 161), 173]
_CHARACTERS = {byte: chr(256 + n) for n, byte in enumerate(_INVISIBLE)}


def _written(piece: bytes) -> str:
    return piece.decode("latin-1").translate(_CHARACTERS)


def tokenizer_json(tokenizer: Tokenizer) -> dict[str, Any]:
    if isinstance(tokenizer, SentencePieceTokenizer):
        from lmkiln.interop.export.sentencepiece import sentencepiece_json  # few runs need protobuf

        return sentencepiece_json(tokenizer.model, end_of_text_name(tokenizer))
    if not isinstance(tokenizer, BpeTokenizer):
        return dict(json.loads(tokenizer.definition))
    ranks, pattern = parse_ranks(tokenizer.definition.encode()), tokenizer.setting["pattern"]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    splitter: dict[str, Any] = byte_level | {"use_regex": pattern == GPT2_PATTERN}
    if pattern != GPT2_PATTERN:
        splitter = {"type": "Sequence", "pretokenizers": [_split_by(pattern), splitter]}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": n, "content": x, "special": True} | flags for x, n in tokenizer.special_ids.items()
    ]
    vocab = {_written(piece): rank for piece, rank in ranks.items()}
    return {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": None,
        "pre_tokenizer": splitter,
        "post_processor": None,
        "decoder": byte_level | {"use_regex": True},
        "model": {
            "type": "BPE",
            "ignore_merges": True,  # tiktoken too looks for the whole word first
            "vocab": vocab | tokenizer.special_ids,
            "merges": [f"{_written(left)} {_written(right)}" for left, right in _merges(ranks)],
        },
    }


def _split_by(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _merges(ranks: dict[bytes, int]) -> Iterator[tuple[bytes, bytes]]:
    """Recover merges from ranks: a token's is the last one made in encoding its own bytes."""
    for piece in sorted(ranks, key=ranks.__getitem__):
        parts = [bytes([byte]) for byte in piece]
        while len(parts) > 2 and (
            pairs := [
                (ranks[a + b], n) for n, (a, b) in enumerate(pairwise(parts)) if a + b in ranks
            ]
        ):
            n = min(pairs)[1]
            parts[n : n + 2] = [parts[n] + parts[n + 1]]
        if len(parts) == 2:
            yield parts[0], parts[1]


def end_of_text_name(tokenizer: Tokenizer) -> str:
    return str(tokenizer.setting.get("end_of_text", END_OF_TEXT))


def splits_as_qwen(definition: dict[str, Any]) -> bool:
    steps = (definition.get("pre_tokenizer") or {}).get("pretokenizers", [])
    return _split_by(SPLITTERS["qwen2"]) in steps


def gguf_splitter(definition: dict[str, Any]) -> str:
    """Return llama.cpp's name for the tokenizer's way of splitting text, or refuse."""
    splitter = definition.get("pre_tokenizer") or {}
    *before, last = splitter.get("pretokenizers", [splitter])
    if (
        definition["model"].get("type", "BPE") == "BPE"
        and definition.get("normalizer") in (None, {"type": "NFC"})  # Qwen's; llama.cpp skips it
        and last.get("type") == "ByteLevel"
        and not last.get("add_prefix_space")
    ):
        if not last.get("use_regex", True):
            for name, pattern in SPLITTERS.items():
                if before == [_split_by(pattern)]:
                    return name
        elif not before:
            return "gpt-2"
        elif before == [{"type": "Digits", "individual_digits": True}]:
            return "smollm"
    raise LmkilnError(
        "export.formats has gguf, which needs a tokenizer of the kind that GPT-2, Llama, Qwen, "
        "SmolLM or lmkiln has. This one is not. Remove gguf, or change tokenizer.source."
    )


def require_tokenizer(formats: Collection[str], tokenizer: Tokenizer) -> None:
    """Refuse a tokenizer that one of the formats cannot hold."""
    if not {"gguf", "llama2c"} & set(formats):
        return
    pieces = scored_pieces(definition := tokenizer_json(tokenizer))
    if "gguf" in formats and not pieces:
        gguf_splitter(definition)
    if "llama2c" in formats and not (pieces and pieces.suit_llama2c and tokenizer.begin == [1]):
        raise LmkilnError(
            "llama2c needs a tokenizer laid out as Llama 2's: SentencePiece's BPE, with token 1 "
            f"before every text and the bytes from id 3. This one is not. {FOR_LLAMA2C}"
        )
