"""A chat model in the runtimes that people chat in."""

import pytest
import torch

from lmkiln.cli.main import main
from lmkiln.data.tokenizer.chatml import CHATML
from lmkiln.data.tokenizer.template import ChatTemplate
from lmkiln.inference.completion import Settings, reply
from lmkiln.inference.decoding import Decoder
from lmkiln.inference.sampling import Sampling
from lmkiln.model.shape import RotaryScaling
from lmkiln.model.transformer import Transformer
from tests.helpers import assistant, random_model, stored, user, with_template
from tests.interop.export.runtimes import GREEDY, llama_cpp, needs_llama_cpp, needs_ollama, ollama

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
