"""A conversation as tokens, by a model's own chat template."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property, partial
from typing import Any, NoReturn, NotRequired, TypedDict

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lmkiln.data.tokenizer.chatml import CALL_END, THINK, THINK_END, with_tools
from lmkiln.data.tokenizer.tokenizers import FRAME, Tokenizer
from lmkiln.errors import LmkilnError

# A base model knows no chat format, so it is shown a plain transcript to continue.
TRANSCRIPT = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
TRANSCRIPT_STOPS = ("\nUser:", "\nSystem:", "\nAssistant:")
TODAY = date(2025, 1, 1)  # for templates that tell the date, so that tokens never depend on it

# Unicode noncharacters. During rendering, the first two mark a reply, the third the name in its
# last call, and the fourth breaks up any special token's name in a message.
_OPEN, _CLOSE, _CALLED, _BREAK = _MARKS = "\ufdd0\ufdd1\ufdd4\ufdd2"
_WITHOUT_MARKS = dict.fromkeys(map(ord, _MARKS))


Tools = Sequence[dict[str, Any]]  # their definitions, in OpenAI's layout


class Message(TypedDict):
    role: str  # system, user, assistant or tool
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[dict[str, Any]]]  # as OpenAI's, with the arguments parsed
    tool_call_id: NotRequired[str]
    name: NotRequired[str]  # of the tool that answers
    weight: NotRequired[int]  # 0 for a reply that is not to be scored
    tools: NotRequired[Tools]  # on a conversation's first message


@dataclass(frozen=True)
class Tokenized:
    ids: list[int]
    replies: list[range]  # where the scored replies' tokens are, each with its end of turn
    lacks_reasoning: bool = False  # whether the template left out a scored reply's


def is_scored(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def uses_tools(messages: Sequence[Message]) -> bool:
    return any(x["role"] == "tool" or "tool_calls" in x or "tools" in x for x in messages)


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
        self._source = source or "{{ bos_token }}" * len(tokenizer.begin) + TRANSCRIPT
        self._template = _compiled(self._source, tokenizer)

    @cached_property
    def _with_tools(self) -> jinja2.Template:
        return _compiled(with_tools(self._source), self.tokenizer)

    def render(self, messages: Sequence[Message], *, reply: bool = False, tools: Tools = ()) -> str:
        """Return the conversation as text. With `reply`, it ends where the next reply begins."""
        tools = tools or next((x["tools"] for x in messages[:1] if "tools" in x), ())
        template = self._with_tools if tools or uses_tools(messages) else self._template
        turns = [{k: x for k, x in own.items() if k not in ("tools", "weight")} for own in messages]
        try:
            return template.render(
                messages=turns, tools=tools or None, documents=None, add_generation_prompt=reply
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise LmkilnError(f"The model's chat template refuses this: {error}") from None

    def prompt(self, messages: Sequence[Message], tools: Tools = ()) -> list[int]:
        """Return the ids after which the model gives its next reply."""
        messages, tools = self._all_plain([messages, tools])
        return self._encode(self.render(messages, reply=True, tools=tools))[0]

    def tokenize(self, messages: Sequence[Message]) -> Tokenized:
        """Return a whole conversation's ids, and which of them are to be scored."""
        messages = self._all_plain(messages)
        rest, turns = self.render([self._marked(x) if is_scored(x) else x for x in messages]), []
        while mark := re.search(f"[{_CLOSE}{_CALLED}]", rest):
            turn, rest = rest[: mark.start()], rest[mark.end() :]
            if mark[0] == _CLOSE:
                end = len(self._closing) * rest.startswith(self._closing)
                turns.append(_opened_at(self._header, turn) + rest[:end] + _CLOSE)
                rest = rest[end:]
            elif (lead := self._header or self._gap) in turn:
                end = self._end_of_calls(rest)
                turns.append(_opened_at(lead, turn) + rest[:end] + _CLOSE)
                rest = rest[end:]
            else:  # the template repeats the name in the result
                rest = turn + rest
        scored, text = list(filter(is_scored, messages)), "".join([*turns, rest])
        if sum(_OPEN in turn for turn in turns) < len(scored):
            raise LmkilnError("The model's chat template leaves out a reply, or rewrites it.")
        return Tokenized(*self._encode(text), any(_reasoning(x) not in text for x in scored))

    @cached_property
    def stop_ids(self) -> set[int]:
        """The ids that end a reply."""
        trial = self.tokenize([Message(role=role, content="a") for role in ("user", "assistant")])
        ends = {trial.ids[reply[-1]] for reply in trial.replies}
        special = ends.intersection(self.tokenizer.special_ids.values())
        return {self.tokenizer.end_of_text, *self.tokenizer.special.stops, *special}

    @cached_property
    def _around_reply(self) -> list[str]:
        turns = [Message(role=role, content=_OPEN) for role in ("user", "assistant")]
        return [*self.render(turns).split(_OPEN), "", ""][1:3]

    @property
    def _gap(self) -> str:
        """What the template writes between a question and its reply."""
        return self._around_reply[0].rstrip(" ")

    @cached_property
    def _closing(self) -> str:
        """Any text that it writes between a reply and the token that ends the turn."""
        text, *special = self._special.split(self._around_reply[1])
        return text if special else ""

    @cached_property
    def _header(self) -> str:
        """What the template writes before every reply. Some write nothing.

        A prompt may end with more than that, such as the opening of the reasoning.
        """
        question = [Message(role="user", content="a")]
        asked, answer = self.render(question), Message(role="assistant", content=_OPEN)
        texts = [self.render(question, reply=True), self.render([*question, answer])]
        return texts[0][shared_start(asked, *texts) : shared_start(*texts)]

    def _marked(self, reply: Message) -> Message:
        if calls := reply.get("tool_calls"):
            function = calls[-1]["function"] | {"name": calls[-1]["function"]["name"] + _CALLED}
            return {**reply, "tool_calls": [*calls[:-1], calls[-1] | {"function": function}]}
        # Within any spaces, which a template may trim, and after any reasoning, which it may cut.
        text = reply["content"]
        answer = text.rpartition(THINK_END)[2] if self._header else text
        start = len(text) - len(answer.lstrip())
        end = max(start, len(text.rstrip()))
        return reply | {"content": f"{text[:start]}{_OPEN}{text[start:end]}{_CLOSE}{text[end:]}"}

    def _end_of_calls(self, rest: str) -> int:
        """Find where a turn ends, in the text that follows the name in its last call."""
        names = self._special.finditer(rest)
        stops = (x.start() for x in names if self.tokenizer.special_ids[x[0]] in self.stop_ids)
        return next(stops, rest.find(CALL_END) + len(CALL_END))

    def _all_plain(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._plain(value)
        if isinstance(value, dict):
            return {self._plain(key): self._all_plain(x) for key, x in value.items()}
        return list(map(self._all_plain, value)) if isinstance(value, Sequence) else value

    def _plain(self, content: str) -> str:
        content = re.sub(f"[{_MARKS}{chr(FRAME)}-{chr(FRAME + 5)}]", "\ufffd", content)
        return self._special.sub(lambda name: _BREAK.join(name[0]), content)

    def _encode(self, text: str) -> tuple[list[int], list[range]]:
        """Return the ids, and the ranges of them that are marked."""
        ids: list[int] = []
        replies: list[range] = []
        start, parts = None, self._special.split(text)  # text, a special token, text, and so on
        for index, part in enumerate(parts):
            if index % 2:
                ids.append(self.tokenizer.special_ids[part])
                continue
            before, after = parts[index - 1] if index else "", "".join(parts[index + 1 : index + 2])
            own = self._text_ids(before, part, after)
            for mark in re.finditer(f"[{_OPEN}{_CLOSE}]", part):
                ends_turn = after and not part[mark.end() :].strip()
                if mark[0] == _CLOSE and ends_turn:
                    place = len(own) + 1
                else:
                    place = shared_start(own, self._text_ids(before, part[: mark.start()], ""))
                if mark[0] == _OPEN:
                    start = len(ids) + place
                elif start is not None:
                    replies.append(range(max(1, start), len(ids) + place))
                    start = None
            ids += own
        return ids, [reply for reply in replies if reply]

    def _text_ids(self, before: str, part: str, after: str) -> list[int]:
        text = part.translate(_WITHOUT_MARKS)
        return self.tokenizer.encode_between(before, text, after) if text else []


def _compiled(source: str, tokenizer: Tokenizer) -> jinja2.Template:
    # A template comes with a model, so it is untrusted code. The settings are transformers'.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    names: dict[str, Any] = {"raise_exception": _refuse, "strftime_now": TODAY.strftime}
    # transformers' own way to mark replies, which prints nothing.
    source = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", source)
    source = re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", source)
    try:
        return environment.from_string(source, names | token_names(tokenizer))
    except jinja2.TemplateSyntaxError as error:
        raise LmkilnError(f"The model's chat template is not valid Jinja: {error}.") from None


def _opened_at(header: str, turn: str) -> str:
    """Move a reply's start back to its header: the model generates all that follows that."""
    before, mark, reply = turn.partition(_OPEN)
    if header and header in before:
        start = before.rindex(header) + len(header)
        return before[:start] + _OPEN + before[start:] + reply
    return before + mark + reply


def _reasoning(reply: Message) -> str:
    within = reply["content"].rpartition(THINK_END)[0].rpartition(THINK)[2]
    return reply.get("reasoning_content", within).strip()


def shared_start(*texts: Sequence[object]) -> int:
    """Count the leading ids or characters that all the texts have in common."""
    differing = (n for n, ids in enumerate(zip(*texts, strict=False)) if len(set(ids)) > 1)
    return next(differing, min(map(len, texts)))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
