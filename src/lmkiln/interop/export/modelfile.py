"""Ollama's Modelfile: the model's chat template in Go's syntax, and where a reply stops."""

import json
import re
from contextlib import suppress

from lmkiln.console import warn
from lmkiln.data.tokenizer.template import ChatTemplate, Message, token_names
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.errors import LmkilnError

LARGEST_CONTEXT = 8192  # Ollama sets memory aside for all of it
SLOT = "\ufdd3"  # where a message's text goes; no template has this character
SYSTEM, USER, ASSISTANT = "system", "user", "assistant"


def modelfile(tokenizer: Tokenizer, context: int) -> str:
    lines = ["FROM ./model.gguf", f"PARAMETER num_ctx {min(context, LARGEST_CONTEXT)}"]
    if not tokenizer.special.chat_template:  # a base model continues what is typed
        return "\n".join([*lines, 'TEMPLATE """{{ .Prompt }}"""', ""])
    template = ChatTemplate(tokenizer)
    if source := go_template(template):
        lines.append(f'TEMPLATE """{source}"""')
    else:
        warn(
            "The chat template is more than a wrapper for each role, so the Modelfile has no "
            "TEMPLATE. Ollama takes one of its own if it knows the model. llama.cpp is exact."
        )
    stops = (name for name, n in tokenizer.special_ids.items() if n in template.stop_ids)
    return "\n".join([*lines, *(f"PARAMETER stop {json.dumps(x)}" for x in stops), ""])


def adds_begin(tokenizer: Tokenizer) -> bool:
    """Return whether a runtime should add the beginning token. A template may do without it."""
    if not tokenizer.begin:
        return False
    prompt = ChatTemplate(tokenizer).prompt([Message(role=USER, content="a")])
    return prompt[:1] == tokenizer.begin


def go_template(template: ChatTemplate) -> str | None:
    """Translate a template by what it puts between messages, if a longer trial bears that out."""

    def gaps(*roles: str) -> list[str]:
        text = template.render([Message(role=role, content=SLOT) for role in roles], reply=True)
        begin = token_names(template.tokenizer)["bos_token"] * adds_begin(template.tokenizer)
        return text.removeprefix(begin).split(SLOT)

    two_rounds = gaps(USER, ASSISTANT, USER, ASSISTANT, USER)
    if len(two_rounds) != 6 or len({*two_rounds[1::2]}) > 1 or len({*two_rounds[2::2]}) > 1:
        return None
    opening, to_reply, to_question = map(_literal, two_rounds[:3])
    with suppress(LmkilnError):  # it may refuse a system message
        if (with_system := gaps(SYSTEM, USER, ASSISTANT, USER))[2:] == two_rounds[1:4]:
            before, after = map(_literal, with_system[:2])
            opening = (
                "{{ if .System }}"
                + before
                + "{{ .System }}"
                + after
                + "{{ else }}"
                + opening
                + "{{ end }}"
            )
    return (
        opening + "{{ range .Messages }}"
        '{{ if eq .Role "user" }}{{ .Content }}'
        + to_reply
        + '{{ else if eq .Role "assistant" }}{{ .Content }}'
        + to_question
        + "{{ end }}{{ end }}"
    )


def _literal(text: str) -> str:
    """Escape what would open one of Go's actions, or end the Modelfile's quotation."""
    return re.sub(r'["{]', lambda found: f'{{{{ "\\x{ord(found[0]):x}" }}}}', text)
