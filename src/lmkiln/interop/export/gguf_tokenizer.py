"""A GGUF's tokenizer: its vocabulary, its end tokens and its chat template."""

import json
from contextlib import suppress
from itertools import chain, repeat
from typing import Any

from gguf import GGUFWriter, TokenType

from lmkiln.data.tokenizer.template import ChatTemplate, Message, token_names
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.interop.export.llama_cpp import END_NAMES, END_ROLES, infill_roles
from lmkiln.interop.export.tokenizer import (
    BYTES,
    SPACE,
    UNMERGED,
    gguf_splitter,
    scored_pieces,
    tokenizer_json,
)

# A GGUF cannot mark a token as one that takes up the spaces beside it, so its template does that.
_TRIMMING = (
    "{%% set untrimmed %%}{{ '' }}%s{{ '' }}{%% endset %%}"
    "{%% for part in untrimmed.split(%s) %%}"
    "{%% if loop.first %%}{%% set text = part %%}{%% else %%}{%% set text = %s %%}{%% endif %%}"
    "{{ text if loop.last else %s }}"
    "{%% endfor %%}"
)


def add_tokenizer(writer: GGUFWriter, tokenizer: Tokenizer, vocab_size: int) -> None:
    definition, stops = tokenizer_json(tokenizer), ChatTemplate(tokenizer).stop_ids
    pieces = scored_pieces(definition)
    known = {n: (text, TokenType.NORMAL) for text, n in definition["model"]["vocab"].items()}
    for token in definition["added_tokens"]:
        n, text = token["id"], token["content"]
        if pieces and pieces.texts[n] != text:  # llama.cpp finds and prints this text as it is
            text = pieces.texts[n].replace(SPACE, " ")
        is_hidden = token["special"] or n in stops
        known[n] = (text, TokenType.CONTROL if is_hidden else TokenType.USER_DEFINED)
    if pieces:
        own = dict.fromkeys(BYTES, TokenType.BYTE)
        own[definition["model"].get("unk_token")] = TokenType.UNKNOWN
        known = {n: (text, own.get(text, kind)) for n, (text, kind) in known.items()}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(pieces.scores + [UNMERGED] * (vocab_size - len(pieces.scores)))
        # llama.cpp puts its space after every special token too, which would spoil each turn.
        spoils_chat = tokenizer.special.chat_template and _prepend_scheme(definition) == "first"
        writer.add_add_space_prefix(pieces.leading_space and not spoils_chat)
    else:
        merges = [x if isinstance(x, str) else " ".join(x) for x in definition["model"]["merges"]]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(gguf_splitter(definition))
        # llama.cpp refuses a file without merges. This one names no token, so it never applies.
        writer.add_token_merges(merges or ["<> <>"])
    tokens = [known.get(n, (f"[unused {n}]", TokenType.UNUSED)) for n in range(vocab_size)]
    writer.add_token_list(texts := [text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    ids = {role: tokenizer.special_ids[name] for role, name in token_names(tokenizer).items()}
    writer.add_bos_token_id(ids["bos_token"])
    writer.add_pad_token_id(ids["pad_token"])
    for role, n in _roles(texts, ids["eos_token"], stops).items():
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", n)
    writer.add_array("tokenizer.ggml.eos_token_ids", sorted(stops))  # for Ollama before 0.30
    writer.add_add_bos_token(adds_begin(tokenizer))
    if tokenizer.special.chat_template:
        writer.add_chat_template(_chat_template(tokenizer, definition))


def adds_begin(tokenizer: Tokenizer) -> bool:
    """Return whether a runtime should add the beginning token. A template may leave it out."""
    if not tokenizer.begin:
        return False
    prompt = ChatTemplate(tokenizer).prompt([Message(role="user", content="a")])
    return prompt[:1] == tokenizer.begin


def _roles(texts: list[str], eos: int, stops: set[int]) -> dict[str, int]:
    """Share the end tokens among the roles that end a reply, and leave none of those roles empty.

    llama.cpp would give an empty one to a token such as `[PAD]`. Its list of names grows with each
    version, so the end tokens on that list get a role too, if one is free.
    """
    others = sorted(stops - {eos})
    needy = [n for n in others if texts[n] not in END_NAMES]
    queue = chain([eos], needy or [eos], (n for n in others if n not in needy), repeat(eos))
    roles = dict(zip(END_ROLES, queue, strict=False))
    infill = infill_roles({text: n for n, text in enumerate(texts)})
    if "fim_pre" in infill:  # a model for code keeps the separators of its prompts
        roles |= {role: n for role, n in infill.items() if roles.get(role) not in needy}
    return roles


def _prepend_scheme(definition: dict[str, Any]) -> str | None:
    return (definition.get("pre_tokenizer") or {}).get("prepend_scheme")


def _chat_template(tokenizer: Tokenizer, definition: dict[str, Any]) -> str:
    """Return a template whose text, in llama.cpp, has the spaces that the model's tokens have."""
    source, scheme = str(tokenizer.special.chat_template), _prepend_scheme(definition)
    talk = [Message(role=role, content="a") for role in ("system", "user", "assistant", "user")]
    sample = ChatTemplate(tokenizer).render(talk[1:], reply=True)
    with suppress(LmkilnError):  # it may refuse a system message
        sample += ChatTemplate(tokenizer).render(talk)
    used = [token for token in definition["added_tokens"] if token["content"] in sample + source]
    for token in used:
        name = json.dumps(token["content"], ensure_ascii=False)
        rest = "part.lstrip()" if token["rstrip"] else "part"
        if scheme == "always" and not token["rstrip"]:  # it adds no space where there is one
            rest = "(part[1:] if part.startswith(' ') else part)"
        if token["lstrip"] or rest != "part":
            before = "text.rstrip()" if token["lstrip"] else "text"
            source = _TRIMMING % (source.removesuffix("\n"), name, f"{name} + {rest}", before)
    needs_space = scheme == "first" and not sample.startswith((" ", *(x["content"] for x in used)))
    return "{{ ' ' }}" * needs_space + source
