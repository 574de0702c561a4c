"""A chat model in the runtimes that people chat in."""

import json

import pytest
import torch

from lmkiln.cli.main import main
from lmkiln.data.tokenizer.chatml import CHATML, with_source
from lmkiln.data.tokenizer.template import ChatTemplate
from lmkiln.inference.completion import Settings, reply
from lmkiln.inference.decoding import Decoder
from lmkiln.inference.sampling import Sampling
from lmkiln.interop.loading import open_model
from lmkiln.model.shape import RotaryScaling
from lmkiln.model.transformer import Transformer
from lmkiln.training.loop import train
from lmkiln.training.post_config import ChatConfig
from tests.helpers import assistant, random_model, stored, user, with_template
from tests.interop.export.runtimes import GREEDY, llama_cpp, needs_llama_cpp, needs_ollama, ollama
from tests.serving.test_serving import served
from tests.training.post_jobs import job_on
from tests.training.test_resume import CPU

pytestmark = pytest.mark.slow
TALK = [user("Who are we?"), assistant("The people."), user("And then?")]
SYSTEM = [{"role": "system", "content": "Be brief."}, *TALK]
DEFAULT_SYSTEM = (
    "{% if messages[0].role != 'system' %}"
    """{{ '<|im_start|>system\\nSay {{"yes"}}.<|im_end|>\\n' }}{% endif %}"""
)
SCALING = RotaryScaling(
    factor=8, low_freq_factor=1, high_freq_factor=4, original_max_position_embeddings=32
)


@pytest.fixture(scope="module", params=["bytes", "pieces"])
def exported(request, tokenizer, pieces, tmp_path_factory):
    """A model that has learnt one reply to each conversation by heart, and where its GGUF is."""
    shape = random_model("llama", 600, context=256, kv_heads=2).shape
    model = Transformer(shape.model_copy(update={"rotary_scaling": SCALING}))
    model.initialise(0)
    model, chatml = with_template(model, tokenizer if request.param == "bytes" else pieces)
    if request.param == "bytes":
        special = chatml.special.model_copy(update={"chat_template": DEFAULT_SYSTEM + CHATML})
        chatml = chatml.with_special(special)
    template, optimizer = ChatTemplate(chatml), torch.optim.Adam(model.parameters(), 0.003)
    lessons = ((TALK, "We must act."), (SYSTEM, "Act."), (TALK[:1], "A free nation."))
    for _ in range(120):
        for talk, answer in lessons:
            whole = template.tokenize([*talk, assistant(answer)])
            ids, last = torch.tensor([whole.ids]), whole.replies[-1]
            targets = torch.full_like(ids, -1)
            targets[0, last.start - 1 : last.stop - 1] = ids[0, last.start : last.stop]
            model.loss(ids, targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    for talk, answer in lessons:
        assert (
            "".join(
                reply(
                    Decoder(model, chatml),
                    template,
                    template.prompt(talk),
                    Settings(20, Sampling(0)),
                )
            )
            == answer
        )
    tmp_path = tmp_path_factory.mktemp("chat")
    folder, out = stored(model, chatml, tmp_path / "model"), tmp_path / "gguf"
    assert (
        main(["export", str(folder), "--format", "gguf", "--quantize", "q4_0", "--out", str(out)])
        == 0
    )
    return template, lessons, out


@needs_ollama
def test_ollama_chats_with_the_template_and_stops(exported, tmp_path):
    template, lessons, folder = exported
    with ollama(folder, tmp_path) as (api, command):
        for talk, answer in lessons:
            ask = {"model": "mine", "messages": talk, "stream": False, "options": GREEDY}
            said = api.post("/api/chat", json=ask).json()
            assert (said["message"]["content"], said["done_reason"]) == (answer, "stop")
            assert said["prompt_eval_count"] == len(template.prompt(talk))
        assert command("run", "mine", "Who are we?").strip() == "A free nation."


@needs_llama_cpp
def test_llama_cpp_chats_with_the_template_and_stops(exported):
    template, lessons, folder = exported
    with llama_cpp(folder / "model.gguf") as api:
        for talk, answer in lessons:
            text = api.post("/apply-template", json={"messages": talk}).json()["prompt"]
            ids = api.post("/tokenize", json={"content": text, "add_special": True}).json()[
                "tokens"
            ]
            assert ids == template.prompt(talk)
            ask = {"messages": talk, "temperature": 0, "max_tokens": 30}
            (said,) = api.post("/v1/chat/completions", json=ask).json()["choices"]
            assert (said["message"]["content"], said["finish_reason"]) == (answer, "stop")


WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": f"The {name}", "parameters": WEATHER},
    }
    for name in ("weather", "time")
]


