"""Evaluation tasks: their names in params.yaml, their items, and the file that stores them."""

import random
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo

from lmkiln.config import Config
from lmkiln.errors import suggest
from lmkiln.files import read_versioned, write_versioned

VERSION = 2
REVISIONS = {  # pinned, so that scores stay comparable
    "Rowan/hellaswag": "218ec52e09a7e7462a5400043bb9a69a41d06b76",
    "EleutherAI/lambada_openai": "900124bf3b8235c6daf21033af9948b3f07346c4",
    "allenai/ai2_arc": "210d026faf9955653af8916fad021475a3f00453",
    "baber/piqa": "142f6d7367fd9877f0fb3b5734ea6a545f54cdd1",
}
HUB_TASKS = {  # repository, subset and split
    "hellaswag": ("Rowan/hellaswag", "auto", "validation"),
    "lambada": ("EleutherAI/lambada_openai", "default", "test"),
    "lambada_openai": ("EleutherAI/lambada_openai", "default", "test"),
    "arc_easy": ("allenai/ai2_arc", "ARC-Easy", "test"),
    "piqa": ("baber/piqa", "auto", "validation"),
}
CORE = "core"  # the name of DCLM's 22 tasks together
RESERVED = ("version", "val_loss", "val_bpb", "val_tokens", "val_bytes")  # in eval/metrics.json


Scoring = Literal["harness", "core"]
KINDS = ("choices", "schemas", "continuations", "passages", "texts", "conversations")
Answer = Annotated[str, Field(min_length=1)]


def _gold_is_an_option(gold: int, item: ValidationInfo) -> int:
    options = item.data.get("choices") or item.data.get("context_options")
    if options and gold not in range(len(options)):
        raise ValueError(f"it is {gold}, and should be 0 to {len(options) - 1}")
    return gold


class Choice(Config):
    query: str
    choices: Annotated[list[Answer], Field(min_length=2)]
    gold: Annotated[int, AfterValidator(_gold_is_an_option)]


class Schema(Config):
    """A Winograd schema: which of several contexts suits one continuation."""

    context_options: Annotated[list[str], Field(min_length=2)]
    continuation: Answer
    gold: Annotated[int, AfterValidator(_gold_is_an_option)]


class Continuation(Config):
    context: str
    continuation: Answer


class Task(Config):
    """A task's items, which are all in one of the lists, and how they are scored."""

    choices: list[Choice] = []
    passages: list[str] = []  # whose last word is to be predicted
    texts: list[str] = []  # for perplexity
    schemas: list[Schema] = []
    continuations: list[Continuation] = []
    conversations: list[list[dict[str, Any]]] = []  # for the loss on the assistant's tokens
    scoring: Scoring = "harness"
    shots: int = 0  # solved examples that `first` will put before each item
    delimiter: str = " "  # between a question and its answer
    chance: float | None = None  # the accuracy of a guess, for one of CORE's tasks

    def __len__(self) -> int:
        return sum(len(getattr(self, kind)) for kind in KINDS)

    def wordings(self) -> list[str]:
        """Return the items as a web page might have them: each question with each choice."""
        joined = [f"{item.query} {choice}" for item in self.choices for choice in item.choices]
        joined += [f"{text} {x.continuation}" for x in self.schemas for text in x.context_options]
        joined += [f"{item.context} {item.continuation}" for item in self.continuations]
        joined += [turn["content"] for turns in self.conversations for turn in turns]
        return joined + self.passages + self.texts

    def first(self, limit: int | None) -> Self:
        """Return the first items, each with its solved examples written in.

        As in nanochat, the examples are drawn from the other items that are scored.
        """
        task = self.model_copy(update={kind: getattr(self, kind)[:limit] for kind in KINDS})
        if not self.shots:
            return task
        solved = self._solved()[: max(len(task), self.shots + 1)]
        before = []
        for index in range(len(task)):
            drawn = random.Random(1234 + index).sample(range(len(solved) - 1), self.shots)
            before.append("".join(f"{solved[n + (n >= index)]}\n\n" for n in drawn))
        return task._after(before)

    def _solved(self) -> list[str]:
        pairs = [
            *((x.query, x.choices[x.gold]) for x in self.choices),
            *((x.context_options[x.gold], x.continuation) for x in self.schemas),
            *((x.context.strip(), x.continuation) for x in self.continuations),
        ]
        return [self.delimiter.join(pair) for pair in pairs] + self.passages

    def _after(self, before: list[str]) -> Self:
        """Return the task with one of these texts before each item."""
        task = self.model_copy(update={"shots": 0}).model_dump()
        for text, item in zip(before, task["choices"], strict=False):
            item["query"] = text + item["query"]
        for text, item in zip(before, task["schemas"], strict=False):
            item["context_options"] = [text + option for option in item["context_options"]]
        for text, item in zip(before, task["continuations"], strict=False):
            item["context"] = text + item["context"].strip()
        task["passages"] = [a + b for a, b in zip(before, self.passages, strict=False)]
        return self.model_validate(task)


def parse_sources(entries: Iterable[str]) -> dict[str, str | None]:
    """Parse entries of the form NAME or NAME=FILE. A task with no file comes from the hub."""
    sources: dict[str, str | None] = {}
    for entry in entries:
        name, equals, source = entry.partition("=")
        if not equals and name not in (known := (*HUB_TASKS, CORE)):
            hint = suggest(name, known).replace(" Did", " (did").replace("?", "?)")
            raise ValueError(f"should be {', '.join(known)} or NAME=FILE{hint}")
        if not re.fullmatch(r"\w[\w-]*", name) or name in RESERVED or (equals and not source):
            raise ValueError(f"should be NAME=FILE, with a word other than {', '.join(RESERVED)}")
        if name in sources:
            raise ValueError(f"should be tasks of different names, and has {name} twice")
        sources[name] = source or None
    return sources


def write_tasks(tasks: Mapping[str, Task], path: Path) -> None:
    write_versioned(path, VERSION, {"tasks": {name: x.model_dump() for name, x in tasks.items()}})


def read_tasks(path: Path) -> dict[str, Task]:
    return {name: Task(**task) for name, task in read_versioned(path, VERSION)["tasks"].items()}
