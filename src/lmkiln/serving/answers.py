"""A request's completions, and the shapes in which they are sent."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lmkiln.inference.completion import Completion
from lmkiln.serving.engine import Reply
from lmkiln.serving.logprobs import LogProbs
from lmkiln.serving.protocol import Ask, ChatAsk, Refusal, TextAsk


@dataclass(frozen=True)
class Piece:
    """A part of one choice. Its last has a reason."""

    index: int
    text: str = ""
    logprobs: dict[str, list[Any]] | None = None
    finish_reason: str | None = None


class Answer:
    def __init__(self, ask: Ask, completions: Sequence[Completion]) -> None:
        self.ask, self.completions = ask, completions
        self.is_chat = isinstance(ask, ChatAsk)
        chat_object = "chat.completion.chunk" if ask.stream else "chat.completion"
        self.head = {
            "id": f"{'chatcmpl' if self.is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_object if self.is_chat else "text_completion",
            "created": int(time.time()),
            "model": ask.model,
        }

    def pieces(self) -> Iterator[Piece]:
        """Generate the choices one after another. This runs in the engine's thread."""
        for index, completion in enumerate(self.completions):
            scores = None
            if isinstance(ask := self.ask, TextAsk) and ask.logprobs is not None:
                scores = LogProbs(completion.tokenizer, ask.logprobs)
                completion.watch = scores.add
            if isinstance(ask, TextAsk) and ask.echo:
                if scores:
                    scores.add_prompt(completion.model, completion.prompt_ids)
                prompt = ask.prompts()[index]
                text = prompt if isinstance(prompt, str) else completion.tokenizer.decode(prompt)
                yield Piece(index, text, scores.take() if scores else None)
            for text in completion:
                yield Piece(index, text, scores.take() if scores else None)
            yield Piece(index, finish_reason=completion.finish_reason)

    async def whole(self, reply: Reply[Piece]) -> dict[str, Any]:
        by_choice: list[list[Piece]] = [[Piece(n)] for n in range(len(self.completions))]
        async for piece in reply:
            by_choice[piece.index].append(piece)
        choices = [self._choice(_joined(pieces), opens=True) for pieces in by_choice]
        return self.head | {"choices": choices} | self._usage()

    async def events(self, reply: Reply[Piece]) -> AsyncIterator[str]:
        if self.is_chat:
            yield _event(self.head | {"choices": [self._choice(Piece(0), opens=True)]})
        try:
            async for piece in reply:
                if piece.text or piece.finish_reason or (piece.logprobs or {}).get("tokens"):
                    yield _event(self.head | {"choices": [self._choice(piece)]})
        except Refusal as refusal:
            yield _event(refusal.body)
            return
        if self.ask.stream_options.include_usage:
            yield _event(self.head | {"choices": []} | self._usage())
        yield "data: [DONE]\n\n"

    def _choice(self, piece: Piece, *, opens: bool = False) -> dict[str, Any]:
        message = ({"role": "assistant"} if opens else {}) | {"content": piece.text}
        said: dict[str, Any] = {"text": piece.text}
        if self.is_chat:
            said = {"delta" if self.ask.stream else "message": message}
        ending = {"logprobs": piece.logprobs, "finish_reason": piece.finish_reason}
        return {"index": piece.index, **said, **ending}

    def _usage(self) -> dict[str, Any]:
        read = sum(len(completion.prompt_ids) for completion in self.completions)
        made = sum(completion.new_tokens for completion in self.completions)
        return {
            "usage": {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}
        }


def _joined(pieces: Sequence[Piece]) -> Piece:
    scored = [piece.logprobs for piece in pieces if piece.logprobs]
    logprobs = (
        {key: [x for part in scored for x in part[key]] for key in scored[0]} if scored else None
    )
    text = "".join(piece.text for piece in pieces)
    return Piece(pieces[0].index, text, logprobs, pieces[-1].finish_reason)


def _event(content: object) -> str:
    return f"data: {json.dumps(content)}\n\n"