def calling(city):
    calls = [
        {"type": "function", "function": {"name": x, "arguments": {"city": city}}}
        for x in ("weather", "time")
    ]
    results = [{"role": "tool", "content": text} for text in ("Sun", "Noon")]
    return [
        user(f"How is {city}?"),
        assistant("") | {"tool_calls": calls},
        *results,
        assistant("Sunny."),
    ]


@pytest.fixture(scope="module", params=["no template", "one without tools"])
def caller(request, tokenizer, tmp_path_factory):
    """A model that is tuned to call two tools, and its GGUF."""
    root, model = (
        tmp_path_factory.mktemp("tools"),
        Transformer(random_model("llama", 600, context=640).shape),
    )
    model.initialise(0)
    if request.param != "no template":
        model, chatml = with_template(model, tokenizer)
        tokenizer = with_source(chatml, DEFAULT_SYSTEM + CHATML)
    records = [{"messages": calling(x), "tools": TOOLS} for x in ("Rome", "Oslo")]
    keys = {"epochs": 150, "batch_tokens": 640, "lr": 0.01, "keep": "last", "held_out": 1}
    job = job_on(
        root / "job", stored(model, tokenizer, root / "start"), ChatConfig, records, **keys
    )
    train(job, CPU)
    assert main(["export", job.model_out, "--format", "gguf", "--out", str(root / "gguf")]) == 0
    talk = json.loads((root / "job/records/train.jsonl").read_text().splitlines()[0])["messages"]
    return *open_model(job.model_out), root / "gguf", [user(talk[0]["content"]), *talk[1:]]


def check_calls(post, template, talk):
    """Both calls come back as such, and their results lead to the answer."""
    ask = {"model": "mine", "tools": TOOLS, "temperature": 0, "max_tokens": 150}
    first = post(ask | {"messages": talk[:1]})
    (choice,) = first["choices"]
    calls = [
        x["function"] | {"arguments": json.loads(x["function"]["arguments"])}
        for x in choice["message"]["tool_calls"]
    ]
    assert (calls, choice["finish_reason"]) == (
        [x["function"] for x in talk[1]["tool_calls"]],
        "tool_calls",
    )
    results = [
        x | {"tool_call_id": call["id"]}
        for x, call in zip(talk[2:4], choice["message"]["tool_calls"], strict=True)
    ]
    second = post(ask | {"messages": [talk[0], choice["message"], *results]})
    assert second["choices"][0]["message"]["content"] == "Sunny."
    lengths = [len(template.prompt(talk[:end], TOOLS)) for end in (1, 4)]
    assert [x["usage"]["prompt_tokens"] for x in (first, second)] == lengths


def test_lmkiln_serves_a_tuned_models_calls(caller):
    model, tokenizer, _, talk = caller
    with served(Decoder(model, tokenizer)) as client:
        check_calls(
            lambda ask: client.chat.completions.create(**ask | {"model": "m"}).model_dump(),
            ChatTemplate(tokenizer),
            talk,
        )


@needs_llama_cpp
def test_llama_cpp_serves_them(caller):
    _, tokenizer, folder, talk = caller
    with llama_cpp(folder / "model.gguf") as api:
        check_calls(
            lambda ask: api.post(
                "/v1/chat/completions", json=ask | {"parallel_tool_calls": True}
            ).json(),
            ChatTemplate(tokenizer),
            talk,
        )


@needs_ollama
def test_ollama_serves_them(caller, tmp_path):
    _, tokenizer, folder, talk = caller
    with ollama(folder, tmp_path) as (api, _):
        check_calls(
            lambda ask: api.post("/v1/chat/completions", json=ask).json(),
            ChatTemplate(tokenizer),
            talk,
        )
