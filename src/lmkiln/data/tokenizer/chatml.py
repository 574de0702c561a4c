"""The chat templates that lmkiln gives to a model: ChatML, and tools for any template.

They are stored with the model, so transformers and llama.cpp render them too. Calls have the
`<tool_call>` form of Hermes and Qwen, which those runtimes recognise in a reply.
"""

import re

from lmkiln.data.tokenizer.tokenizers import CHAT_TOKENS, TURN_END, Tokenizer

CALL, CALL_END, THINK, THINK_END = "<tool_call>", "</tool_call>", "<think>", "</think>"
RESULT, RESULT_END = "<tool_response>", "</tool_response>"

CHATML = r"""
{%- for message in messages -%}
  {{- '<|im_start|>' + message['role'] + '\n' -}}
  {%- if message['reasoning_content'] -%}
    {{- '<think>\n' + message['reasoning_content'] + '\n</think>\n\n' -}}
  {%- endif -%}
  {{- message['content'] + '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\n' -}}{%- endif -%}"""

# Each of these three rewrites `messages` as plain turns, for the template that follows it.
_DEFINITIONS = r"""
{%- if tools -%}
  {%- set offer = namespace(text='You can call these functions:\n<tools>\n') -%}
  {%- if messages[0]['role'] == 'system' -%}
    {%- set offer.text = messages[0]['content'] + '\n\n' + offer.text -%}
    {%- set messages = messages[1:] -%}
  {%- endif -%}
  {%- for tool in tools -%}
    {%- set offer.text = offer.text + tool | tojson(separators=(',', ':')) + '\n' -%}
  {%- endfor -%}
  {%- set offer.text = offer.text + '</tools>\n\nTo call one, write:\n<tool_call>\n' -%}
  {%- set offer.text = offer.text + '{"name": "its name", "arguments": {...}}\n</tool_call>' -%}
  {%- set messages = [{'role': 'system', 'content': offer.text}] + messages -%}
{%- endif -%}"""
_CALLS = r"""
{%- set calls = namespace(turns=[], text='') -%}
{%- for message in messages -%}
  {%- if message['tool_calls'] -%}
    {%- set calls.text = message['content'] or '' -%}
    {%- for call in message['tool_calls'] -%}
      {%- set calls.text = calls.text + ('\n' if calls.text else '') + '<tool_call>\n{"name": "'
        + call['function']['name'] + '", "arguments": ' + call['function']['arguments'] | tojson
        + '}\n</tool_call>' -%}
    {%- endfor -%}
    {%- set calls.turns = calls.turns + [{
      'role': 'assistant', 'content': calls.text, 'reasoning_content': message['reasoning_content']
    }] -%}
  {%- else -%}
    {%- set calls.turns = calls.turns + [message] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = calls.turns -%}"""
_RESULTS = r"""
{%- set results = namespace(turns=[], text='') -%}
{%- for message in messages -%}
  {%- if message['role'] == 'tool' -%}
    {%- set results.text = results.text + ('\n' if results.text else '')
      + '<tool_response>\n' + message['content'] + '\n</tool_response>' -%}
    {%- if loop.last or messages[loop.index]['role'] != 'tool' -%}
      {%- set results.turns = results.turns + [{'role': 'user', 'content': results.text}] -%}
      {%- set results.text = '' -%}
    {%- endif -%}
  {%- else -%}
    {%- set results.turns = results.turns + [message] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = results.turns -%}"""
# What shows that a template has its own way, and what to put before one that has not.
_PARTS = {r"\btools\b": _DEFINITIONS, "tool_calls": _CALLS, r"""['"]tool['"]""": _RESULTS}


def with_tools(source: str) -> str:
    """Return a template that renders tools, calls and results: in its own way, where it has one."""
    added = "".join(part for sign, part in _PARTS.items() if not re.search(sign, source))
    return added.lstrip() + "{{ '' }}" * bool(added) + source  # which keeps its leading spaces


def with_source(tokenizer: Tokenizer, source: str) -> Tokenizer:
    return tokenizer.with_special(tokenizer.special.model_copy(update={"chat_template": source}))


def with_chatml(tokenizer: Tokenizer) -> Tokenizer:
    """Return the tokenizer with ChatML for its template, and with that format's tokens."""
    tokenizer, old = tokenizer.with_tokens(CHAT_TOKENS), tokenizer.special
    changes = {
        "chat_template": with_tools("{{ bos_token }}" * len(tokenizer.begin) + CHATML),
        "names": old.names | {"eos_token": TURN_END},
        "stops": sorted({*old.stops, tokenizer.special_ids[TURN_END]}),
    }
    return tokenizer.with_special(old.model_copy(update=changes))
