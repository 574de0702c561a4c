"""The answers of /v1/completions and /v1/chat/completions, whole and as streamed events."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from itertools import islice
from typing import Any

from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.serving.choices import Choice, Piece, Scored
from lmkiln.serving.engine import Reply
from lmkiln.serving.protocol import ApiError, ChatOptions, TextOptions
from lmkiln.serving.tools import Said

Json = dict[str, Any]


class Answer:
    def __init__(
        self, options: TextOptions | ChatOptions, name: str, tokenizer: Tokenizer, reply: Reply
    ) -> None:
        self.options, self.tokenizer, self.reply = options, tokenizer, reply
        self.is_chat = isinstance(options, ChatOptions)
        chat_object = "chat.completion.chunk" if options.stream else "chat.completion"
        self.head = {
            "id": f"{'chatcmpl' if self.is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_object if self.is_chat else "text_completion",
            "created": int(time.time()),
            "model": name,
        }
        self._names = {n: name for name, n in tokenizer.special_ids.items()}
        self._offsets = [0] * len(reply.choices)  # of the next token, in each choice's text

    async def whole(self) -> Json:
        choices = [self._choice(piece, opens=True) for piece in await whole_pieces(self.reply)]
        return self.head | {"choices": choices, "usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        for choice in self.reply.choices if self.is_chat else ():
            yield event(self.head | {"choices": [self._choice(Piece(choice.index), opens=True)]})
        try:
            async for pieces in self.reply:
                yield "".join(event(self.head | {"choices": [self._choice(x)]}) for x in pieces)
        except ApiError as error:
            yield event(error.body)
            return
        if self.options.stream_options.include_usage:
            yield event(self.head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _choice(self, piece: Piece, *, opens: bool = False) -> Json:
        said: Json = {"text": piece.said.content}
        if self.is_chat:
            message = ({"role": "assistant"} if opens else {}) | self._message(piece.said)
            said = {"delta" if self.options.stream else "message": message}
        logprobs = self._chat_logprobs if self.is_chat else self._text_logprobs
        ending = {"logprobs": logprobs(piece) if piece.scored else None}
        return {"index": piece.index, **said, **ending, "finish_reason": piece.finish_reason}

    def _message(self, said: Said) -> Json:
        message: Json = {"content": said.content or (None if said.calls else "")}
        if said.reasoning:
            message["reasoning_content"] = said.reasoning
        if said.calls:
            keys = ("index",) * self.options.stream + ("id", "type", "function")
            message["tool_calls"] = [{key: call[key] for key in keys} for call in said.calls]
        return message

    def _chat_logprobs(self, piece: Piece) -> Json:
        assert isinstance(self.options, ChatOptions)
        count = self.options.top_logprobs

        def entry(token: int, logprob: float) -> Json:
            data = list(self.tokenizer.token_bytes(token))
            return {"token": self._text(token), "logprob": logprob, "bytes": data}

        stop_ids, content = self.reply.choices[piece.index].completion.generation.stop_ids, []
        for token, scores in piece.scored:
            if scores and token not in stop_ids:
                top = [entry(*x) for x in islice(scores.likeliest.items(), count)]
                content.append(entry(token, scores.own) | {"top_logprobs": top})
        return {"content": content, "refusal": None}

    def _text_logprobs(self, piece: Piece) -> Json:
        offsets = []
        for token, _ in piece.scored:
            offsets.append(self._offsets[piece.index])
            self._offsets[piece.index] += 0 if token in self._names else len(self._text(token))
        return {
            "tokens": [self._text(token) for token, _ in piece.scored],
            "token_logprobs": [scores and scores.own for _, scores in piece.scored],
            "top_logprobs": list(map(self._top_texts, piece.scored)),
            "text_offset": offsets,
        }

    def _top_texts(self, scored: Scored) -> dict[str, float] | None:
        token, scores = scored
        if not scores:
            return None
        top: dict[str, float] = {}
        likeliest = islice(scores.likeliest.items(), self.options.logprobs)
        for other, logprob in (*likeliest, (token, scores.own)):
            top.setdefault(self._text(other), logprob)  # partial characters collide: keep the first
        return top

    def _text(self, token: int) -> str:
        return self._names.get(token) or self.tokenizer.token_bytes(token).decode(errors="replace")

    def _usage(self) -> Json:
        read, made = token_counts(self.reply.choices, self.options.n)
        return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}


def token_counts(choices: Sequence[Choice], n: int = 1) -> tuple[int, int]:
    """Count the tokens of the prompts, each of which has n choices, and those of the replies."""
    generations = [choice.completion.generation for choice in choices]
    return sum(len(x.prompt) for x in generations[::n]), sum(len(x.tokens) for x in generations)


async def whole_pieces(reply: Reply) -> list[Piece]:
    """Wait for the reply, and join each choice's pieces."""
    wholes = [Piece(choice.index) for choice in reply.choices]
    async for pieces in reply:
        for piece in pieces:
            whole = wholes[piece.index]
            whole.said.content += piece.said.content
            whole.said.reasoning += piece.said.reasoning
            whole.said.calls += piece.said.calls
            whole.scored += piece.scored
            whole.finish_reason = piece.finish_reason
    return wholes


def event(content: object) -> str:
    return f"data: {json.dumps(content)}\n\n"
