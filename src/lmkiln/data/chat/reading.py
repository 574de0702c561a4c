"""The conversations of a source: files of the user's, a data set on the hub, or the demo's."""

from collections.abc import Iterator
from pathlib import Path

from lmkiln.data.chat.config import ConversationsConfig
from lmkiln.data.chat.demo import demo_conversations
from lmkiln.data.chat.layouts import LAYOUTS, Conversation, conversation_of
from lmkiln.data.config import SourceConfig
from lmkiln.data.corpus.layout import RECORD_FORMATS, format_of
from lmkiln.data.corpus.local import Files, by_split, find_files
from lmkiln.data.corpus.tally import Tally
from lmkiln.errors import LmkilnError

Located = tuple[Conversation, str]  # and where it stands


def chat_files(source: str, base: Path, tally: Tally) -> Files | None:
    """Find a local source's files, without any test split. None if it is not here."""
    if (files := find_files(source, base, tally)) is None:
        return None
    train, val = by_split(_with_records(files, source, tally), tally)
    return train or val


def _with_records(files: Files, source: str, tally: Tally) -> Files:
    for name in (name for name in files if format_of(name) not in RECORD_FORMATS):
        tally.note("files of other kinds skipped", name)
    if not (kept := {n: path for n, path in files.items() if format_of(n) in RECORD_FORMATS}):
        raise LmkilnError(
            f"chat.source {source} has no {', '.join(RECORD_FORMATS)} file. Each record of one "
            f"should have {LAYOUTS}."
        )
    return kept


def file_conversations(
    path: Path, name: str, tally: Tally, encoding: str = "auto"
) -> Iterator[Located]:
    from lmkiln.data.corpus.formats.documents import read_records  # slow to import

    for record, where in read_records(path, name, tally, ("messages", "instruction"), encoding):
        turns = [] if record is None else conversation_of(record, where)
        if turns is None:
            tally.note("conversations marked as bad or rejected skipped", where)
        elif turns and all(x["content"].strip() for x in turns if x["role"] != "system"):
            yield turns, where
        else:
            tally.note("conversations with an empty turn skipped", where)


def source_conversations(
    config: ConversationsConfig, base: Path, downloads: Path, tally: Tally, encoding: str
) -> Iterator[Located]:
    """Yield them in order. A file of the hub's is fetched only when it is reached."""
    if config.source == "demo":
        yield from ((x, f"demo, number {n}") for n, x in enumerate(demo_conversations(), start=1))
        return
    if config.repository:
        files = _hub_files(config, config.repository, downloads)
    elif (found := chat_files(config.source, base, tally)) is None:
        raise LmkilnError(f"chat.source {config.source} is not on this machine.")
    else:
        files = iter(found.items())
    for name, path in files:
        yield from file_conversations(path, name, tally, encoding)


def _hub_files(
    config: ConversationsConfig, repository: str, downloads: Path
) -> Iterator[tuple[str, Path]]:
    from lmkiln.data.corpus.hub.failures import hub_errors  # slow to import
    from lmkiln.data.corpus.hub.listing import list_files
    from lmkiln.data.corpus.hub.reading import local_copy
    from lmkiln.data.corpus.hub.transfer import fetch_whole

    wanted = SourceConfig(**config.model_dump(include={"source", "subset", "split", "revision"}))
    with hub_errors(repository, "chat.source can also be a file on this machine.", "chat"):
        listed = {file.path: file for file in list_files(wanted, repository, "chat")}
        copies = {name: local_copy(file, downloads) for name, file in listed.items()}
        for name, path in _with_records(copies, config.source, Tally()).items():
            yield name, fetch_whole(listed[name], path)
