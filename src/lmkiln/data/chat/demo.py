"""Conversations about the demo's speeches, made by rule, so that a chat needs no download."""

import re
from collections import Counter
from collections.abc import Iterator

from lmkiln.data.chat.layouts import Conversation
from lmkiln.data.corpus.demo import demo_documents
from lmkiln.data.tokenizer.template import Message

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
EACH = 150  # answers to a topic, at most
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
                if answers[rarest] <= EACH:
                    question = QUESTIONS[answers[rarest] % len(QUESTIONS)].format(rarest)
                    yield [
                        Message(role="user", content=question),
                        Message(role="assistant", content=sentence),
                    ]
