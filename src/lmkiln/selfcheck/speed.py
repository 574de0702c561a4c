"""How fast a step is: beside a baseline, and by the kernels that take its time."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.isolation import Failure
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.process import DTYPES, seconds_each, synchronize
from lmkiln.kernels.matmuls import tf32_matmuls
from lmkiln.model.shape import Shape
from lmkiln.selfcheck.runs import NotRun, isolated
from lmkiln.tuning.trial import trial_trainer
from lmkiln.tuning.workload import Workload

TOP = 15
WARM_UP_STEPS = 2


class Baseline:
    """transformers' GPT-2 of the same size, with autocast and fused AdamW, on one device.

    It has the plan's precision and micro-batch, and is compiled if the plan is. It has no FP8, so
    for an fp8 plan it runs in bf16.
    """

    def __init__(self, shape: Shape, plan: Plan, device: torch.device) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel  # not a dependency of lmkiln itself

        sizes = {
            "vocab_size": shape.padded_vocab,
            "n_positions": shape.context,
            "n_embd": shape.width,
            "n_layer": shape.layers,
            "n_head": shape.heads,
        }
        unused = {"use_cache": False, "bos_token_id": None, "eos_token_id": None}
        no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        self.plan, self.device = plan, device
        config = GPT2Config.from_dict(sizes | unused | no_dropout)
        self.model: torch.nn.Module = GPT2LMHeadModel(config)
        weights = self.model.to(device).parameters()
        self.optimizer = torch.optim.AdamW(weights, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
        self.scaler = torch.amp.GradScaler(device.type, enabled=plan.precision == "fp16")
        self._forward = torch.compile(self.loss) if plan.compile else self.loss

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        dtype = DTYPES[self.plan.precision]
        half = dtype != torch.float32
        with torch.autocast(self.device.type, dtype if half else None, half):
            return F.cross_entropy(self.model(inputs).logits.flatten(0, 1), targets.flatten())

    def step(self, inputs: Tensor, targets: Tensor, lr: float) -> Tensor:
        total, size = torch.zeros((), device=self.device), self.plan.micro_batch
        for x, y in zip(inputs.split(size), targets.split(size), strict=True):
            with tf32_matmuls(self.plan.precision == "tf32"):
                loss = self._forward(x, y) * (len(x) / len(inputs))
                self.scaler.scale(loss).backward()
            total += loss.detach()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.param_groups[0]["lr"] = lr
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return total


def baseline_tokens_per_second(workload: Workload, plan: Plan, rank: Rank) -> float:
    """Time the baseline's whole step, once it is warm."""
    shape, baseline = workload.shape, Baseline(workload.shape, plan, rank.device)
    sequences = -(-workload.sequences // plan.micro_batch) * plan.micro_batch
    inputs, targets = torch.randint(shape.vocab_size, (2, sequences, shape.context)).to(rank.device)

    def step() -> None:
        baseline.step(inputs, targets, 1e-4)

    step()
    return sequences * shape.context / seconds_each(step, rank, budget=1.0)


def measure_baseline(
    workload: Workload,
    plan: Plan,
    measure: Callable[[Workload, Plan, Rank], float] = baseline_tokens_per_second,
) -> tuple[Plan, float]:
    """Return the baseline's plan and tokens/s, halving its micro-batch until it fits.

    It holds all of a micro-batch's logits, and so needs more memory than lmkiln does.
    """
    while True:
        try:
            return plan, isolated(partial(measure, workload, plan), plan)
        except Failure as failure:
            if failure.kind != "out of memory" or plan.micro_batch == 1:
                raise
            plan = plan.but(micro_batch=-(-plan.micro_batch // 2))


def profile_step(workload: Workload, plan: Plan, rank: Rank) -> list[tuple[str, int, float]]:
    """Profile one warm step. Returns each kernel's name, calls and own microseconds."""
    shape, trainer = workload.shape, trial_trainer(workload, plan, rank)
    size = (2, workload.sequences, shape.context)
    inputs, targets = torch.randint(shape.vocab_size, size).to(rank.device)

    def step() -> None:
        trainer.update(trainer.backward(inputs, targets)[1], lr_factor=0.1)

    for _ in range(WARM_UP_STEPS):
        step()
    return kernel_times(step, rank.device)


def kernel_times(work: Callable[[], object], device: torch.device) -> list[tuple[str, int, float]]:
    synchronize(device)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    on_gpu = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as record:
        work()
        synchronize(device)
    events = record.key_averages()
    if on_gpu:
        kernels = (event for event in events if event.device_type.name == "CUDA")
        return [(event.key, event.count, event.self_device_time_total) for event in kernels]
    return [(event.key, event.count, event.self_cpu_time_total) for event in events]


def top_kernels(times: list[tuple[str, int, float]], plan: Plan) -> dict[str, Any]:
    """Summarise a profile by its costliest kernels."""

    def milliseconds(microseconds: float) -> dict[str, float]:
        return {"milliseconds": round(microseconds / 1000, 3)}

    total = sum(microseconds for _, _, microseconds in times)
    if not total:
        raise NotRun("the profiler saw no kernels: this user or container may not trace the GPU")
    top = [
        {"name": name[:200], "calls": calls, **milliseconds(time), "share": round(time / total, 4)}
        for name, calls, time in sorted(times, key=lambda row: -row[2])[:TOP]
    ]
    clock, all_calls = "device" if plan.device == "cuda" else "host", sum(x[1] for x in times)
    return {"clock": clock, **milliseconds(total), "calls": all_calls, "top": top}
