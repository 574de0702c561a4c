"""A real model of the Llama family, with grouped heads and its own tokenizer, from the hub."""

import pytest
import torch

from lmkiln.data.tasks import load_task
from lmkiln.data.tokenizer.template import ChatTemplate
from lmkiln.evaluation.tasks import score_task
from lmkiln.inference.completion import Settings, reply
from lmkiln.inference.decoding import Decoder
from lmkiln.inference.sampling import Sampling
from lmkiln.interop.loading import open_model
from tests.helpers import user

pytestmark = [pytest.mark.slow, pytest.mark.long]
NAME = "HuggingFaceTB/SmolLM2-135M"
TEXT = "In 1905,  a café in 東京 sold 12,345 cups 🙂\n\n    and then it closed."


def test_its_ids_and_logits_are_those_of_transformers():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = open_model(f"hf:{NAME}")
    assert tokenizer.encode(TEXT) == AutoTokenizer.from_pretrained(NAME).encode(TEXT)
    ids = torch.tensor([tokenizer.encode(TEXT)])
    wanted = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)(ids).logits
    torch.testing.assert_close(model.logits(model(ids)), wanted, rtol=0, atol=1e-4)


def test_the_instruct_model_has_its_own_template_and_known_replies(real_data):
    model, tokenizer = open_model(f"hf:{NAME}-Instruct")
    asked = [user("What is the capital of France?")]
    prompt = (template := ChatTemplate(tokenizer)).prompt(asked)
    answer = reply(Decoder(model, tokenizer), template, prompt, Settings(20, Sampling(0)))
    assert (len(prompt), "".join(answer)) == (37, "The capital of France is Paris.")
    task = load_task("talk", "instructions_alpaca.json", real_data, real_data).first(20)
    scores = score_task(model, tokenizer, "talk", task)
    assert (scores["count"], scores["loss"]) == pytest.approx((272, 0.85718), abs=2e-5)
