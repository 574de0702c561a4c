"""How a model uses its tokenizer's special tokens. It is stored with the tokenizer."""

import json
from pathlib import Path
from typing import Any

from lmkiln.config import Config
from lmkiln.errors import LmkilnError

END_OF_TEXT = "<|endoftext|>"
TURN_END = "<|im_end|>"
CHAT_TOKENS = ("<|im_start|>", TURN_END)  # ChatML's
ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")  # as transformers names them
TEMPLATE_FILE = "chat_template.jinja"


class SpecialTokens(Config):
    """How a model uses its special tokens. No field changes text's ids, so none is in the hash."""

    begin: int | None = None  # the token that leads every text
    stops: list[int] = []  # those that end generation, besides end-of-text
    names: dict[str, str] = {}  # of the tokens that have one of ROLES
    chat_template: str | None = None
    max_length: int | None = None  # a rotary model's first context, before any shorter tuning


def read_special_tokens(
    folder: Path, definition: str, ids: dict[str, int], end_of_text: int
) -> SpecialTokens:
    """Read the special tokens of a transformers folder. `definition` is its tokenizer.json."""
    settings, config = (_read(folder / name) for name in ("tokenizer_config.json", "config.json"))
    named = {role: settings.get(role) for role in ROLES}
    named = {role: x["content"] if isinstance(x, dict) else x for role, x in named.items()}
    names = {role: name for role, name in named.items() if name in ids}
    ends = config.get("eos_token_id")
    stops = {*(ends if isinstance(ends, list) else [ends]), ids.get(names.get("eos_token", ""))}
    template = settings.get("chat_template")
    if isinstance(template, list):  # one for each use
        template = {item["name"]: item["template"] for item in template}.get("default")
    if (folder / TEMPLATE_FILE).exists():
        template = (folder / TEMPLATE_FILE).read_text(encoding="utf-8")
    begin = _leading_token(json.loads(definition).get("post_processor") or {})
    if settings.get("add_bos_token") is not None and "bos_token" in names:
        begin = ids[names["bos_token"]] if settings["add_bos_token"] else None
    return SpecialTokens(
        begin=begin,
        stops=sorted(n for n in ids.values() if n in stops and n != end_of_text),
        names=names,
        chat_template=template,
        max_length=config.get("max_position_embeddings"),
    )


def _leading_token(processor: dict[str, Any]) -> int | None:
    """Return the token that a tokenizer.json's post-processor puts before a text."""
    for step in processor.get("processors", [processor]):
        if first := step.get("single", [{}])[0].get("SpecialToken"):
            return int(step["special_tokens"][first["id"]]["ids"][0])
    return None


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise LmkilnError(f"{path} is damaged: {error}.") from None
