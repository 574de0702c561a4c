"""OpenAI's /v1/responses, for text and without stored state. A request is answered as a chat."""

import secrets
import time
from collections.abc import AsyncIterator
from itertools import count
from typing import Annotated, Any

from pydantic import Field, field_validator

from lmkiln.serving.answers import Json, event, token_counts, whole_pieces
from lmkiln.serving.engine import Reply
from lmkiln.serving.protocol import (
    ApiError,
    ChatOptions,
    Empty,
    Message,
    Off,
    Options,
    Part,
    ResponseFormat,
    Tokens,
    only,
)


class TextFormat(Part):
    format: ResponseFormat = ResponseFormat()

    @field_validator("format", mode="before")
    @classmethod
    def _as_in_a_chat(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("type") == "json_schema":
            fields = {key: value for key, value in given.items() if key != "type"}
            return {"type": "json_schema", "json_schema": fields}
        return given


class ResponseOptions(Options):
    input: Annotated[list[Message], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Tokens | None = None
    text: TextFormat = TextFormat()
    parallel_tool_calls: bool = True
    # Not supported.
    n: Annotated[Any, only(1)] = 1
    tools: Empty = []
    tool_choice: Annotated[Any, only("auto", "none")] = "auto"
    include: Empty = []
    background: Off = False
    truncation: Annotated[Any, only("disabled")] = "disabled"

    @field_validator("input", mode="before")
    @classmethod
    def _text_is_a_question(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    def as_chat(self) -> ChatOptions:
        opening = [Message(role="system", content=self.instructions)] if self.instructions else []
        return ChatOptions(
            **{
                key: getattr(self, key)
                for key in Options.model_fields
                if key in self.model_fields_set
            },
            messages=opening + self.input,
            max_tokens=self.max_output_tokens,
            response_format=self.text.format,
        )


class ResponseAnswer:
    def __init__(self, options: ResponseOptions, name: str, reply: Reply) -> None:
        self.reply, self.item_id = reply, f"msg_{secrets.token_hex(12)}"
        repeated = {"instructions", "max_output_tokens", "temperature", "top_p", "metadata"}
        repeated |= {"tools", "tool_choice", "parallel_tool_calls", "store"}
        self.head: Json = options.model_dump(include=repeated) | {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": name,
            "status": "in_progress",
            "output": [],
            "error": None,
        }

    async def whole(self) -> Json:
        (piece,) = await whole_pieces(self.reply)
        return self._response(piece.said.content, piece.finish_reason)

    async def events(self) -> AsyncIterator[str]:
        numbers, text, reason = count(), "", None
        place = {"item_id": self.item_id, "output_index": 0, "content_index": 0}

        def named(kind: str, **fields: Any) -> str:
            content = {"type": f"response.{kind}", "sequence_number": next(numbers), **fields}
            return f"event: response.{kind}\n{event(content)}"

        yield named("created", response=self.head) + named("in_progress", response=self.head)
        yield named("output_item.added", output_index=0, item=self._item([], "in_progress"))
        yield named("content_part.added", **place, part=_part(""))
        try:
            async for pieces in self.reply:
                deltas = [piece.said.content for piece in pieces if piece.said.content]
                text, reason = text + "".join(deltas), pieces[-1].finish_reason
                yield "".join(
                    named("output_text.delta", **place, delta=x, logprobs=[]) for x in deltas
                )
        except ApiError as error:
            failure = {"code": "server_error", "message": error.message}
            yield named("failed", response=self.head | {"status": "failed", "error": failure})
            return
        response = self._response(text, reason)
        yield named("output_text.done", **place, text=text, logprobs=[])
        yield named("content_part.done", **place, part=_part(text))
        yield named("output_item.done", output_index=0, item=response["output"][0])
        yield named(response["status"], response=response)

    def _item(self, parts: list[Json], status: str) -> Json:
        item = {"id": self.item_id, "type": "message", "role": "assistant"}
        return {**item, "status": status, "content": parts}

    def _response(self, text: str, finish_reason: str | None) -> Json:
        (read, made), is_cut = token_counts(self.reply.choices), finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        return self.head | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item([_part(text)], status)],
            "usage": {"input_tokens": read, "output_tokens": made, "total_tokens": read + made},
        }


def _part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}
