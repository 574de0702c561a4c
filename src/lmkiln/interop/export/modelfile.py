"""Ollama's Modelfile, with the chat template in Go's syntax."""

import re
from collections.abc import Mapping
from contextlib import suppress

from lmkiln.console import warn
from lmkiln.data.tokenizer.chatml import CALL, CALL_END, RESULT, RESULT_END
from lmkiln.data.tokenizer.template import ChatTemplate, Message, Tools, token_names
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.interop.export.gguf_tokenizer import adds_begin

LARGEST_CONTEXT = 8192  # Ollama sets memory aside for all of it
SLOT = "\ufdd3"  # where a message's text goes; no template has this character
SYSTEM, USER, ASSISTANT = "system", "user", "assistant"
TOOL = {"type": "function", "function": {"name": SLOT}}
TOOL_AS_JSON = r'\{"type": ?"function", ?"function": ?\{"name": ?"' + SLOT + r'"\}\}'
# Ollama keeps no order of keys, so this writes them in the order of OpenAI's documentation.
GO_TOOL = (
    '{"type":"function","function":{"name":{{ json .Function.Name }},'
    '{{ with .Function.Description }}"description":{{ json . }},{{ end }}'
    '"parameters":{"type":"object","properties":{{ json .Function.Parameters.Properties }}'
    '{{ with .Function.Parameters.Required }},"required":{{ json . }}{{ end }}}}}'
)
# Ollama looks in replies for the text that comes first in `if .ToolCalls`.
GO_CALLS = (
    "{{ if .Content }}{{ with .ToolCalls }}\n{{ end }}{{ end }}"
    "{{ if .ToolCalls }}<tool_call>\n{{ range $n, $_ := .ToolCalls }}"
    "{{ if $n }}\n</tool_call>\n<tool_call>\n{{ end }}"
    '{"name": "{{ .Function.Name }}", "arguments": {{ "{" }}{{ $comma := "" }}'
    "{{ range $key, $value := .Function.Arguments }}"
    '{{ $comma }}{{ json $key }}: {{ json $value }}{{ $comma = ", " }}{{ end }}}}'
    "{{ end }}\n</tool_call>{{ end }}"
)
GO_RESULT = (
    "{{ if $open }}\n{{ end }}<tool_response>\n{{ .Content }}\n</tool_response>{{ $open = true }}"
)


def modelfile(tokenizer: Tokenizer, context: int, added: Mapping[int, str]) -> str:
    """Return the Modelfile. `added` is the text of the GGUF's special and added tokens, by id."""
    lines = ["FROM ./model.gguf", f"PARAMETER num_ctx {min(context, LARGEST_CONTEXT)}"]
    template = ChatTemplate(tokenizer)
    if not tokenizer.special.chat_template:  # a base model continues what is typed
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    elif source := go_template(template):
        lines.append(f'TEMPLATE """{source}"""')
    else:
        warn(
            "The chat template is more than a wrapper for each role, so the Modelfile has no "
            "TEMPLATE. Ollama takes one of its own if it knows the model. llama.cpp is exact."
        )
    # The GGUF names the end tokens. An ordinary one's text would also match within other tokens.
    stops = filter(None, (_quoted(added[n]) for n in sorted(template.stop_ids) if n in added))
    return "\n".join([*lines, *(f"PARAMETER stop {x}" for x in stops), ""])


def _quoted(text: str) -> str | None:
    """Quote a value, if it can be written. A Modelfile has no escapes."""
    if any(map(_is_dropped, text)) or re.search(r'"""\s*[\r\n]', text):
        return None
    return f'"""{text}"""' if '"' in text else f'"{text}"'


def _is_dropped(character: str) -> bool:
    """Return whether Ollama skips a character as it reads a Modelfile."""
    return not character.isprintable() and character not in "\t\r\n"


def go_template(template: ChatTemplate) -> str | None:
    """Translate a chat template to Go's syntax, if it only puts fixed text between messages."""

    def gaps(*roles: str, tools: Tools = ()) -> list[str]:
        messages = [Message(role=role, content=SLOT) for role in roles]
        text = re.sub(TOOL_AS_JSON, SLOT, template.render(messages, reply=True, tools=tools))
        begin = token_names(template.tokenizer)["bos_token"] * adds_begin(template.tokenizer)
        return [*map(_literal, text.removeprefix(begin).split(SLOT))]

    two_rounds = gaps(USER, ASSISTANT, USER, ASSISTANT, USER)
    if len(two_rounds) != 6 or len({*two_rounds[1::2]}) > 1 or len({*two_rounds[2::2]}) > 1:
        return None
    opening, to_reply, to_question = two_rounds[:3]
    result = calls = ""
    with suppress(LmkilnError):  # it may refuse a system message
        if (found := gaps(SYSTEM, USER, ASSISTANT, USER))[2:] == two_rounds[1:4]:
            opening = _if(".System", found[0] + "{{ .System }}" + found[1], opening)
            alone, after = (gaps(*roles, USER, tools=[TOOL] * 2) for roles in ([], [SYSTEM]))
            if _has_usual_calls(template) and (len(alone), len(after)) == (4, 5):
                start = _if(".System", after[0] + "{{ .System }}" + after[1], alone[0])
                each = _if("$n", alone[1]) + GO_TOOL
                listed = "{{ range $n, $_ := .Tools }}" + each + "{{ end }}" + alone[2]
                opening, result, calls = _if(".Tools", start + listed, opening), GO_RESULT, GO_CALLS
    question = _if('eq .Role "user"', "{{ .Content }}" + to_reply)
    answer = _if('eq .Role "assistant"', "{{ .Content }}" + calls + to_question)
    close = _if("$open", to_reply + "{{ $open = false }}")  # a run of results is one turn
    turn = _if('eq .Role "tool"', result, close + question + answer)
    return opening + "{{ $open := false }}{{ range .Messages }}" + turn + "{{ end }}" + close


def _has_usual_calls(template: ChatTemplate) -> bool:
    """Return whether the template writes calls and results as GO_CALLS and GO_RESULT do."""
    call = {"type": "function", "function": {"name": "f", "arguments": {}}}
    question, result = Message(role=USER, content="a"), Message(role="tool", content="b")
    made = [Message(role=ASSISTANT, content="", tool_calls=[call]), result]
    written = [
        Message(role=ASSISTANT, content=f'{CALL}\n{{"name": "f", "arguments": {{}}}}\n{CALL_END}'),
        Message(role=USER, content=f"{RESULT}\nb\n{RESULT_END}"),
    ]
    is_taught = CALL in (template.tokenizer.special.chat_template or "")
    return is_taught and len({template.render([question, *x]) for x in (made, written)}) == 1


def _if(condition: str, then: str, otherwise: str = "") -> str:
    return (
        "{{ if "
        + condition
        + " }}"
        + then
        + "{{ else }}" * bool(otherwise)
        + otherwise
        + "{{ end }}"
    )


def _literal(text: str) -> str:
    """Escape what would open one of Go's actions, end the Modelfile's quotation, or be lost."""
    return "".join(
        f'{{{{ "\\U{ord(x):08x}" }}}}' if x in '"{' or _is_dropped(x) else x for x in text
    )
