"""A prompt's continuation, or a chat's reply, as a stream of text."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Literal

from torch import Tensor

from lmkiln.console import warn
from lmkiln.data.tokenizer.template import ChatTemplate, Message
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.inference.decoding import Sampling, generate
from lmkiln.model.protocol import Model

UNFINISHED = "\ufffd"  # what the first bytes of a character decode to
LOOK_BACK = 8  # tokens decoded again with each new one: some drop the space before a first word


class Completion:
    """Iterating yields once for each token: the text that is now final, which may be empty."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        prompt: str | Sequence[int],
        max_tokens: int,
        sampling: Sampling,
        stop: Sequence[str] = (),
        stop_ids: Collection[int] = (),
    ) -> None:
        self.model, self.tokenizer, self.sampling = model, tokenizer, sampling
        self.max_tokens, self.stop = max_tokens, [text for text in stop if text]
        ids = tokenizer.begin + tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        self.prompt_ids = list(ids) or [tokenizer.end_of_text]
        self.stop_ids = {tokenizer.end_of_text, *tokenizer.special.stops, *stop_ids}
        self.watch: Callable[[Tensor, int], object] | None = None  # as `generate` takes it
        self.new_tokens = 0
        self.finish_reason: Literal["stop", "length"] = "length"

    @property
    def cut_notice(self) -> str | None:
        length, context = len(self.prompt_ids), self.model.shape.context
        if length <= context:
            return None
        return f"The prompt has {length:,} tokens. The model sees its last {context:,}."

    def __iter__(self) -> Iterator[str]:
        held = ""  # text that may be the start of a stop string
        for text in self._characters():
            held += text
            if found := [held.index(stop) for stop in self.stop if stop in held]:
                self.finish_reason = "stop"
                yield held[: min(found)]
                return
            final = next(
                (n for n in range(len(held)) if any(s.startswith(held[n:]) for s in self.stop)),
                len(held),
            )
            yield held[:final]
            held = held[final:]
        yield held

    def _characters(self) -> Iterator[str]:
        decode, ids = self.tokenizer.decode, self.prompt_ids[-LOOK_BACK:]
        shown = len(decode(ids))
        tokens = generate(
            self.model, self.prompt_ids, self.sampling, self.tokenizer.vocab_size, self.watch
        )
        for token in islice(tokens, self.max_tokens):
            self.new_tokens += 1
            if token in self.stop_ids:
                self.finish_reason = "stop"
                break
            ids.append(token)
            text = decode(ids)
            whole = text.rstrip(UNFINISHED)
            yield whole[shown:]
            shown = max(shown, len(whole))
            if whole == text:
                ids = ids[-LOOK_BACK:]
                shown = len(decode(ids))
        if rest := decode(ids)[shown:]:  # bytes that never became a character
            yield rest


def reply(
    model: Model,
    template: ChatTemplate,
    messages: Sequence[Message],
    max_tokens: int,
    sampling: Sampling,
    stop: Sequence[str] = (),
) -> Completion:
    """Return the model's next turn in a conversation."""
    prompt, stops = template.prompt(messages), [*stop, *template.stop_strings]
    return Completion(
        model, template.tokenizer, prompt, max_tokens, sampling, stops, template.stop_ids
    )


class Dialogue:
    """A conversation that goes on turn by turn, and forgets what no longer fits."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        max_tokens: int,
        sampling: Sampling,
        stop: Sequence[str] = (),
        system: str | None = None,
    ) -> None:
        self.model, self.template = model, ChatTemplate(tokenizer)
        self.max_tokens, self.sampling, self.stop = max_tokens, sampling, stop
        self.opening = [Message(role="system", content=system)] if system else []
        self.turns: list[Message] = []
        self._replies = 0

    def resume(self, messages: Sequence[Message]) -> None:
        """Continue a conversation. The next reply gets the seed that it would have had here."""
        self.opening = [x for x in messages[:1] if x["role"] == "system"]
        self.turns = list(messages[len(self.opening) :])
        self._replies = sum(turn["role"] == "assistant" for turn in self.turns)

    def ask(self, question: str) -> Iterator[str]:
        """Yield the reply as it is generated. If the caller stops early, that much is kept."""
        self.turns.append(Message(role="user", content=question))
        self._make_room()
        sampling = replace(self.sampling, seed=self.sampling.seed + self._replies)
        messages, self._replies = self.opening + self.turns, self._replies + 1
        completion = reply(
            self.model, self.template, messages, self.max_tokens, sampling, self.stop
        )
        if completion.cut_notice:
            warn(completion.cut_notice)
        self.turns.append(said := Message(role="assistant", content=""))
        for text in completion:
            if self.template.stop_strings and not said["content"]:  # the space after "Assistant:"
                text = text.lstrip(" ")
            said["content"] += text
            yield text

    def _make_room(self) -> None:
        """Forget the earliest turns, until the prompt leaves room for a reply."""
        context, before = self.model.shape.context, len(self.turns)
        room = context - min(self.max_tokens, context // 4)

        def fits(start: int) -> bool:
            return len(self.template.prompt(self.opening + self.turns[start:])) <= room

        starts = [n for n, turn in enumerate(self.turns) if n == 0 or turn["role"] == "user"]
        del self.turns[: starts[bisect_left(starts[:-1], True, key=fits)]]
        if forgotten := before - len(self.turns):
            warn(f"The earliest {forgotten} turns no longer fit in the context of {context:,}.")
