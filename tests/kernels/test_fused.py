"""The Triton kernels against plain PyTorch: on a GPU, or else in Triton's interpreter."""

import json
import os
import subprocess
import sys
from functools import cache

import pytest
import torch

from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.plan import Plan
from lmkiln.model.config import ModelConfig
from lmkiln.model.transformer import Transformer
from lmkiln.training.config import TrainConfig
from lmkiln.training.step import Trainer

pytest.importorskip("triton")

# The shape's departures, and the plan's. No side is a power of two, or a multiple of a tile.
CASES = {
    "lfm2": ("lfm2", {}, {}),
    "lfm2, packed and recomputing": ("lfm2", {"packed": True}, {"recompute": True}),
    "lfm2 with adapters and dropout": ("lfm2", {"lora_rank": 4, "dropout": 0.2}, {}),
    "speedrun2": ("speedrun2", {"layers": 3}, {}),
    "lfm2, with the MLP's matmuls": ("lfm2", {"mlp_width": 136}, {"block": "triton-mlp"}),
    "modern, with the MLP's matmuls": ("modern", {"layers": 1}, {"block": "triton-mlp"}),
    "speedrun": ("speedrun", {"layers": 1}, {}),
    "qwen2": ("qwen2", {"layers": 1}, {}),
    "qwen3": ("qwen3", {"layers": 1, "head_dim": 20}, {}),
}


def step_errors(case, device):
    """Each gradient's relative error, and those of the loss in training and in validation."""
    from lmkiln.kernels.fused import tiles

    tiles.PROGRAMS = 2  # so that each takes several tiles
    (arch, departures, keys), found = CASES[case], []
    config = ModelConfig(arch=arch, layers=2, heads=6, kv_heads=3, width=144, context=23)
    shape = config.shape(70).model_copy(update=departures)
    for block in ("torch", keys.get("block", "triton")):
        torch.manual_seed(0)
        for weight in (model := Transformer(shape)).parameters():
            weight.data.add_(torch.randn_like(weight), alpha=0.1)
        if arch == "lfm2":  # the backward pass divides by it
            model.blocks[0].mlp_norm.weight.data[:2] = torch.tensor([0, -1e-9])
        inputs, targets = torch.randint(69, (2, 3, 23)).to(device)
        inputs[:, [5, 7, 8, 22]] = ~inputs[:, [5, 7, 8, 22]] if shape.packed else 69
        plan = Plan(device=device, micro_batch=3, **keys).but(block=block)
        trainer = Trainer(model, TrainConfig().resolved(shape), plan, Rank(torch.device(device)))
        loss, _ = trainer.backward(inputs, targets, torch.arange(3, device=device))
        losses = torch.tensor([loss, trainer.score(inputs, targets)])
        found.append({"loss": losses} | {n: w.grad for n, w in model.trained_weights().items()})
    wanted, got = found
    return {name: float((got[name] - x).norm() / (x.norm() + 1e-9)) for name, x in wanted.items()}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_step_on_the_fused_kernels_is_the_plain_one(case, device, interpreted):
    errors = step_errors(case, "cuda") if device.type == "cuda" else interpreted()[case]
    bound = 1e-2 if device.type == "cuda" and "matmuls" in case else 1e-4  # tl.dot takes TF32
    assert {name: error for name, error in errors.items() if not error < bound} == {}
    assert max(errors.values()) > 0  # so other kernels did run


@pytest.fixture(scope="module")
def interpreted():
    """Triton chooses its interpreter as a kernel is defined, so that needs a new process."""

    @cache
    def errors():
        variables = os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
        return json.loads(subprocess.check_output([sys.executable, __file__], env=variables))

    return errors


if __name__ == "__main__":
    print(json.dumps({case: step_errors(case, "cpu") for case in CASES}))
