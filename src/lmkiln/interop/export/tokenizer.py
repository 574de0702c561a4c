"""Convert any of lmkiln's tokenizers to a tokenizer.json, and that to each format's vocabulary."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers

from lmkiln.data.tokenizer.tokenizers import (
    BYTE_CHARACTERS,
    DEEPSEEK_PATTERN,
    END_OF_TEXT,
    GPT2_PATTERN,
    BpeTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
    parse_ranks,
)
from lmkiln.errors import LmkilnError
from lmkiln.interop.export.config import FOR_LLAMA2C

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

SPACE = "\u2581"
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
UNMERGED = -1e12  # below any score at which llama2.c joins two neighbours


@dataclass(frozen=True)
class Pieces:
    """A SentencePiece-style vocabulary, as llama.cpp and llama2.c read it."""

    texts: list[str]  # by id
    scores: list[float]  # neighbours that make the piece of the highest score are joined first
    leading_space: bool  # whether one is put before a text

    @property
    def suit_llama2c(self) -> bool:
        return self.leading_space and self.texts[3:259] == BYTES and SPACE in self.texts


def scored_pieces(definition: dict[str, Any]) -> Pieces | None:
    """Convert a tokenizer.json, or return None if it does more to a text than those programs do."""
    model, splitter = definition["model"], definition.get("pre_tokenizer") or {}
    normalizer = definition.get("normalizer") or {"normalizers": []}
    steps = normalizer.get("normalizers", [normalizer])
    prepend = {"type": "Prepend", "prepend": SPACE}
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    if model.get("type", "BPE") != "BPE" or not model.get("byte_fallback"):
        return None
    if splitter.get("type") == "Metaspace" and not splitter.get("split", True) and not steps:
        leading_space = splitter["prepend_scheme"] != "never"
    elif not splitter and steps in ([prepend, replace], [replace]):
        leading_space = prepend in steps
    else:
        return None
    joined = ["".join(x.split(" ") if isinstance(x, str) else x) for x in model["merges"]]
    scores = {text: -float(rank) for rank, text in reversed(list(enumerate(joined)))}
    by_id = {n: text for text, n in model["vocab"].items()}
    for token in definition["added_tokens"]:
        text = token["content"]
        if steps and token["normalized"] and not token["special"] and token["id"] not in by_id:
            text = SPACE * leading_space + text.replace(" ", SPACE)  # as it is found and decoded
        by_id[token["id"]] = text
    texts = [by_id.get(n, f"[unused {n}]") for n in range(max(by_id) + 1)]
    return Pieces(texts, [scores.get(text, UNMERGED) for text in texts], leading_space)


def _written(piece: bytes) -> str:
    return piece.decode("latin-1").translate(BYTE_CHARACTERS)


def tokenizer_json(tokenizer: Tokenizer) -> dict[str, Any]:
    if isinstance(tokenizer, SentencePieceTokenizer):
        return _sentencepiece_json(tokenizer)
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
        while len(parts) > 2:
            joined = enumerate(left + right for left, right in pairwise(parts))
            if not (pairs := [(ranks[pair], n) for n, pair in joined if pair in ranks]):
                break
            n = min(pairs)[1]
            parts[n : n + 2] = [parts[n] + parts[n + 1]]
        if len(parts) == 2:
            yield parts[0], parts[1]


def _sentencepiece_json(tokenizer: SentencePieceTokenizer) -> dict[str, Any]:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # few runs need protobuf

    proto, kinds = ModelProto.FromString(tokenizer.model), ModelProto.SentencePiece
    rules, whole = proto.normalizer_spec, tokenizers.Tokenizer(_sentencepiece_model(proto))
    steps: list[Any] = []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(tokenizers.Regex(r"\A +| +\z"), ""))
        steps.append(normalizers.Replace(tokenizers.Regex(" +"), " "))
    steps += [normalizers.Prepend(SPACE)] * rules.add_dummy_prefix
    whole.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    undo = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    whole.decoder = decoders.Sequence(undo + [decoders.Strip(" ", 1)] * rules.add_dummy_prefix)
    special = [x.piece for x in proto.pieces if x.type in (kinds.CONTROL, kinds.UNKNOWN)]
    special.append(end_of_text_name(tokenizer))
    whole.add_special_tokens([tokenizers.AddedToken(name, normalized=False) for name in special])
    return dict(json.loads(whole.to_str()))


def _sentencepiece_model(proto: Any) -> Any:
    spec, scores = proto.trainer_spec, {piece.piece: piece.score for piece in proto.pieces}
    if spec.model_type == spec.UNIGRAM:
        return models.Unigram(list(scores.items()), spec.unk_id, spec.byte_fallback)
    if spec.model_type != spec.BPE:
        raise LmkilnError("Only unigram and BPE SentencePiece exports. Set export.formats=[].")
    ids = {piece: n for n, piece in enumerate(scores)}
    merges = [  # it joins whichever neighbours make the piece of the highest score
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    unknown, fallback = proto.pieces[spec.unk_id].piece, spec.byte_fallback
    return models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=fallback)


def end_of_text_name(tokenizer: Tokenizer) -> str:
    return str(tokenizer.setting.get("end_of_text", END_OF_TEXT))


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
