"""Load evaluation tasks from the hub or a file, worded as lm-evaluation-harness words them."""

import random
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lmkiln.console import detail
from lmkiln.data.chat.conversations import is_conversation
from lmkiln.data.chat.reading import file_conversations
from lmkiln.data.config import SourceConfig
from lmkiln.data.corpus.layout import (
    COLUMNAR_FORMATS,
    DOCUMENT_FORMATS,
    JSON_FORMATS,
    TEXT_FORMATS,
    format_of,
)
from lmkiln.data.corpus.local import Files
from lmkiln.data.corpus.tally import Tally
from lmkiln.data.formats.documents import read_file, read_records
from lmkiln.data.formats.records import Located, find_column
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

ITEM_FORMATS = (*JSON_FORMATS, *COLUMNAR_FORMATS)  # a CSV cannot hold a list of choices
ITEMS: dict[str, type[Choice | Schema | Continuation]] = {
    "choices": Choice,
    "schemas": Schema,
    "continuations": Continuation,
}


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
    """Load tasks by name. CORE expands to its 22 tasks, each with its own number of shots."""
    tasks: dict[str, Task] = {}
    for name, source in sources.items():
        path = base / Path(source).expanduser() if source else None
        if name == CORE and not (path and format_of(path.name) in TEXT_FORMATS):
            tasks |= _core(path, downloads)
        else:
            task = load_task(name, source, base, downloads)
            tasks[name] = task.model_copy(update={"scoring": scoring})
    for name, task in tasks.items():
        if shots is not None and not (task.texts or task.conversations):
            tasks[name] = task = task.model_copy(update={"shots": shots})
        if task.shots >= len(task):
            raise LmkilnError(
                f"Task {name} has {len(task)} items, too few for {task.shots} shots. The "
                "examples are drawn from its other items."
            )
    return tasks


def _core(source: Path | None, downloads: Path) -> dict[str, Task]:
    from lmkiln.data.core_tasks import core_files  # slow to import

    tasks = {}
    for label, (about, path) in core_files(source, downloads).items():
        task = load_task(label := f"{CORE}/{label}", str(path.absolute()), Path(), downloads)
        for kind in ITEMS:
            random.Random(1337).shuffle(getattr(task, kind))  # as nanochat does: the same shots
        settings = {"shots": about.shots, "delimiter": about.delimiter, "chance": about.chance}
        tasks[label] = task.model_copy(update=settings | {"scoring": "core"})
    return tasks


def load_task(name: str, source: str | None, base: Path, downloads: Path) -> Task:
    """Load a task. A known name fixes its kind of item. Otherwise the file's content decides."""
    files = {source: base / Path(source).expanduser()} if source else _fetch(name, downloads)
    for label, path in files.items():
        if not path.is_file():
            raise LmkilnError(f"The file of task {name}, {label}, is not on this machine.")
        if format_of(label) not in (known := TEXT_FORMATS + DOCUMENT_FORMATS):
            raise LmkilnError(f"The file of task {name} should end in {', '.join(known)}.")
    kind, tally, items = _kind(name, files), Tally(), list[object]()
    for label, path in files.items():
        if kind in ITEMS:
            items += [_item(name, kind, *record) for record in _records(path, label, tally)]
        elif kind == "conversations":
            items += file_conversations(path, label, tally)
        else:
            items += read_file(path, label, SourceConfig(), tally)
    tally.show()
    if not items:
        raise LmkilnError(f"Task {name} has no items in {', '.join(files)}.")
    return Task.model_validate({kind: items})


def _fetch(name: str, downloads: Path) -> Files:
    from lmkiln.data.hub.transfer import fetch_records  # slow to import

    repository, subset, split = HUB_TASKS[name]
    revision = REVISIONS[repository]
    config = SourceConfig(source=f"hf:{repository}", subset=subset, split=split, revision=revision)
    return dict(fetch_records(config, downloads, f"You can give the task as a file: {name}=PATH."))


def _records(path: Path, name: str, tally: Tally) -> Iterator[Located]:
    if format_of(name) not in ITEM_FORMATS:
        raise LmkilnError(f"{name} should be JSON Lines, JSON or parquet, to hold choices.")
    for record, where in read_records(path, name, tally, ["choices"]):
        fields = record if isinstance(record, dict) else {}
        yield {key.strip().lower(): value for key, value in fields.items()}, where


def _kind(task: str, files: Files) -> str:
    """Tell which of a task's lists the items belong in, by the keys of the first 100."""
    if task in HUB_TASKS:
        return "passages" if task.startswith("lambada") else "choices"
    name, path = next(iter(files.items()))
    records = islice(_records(path, name, Tally()), 100) if format_of(name) in ITEM_FORMATS else ()
    keys = {key: None for record, _ in records for key in record}
    if "context_options" in keys:
        return "schemas"
    if "choices" in keys or "gold" in keys:
        return "choices"
    if find_column(list(keys), "auto"):
        return "texts"
    if "continuation" in keys:
        return "continuations"
    return "conversations" if is_conversation(keys) else "texts"


def _item(task: str, kind: str, record: dict[str, Any], where: str) -> object:
    """Convert a record to an item of that kind, or say what is wrong with it."""
    names = list(ITEMS[kind].model_fields)
    try:
        record = _from_hub_layout(task, record) if task in HUB_TASKS else record
        fields = {name: record[name] for name in names}
        if isinstance(gold := fields.get("gold"), str | float):  # HellaSwag's labels are text
            with suppress(ValueError):
                fields["gold"] = int(gold) if float(gold).is_integer() else gold
        return ITEMS[kind].model_validate(fields)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        fault = ": ".join([*map(str, error["loc"][:1]), error["msg"].removeprefix("Value error, ")])
    except KeyError as key:
        fault = f"there is no {key}"
    except (AttributeError, TypeError, ValueError) as error:
        fault = f"it is not in the layout of {task} ({error})"
    raise LmkilnError(f"{where}: {fault}. An item has {', '.join(names)}.")


def _from_hub_layout(task: str, record: dict[str, Any]) -> dict[str, Any]:
    """Word a known task's item as the harness does. It may be in lmkiln's layout already."""
    if "query" in record:
        query, choices, gold = record["query"], record["choices"], record["gold"]
    elif task == "hellaswag":
        query = f"{record['activity_label']}: {record['ctx_a']} {record['ctx_b'].capitalize()}"
        query, choices = _unmarked(query), list(map(_unmarked, record["endings"]))
        gold = record["label"]
    elif task == "piqa":
        query, choices = f"Question: {record['goal']}", [record["sol1"], record["sol2"]]
        gold = record["label"]
    else:
        query, choices = f"Question: {record['question']}", record["choices"]["text"]
        gold = record["choices"]["label"].index(record["answerkey"])
    if query.startswith("Question:") and "\nAnswer:" not in query:
        query = query.rstrip() + "\nAnswer:"
    return {"query": query, "choices": choices, "gold": gold}


def _unmarked(text: str) -> str:
    """Remove WikiHow's markers, such as [title] and [step]."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")
