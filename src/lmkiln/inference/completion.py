"""A prompt's continuation, or a chat's reply, as a stream of text."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice
from typing import Literal

from torch import Tensor

from lmkiln.data.tokenizer.template import ChatTemplate, Message
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.inference.decoding import Sampling, generate
from lmkiln.model.build import Model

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
