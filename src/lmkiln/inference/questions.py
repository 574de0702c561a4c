"""Held-out questions with their reference answers, as a tuning stage keeps them, and replies."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

import torch

from lmkiln.data.chat.fields import lowered
from lmkiln.data.chat.stored import Record
from lmkiln.data.tokenizer.template import ChatTemplate, Message, is_scored, uses_tools
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.files import read_versioned, write_versioned
from lmkiln.inference.completion import Completion, Settings, reply
from lmkiln.inference.decoding import Decoder
from lmkiln.inference.runtime import inference_rank, placed
from lmkiln.model.shape import read_shape
from lmkiln.model.store import load_model

VERSION, FILE = 2, "questions.json"
KEPT = 50
LONGEST_REPLY = 512  # tokens


class Question(TypedDict):
    messages: list[Message]  # up to the first reply
    reference: NotRequired[str]
    tokens: NotRequired[int]  # that a reply may take, if the reference is short enough to score


def asking(text: str) -> Question:
    return Question(messages=[Message(role="user", content=text)])


def write_questions(records: Iterable[Record], stage: Path) -> None:
    """Store the first of the held-out records' questions that leave the model room to answer."""
    tokenizer, context = load_tokenizer(stage / "model"), read_shape(stage / "model").context
    template, questions = ChatTemplate(tokenizer), list[Question]()
    for asked, reference in map(_first_exchange, records):
        if len(questions) == KEPT:
            break
        if not asked or (room := context - len(template.prompt(asked))) < 1:
            continue
        questions.append(question := Question(messages=asked))
        if reference and reference["content"]:
            question["reference"] = reference["content"]
            whole = reference.get("reasoning_content", "") + reference["content"]
            if (length := len(tokenizer.encode(whole))) < min(room, LONGEST_REPLY):
                question["tokens"] = min(2 * length + 16, room)
    write_versioned(stage / FILE, VERSION, {"questions": questions})


def _first_exchange(record: Record) -> tuple[list[Message], Message | None]:
    """Return a record's turns before its first reply, and that reply if it is plain text."""
    turns = record.get("messages") or record["prompt"] + record.get("chosen", [])
    first = len(record.get("prompt", ())) or [*map(is_scored, turns), True].index(True)
    if uses_tools(turns[: first + 1]):  # the starting model's template may not know them
        asked = next((x["content"] for x in turns if x["role"] == "user"), "")
        return asking(asked)["messages"], None
    if (answer := lowered(record.get("record", {})).get("answer")) is not None:
        return turns, Message(role="assistant", content=str(answer))
    return turns[:first], next(iter(turns[first:]), None)


def read_questions(stage: Path) -> list[Question]:
    migrations = {1: lambda old: {"questions": list(map(asking, old["questions"]))}}
    return list(read_versioned(stage / FILE, VERSION, migrations)["questions"])


def decoder_of(folder: Path) -> Decoder:
    """Decode in fp32, so that a stage has the same result on every device."""
    tokenizer = load_tokenizer(folder)
    model = load_model(folder, tokenizer.hash, torch.device("cpu"))
    return Decoder(placed(model, inference_rank().device), tokenizer, "fp32")


def replies(
    folder: Path, questions: Sequence[Question], settings: Sequence[Settings], *, chats: bool
) -> list[Completion]:
    """Prepare a model's replies. Unless it `chats`, it continues each question as plain text."""
    template = ChatTemplate((decoder := decoder_of(folder)).tokenizer)
    return [
        reply(decoder, template, template.prompt(x["messages"]), own)
        if chats
        else Completion(decoder, x["messages"][-1]["content"], own)
        for x, own in zip(questions, settings, strict=True)
    ]
