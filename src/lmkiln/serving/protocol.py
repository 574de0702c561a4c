"""The part of OpenAI's requests that is supported. Any other option or value is refused."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from lmkiln.config import Config, Fraction

BODY_LIMIT = 2**20  # bytes
TOKEN_LIMIT = 4096  # in one reply

Tokens = Annotated[int, Field(ge=1, le=TOKEN_LIMIT)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
NoPenalty = Annotated[float, Field(ge=0, le=0)]


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        kind = {429: "rate_limit_error", 500: "server_error"}.get(status, "invalid_request_error")
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Options(Config):
    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, content: Any) -> Any:
        if isinstance(content, dict):
            return {key: value for key, value in content.items() if value is not None}
        return content


class StreamOptions(_Options):
    include_usage: bool = False


class Ask(_Options):
    model: str
    max_tokens: Tokens = 16
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Fraction = 1.0
    top_k: Annotated[int, Field(ge=0)] = 0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: Annotated[list[Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""
    # Clients send these unasked. Only the value that changes nothing is taken.
    n: Literal[1] = 1
    presence_penalty: NoPenalty = 0
    frequency_penalty: NoPenalty = 0
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] = {}
    logprobs: Annotated[bool, Field(le=0)] = False

    @field_validator("stop", mode="before")
    @classmethod
    def _one_is_a_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            content = json.loads(body)
            json.dumps(content, ensure_ascii=False).encode()  # half of a surrogate pair is no text
            return cls.model_validate(content)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            param = ".".join(map(str, error["loc"])) or None
            reason = "It is not supported" if error["type"] == "extra_forbidden" else error["msg"]
            raise Refusal(400, f"{param or 'The body'}: {reason}.", param) from None
        except (ValueError, RecursionError):
            raise Refusal(400, "The body is not valid JSON in UTF-8.") from None

    def text(self) -> str:
        raise NotImplementedError

    def stops(self) -> list[str]:
        return self.stop

    def length(self) -> int:
        return self.max_tokens


class TextAsk(Ask):
    prompt: str = ""
    best_of: Literal[1] = 1
    echo: Annotated[bool, Field(le=0)] = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _a_list_of_one(cls, prompt: Any) -> Any:
        return prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt

    def text(self) -> str:
        return self.prompt


class TextPart(Config):
    type: Literal["text"]
    text: str


class Message(_Options):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    def line(self) -> str:
        speaker = "System" if self.role == "developer" else self.role.capitalize()
        said = self.content
        return f"{speaker}: {said if isinstance(said, str) else ''.join(p.text for p in said)}\n"


class ChatAsk(Ask):
    """A base model knows no chat format, so it is shown a plain transcript to continue."""

    messages: Annotated[list[Message], Field(min_length=1)]
    max_tokens: Tokens = 256
    max_completion_tokens: Tokens | None = None

    def text(self) -> str:
        return "".join(message.line() for message in self.messages) + "Assistant:"

    def stops(self) -> list[str]:
        return [*self.stop, "\nUser:", "\nSystem:", "\nAssistant:"]

    def length(self) -> int:
        return self.max_completion_tokens or self.max_tokens
