"""Read a tuning stage's records from the user's files, a data set on the hub, or a demo."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lmkiln.data.chat.conversations import (
    LAYOUTS,
    QUESTIONS,
    TURN_LISTS,
    Conversation,
    conversation_of,
    has_empty_turn,
    naming_record,
)
from lmkiln.data.chat.demo import demo_conversations, demo_sums
from lmkiln.data.chat.preferences import answer_of, pair_of, prompt_of
from lmkiln.data.chat.stored import Record
from lmkiln.data.config import RecordsConfig, SourceConfig
from lmkiln.data.corpus.layout import COLUMNAR_FORMATS, RECORD_FORMATS, format_of
from lmkiln.data.corpus.local import Files, by_split, find_files
from lmkiln.data.corpus.tally import Tally
from lmkiln.errors import LmkilnError

Located = Iterable[tuple[Any, str]]  # records, each with its place in a file
WANTED = {"chat": LAYOUTS, "dpo": "prompt, chosen and rejected", "grpo": "a prompt"}


def chat_files(source: str, base: Path, tally: Tally, section: str = "chat") -> Files | None:
    """Find a local source's training files. None if it is not on this machine."""
    if (files := find_files(source, base, tally)) is None:
        return None
    for name in [name for name in files if format_of(name) not in RECORD_FORMATS]:
        tally.note("files of other kinds skipped", name)
        del files[name]
    if not files:
        raise LmkilnError(
            f"{section}.source {source} has no {', '.join(RECORD_FORMATS)} file. Each record of "
            f"one should have {WANTED[section]}."
        )
    return by_split(files, tally)[0]


def source_records(
    config: RecordsConfig, base: Path, downloads: Path, tally: Tally, encoding: str
) -> Located:
    """Yield the records in order. A file on the hub is fetched only when it is reached."""
    section = config.section
    if config.source in config.demos:
        made = demo_conversations() if config.source == "demo" else demo_sums(section)
        return ((record, config.source) for record in made)
    if config.repository:
        from lmkiln.data.hub.transfer import fetch_records  # slow to import

        keys = config.model_dump(include={"source", "subset", "split", "revision"})
        remedy = f"{section}.source can also be a file on this machine."
        files = fetch_records(SourceConfig(**keys), downloads, remedy, section)
    elif found := chat_files(config.source, base, tally, section):
        files = iter(found.items())
    else:
        raise LmkilnError(f"{section}.source {config.source} is not on this machine.")
    how = tally, encoding, config.named_columns
    return (x for name, path in files for x in _file_records(path, name, *how))


def _file_records(
    path: Path, name: str, tally: Tally, encoding: str, columns: Sequence[str] = ()
) -> Located:
    from lmkiln.data.formats.documents import read_records  # slow to import

    headers = columns[:1] or ("instruction", *TURN_LISTS, *QUESTIONS, "chosen")
    records = read_records(path, name, tally, headers, encoding)
    if format_of(name) not in COLUMNAR_FORMATS:
        return records
    return ((_without_nulls(record), where) for record, where in records)


def _without_nulls(value: Any) -> Any:
    """A column gives every object the keys of all the others, such as another tool's arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(x) for key, x in value.items() if x is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def conversations_in(
    records: Located, tally: Tally, columns: Sequence[str] = ()
) -> Iterator[Conversation]:
    for record, where in records:
        turns = [] if record is None else conversation_of(record, where, columns)
        if turns is None:
            tally.note("conversations marked as bad or rejected skipped", where)
        elif has_empty_turn(turns):
            tally.note("conversations with an empty turn skipped", where)
        else:
            yield turns


def file_conversations(path: Path, name: str, tally: Tally) -> Iterator[Conversation]:
    return conversations_in(_file_records(path, name, tally, "auto"), tally)


def pairs_in(records: Located, tally: Tally) -> Iterator[Record]:
    for record, where in records:
        with naming_record(where):
            pair = pair_of(record)
        if has_empty_turn(pair["prompt"] + pair["chosen"] + pair["rejected"]):
            tally.note("preferences with an empty turn skipped", where)
        elif pair["chosen"] == pair["rejected"]:
            tally.note("preferences whose replies are the same skipped", where)
        else:
            yield pair


def prompts_in(records: Located, tally: Tally, *, with_answers: bool) -> Iterator[Record]:
    for record, where in records:
        with naming_record(where):
            prompt = prompt_of(record)
            if with_answers:
                answer_of(prompt["record"])
        if has_empty_turn(prompt["prompt"]):
            tally.note("prompts with an empty turn skipped", where)
        else:
            yield prompt
