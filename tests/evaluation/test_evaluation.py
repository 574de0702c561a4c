import json
import math

import numpy as np
import pytest
import torch

from lmkiln.data.shards.format import TokenStream
from lmkiln.data.tokenizer.tokenizers import BpeTokenizer
from lmkiln.evaluation import validation
from lmkiln.inference.config import SampleConfig
from lmkiln.inference.samples import sample
from lmkiln.model.config import ModelConfig
from lmkiln.model.transformer import Transformer
from tests.helpers import plain_log_probabilities, random_model, stored

TOKENIZER = BpeTokenizer({bytes([i]): i for i in range(256)} | {b"ab": 256}, r"(?s).+")


def test_a_uniform_guess_costs_its_entropy_over_the_bytes():
    model = Transformer(ModelConfig(context=8).shape(258))  # its head is zero
    stream = TokenStream([TOKENIZER.encode_document("ab" * 10 + "é")], text_bytes=22)
    metrics = validation.score(model, stream)
    assert (metrics["val_tokens"], metrics["val_bytes"]) == (12, 22)
    assert metrics["val_loss"] == pytest.approx(math.log(258))
    assert metrics["val_bpb"] == pytest.approx(math.log2(258) * 12 / 22)


@pytest.mark.parametrize("end", [257, 0])
def test_end_of_text_counts_in_the_loss_and_not_in_bits_per_byte(end):
    model, ids = random_model("llama", 258), [end, 97, 98, end, 99, end, 100]
    losses = -plain_log_probabilities(model, ids)
    metrics = validation.score(model, TokenStream([np.array(ids)], text_bytes=4), end)
    assert metrics["val_loss"] == pytest.approx(losses.mean().item())
    assert metrics["val_bpb"] == pytest.approx(losses[[0, 1, 3, 5]].mean().item() / math.log(2))


@pytest.mark.parametrize("batch_tokens", [32, 96, 4096])
def test_every_token_is_scored_once_at_any_batch_size(batch_tokens, monkeypatch):
    monkeypatch.setattr(validation, "BATCH_TOKENS", batch_tokens)
    model, ids = random_model("llama", 258), torch.randint(258, (140,))
    nats = sum(
        torch.nn.functional.cross_entropy(model.logits(model(x[None]))[0], y, reduction="sum")
        for x, y in zip(ids[:-1].split(32), ids[1:].split(32), strict=True)
    )
    metrics = validation.score(model, TokenStream([np.array(ids.tolist())], 1))
    assert metrics["val_loss"] == pytest.approx(nats.item() / 139, rel=1e-6)


def test_samples_follow_their_seed_and_take_any_prompt(tmp_path, capsys):
    folder = stored(random_model("modern", 258), TOKENIZER, tmp_path / "model")

    def texts(*prompts, seed=0):
        config = SampleConfig(prompts=list(prompts), max_tokens=10, seed=seed)
        sample(config, folder, tmp_path / "samples.json")
        return [x["text"] for x in json.loads((tmp_path / "samples.json").read_text())]

    first, second = texts("", "")
    assert first != second and texts("", seed=1) == [second]
    assert texts("x" * 32, seed=1) != [""] and "warning" not in capsys.readouterr().out
    assert texts("x" * 100, seed=1) == texts("x" * 32, seed=1)
    assert "warning" in capsys.readouterr().out
