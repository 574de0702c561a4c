"""A task's items as tokens: contexts, and the continuations of each that are scored."""

from collections.abc import Iterator, Sequence
from typing import cast

from lmkiln.data.task_items import Continuation, Task
from lmkiln.data.tokenizer.template import ChatTemplate, Message, shared_start
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.evaluation.likelihood import Request


def item_requests(tokenizer: Tokenizer, task: Task) -> Iterator[Request]:
    """Yield the requests in the items' order. A schema has one for each of its contexts."""
    encoder = (_Core if task.scoring == "core" else _Harness)(tokenizer)
    for choice in task.choices:
        yield encoder.choices(choice.query, [task.delimiter + text for text in choice.choices])
    for schema in task.schemas:
        yield from encoder.schema(schema.context_options, task.delimiter + schema.continuation)
    for item in (*task.continuations, *map(_last_word, task.passages)):
        yield encoder.continuation(item.context, task.delimiter, item.continuation)
    for text in task.texts:
        yield tokenizer.begin or [tokenizer.end_of_text], [tokenizer.encode(text)]
    if task.conversations:
        template = ChatTemplate(tokenizer)
        for whole in map(template.tokenize, cast(list[list[Message]], task.conversations)):
            yield from (
                (whole.ids[: x.start], [whole.ids[x.start : x.stop]]) for x in whole.replies
            )


def _last_word(passage: str) -> Continuation:
    start, _, word = passage.rpartition(" ")
    return Continuation(context=start, continuation=word)


class _Harness:
    """lm-evaluation-harness's way: encode both parts together, and cut at the context's length."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def choices(self, context: str, endings: Sequence[str]) -> Request:
        encode = self.tokenizer.encode
        ids = encode(context.rstrip())  # trailing spaces go to the continuation
        cut = [encode(context + text)[len(ids) :] or encode(text) for text in endings]
        return self.tokenizer.begin + ids or [self.tokenizer.end_of_text], cut

    def schema(self, contexts: Sequence[str], ending: str) -> list[Request]:
        return [self.choices(context, [ending]) for context in contexts]

    def continuation(self, context: str, delimiter: str, answer: str) -> Request:
        return self.choices(context, [delimiter + answer])


class _Core:
    """nanochat's way: encode whole texts after a leading token, and cut where they differ."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def _encode(self, text: str) -> list[int]:
        return (self.tokenizer.begin or [self.tokenizer.end_of_text]) + self.tokenizer.encode(text)

    def choices(self, context: str, endings: Sequence[str]) -> Request:
        texts = [self._encode(context + ending) for ending in endings]
        cut = _cut(texts)
        return texts[0][:cut], [ids[cut:] for ids in texts]

    def schema(self, contexts: Sequence[str], ending: str) -> list[Request]:
        texts = [self._encode(context + ending) for context in contexts]
        length = _cut([ids[::-1] for ids in texts])
        return [(ids[:-length], [ids[-length:]]) for ids in texts]

    def continuation(self, context: str, delimiter: str, answer: str) -> Request:
        question = context.strip() + delimiter
        whole = self._encode(question + answer)
        cut = _cut([[*self._encode(question.strip()), -1], whole])
        return whole[:cut], [whole[cut:]]


def _cut(texts: list[list[int]]) -> int:
    """Count the leading tokens that all have in common, leaving one at least on either side."""
    return max(1, min(shared_start(*texts), min(map(len, texts)) - 1))
