"""Where a training step's time goes: kernels on a GPU, operators elsewhere."""

import os
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.process import synchronize
from lmkiln.model.transformer import Transformer
from lmkiln.selfcheck.parts import NotRun
from lmkiln.training.step import Trainer
from lmkiln.tuning.workload import Workload

TOP = 15
WARM_UP_STEPS = 2
# What the names of each kind of kernel have in them. The first kind to match is taken.
KINDS = {
    "attention": "flash|fmha|sdpa|triton_tem.*flex_attention",
    "matmul": "gemm|nvjet|xmma|cutlass|mlp_matmul|^aten::(add|b|badd)?b?mm",
    "loss": "cross_entropy_rows",
    "elementwise": "^(triton_|norm_|convolution$|activation$|turn_heads|mix_values)",
    "other": "",
}


def profile_step(workload: Workload, plan: Plan, rank: Rank) -> list[tuple[str, int, float]]:
    """Profile one warm step. Returns each kernel's name, calls and own microseconds."""
    shape = workload.shape
    model = Transformer(shape)
    model.initialise(seed=0)
    trainer = Trainer(model, workload.settings(), plan, rank)
    size = (2, workload.sequences, shape.context)
    inputs, targets = torch.randint(shape.vocab_size, size).to(rank.device)

    def step() -> None:
        trainer.update(trainer.backward(inputs, targets)[1], lr_factor=0.1)

    for _ in range(WARM_UP_STEPS):
        step()
    return kernel_times(step, rank.device)


def kind_of(kernel: str) -> str:
    """Return a kernel's kind. The compiler names one for its neighbours too, such as attention."""
    if re.match("triton_(poi|per|red)", kernel):
        return "elementwise"
    return next(kind for kind, pattern in KINDS.items() if re.search(pattern, kernel))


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
    total = sum(microseconds for _, _, microseconds in times)
    if not total:
        raise NotRun("the profiler saw no kernels: this user or container may not trace the GPU")
    return {
        "clock": "device" if plan.device == "cuda" else "host",
        "milliseconds": round(total / 1000, 3),
        "calls": sum(calls for _, calls, _ in times),
        "top": [
            {
                "name": name[:200],
                "calls": calls,
                "milliseconds": round(microseconds / 1000, 3),
                "share": round(microseconds / total, 4),
            }
            for name, calls, microseconds in sorted(times, key=lambda row: -row[2])[:TOP]
        ],
    }
