"""What FSDP2 sends, seen in the collectives of two real processes."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.isolation import run_isolated
from lmkiln.hardware.plan import Plan
from lmkiln.training.config import TrainConfig
from lmkiln.training.step import Trainer
from tests.helpers import random_model

MODULES, MICRO_BATCHES = 4, 4  # three blocks and the tables


def step(arch, plan, rank):
    """The loss, the gradient's norm, and how often each collective was sent in each precision."""
    sent = Counter()

    class Collectives(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            for kind in ("allgather", "reduce_scatter"):
                if function.namespace == "c10d" and kind in function.__name__:
                    sent[kind, arguments[0].dtype] += 1
            return function(*arguments, **(keywords or {}))

    torch.manual_seed(0)
    model, data = random_model(arch, layers=3), torch.randint(300, (2, 8, 32))
    trainer = Trainer(model, TrainConfig(batch_tokens=256).resolved(model.shape), plan, rank)
    with Collectives():
        return trainer.backward(*data.chunk(rank.world_size, dim=1)[rank.index]), sent


@pytest.mark.parametrize(("arch", "reduce_once"), [("gpt2", True), ("speedrun2", False)])
def test_weights_travel_in_the_plans_precision_and_once_a_step_if_asked(arch, reduce_once):
    plan = Plan(processes=2, precision="bf16", shard=True, reduce_once=reduce_once)
    (result, sent), _ = run_isolated(partial(step, arch, plan), plan, 300)
    assert result == pytest.approx(step(arch, Plan(), Rank(torch.device("cpu")))[0], rel=1e-2)
    if reduce_once:
        wanted = {
            ("allgather", torch.bfloat16): MODULES,
            ("reduce_scatter", torch.float32): MODULES,
        }
    else:  # the blocks are gathered again for the backward pass
        wanted = {
            ("allgather", torch.bfloat16): (2 * MODULES - 1) * MICRO_BATCHES,
            ("reduce_scatter", torch.bfloat16): MODULES * MICRO_BATCHES,
        }
    assert sent == wanted
