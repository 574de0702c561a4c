"""Evaluation items, from the hub or a file, worded as lm-evaluation-harness words them."""

import random
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from lmkiln.console import detail
from lmkiln.data.chat.layouts import is_conversation
from lmkiln.data.chat.reading import file_conversations
from lmkiln.data.config import DataConfig
from lmkiln.data.corpus.formats.columns import find_column
from lmkiln.data.corpus.layout import TEXT_FORMATS, format_of
from lmkiln.data.corpus.tally import Tally
from lmkiln.data.task_items import (
    CORE,
    HUB_TASKS,
    REVISIONS,
    Choice,
    Continuation,
    Schema,
    Scoring,
    Task,
    write_tasks,
)
from lmkiln.errors import LmkilnError

RECORD_FORMATS = (".jsonl", ".ndjson", ".json", ".parquet")
Record = tuple[Any, str]  # and where it stands


def prepare_tasks(
    sources: Mapping[str, str | None],
    base: Path,
    downloads: Path,
    out: Path,
    scoring: Scoring = "harness",
    shots: int = 0,
) -> None:
    write_tasks(tasks := load_tasks(sources, base, downloads, scoring, shots or None), out)
    for name, task in tasks.items():
        detail(f"{name}: {len(task):,} items")


def load_tasks(
    sources: Mapping[str, str | None],
    base: Path,
    downloads: Path,
    scoring: Scoring = "harness",
    shots: int | None = None,
) -> dict[str, Task]:
    """Load tasks by name. CORE gives one for each of its own, which has its number of `shots`."""
    tasks = {}
    for name, source in sources.items():
        path = base / Path(source).expanduser() if source else None
        if name == CORE and not (path and format_of(path.name) in TEXT_FORMATS):
            own = _core(path, downloads)
        else:
            own = {
                name: load_task(name, source, base, downloads).model_copy(
                    update={"scoring": scoring}
                )
            }
        for label, task in own.items():
            if shots is not None and not (task.texts or task.conversations):
                task = task.model_copy(update={"shots": shots})
            if task.shots >= len(task):
                raise LmkilnError(
                    f"Task {label} has {len(task)} items, too few for {task.shots} shots. The "
                    "examples are drawn from its other items."
                )
            tasks[label] = task
    return tasks


def _core(source: Path | None, downloads: Path) -> dict[str, Task]:
    from lmkiln.data.core_tasks import core_files

    tasks = {}
    for label, (about, path) in core_files(source, downloads).items():
        task = load_task(label := f"{CORE}/{label}", str(path.absolute()), Path(), downloads)
        for items in (task.choices, task.schemas, task.continuations):
            random.Random(1337).shuffle(items)  # as nanochat does, so that the examples agree
        settings = {
            "shots": about.shots,
            "delimiter": about.delimiter,
            "chance": float(about.chance),
        }
        tasks[label] = task.model_copy(update=settings | {"scoring": "core"})
    return tasks


def load_task(name: str, source: str | None, base: Path, downloads: Path) -> Task:
    """Load a task. A known name fixes its kind; under any other, the file's content decides."""
    files = {source: base / Path(source).expanduser()} if source else _fetch(name, downloads)
    tally = Tally()
    for label, path in files.items():
        if not path.is_file():
            raise LmkilnError(f"The file of task {name}, {label}, is not on this machine.")
        if format_of(label) not in TEXT_FORMATS:
            raise LmkilnError(f"The file of task {name} should end in {', '.join(TEXT_FORMATS)}.")
    if name.startswith("lambada") and name in HUB_TASKS:
        task = Task(passages=_documents(files, tally))
    elif name in HUB_TASKS or (kind := _kind(files)) == "choices":
        task = Task(choices=[_choice(name, *record) for record in _records(files, tally)])
    elif kind == "schemas":
        task = Task(schemas=[_schema(*record) for record in _records(files, tally)])
    elif kind == "continuations":
        task = Task(continuations=[_continuation(*record) for record in _records(files, tally)])
    elif kind == "conversations":
        found = (
            x for label, path in files.items() for x, _ in file_conversations(path, label, tally)
        )
        task = Task.model_validate({"conversations": list(found)})
    else:
        task = Task(texts=_documents(files, tally))
    tally.show()
    if not len(task):
        raise LmkilnError(f"Task {name} has no items in {', '.join(files)}.")
    return task


