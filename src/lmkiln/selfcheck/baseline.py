"""The speed to beat: transformers' GPT-2 of the same size, with autocast and fused AdamW."""

import torch
import torch.nn.functional as F

from lmkiln.hardware.plan import Plan
from lmkiln.hardware.ranks import DTYPES, Rank
from lmkiln.hardware.timing import seconds_each
from lmkiln.tuning.workload import Workload


def baseline_tokens_per_second(workload: Workload, plan: Plan, rank: Rank) -> float:
    """On one device, at the plan's precision and micro-batch, and compiled if the plan is."""
    from transformers import GPT2Config, GPT2LMHeadModel  # not a dependency of lmkiln itself

    shape, half = workload.shape, plan.precision != "fp32"
    config = GPT2Config.from_dict(
        {
            "vocab_size": shape.padded_vocab,
            "n_positions": shape.context,
            "n_embd": shape.width,
            "n_layer": shape.layers,
            "n_head": shape.heads,
            "use_cache": False,
        }
        | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    )
    model: torch.nn.Module = GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.to(rank.device).parameters(), 1e-4, fused=True)
    tokens = torch.randint(shape.vocab_size, (plan.micro_batch, shape.context + 1))
    inputs, targets = tokens[:, :-1].to(rank.device), tokens[:, 1:].flatten().to(rank.device)

    def loss() -> torch.Tensor:
        with torch.autocast(rank.device.type, DTYPES[plan.precision] if half else None, half):
            return F.cross_entropy(model(inputs).logits.flatten(0, 1), targets)

    forward = torch.compile(loss) if plan.compile else loss
    micro_batches = -(-workload.sequences // plan.micro_batch)

    def step() -> None:
        for _ in range(micro_batches):
            forward().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    step()
    return micro_batches * inputs.numel() / seconds_each(step, rank, budget=1.0)
