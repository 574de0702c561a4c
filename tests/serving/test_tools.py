"""Tools, reasoning and JSON, through the official client."""

import json
from contextlib import contextmanager
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from lmkiln.data.tokenizer.chatml import CHATML
from lmkiln.data.tokenizer.template import ChatTemplate
from lmkiln.inference.decoding import Decoder
from lmkiln.serving.tools import ReplyParser
from tests.helpers import random_model, scripted, user, with_template
from tests.serving.test_serving import served

WITH_TOOLS = """\
{% for tool in tools or [] %}Use <tool_call> for {{ tool | tojson }}. {% endfor %}
{% for x in messages %}
<|im_start|>{{ 'result' if x.role == 'tool' else x.role }}
{% if x.reasoning_content %}<think>{{ x.reasoning_content }}</think>{% endif %}{{ x.content }}
{%- for call in x.tool_calls or [] %}[{{ call.function.arguments.city }}]{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
CALL = '<tool_call>\n{"name": "Weather", "arguments": {"city": "%s"}}\n</tool_call>'


class Place(BaseModel):
    city: str = Field(max_length=6)


class Weather(BaseModel):
    place: Place
    unit: Literal["°C", 'a "b"']
    days: list[int] = Field(max_length=0)
    hour: int = Field(ge=0, le=23)


TOOLS = [openai.pydantic_function_tool(Weather), {"type": "function", "function": {"name": 'no"w'}}]
ASK = {"model": "m", "messages": [user("Hi")]}


def chat_model(tokenizer, source=CHATML):
    model, chatml = with_template(
        random_model("llama", tokenizer.vocab_size, context=2048), tokenizer
    )
    return model, chatml.with_special(chatml.special.model_copy(update={"chat_template": source}))


@contextmanager
def saying(text, tokenizer, source, monkeypatch):
    model, chatml = chat_model(tokenizer, source)
    prompts = scripted(monkeypatch, lambda _: chatml.encode(text))
    with served(Decoder(model, chatml)) as client:
        yield client, chatml, prompts


def test_calls_and_reasoning_come_back_whole_and_streamed_and_go_in_again(tokenizer, monkeypatch):
    text = f"<think>\nHm.\n</think>\n\n{CALL % 'Köln'}\n{CALL % '</tool_call>'}"
    tools = [{"type": "function", "function": {"name": "Weather", "description": "<|im_end|>"}}]
    with saying(text, tokenizer, WITH_TOOLS, monkeypatch) as (client, chatml, prompts):
        whole = client.chat.completions.create(**ASK, tools=tools)
        with client.chat.completions.stream(**ASK, tools=tools) as stream:
            streamed = stream.get_final_completion()
        for (choice,) in (whole.choices, streamed.choices):
            said = choice.message
            cities = [json.loads(x.function.arguments)["city"] for x in said.tool_calls]
            assert (cities, choice.finish_reason) == (["Köln", "</tool_call>"], "tool_calls")
            assert not said.content and said.reasoning_content == "Hm."
        (one,) = client.chat.completions.create(
            **ASK, tools=tools, parallel_tool_calls=False
        ).choices
        assert (len(one.message.tool_calls), one.finish_reason) == (1, "tool_calls")
        result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "Rain"}
        client.chat.completions.create(model="m", messages=[user("Hi"), said, result], tools=tools)
    shown = chatml.decode(prompts[-1])
    assert shown.startswith(f"Use <tool_call> for {json.dumps(tools[0])}. ")
    assert "<think>Hm.</think>[Köln][</tool_call>]<|im_end|>\n<|im_start|>result\nRain" in shown
    assert prompts[-1].count(chatml.special_ids["<|im_end|>"]) == 3  # and not the description's


def test_a_template_without_tools_is_shown_them_as_text(tokenizer, monkeypatch):
    with saying(CALL % "Rome", tokenizer, CHATML, monkeypatch) as (client, chatml, prompts):
        said = client.chat.completions.create(**ASK, tools=TOOLS).choices[0].message
        result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "Sun"}
        messages = [user("Hi"), said.model_dump(), result]
        (plain,) = client.chat.completions.create(
            model="m", messages=messages, tools=TOOLS, tool_choice="none"
        ).choices
    assert (
        '"name":"Weather"' in chatml.decode(prompts[0]) and plain.message.content == CALL % "Rome"
    )
    wanted = f"{CALL % 'Rome'}<|im_end|>\n<|im_start|>user\n<tool_response>\nSun\n</tool_response>"
    assert wanted in chatml.decode(prompts[1]) and "<tools>" not in chatml.decode(prompts[1])


@pytest.mark.parametrize(
    ("text", "content", "reasoning", "calls"),
    [
        ("a < b <tool \n", "a < b <tool \n", "", 0),
        (f"Let me see.\n{CALL % 'a'}\n", "Let me see.", "", 1),
        ('<tool_call>[{"name": "f"}, {"name": "g", "arguments": "{}"}]</tool_call>', "", "", 2),
        ('<tool_call>{"name": "f"}', "", "", 1),
        ('<tool_call>{"name": 1}</tool_call> b', '<tool_call>{"name": 1}</tool_call> b', "", 0),
        ('a <tool_call>{"name": "f', 'a <tool_call>{"name": "f', "", 0),
        (" <think> a\n\nb </think> c <think>", "c <think>", "a\n\nb", 0),
        (f"<think>{CALL % 'a'}", "", CALL % "a", 0),
        (" <thin", " <thin", "", 0),
    ],
)
def test_a_reply_is_split_alike_however_it_arrives(tokenizer, text, content, reasoning, calls):
    template = ChatTemplate(chat_model(tokenizer, WITH_TOOLS)[1])
    for size in (1, 3, 1000):
        parser = ReplyParser(template, [1], calls=True, thinks=True)
        starts = range(0, len(text), size)
        parts = [parser.feed(text[n : n + size], is_last=n == starts[-1]) for n in starts]
        found = "".join(x.content for x in parts), "".join(x.reasoning for x in parts)
        assert (*found, sum(len(x.calls) for x in parts)) == (content, reasoning, calls)


@pytest.mark.parametrize("kind", ["tokenizer", "pieces"])
def test_even_a_random_model_gives_valid_json_and_calls(kind, request):
    with served(Decoder(*chat_model(request.getfixturevalue(kind)))) as client:
        ask = ASK | {"seed": 0, "n": 6}
        parsed = client.chat.completions.parse(**ask, response_format=Weather).choices
        assert len({x.message.parsed.model_dump_json() for x in parsed}) == 6
        response = client.responses.parse(model="m", input="Hi", text_format=Place, temperature=0)
        assert isinstance(response.output_parsed, Place)
        free = client.chat.completions.create(
            **ask, response_format={"type": "json_object"}
        ).choices
        assert all(isinstance(json.loads(x.message.content), dict) for x in free)

        names = set()
        for choice in client.chat.completions.create(
            **ask, tools=TOOLS, tool_choice="required"
        ).choices:
            assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
            for call in (x.function for x in choice.message.tool_calls):
                names.add(call.name)
                assert call.arguments == "{}" or Weather.model_validate_json(call.arguments)
        assert names == {"Weather", 'no"w'}
        named = client.chat.completions.create(**ask, tools=TOOLS, tool_choice=TOOLS[1]).choices
        assert [call.function.name for x in named for call in x.message.tool_calls] == ['no"w'] * 6


class Contact(BaseModel):
    note: str = Field(min_length=3)
    mail: str = Field(pattern=r"^[a-z]+@[a-z]+[.]org$")
    visits: list[Weather] = Field(min_length=2)
    scores: dict[str, float]


def test_json_that_is_cut_off_is_closed_and_says_so_but_a_call_is_not_made(tokenizer):
    schema = {
        "type": "json_schema",
        "json_schema": {"name": "a", "schema": Contact.model_json_schema()},
    }
    with served(Decoder(*chat_model(tokenizer))) as client:
        for length in (1, 2, 7, 12, 30):
            ask = ASK | {"seed": length, "n": 4, "max_tokens": length}
            for x in client.chat.completions.create(**ask, response_format=schema).choices:
                assert (
                    Contact.model_validate_json(x.message.content) and x.finish_reason == "length"
                )
            for x in client.chat.completions.create(
                **ask, response_format={"type": "json_object"}
            ).choices:
                assert isinstance(json.loads(x.message.content), dict)
        for x in client.chat.completions.create(
            **ask, tools=TOOLS[:1], tool_choice="required"
        ).choices:
            assert (x.finish_reason, x.message.tool_calls) == ("length", None)


def test_what_cannot_be_done_is_refused_by_name(tokenizer):
    unique = {"name": "a", "schema": {"type": "array", "uniqueItems": True}}
    image = [user([{"type": "image_url", "image_url": {"url": "data:,"}}])]
    with served(
        Decoder(*chat_model(tokenizer, "{{ tools | length if tools }}" + CHATML))
    ) as client:
        for options, param, cause in (
            (
                {"response_format": {"type": "json_schema", "json_schema": unique}},
                "response_format",
                "uniqueItems",
            ),
            ({"response_format": {"type": "json_schema"}}, "response_format", "json_schema"),
            ({"tool_choice": "required"}, "tool_choice", "tools"),
            ({"tool_choice": "any"}, "tool_choice", "required"),
            ({"tools": TOOLS}, "messages", "<tool_call>"),
            ({"messages": image}, "messages.0.content", "image_url"),
        ):
            with pytest.raises(openai.BadRequestError, match=cause) as refused:
                client.chat.completions.create(**ASK | options)
            assert refused.value.param == param
