"""The supported part of OpenAI's requests. Any other option or value is refused by name.

Clients send many options by default. Of those, the value that changes nothing is accepted.
"""

import json
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from lmkiln.config import Config, Fraction
from lmkiln.data.tokenizer import template

BODY_LIMIT = 2**20  # bytes
CHOICE_LIMIT = 256  # in one request: its prompts, times n


class ApiError(Exception):
    """An error, as OpenAI's clients expect it."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        kind = {429: "rate_limit_error", 500: "server_error"}.get(status, "invalid_request_error")
        self.status, self.message = status, message
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def only(*idle: object) -> AfterValidator:
    """Accept an option only with the values that change nothing."""

    def check(value: object) -> object:
        if value not in idle:
            raise ValueError(f"It is not supported, except as {' or '.join(map(json.dumps, idle))}")
        return value

    return AfterValidator(check)


def _joined_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "input_text", "output_text") or type(part.get("text")) is not str:
            raise ValueError(f"Only parts with text are supported, and one has the type {kind}")
    return "".join(part["text"] for part in content)


Text = Annotated[str, BeforeValidator(_joined_parts)]
Tokens = Annotated[int, Field(ge=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Ids = list[Annotated[int, Field(ge=0)]]
Off = Annotated[Any, only(False)]
Empty = Annotated[Any, only([])]


class Part(Config):
    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, content: Any) -> Any:
        if isinstance(content, dict):
            return {key: value for key, value in content.items() if value is not None}
        return content


class StreamOptions(Part):
    include_usage: bool = False
    include_obfuscation: Off = False


class Options(Part):
    """What every route takes."""

    model: str | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Fraction = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0  # vLLM's clients write -1 for all
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    stop: Annotated[list[Annotated[str, Field(max_length=256)]], Field(max_length=16)] = []
    n: Annotated[int, Field(ge=1, le=CHOICE_LIMIT)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Labels, which never change a reply.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    metadata: dict[str, Any] = {}
    # Not supported.
    logit_bias: Annotated[Any, only({})] = {}
    repetition_penalty: Annotated[Any, only(1)] = 1
    min_p: Annotated[Any, only(0)] = 0
    store: Off = False
    service_tier: Annotated[Any, only("auto", "default")] = "auto"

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
            if error["type"] == "extra_forbidden":
                reason = "It is not supported"
            message = f"{param or 'The body'}: {reason.removeprefix('Value error, ')}."
            raise ApiError(400, message, param) from None
        except (ValueError, RecursionError):
            raise ApiError(400, "The body is not valid JSON in UTF-8.") from None


class TextOptions(Options):
    prompt: str | list[str | Ids] = ""
    max_tokens: Annotated[int, Field(ge=0)] = 16
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: Annotated[Any, only(1)] = 1
    suffix: Annotated[Any, only("")] = ""

    @field_validator("prompt", mode="before")
    @classmethod
    def _ids_are_one_prompt(cls, prompt: Any) -> Any:
        is_ids = isinstance(prompt, list) and all(type(item) is int for item in prompt)
        return [prompt] if is_ids else prompt

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs

    def prompts(self) -> list[str | list[int]]:
        return [self.prompt] if isinstance(self.prompt, str) else self.prompt


class Echoed(Part):
    """What a client sends back from an earlier answer. It may have added fields of its own."""

    model_config = ConfigDict(extra="ignore")


class FunctionCall(Echoed):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Echoed):
    id: str = ""
    function: FunctionCall

    def plain(self) -> dict[str, Any]:
        """Templates expect the arguments as an object."""
        arguments: Any = self.function.arguments
        with suppress(ValueError, TypeError, RecursionError):
            json.dumps(parsed := json.loads(arguments), ensure_ascii=False).encode()
            arguments = parsed
        function = {"name": self.function.name, "arguments": arguments}
        return {"id": self.id, "type": "function", "function": function}


class Message(Echoed):
    type: Annotated[Any, only("message")] = "message"
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = []
    tool_call_id: str = ""
    name: str = ""
    function_call: Annotated[Any, only(None)] = None
    audio: Annotated[Any, only(None)] = None

    def plain(self) -> template.Message:
        role = "system" if self.role == "developer" else self.role
        message = template.Message(role=role, content=self.content)
        if self.reasoning_content:
            message["reasoning_content"] = self.reasoning_content
        if self.tool_calls:
            message["tool_calls"] = [call.plain() for call in self.tool_calls]
        if role == "tool":
            message["tool_call_id"], message["name"] = self.tool_call_id, self.name
        return message


class Function(Part):
    name: Annotated[str, Field(min_length=1)]
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Tool(Part):
    type: Annotated[Any, only("function")] = "function"
    function: Function


class JsonSchema(Part):
    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field({}, alias="schema")
    strict: bool = True  # either way, the reply fits it


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("The type json_schema and the field json_schema go together")
        return self

    def required_schema(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class ChatOptions(Options):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_tokens: Tokens | None = None
    max_completion_tokens: Tokens | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    response_format: ResponseFormat = ResponseFormat()
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    # Not supported.
    functions: Empty = []
    function_call: Annotated[Any, only("none", "auto")] = "none"
    modalities: Annotated[Any, only([], ["text"])] = []
    reasoning_effort: Annotated[Any, only("none")] = "none"

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _is_a_choice(cls, choice: Any, validate: Any) -> Any:
        try:
            return validate(choice)
        except ValidationError:
            raise ValueError("It should be none, auto, required, or one function") from None

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    def callable_functions(self) -> list[Function]:
        functions = [tool.function for tool in self.tools if self.tool_choice != "none"]
        if isinstance(chosen := self.tool_choice, Tool):
            functions = [x for x in functions if x.name == chosen.function.name]
        if self.must_call and not functions:
            raise ApiError(400, "tool_choice needs a function that is in tools.", "tool_choice")
        return functions
