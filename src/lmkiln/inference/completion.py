"""A prompt's continuation, or a chat's reply, as a stream of text."""

import codecs
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from lmkiln.console import warn
from lmkiln.data.tokenizer.template import ChatTemplate, Message
from lmkiln.inference.batch import Generation
from lmkiln.inference.decoding import Decoder
from lmkiln.inference.sampling import Sampling

LOOK_BACK = 8  # tokens of a prompt, which show whether it has any text


class Settings(NamedTuple):
    max_tokens: int
    sampling: Sampling
    stop: Sequence[str] = ()


class Completion:
    """Iterating yields the text as it becomes final. Those that are started decode together."""

    def __init__(
        self,
        decoder: Decoder,
        prompt: str | Sequence[int],
        settings: Settings,
        stop_ids: Collection[int] = (),
    ) -> None:
        self.decoder, self.tokenizer = decoder, (tokenizer := decoder.tokenizer)
        ids = tokenizer.begin + tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        self.generation = Generation(
            list(ids) or [tokenizer.end_of_text],
            settings.max_tokens,
            settings.sampling,
            frozenset({tokenizer.end_of_text, *tokenizer.special.stops, *stop_ids}),
            on_token=self._decode_text,
        )
        self.stop = [text for text in settings.stop if text]
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._is_blank = not tokenizer.decode(self.generation.prompt[-LOOK_BACK:])
        self.drops_space = False  # at the start of the text
        self.ending: Callable[[list[int]], bytes] = lambda tokens: b""  # of a text that is cut off
        self._is_started, self._tokens_read = False, 0
        self._final, self._held = "", ""  # text to be taken; text that may begin a stop string

    @property
    def cut_notice(self) -> str | None:
        length, context = len(self.generation.prompt), self.decoder.context
        if length <= context:
            return None
        return f"The prompt has {length:,} tokens. The model sees its last {context:,}."

    def start(self) -> None:
        if not self._is_started:
            self._is_started = True
            self.decoder.add(self.generation)

    def take(self) -> str:
        """Return the text that has become final since the last call."""
        self._decode_text()
        text, self._final = self._final, ""
        return text

    def __iter__(self) -> Iterator[str]:
        self.start()
        try:
            is_last = False
            while not is_last:
                with self.decoder.lock:
                    if not self.generation.finish_reason:
                        self.decoder.step()
                    text, is_last = self.take(), bool(self.generation.finish_reason)
                if text:
                    yield text
        finally:
            self.generation.end()

    def _decode_text(self) -> None:
        generation = self.generation
        new = generation.tokens[self._tokens_read :]
        if not new:
            return
        self._tokens_read += len(new)
        data = b"".join(self._bytes(token) for token in new if token not in generation.stop_ids)
        if generation.finish_reason == "length":
            data += self.ending(generation.tokens)
        is_last = bool(generation.finish_reason)
        text = self._held + self._characters.decode(data, final=is_last)
        if found := [text.index(stop) for stop in self.stop if stop in text]:
            text, is_last, generation.finish_reason = text[: min(found)], True, "stop"
        end = len(text) if is_last else unfinished_from(text, self.stop)
        self._final, self._held = self._final + text[:end], text[end:]

    def _bytes(self, token: int) -> bytes:
        data = self.tokenizer.token_bytes(token)
        if self.drops_space:
            self.drops_space = not (data := data.lstrip(b" "))
        if self._is_blank and data:  # some tokenizers drop the space before a text's first word
            self._is_blank = False
            return data[1:] if self.tokenizer.decode_bytes([token]) == data[1:] else data
        return data


def unfinished_from(text: str, marks: Sequence[str]) -> int:
    """Return where the text ends in what may be the start of a mark, or else its length."""
    starts = (n for n in range(len(text)) for mark in marks if mark.startswith(text[n:]))
    return next(starts, len(text)) if marks else len(text)


def texts_of(completions: Sequence[Completion]) -> Iterator[str]:
    """Generate them together, and yield each whole text in order."""
    try:
        for completion in completions:
            if completion.cut_notice:
                warn(completion.cut_notice)
            completion.start()
        yield from map("".join, completions)
    finally:
        for completion in completions:
            completion.generation.end()


def reply(
    decoder: Decoder, template: ChatTemplate, prompt: Sequence[int], settings: Settings
) -> Completion:
    """Return the model's next turn, after a conversation that the template has tokenized."""
    settings = settings._replace(stop=[*settings.stop, *template.stop_strings])
    completion = Completion(decoder, prompt, settings, template.stop_ids)
    completion.drops_space = bool(template.stop_strings)  # the one after "Assistant:"
    return completion


def recent_turns(
    template: ChatTemplate, messages: Sequence[Message], context: int, max_tokens: int
) -> list[int]:
    """Tokenize a conversation, without its earliest turns if they leave no room for a reply."""
    opening = [x for x in messages[:1] if x["role"] == "system"]
    turns, room = messages[len(opening) :], context - min(max_tokens, context // 4)
    if len(whole := template.prompt(messages)) <= room:
        return whole

    def fits(start: int) -> bool:
        return len(template.prompt([*opening, *turns[start:]])) <= room

    starts = [n for n, turn in enumerate(turns) if n == 0 or turn["role"] == "user"]
    if first := starts[bisect_left(starts[:-1], True, key=fits)]:
        warn(f"The earliest {first} turns no longer fit in the context of {context:,}.")
    return template.prompt([*opening, *turns[first:]])
