"""The records of the later stages: a prompt with two replies, or with what its reward needs."""

import re
from typing import Any

from lmkiln.data.chat.conversations import (
    QUESTIONS,
    REJECTED,
    TURN_LISTS,
    Conversation,
    unscored,
    with_setting,
)
from lmkiln.data.chat.fields import Fields, Malformed, as_json, first_of, flag, lowered, text_of
from lmkiln.data.chat.stored import Record
from lmkiln.data.chat.turns import turns_of
from lmkiln.data.tokenizer.template import Message, is_scored

CHOSEN = ("chosen", "chosen_response", "chosen_messages")
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")  # in the transcripts of Anthropic's HH-RLHF


def pair_of(record: Any) -> Record:
    """Convert a preference. Its replies may repeat the prompt, and then it need not be given."""
    fields = lowered(record)
    if not ((good := first_of(fields, CHOSEN)) and (bad := first_of(fields, REJECTED))):
        raise Malformed("a preference should have prompt, chosen and rejected")
    chosen, rejected = (_replies(fields[key], key) for key in (good, bad))
    if chosen and chosen[0]["role"] != "assistant":
        shared = 0
        while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
            shared += 1
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
    else:
        prompt = _prompt(fields)
    if not (prompt and all(x and is_scored(x[0]) for x in (chosen, rejected))):
        raise Malformed("chosen and rejected should be the assistant's replies to one prompt")
    prompt = unscored(with_setting(prompt, fields))
    is_text = _is_text(fields, prompt) and isinstance(fields[good], str)
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, "is_text": is_text}


def prompt_of(record: Any) -> Record:
    """Convert a record for rewards, and keep all that it has for the reward to read."""
    prompt = with_setting(_prompt(fields := lowered(record)), fields)
    if not prompt or prompt[-1]["role"] == "assistant":
        raise Malformed("the prompt should end with a turn that the assistant is to answer")
    return {"prompt": prompt, "record": as_json(record), "is_text": _is_text(fields, prompt)}


def answer_of(record: Record) -> str:
    """Return what the reward `exact` compares a reply with."""
    answer = lowered(record).get("answer")
    if flag(answer) is None or isinstance(answer, list | dict):
        raise Malformed(
            "grpo.reward is exact, which needs an answer of text or a number. Add one, or name "
            "your own reward as FILE.py:NAME"
        )
    return str(answer)


def _prompt(fields: Fields) -> Conversation:
    if not (key := first_of(fields, ("prompt", *TURN_LISTS, "instruction", *QUESTIONS))):
        raise Malformed("the record should have a prompt, as text or as messages")
    if key == "instruction" and flag(fields.get("input")) is not None:
        parts = (text_of(fields[name], name) for name in (key, "input"))
        return turns_of("\n\n".join(parts), key)
    return turns_of(fields[key], key)


def _replies(value: Any, key: str) -> Conversation:
    if not (isinstance(value, str) and value.startswith("\n\nHuman:")):
        return turns_of(value, key, "assistant")
    parts = _SPEAKER.split(value)
    roles = ("user" if name == "Human" else "assistant" for name in parts[1::2])
    said = (text_of(text, key) for text in parts[2::2])
    return [Message(role=role, content=text) for role, text in zip(roles, said, strict=True)]


def _is_text(fields: Fields, prompt: Conversation) -> bool:
    """Return whether the prompt was plain text, which a model with no template can continue."""
    is_alone = len(prompt) == 1 and "tools" not in prompt[0]
    return is_alone and isinstance(fields.get(first_of(fields, QUESTIONS) or ""), str)
