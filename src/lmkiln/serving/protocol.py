"""The supported part of OpenAI's requests. Any other option or value is refused.

Clients send many options by default. Of those, the value that changes nothing is accepted.
"""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from lmkiln.config import Config, Fraction
from lmkiln.data.tokenizer import template

BODY_LIMIT = 2**20  # bytes
TOKEN_LIMIT = 4096  # in one reply
PROMPT_LIMIT = 256  # in one request

Tokens = Annotated[int, Field(ge=1, le=TOKEN_LIMIT)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
NoPenalty = Annotated[float, Field(ge=0, le=0)]
Empty = Annotated[list[Any], Field(max_length=0)]
Off = Annotated[bool, Field(le=0)]
Ids = list[Annotated[int, Field(ge=0)]]


class ApiError(Exception):
    """An error, as OpenAI's clients expect it."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        kind = {429: "rate_limit_error", 500: "server_error"}.get(status, "invalid_request_error")
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Model(Config):
    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, content: Any) -> Any:
        if isinstance(content, dict):
            return {key: value for key, value in content.items() if value is not None}
        return content


class StreamOptions(_Model):
    include_usage: bool = False
    include_obfuscation: Off = False


class Options(_Model):
    model: str
    max_tokens: Tokens = 16
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Fraction = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0  # vLLM's clients write -1 for all
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: Annotated[list[Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Labels, which never change a reply.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    metadata: dict[str, Any] = {}
    # Only the value that changes nothing.
    n: Literal[1] = 1
    presence_penalty: NoPenalty = 0
    frequency_penalty: NoPenalty = 0
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] = {}
    repetition_penalty: Annotated[float, Field(ge=1, le=1)] = 1
    min_p: NoPenalty = 0
    store: Off = False
    service_tier: Literal["auto", "default"] = "auto"

    @field_validator("stop", mode="before")
    @classmethod
    def _one_is_a_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            content = json.loads(body)
            json.dumps(content, ensure_ascii=False).encode()  # a lone surrogate is not text
            return cls.model_validate(content)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            place = error["loc"][:1] if error["loc"][:1] == ("prompt",) else error["loc"]
            param, reason = ".".join(map(str, place)) or None, error["msg"]
            if error["type"] == "extra_forbidden" or error.get("ctx", {}).get("max_length") == 0:
                reason = "It is not supported"
            raise ApiError(400, f"{param or 'The body'}: {reason}.", param) from None
        except (ValueError, RecursionError):
            raise ApiError(400, "The body is not valid JSON in UTF-8.") from None

    def length(self) -> int:
        return self.max_tokens


class TextOptions(Options):
    prompt: str | list[str | Ids] = ""
    max_tokens: Annotated[int, Field(ge=0, le=TOKEN_LIMIT)] = 16
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None  # how many alternatives
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    @field_validator("prompt", mode="before")
    @classmethod
    def _ids_are_one_prompt(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and all(type(item) is int for item in prompt):
            return [prompt]
        if isinstance(prompt, list) and len(prompt) > PROMPT_LIMIT:
            raise ValueError(f"At most {PROMPT_LIMIT} prompts are allowed")
        return prompt

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs

    def prompts(self) -> list[str | list[int]]:
        return [self.prompt] if isinstance(self.prompt, str) else self.prompt


class TextPart(_Model):
    type: Literal["text"]
    text: str
    cache_control: dict[str, Any] = {}


class Message(_Model):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str = ""
    tool_calls: Empty = []
    annotations: Empty = []

    def plain(self) -> template.Message:
        role, said = "system" if self.role == "developer" else self.role, self.content
        text = said if isinstance(said, str) else "".join(part.text for part in said)
        return template.Message(role=role, content=text)


class ResponseFormat(Config):
    type: Literal["text"] = "text"


class ChatOptions(Options):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_tokens: Tokens = 256
    max_completion_tokens: Tokens | None = None
    # Only the value that changes nothing.
    logprobs: Off = False
    top_logprobs: Literal[0] = 0
    tools: Empty = []
    functions: Empty = []
    tool_choice: Literal["none", "auto"] = "none"
    function_call: Literal["none", "auto"] = "none"
    parallel_tool_calls: bool = False
    response_format: ResponseFormat = ResponseFormat()
    modalities: list[Literal["text"]] = []
    reasoning_effort: Literal["none"] = "none"

    def conversation(self) -> list[template.Message]:
        return [message.plain() for message in self.messages]

    def length(self) -> int:
        return self.max_completion_tokens or self.max_tokens
