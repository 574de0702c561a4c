"""A conversation as tokens, by a model's own chat template."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any, NoReturn, NotRequired, TypedDict

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lmkiln.data.tokenizer.tokenizers import CHAT_TOKENS, TURN_END, Tokenizer
from lmkiln.errors import LmkilnError

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# A base model knows no chat format, so it is shown a plain transcript to continue.
TRANSCRIPT = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
TRANSCRIPT_STOPS = ("\nUser:", "\nSystem:", "\nAssistant:")
TODAY = date(2025, 1, 1)  # for templates that tell the date, so that tokens never depend on it

# Unicode noncharacters. During rendering, the first two mark a reply, and the third breaks up any
# special token's name in a message.
_OPEN, _CLOSE, _BREAK = _MARKS = "\ufdd0\ufdd1\ufdd2"
_WITHOUT_MARKS = dict.fromkeys(map(ord, _MARKS))


class Message(TypedDict):
    role: str  # system, user, assistant or tool
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]  # as OpenAI's, with the arguments parsed
    tool_call_id: NotRequired[str]
    name: NotRequired[str]  # of the tool that answers


Tools = Sequence[dict[str, Any]]  # their definitions, in OpenAI's layout


@dataclass(frozen=True)
class Tokenized:
    ids: list[int]
    replies: list[range]  # where the assistant's tokens are, each reply with its end of turn


def with_chatml(tokenizer: Tokenizer) -> Tokenizer:
    """Return the tokenizer with ChatML for its template, and with that format's tokens."""
    tokenizer, old = tokenizer.with_tokens(CHAT_TOKENS), tokenizer.special
    changes = {
        "chat_template": "{{ bos_token }}" * len(tokenizer.begin) + CHATML,
        "names": old.names | {"eos_token": TURN_END},
        "stops": sorted({*old.stops, tokenizer.special_ids[TURN_END]}),
    }
    return tokenizer.with_special(old.model_copy(update=changes))


def token_names(tokenizer: Tokenizer) -> dict[str, str]:
    """Return the special tokens by role. End-of-text fills the roles that nothing else does."""
    by_id = {n: name for name, n in tokenizer.special_ids.items()}
    roles = dict.fromkeys(("bos_token", "eos_token", "pad_token"), by_id[tokenizer.end_of_text])
    begin = {"bos_token": by_id[tokenizer.begin[0]]} if tokenizer.begin else {}
    return roles | tokenizer.special.names | begin


class ChatTemplate:
    """Special tokens come from the template alone. In a message, their names are plain text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, source = tokenizer, tokenizer.special.chat_template
        self.stop_strings = () if source else TRANSCRIPT_STOPS
        names = sorted(tokenizer.special_ids, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, names))})")
        # A template comes with a model, so it is untrusted code. The settings are transformers'.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda x, **keys: json.dumps(x, ensure_ascii=False, **keys)
        names_of: dict[str, Any] = {"raise_exception": _refuse, "strftime_now": TODAY.strftime}
        source = source or "{{ bos_token }}" * len(tokenizer.begin) + TRANSCRIPT
        # transformers' own way to mark replies, which prints nothing.
        source = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", source)
        source = re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", source)
        try:
            self._template = environment.from_string(source, names_of | token_names(tokenizer))
        except jinja2.TemplateSyntaxError as error:
            raise LmkilnError(f"The model's chat template is not valid Jinja: {error}.") from None

    def render(self, messages: Sequence[Message], *, reply: bool = False, tools: Tools = ()) -> str:
        """Return the conversation as text. With `reply`, it ends where the next reply begins."""
        offered = {"tools": tools} if tools else {}
        try:
            return self._template.render(offered, messages=messages, add_generation_prompt=reply)
        except (jinja2.TemplateError, TypeError) as error:
            raise LmkilnError(f"The model's chat template refuses this: {error}") from None

    def prompt(self, messages: Sequence[Message], tools: Tools = ()) -> list[int]:
        """Return the ids after which the model gives its next reply."""
        messages, tools = self._all_plain([messages, tools])
        return self._encode(self.render(messages, reply=True, tools=tools)).ids

    def tokenize(self, messages: Sequence[Message]) -> Tokenized:
        """Return a whole conversation's ids, and which of them the assistant wrote."""
        marked = []
        for message in messages:
            content = self._plain(message["content"])
            if message["role"] == "assistant":  # within any spaces, which a template may trim
                start, end = len(content) - len(content.lstrip()), len(content.rstrip())
                before, said, after = (
                    content[:start],
                    content[start:end],
                    content[max(start, end) :],
                )
                content = f"{before}{_OPEN}{said}{_CLOSE}{after}"
            marked.append(Message(role=message["role"], content=content))
        *turns, rest = self.render(marked).split(_CLOSE)
        return self._encode(_CLOSE.join([*map(self._opened_at_header, turns), rest]))

    @cached_property
    def stop_ids(self) -> set[int]:
        """The ids that end a reply."""
        trial = self.tokenize([Message(role=role, content="a") for role in ("user", "assistant")])
        ends = {trial.ids[reply[-1]] for reply in trial.replies}
        special = ends.intersection(self.tokenizer.special_ids.values())
        return {self.tokenizer.end_of_text, *self.tokenizer.special.stops, *special}

    @cached_property
    def _header(self) -> str:
        """What the template writes before a reply. Some write nothing."""
        question = [Message(role="user", content="a")]
        return self.render(question, reply=True).removeprefix(self.render(question))

    def _opened_at_header(self, turn: str) -> str:
        """Move a reply's start back to its header: the model generates all that follows it."""
        before, mark, reply = turn.partition(_OPEN)
        if self._header and self._header in before:
            start = before.rindex(self._header) + len(self._header)
            return before[:start] + _OPEN + before[start:] + reply
        return before + mark + reply

    def _all_plain(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._plain(value)
        if isinstance(value, dict):
            return {self._plain(key): self._all_plain(x) for key, x in value.items()}
        return list(map(self._all_plain, value)) if isinstance(value, Sequence) else value

    def _plain(self, content: str) -> str:
        content = re.sub(f"[{_MARKS}]", "\ufffd", content)
        return self._special.sub(lambda name: _BREAK.join(name[0]), content)

    def _encode(self, text: str) -> Tokenized:
        ids: list[int] = []
        replies: list[range] = []
        start, parts = None, self._special.split(text)  # text, a special token, text, and so on
        for index, part in enumerate(parts):
            if index % 2:
                ids.append(self.tokenizer.special_ids[part])
                continue
            own = self._text_ids(part, first=not index)
            for mark in re.finditer(f"[{_OPEN}{_CLOSE}]", part):
                ends_turn = parts[index + 1 : index + 2] and not part[mark.end() :].strip()
                if mark[0] == _CLOSE and ends_turn:
                    place = len(own) + 1
                else:
                    place = shared_start(own, self._text_ids(part[: mark.start()], first=not index))
                if mark[0] == _OPEN:
                    start = len(ids) + place
                elif start is not None:
                    replies.append(range(max(1, start), len(ids) + place))
                    start = None
            ids += own
        return Tokenized(ids, [reply for reply in replies if reply])

    def _text_ids(self, part: str, *, first: bool) -> list[int]:
        text = part.translate(_WITHOUT_MARKS)
        return self.tokenizer.encode_between(text, first=first) if text else []


def shared_start(*texts: list[int]) -> int:
    """Count the leading ids that all the texts have in common."""
    differing = (n for n, ids in enumerate(zip(*texts, strict=False)) if len(set(ids)) > 1)
    return next(differing, min(map(len, texts)))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