def _fetch(name: str, downloads: Path) -> dict[str, Path]:
    from lmkiln.data.corpus.hub.failures import hub_errors  # slow to import
    from lmkiln.data.corpus.hub.listing import list_files
    from lmkiln.data.corpus.hub.reading import local_copy
    from lmkiln.data.corpus.hub.transfer import fetch_whole

    repository, subset, split = HUB_TASKS[name]
    config = DataConfig(
        source=f"hf:{repository}", subset=subset, split=split, revision=REVISIONS[repository]
    )
    with hub_errors(repository, f"You can give the task as a file: {name}=PATH."):
        files = list_files(config, repository)
        return {file.path: fetch_whole(file, local_copy(file, downloads)) for file in files}


def _documents(files: dict[str, Path], tally: Tally) -> list[str]:
    from lmkiln.data.corpus.formats.documents import read_file

    return [t for name, path in files.items() for t in read_file(path, name, DataConfig(), tally)]


def _records(files: dict[str, Path], tally: Tally) -> Iterator[Record]:
    from lmkiln.data.corpus.formats.documents import read_records

    for name, path in files.items():
        if format_of(name) not in RECORD_FORMATS:
            raise LmkilnError(f"{name} should be JSON Lines, JSON or parquet, to hold choices.")
        for record, where in read_records(path, name, tally):
            if isinstance(record, dict):
                record = {key.strip().lower(): value for key, value in record.items()}
            yield record, where


def _kind(files: dict[str, Path]) -> str:
    """Tell which of a task's lists the items are for, by the keys of the first of them."""
    if format_of(next(iter(files))) not in RECORD_FORMATS:
        return "texts"
    records = [x for x, _ in islice(_records(files, Tally()), 100) if isinstance(x, dict)]
    keys = {key for record in records for key in record}
    if "context_options" in keys:
        return "schemas"
    if keys & {"choices", "gold"}:
        return "choices"
    if find_column(list(keys), "auto"):
        return "texts"
    if "continuation" in keys:
        return "continuations"
    return "conversations" if any(map(is_conversation, records)) else "texts"


def _schema(record: Any, where: str) -> Schema:
    with suppress(KeyError, TypeError, ValueError):
        options, gold = record["context_options"], float(record["gold"])
        item = Schema(context_options=options, continuation=record["continuation"], gold=int(gold))
        if item.continuation and options[1:] and gold in range(len(options)):
            return item
    raise LmkilnError(
        f"{where}: an item should have two or more context_options, a continuation, and gold, "
        "which counts the options from 0."
    )


def _continuation(record: Any, where: str) -> Continuation:
    with suppress(KeyError, TypeError, ValueError):
        item = Continuation(context=record["context"], continuation=record["continuation"])
        if item.continuation:
            return item
    raise LmkilnError(f"{where}: an item should have a context and a continuation, both as text.")


def _choice(name: str, record: Any, where: str) -> Choice:
    try:
        query, choices, gold = _fields(name, record)
    except KeyError as error:
        raise LmkilnError(
            f"{where}: there is no {error}. An item has query, choices and gold."
        ) from None
    except (AttributeError, TypeError, ValueError):
        raise LmkilnError(f"{where}: an item should have query, choices and gold.") from None
    if not isinstance(query, str):
        raise LmkilnError(f"{where}: query should be text.")
    if not (
        isinstance(choices, list)
        and len(choices) > 1
        and all(isinstance(choice, str) and choice for choice in choices)
    ):
        raise LmkilnError(f"{where}: choices should be two or more texts, none of them empty.")
    if isinstance(gold, str):  # as HellaSwag's labels are
        with suppress(ValueError):
            gold = int(gold)
    if isinstance(gold, bool) or gold not in range(len(choices)):
        raise LmkilnError(f"{where}: gold is {gold!r}, and should be 0 to {len(choices) - 1}.")
    if name in HUB_TASKS and query.startswith("Question:") and "\nAnswer:" not in query:
        query = query.rstrip() + "\nAnswer:"
    return Choice(query=query, choices=choices, gold=int(gold))


def _fields(name: str, record: Any) -> tuple[Any, Any, Any]:
    """Return an item's query, choices and answer, from lmkiln's layout or the hub's."""
    if "query" in record or name not in HUB_TASKS:
        return record["query"], record["choices"], record["gold"]
    if name == "hellaswag":
        query = f"{record['activity_label']}: {record['ctx_a']} {record['ctx_b'].capitalize()}"
        return _unmarked(query), list(map(_unmarked, record["endings"])), record["label"]
    if name == "piqa":
        return f"Question: {record['goal']}", [record["sol1"], record["sol2"]], record["label"]
    choices = record["choices"]
    gold = choices["label"].index(record["answerkey"])
    return f"Question: {record['question']}", choices["text"], gold


def _unmarked(text: str) -> str:
    """Remove WikiHow's markers, such as [title] and [step]."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")
