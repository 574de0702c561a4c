"""A request's completions and log-probabilities, as OpenAI's responses and streamed events."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.inference.completion import Completion
from lmkiln.model.protocol import Model
from lmkiln.serving.engine import Reply
from lmkiln.serving.protocol import ApiError, ChatOptions, Options, TextOptions

LOGIT_ROWS = 256
LOGPROB_KEYS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class LogProbs:
    """The log-probabilities of a completion's tokens, before any temperature."""

    def __init__(self, tokenizer: Tokenizer, alternatives: int) -> None:
        self.tokenizer, self.alternatives = tokenizer, alternatives
        self._names = {n: name for name, n in tokenizer.special_ids.items()}
        self._entries: list[tuple[str, float | None, dict[str, float] | None, int]] = []
        self._offset = 0

    @torch.no_grad()
    def add_prompt(self, model: Model, ids: Sequence[int]) -> None:
        """Add a prompt's tokens. Nothing predicts its first."""
        self._append(ids[0], None, None)
        if len(ids) > 1:
            hidden = model(torch.tensor([ids[:-1]], device=model.device))[0]
            rows = (row for part in hidden.split(LOGIT_ROWS) for row in model.logits(part).cpu())
            for logits, token in zip(rows, ids[1:], strict=True):
                self.add(logits, token)

    def add(self, logits: Tensor, token: int) -> None:
        values = logits.log_softmax(-1)
        likeliest = values[: self.tokenizer.vocab_size].topk(self.alternatives).indices.tolist()
        top: dict[str, float] = {}
        for other in (*likeliest, token):  # partial characters collide: keep the likeliest
            top.setdefault(self._text(other), float(values[other]))
        self._append(token, float(values[token]), top)

    def take(self) -> dict[str, list[Any]]:
        """Return what has been added since the last call."""
        entries, self._entries = self._entries, []
        return {key: [entry[n] for entry in entries] for n, key in enumerate(LOGPROB_KEYS)}

    def _append(self, token: int, value: float | None, top: dict[str, float] | None) -> None:
        self._entries.append((text := self._text(token), value, top, self._offset))
        self._offset += 0 if token in self._names else len(text)

    def _text(self, token: int) -> str:
        if token in self._names:
            return self._names[token]
        anchor = self.tokenizer.encode("a")  # some drop the space before a first word
        return self.tokenizer.decode([*anchor, token]).removeprefix(self.tokenizer.decode(anchor))


@dataclass(frozen=True)
class Piece:
    """A part of one choice. The last part has a finish reason."""

    index: int
    text: str = ""
    logprobs: dict[str, list[Any]] | None = None
    finish_reason: str | None = None


class Answer:
    def __init__(self, options: Options, completions: Sequence[Completion]) -> None:
        self.options, self.completions = options, completions
        self.is_chat = isinstance(options, ChatOptions)
        chat_object = "chat.completion.chunk" if options.stream else "chat.completion"
        self.head = {
            "id": f"{'chatcmpl' if self.is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_object if self.is_chat else "text_completion",
            "created": int(time.time()),
            "model": options.model,
        }

    def pieces(self) -> Iterator[Piece]:
        """Generate the choices one after another. This runs in the engine's thread."""
        for index, completion in enumerate(self.completions):
            scores = None
            if isinstance(options := self.options, TextOptions) and options.logprobs is not None:
                scores = LogProbs(completion.tokenizer, options.logprobs)
                completion.watch = scores.add
            if isinstance(options, TextOptions) and options.echo:
                if scores:
                    scores.add_prompt(completion.model, completion.prompt_ids)
                prompt = options.prompts()[index]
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
        return self.head | {"choices": choices, "usage": self._usage()}

    async def events(self, reply: Reply[Piece]) -> AsyncIterator[str]:
        if self.is_chat:
            yield _event(self.head | {"choices": [self._choice(Piece(0), opens=True)]})
        try:
            async for piece in reply:
                if piece.text or piece.finish_reason or (piece.logprobs or {}).get("tokens"):
                    yield _event(self.head | {"choices": [self._choice(piece)]})
        except ApiError as error:
            yield _event(error.body)
            return
        if self.options.stream_options.include_usage:
            yield _event(self.head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _choice(self, piece: Piece, *, opens: bool = False) -> dict[str, Any]:
        message = ({"role": "assistant"} if opens else {}) | {"content": piece.text}
        said: dict[str, Any] = {"text": piece.text}
        if self.is_chat:
            said = {"delta" if self.options.stream else "message": message}
        ending = {"logprobs": piece.logprobs, "finish_reason": piece.finish_reason}
        return {"index": piece.index, **said, **ending}

    def _usage(self) -> dict[str, Any]:
        read = sum(len(completion.prompt_ids) for completion in self.completions)
        made = sum(completion.new_tokens for completion in self.completions)
        return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}


def _joined(pieces: Sequence[Piece]) -> Piece:
    scored = [piece.logprobs for piece in pieces if piece.logprobs]
    logprobs = {key: [x for part in scored for x in part[key]] for key in LOGPROB_KEYS}
    text = "".join(piece.text for piece in pieces)
    return Piece(pieces[0].index, text, logprobs if scored else None, pieces[-1].finish_reason)


def _event(content: object) -> str:
    return f"data: {json.dumps(content)}\n\n"
