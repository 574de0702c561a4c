"""Why the loss jumped: a step's text, the worst spikes, and each layer's norms."""

import math
import random

import numpy as np
import pytest
import torch

from lmkiln.data.shards import steps
from lmkiln.data.shards.format import TokenStream, open_stream, write_shards
from lmkiln.data.shards.order import DataOrder, MixtureOrder
from lmkiln.hardware.plan import Plan
from lmkiln.training import norms
from lmkiln.training.config import TrainConfig
from lmkiln.training.epochs import data_order
from lmkiln.training.history import worst_spikes
from lmkiln.training.loop import train
from lmkiln.training.step import Trainer
from tests.evaluation.test_evaluation import TOKENIZER
from tests.helpers import random_model, read_log
from tests.training.test_resume import CPU
from tests.training.test_small_data import on_speeches  # noqa: F401


@pytest.mark.parametrize("chunk", [7, 2**24])
def test_a_steps_passages_are_its_targets_each_where_its_document_has_it(chunk, monkeypatch):
    monkeypatch.setattr(steps, "CHUNK", chunk)
    draw = random.Random(0)
    texts = {
        x: ["".join(draw.choices("cdefg ", k=draw.randint(1, 40))) for _ in range(30)] for x in "pq"
    }
    streams = {k: TokenStream(map(TOKENIZER.encode_document, own)) for k, own in texts.items()}
    orders = {name: DataOrder(x, 16, 5, seed=0, shifted=True) for name, x in streams.items()}
    order = MixtureOrder(orders, {"p": (3, 1), "q": (1, 1)}, 5, decay_step=10)
    for step in range(30):
        passages = list(steps.passages_of(order, step, TOKENIZER))
        for row, ids in enumerate(order.read(step, range(5))):
            targets = TOKENIZER.decode([x for x in ids[1:].tolist() if x != TOKENIZER.end_of_text])
            assert "".join(x.text for x in passages if x.row == row) == targets
        for x in passages:
            document = texts[x.source][x.document - 1]
            assert document[x.offset :].startswith(x.text)
            assert not x.offset or x.opening == document[: steps.OPENING_TOKENS]


def test_only_what_stands_out_from_the_noise_is_a_spike():
    draw = random.Random(0)
    losses = [3 + 4 * math.exp(-n / 30) + draw.gauss(0, 0.05) for n in range(400)]
    log = [{"step": n, "loss": loss} for n, loss in enumerate(losses, start=1)]
    assert worst_spikes(log) == worst_spikes(log[:1]) == []
    for index, rise in {150: 0.5, 300: 2, 301: 3, 302: 1}.items():
        log[index]["loss"] += rise
    log[200]["loss"] = None
    found = [(row["step"], rise and round(rise * 2) / 2) for row, rise in worst_spikes(log)]
    assert found == [(201, None), (301, 2), (151, 0.5)]


def test_a_run_quotes_the_text_that_made_its_loss_jump(on_speeches, tokenizer):  # noqa: F811
    root, job = on_speeches(data=32_769, tokens=32_768, val_every=40)
    ids = np.array(open_stream(shards := root / "artifacts/shards/train", tokenizer.hash).shards[0])
    order = data_order(shards, tokenizer.hash, job.train, 32, {}).orders[""]
    for place in order.places(np.arange(8 * 99 + 3, 8 * 99 + 7, dtype=np.uint64)).tolist():
        ids[place : place + 33] = (tokenizer.encode("#~@^" * 20))[:33]
    write_shards([ids], shards, 600, tokenizer.hash)
    train(job, CPU)
    log = read_log(root)
    worst = worst_spikes(log)[0][0]
    assert (worst["step"], worst["spike"]["sequence"]) == (100, 4)
    assert "#~@^#~@^" in worst["spike"]["text"]
    measured = [row for row in log if "norms" in row]
    assert [row["step"] for row in measured] == [40, 80, 120, 128]
    for row in measured:
        whole = math.hypot(*row["norms"]["gradient"].values())
        assert whole == pytest.approx(row["grad_norm"], rel=1e-3)


@pytest.mark.parametrize(("copied", "tolerance"), [(2**23, 1e-3), (2**16, 0.05)])
@pytest.mark.parametrize("arch", ["gpt2", "lfm2"])
def test_each_layers_norms_are_those_of_its_weights(arch, copied, tolerance, monkeypatch):
    monkeypatch.setattr(norms, "COPIED_VALUES", copied)
    torch.manual_seed(0)
    model = random_model(arch, width=128)
    settings = TrainConfig(batch_tokens=128, clip=0.01).resolved(model.shape)
    trainer = Trainer(model, settings, Plan(micro_batch=4), CPU)
    _, norm = trainer.backward(*torch.randint(300, (2, 4, 32)))

    def flat(layer, part=torch.detach):
        own = (x for name, x in model.named_parameters() if f"{name}.".startswith(f"{layer}."))
        return torch.cat([part(x).flatten() for x in own])

    layers = ["embedding", "blocks.0", "blocks.1", "final_norm"]
    before = {layer: (flat(layer, lambda x: x.grad), flat(layer)) for layer in layers}
    measuring = norms.LayerNorms(trainer)
    trainer.update(norm, 1.0)
    found = measuring.after_update()
    for layer, (gradient, weights) in before.items():
        assert found["gradient"][layer] == pytest.approx(gradient.norm().item(), rel=1e-3)
        assert found["weight"][layer] == pytest.approx(flat(layer).norm().item(), rel=1e-3)
        update = (flat(layer) - weights).norm().item()
        assert found["update"][layer] == pytest.approx(update, rel=tolerance)
