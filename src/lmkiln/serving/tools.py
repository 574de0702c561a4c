"""Find a reply's reasoning, and its calls in the `<tool_call>` form."""

import json
import re
import secrets
from dataclasses import dataclass, field
from typing import Any

from lmkiln.data.tokenizer.chatml import CALL, CALL_END, THINK, THINK_END
from lmkiln.data.tokenizer.template import ChatTemplate
from lmkiln.errors import LmkilnError
from lmkiln.inference.completion import unfinished_from


def require_known_calls(template: ChatTemplate) -> None:
    source = template.tokenizer.special.chat_template or ""
    if re.search(r"\btools\b", source) and CALL not in source:
        raise LmkilnError(f"This model does not call tools as {CALL}, the only form supported.")


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


@dataclass
class Said:
    content: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)  # as OpenAI streams them


class ReplyParser:
    """Splits a reply as it arrives. A call that is not valid stays in the content."""

    def __init__(
        self, template: ChatTemplate, prompt: list[int], *, calls: bool, thinks: bool
    ) -> None:
        tokenizer = template.tokenizer
        self._may_think = thinks and THINK_END in (tokenizer.special.chat_template or "")
        # Some templates open the reasoning themselves.
        opened = self._may_think and tokenizer.decode(prompt[-8:]).rstrip().endswith(THINK)
        self._held, self._may_call, self.calls = THINK * opened, calls, 0
        self._is_thinking = self._follows_tag = False

    def feed(self, text: str, *, is_last: bool) -> Said:
        self._held += text
        said = Said()
        while self._held and self._advance(said, is_last):
            pass
        return said

    def _advance(self, said: Said, is_last: bool) -> bool:
        """Move text from what is held to what is said. Return whether more may follow at once."""
        if self._may_think:  # only at the start
            start = self._held.lstrip()
            if THINK.startswith(start) and start != THINK and not is_last:
                return False
            self._may_think, self._is_thinking = False, start.startswith(THINK)
            if self._is_thinking:
                self._held, self._follows_tag = start.removeprefix(THINK), True
        if self._follows_tag:
            self._held = self._held.lstrip()
            self._follows_tag = not self._held
        if self._is_thinking:
            said.reasoning += self._take_until(THINK_END, is_last)
            if not self._held.lstrip().startswith(THINK_END):
                return False
            self._held = self._held.partition(THINK_END)[2]
            self._is_thinking, self._follows_tag = False, True
            return True
        if self._may_call:
            said.content += self._take_until(CALL, is_last)
            if self._take_calls(said, is_last):
                return True
        if is_last or not self._may_call:
            said.content, self._held = said.content + self._held, ""
        return False

    def _take_until(self, tag: str, is_last: bool) -> str:
        """Take the text that is surely before the tag, and before the spaces that lead up to it."""
        if (end := self._held.find(tag)) < 0 and is_last:
            text, self._held = self._held, ""
            return text
        text = self._held[: unfinished_from(self._held, [tag]) if end < 0 else end].rstrip()
        self._held = self._held[len(text) :]
        return text

    def _take_calls(self, said: Said, is_last: bool) -> bool:
        _, opened, rest = self._held.partition(CALL)
        if not opened or not (CALL_END in rest or is_last):
            return False
        try:
            found, end = json.JSONDecoder().raw_decode(rest := rest.lstrip())
            functions = list(map(_function, found if isinstance(found, list) else [found]))
        except (ValueError, KeyError, TypeError, RecursionError):
            return False  # the end tag may be within a string, so more text may mend it
        after = rest[end:].lstrip()
        if not functions or not (after.startswith(CALL_END) or (is_last and not after)):
            return False
        for function in functions:
            call = {"index": self.calls, "id": f"call_{secrets.token_hex(12)}", "type": "function"}
            said.calls.append(call | {"function": function})
            self.calls += 1
        self._held, self._follows_tag = after.removeprefix(CALL_END), True
        return True


def _function(call: Any) -> dict[str, str]:
    name, arguments = call["name"], call.get("arguments", {})
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise TypeError
    _json([name, arguments]).encode()  # a lone surrogate is not text
    return {"name": name, "arguments": _json(arguments)}
