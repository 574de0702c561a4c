"""A model's greedy replies to held-out questions, against their references."""

import re
import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from lmkiln.data.tokenizer.chatml import THINK_END
from lmkiln.inference.completion import Settings, texts_of
from lmkiln.inference.questions import Question, replies
from lmkiln.inference.sampling import Sampling

GREEDY = Sampling(temperature=0)
# A signed or decimal number, a Chinese or Japanese character, or a word.
_WORD = re.compile(
    r"(?:(?<!\w)-)?\d+(?:[.,]\d+)*|[\u3040-\u30ff\u3400-\u9fff]"
    r"|[^\s\d!-/:-@\[-`{-~\u2010-\u2027\u3000-\u30ff\u3400-\u9fff\uff01-\uff1f]+"
)


def words_of(text: str) -> list[str]:
    """Return an answer's words, without its reasoning, letter case and punctuation."""
    text = text.rpartition(THINK_END)[2].casefold()
    return _WORD.findall(text) or text.split()


def token_f1(reply: Sequence[str], reference: Sequence[str]) -> float:
    shared = (Counter(reply) & Counter(reference)).total()
    return 2 * shared / (len(reply) + len(reference)) if shared else float(reply == reference)


def score_answers(model: Path, questions: Sequence[Question]) -> dict[str, float]:
    made = replies(model, questions, [Settings(x["tokens"], GREEDY) for x in questions], chats=True)
    references = (words_of(question["reference"]) for question in questions)
    pairs = list(zip(map(words_of, texts_of(made)), references, strict=True))
    return {
        "exact_match": statistics.fmean(given == wanted for given, wanted in pairs),
        "token_f1": statistics.fmean(token_f1(*pair) for pair in pairs),
        "ends_turn": statistics.fmean(x.generation.finish_reason == "stop" for x in made),
        "count": len(questions),
    }
