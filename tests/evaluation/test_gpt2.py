"""The real GPT-2, from the hub, against values that transformers computed."""

import numpy as np
import pytest
import torch

from lmkiln.data.shards.format import TokenStream
from lmkiln.data.tasks import load_task, load_tasks
from lmkiln.data.tokenizer.sources import gpt2_tokenizer
from lmkiln.evaluation.tasks import score_task
from lmkiln.evaluation.validation import score
from lmkiln.inference.sampling import Sampling
from tests.helpers import completed

pytestmark = pytest.mark.slow
PROMPT = "Once upon a time, there was a little girl named Lily."


def test_its_logits_and_greedy_text(gpt2):
    from transformers import AutoModelForCausalLM

    model, tokenizer = gpt2
    assert tokenizer.hash == gpt2_tokenizer().hash
    ids = torch.tensor([tokenizer.encode(PROMPT)])
    wanted = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")(ids).logits
    torch.testing.assert_close(model.logits(model(ids)), wanted, rtol=0, atol=1e-4)
    assert completed(model, tokenizer, PROMPT, 20, Sampling(0)) == (
        " She was a little girl who was very beautiful and very smart."
        " She was very beautiful and very smart"
    )


def test_its_loss_on_openwebtext(real_data, gpt2):
    ids = np.fromfile(real_data / "openwebtext_gpt2_tokens_u16.bin", np.uint16, 8193)
    # transformers' logits give this with a softmax in fp64, and 3.20607 with torch's in fp32.
    assert score(gpt2[0], TokenStream([ids], 1))["val_loss"] == pytest.approx(3.20608, abs=2e-5)


def test_its_lambada(real_data, gpt2):
    task = load_task("lambada", "lambada_openai_test.jsonl", real_data, real_data).first(200)
    scores = score_task(*gpt2, "lambada", task)
    assert (scores["acc"], scores["perplexity"]) == pytest.approx((74 / 200, 35.736), abs=1e-3)


@pytest.mark.long
def test_its_hellaswag(real_data, gpt2):
    task = load_task("hellaswag", "hellaswag_val_harness_subset.jsonl.gz", real_data, real_data)
    scores = score_task(*gpt2, "hellaswag", task.first(100))
    assert (scores["acc"], scores["acc_norm"], scores["acc_token_norm"]) == (0.39, 0.39, 0.38)


@pytest.mark.long
def test_its_copa_and_winograd_by_cores_conventions(real_data, gpt2):
    tasks = load_tasks({"core": "core"}, real_data, real_data)
    copa, winograd = (
        score_task(*gpt2, name, tasks[name]) for name in ("core/copa", "core/winograd")
    )
    assert (copa["acc"], winograd["acc"]) == (63 / 100, 162 / 273)
