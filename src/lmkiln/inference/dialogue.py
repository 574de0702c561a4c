"""A conversation with a model that goes on, turn by turn."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace

from lmkiln.console import warn
from lmkiln.data.tokenizer.template import ChatTemplate, Message
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.inference.completion import reply
from lmkiln.inference.decoding import Sampling
from lmkiln.model.build import Model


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
