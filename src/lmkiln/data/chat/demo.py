"""Records that are made by rule, and so need no download."""

import random
import re
from collections import Counter
from collections.abc import Iterator
from itertools import product

from lmkiln.data.chat.stored import Record
from lmkiln.data.corpus.demo import demo_documents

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


def demo_conversations() -> Iterator[Record]:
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
                    yield {"prompt": question, "completion": sentence}


def demo_sums(section: str) -> Iterator[Record]:
    """Yield sums of two numbers below 100. Each stage gets sums that no other sees."""
    draw, sums = random.Random(0), list(product(range(100), repeat=2))
    draw.shuffle(sums)
    for a, b in sums[
        {"chat": slice(5000), "dpo": slice(5000, 6000)}.get(section, slice(6000, None))
    ]:
        prompt, wrong = f"{a:02}+{b:02}", abs(a + b + draw.choice((-9, -1, 1, 9)))
        if section == "dpo":
            yield {"prompt": prompt, "chosen": str(a + b), "rejected": str(wrong)}
        else:
            yield {"prompt": prompt, "answer": str(a + b)}
