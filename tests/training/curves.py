"""The runs behind reference_curves.json: each architecture and optimizer, in fp32 on the CPU.

Each stored curve is that of the first release to have it. `python -m tests.training.curves` prints
today's, from which a new architecture's or optimizer's can be added. An existing curve is never
replaced to make a test pass: it is what users' recipes compute.
"""

import json
from itertools import product

import numpy as np
import torch

from lmkiln.data.shards.format import TokenStream
from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.plan import Plan
from lmkiln.migrations.recipes import FITTED_ROTARY
from lmkiln.model.config import ModelConfig
from lmkiln.model.transformer import Transformer
from lmkiln.training.config import TrainConfig
from lmkiln.training.step import Trainer
from tests.helpers import ARCHS

RUNS = list(product([*ARCHS, "lfm2 copying"], ["muon", "adamw"]))
STEPS, SEQUENCES, CONTEXT, VOCAB = 40, 8, 32, 300
CPU = torch.device("cpu")


def token_ids(length):
    """Skewed ids, every second a function of the one before, with an end-of-text every 45."""
    ids = np.random.RandomState(0).zipf(1.3, length + length % 2) % (VOCAB - 1)  # a frozen stream
    ids[1::2] = (7 * ids[::2] + 3) % (VOCAB - 1)
    ids[::45] = VOCAB - 1
    return ids[:length]


def curve(arch, optimizer, device=CPU, **plan):
    """Each step's loss, then the validation loss."""
    keys = {"layers": 5, "heads": 4, "kv_heads": 2 if arch == "llama" else 4, "width": 32}
    keys["copy_start"] = arch.endswith(" copying")
    if arch in FITTED_ROTARY:  # as an upgraded params.yaml states it
        keys["rotary_base"] = CONTEXT
    config = ModelConfig(arch=arch.removesuffix(" copying"), context=CONTEXT, **keys)
    batch = SEQUENCES * CONTEXT
    train = TrainConfig(tokens=STEPS * batch, batch_tokens=batch, optimizer=optimizer)
    settings, model = train.resolved(config), Transformer(config.shape(VOCAB))
    model.initialise(settings.seed)
    if arch.startswith("speedrun"):
        # Behind projections that are zero, a skip's gradient is rounding noise, which Adam
        # magnifies. A curve from there would differ between CPUs by more than the tolerance.
        generator = torch.Generator().manual_seed(1)
        for block in model.blocks:
            block.down.weight.data.normal_(std=0.02, generator=generator)
    plan = Plan(**{"device": device.type, "micro_batch": SEQUENCES} | plan)
    trainer = Trainer(model, settings, plan, Rank(device))

    ids = token_ids((STEPS + 1) * SEQUENCES * (CONTEXT + 1))
    *steps, held_out = torch.from_numpy(ids).view(STEPS + 1, SEQUENCES, CONTEXT + 1)
    losses = []
    for step, tokens in enumerate(steps):
        model.set_step(step + 1, STEPS)
        loss, norm = trainer.backward(tokens[:, :-1].to(device), tokens[:, 1:].to(device))
        trainer.update(norm, settings.lr_factor(step))
        losses.append(loss)
    return [*losses, trainer.validate(TokenStream([held_out.flatten().numpy()]))]


if __name__ == "__main__":
    rows = (f'  "{a} {o}": {json.dumps([round(x, 5) for x in curve(a, o)])}' for a, o in RUNS)
    print("{\n" + ",\n".join(rows) + "\n}")
