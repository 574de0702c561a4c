"""A tokenizer in SentencePiece's manner as scored pieces, which llama.cpp and llama2.c read."""

from dataclasses import dataclass
from typing import Any

SPACE = "\u2581"
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
UNMERGED = -1e12  # below any score at which llama2.c joins two neighbours


@dataclass(frozen=True)
class Pieces:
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
    by_id |= {token["id"]: token["content"] for token in definition["added_tokens"]}
    texts = [by_id.get(n, f"[unused {n}]") for n in range(max(by_id) + 1)]
    return Pieces(texts, [scores.get(text, UNMERGED) for text in texts], leading_space)
