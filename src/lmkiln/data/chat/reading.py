"""Read conversations from the user's files, a data set on the hub, or the demo."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from lmkiln.data.chat.conversations import LAYOUTS, Conversation, conversation_of
from lmkiln.data.config import ConversationsConfig, SourceConfig
from lmkiln.data.corpus.demo import demo_documents
from lmkiln.data.corpus.layout import RECORD_FORMATS, format_of
from lmkiln.data.corpus.local import Files, by_split, find_files
from lmkiln.data.corpus.tally import Tally
from lmkiln.data.tokenizer.template import Message
from lmkiln.errors import LmkilnError

# The demo's conversations are made by rule from its speeches, so they need no download.
TOPICS = (
    "agriculture children commerce Congress crime debt defense democracy education energy families "
    "farmers freedom government health history housing industry inflation jobs justice labor law "
    "liberty money peace poverty prosperity schools science security taxes trade war women work"
)
QUESTIONS = (
    "Tell me about {}.",
    "What do you think of {}?",
    "Say something about {}.",
    "What is your view on {}?",
    "Can you speak about {}?",
)
ANSWERS_PER_TOPIC = 150
LENGTHS = range(40, 160)  # of an answer, in characters


def demo_conversations() -> Iterator[Conversation]:
    """Yield questions about a topic, each answered by a sentence of a speech that names it."""
    topic, answers = re.compile(rf"\b({'|'.join(TOPICS.split())})\b"), Counter[str]()
    for speech in demo_documents():
        for sentence in re.split(r"(?<=[a-z][.!?])\s+", speech):
            is_plain = len(sentence) in LENGTHS and re.fullmatch(r"[A-Z][\w ,']+\.", sentence)
            if is_plain and (named := topic.findall(sentence)):
                rarest = min(named, key=answers.__getitem__)
                answers[rarest] += 1
                if answers[rarest] <= ANSWERS_PER_TOPIC:
                    question = QUESTIONS[answers[rarest] % len(QUESTIONS)].format(rarest)
                    yield [
                        Message(role="user", content=question),
                        Message(role="assistant", content=sentence),
                    ]


def chat_files(source: str, base: Path, tally: Tally) -> Files | None:
    """Find a local source's training files. None if it is not on this machine."""
    if (files := find_files(source, base, tally)) is None:
        return None
    for name in [name for name in files if format_of(name) not in RECORD_FORMATS]:
        tally.note("files of other kinds skipped", name)
        del files[name]
    if not files:
        raise LmkilnError(
            f"chat.source {source} has no {', '.join(RECORD_FORMATS)} file. Each record of one "
            f"should have {LAYOUTS}."
        )
    return by_split(files, tally)[0]


def file_conversations(
    path: Path, name: str, tally: Tally, encoding: str = "auto"
) -> Iterator[tuple[Conversation, str]]:
    """Yield a file's conversations, each with its place in the file."""
    from lmkiln.data.formats.documents import read_records  # slow to import

    for record, where in read_records(path, name, tally, "messages", "instruction", encoding):
        turns = [] if record is None else conversation_of(record, where)
        if turns is None:
            tally.note("conversations marked as bad or rejected skipped", where)
        elif turns and all(x["content"].strip() for x in turns if x["role"] != "system"):
            yield turns, where
        else:
            tally.note("conversations with an empty turn skipped", where)


def source_conversations(
    config: ConversationsConfig, base: Path, downloads: Path, tally: Tally, encoding: str
) -> Iterator[Conversation]:
    """Yield the conversations in order. A file on the hub is fetched only when it is reached."""
    if config.source == "demo":
        return demo_conversations()
    if config.repository:
        from lmkiln.data.hub.transfer import fetch_records  # slow to import

        keys = config.model_dump(include={"source", "subset", "split", "revision"})
        remedy = "chat.source can also be a file on this machine."
        files = fetch_records(SourceConfig(**keys), downloads, remedy, "chat")
    elif found := chat_files(config.source, base, tally):
        files = iter(found.items())
    else:
        raise LmkilnError(f"chat.source {config.source} is not on this machine.")
    return (x for name, path in files for x, _ in file_conversations(path, name, tally, encoding))
