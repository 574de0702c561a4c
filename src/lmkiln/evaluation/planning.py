"""Plan an evaluation from the model's size and the GPUs' generation."""

from lmkiln.hardware.machine import Device, Machine
from lmkiln.hardware.plan import Plan
from lmkiln.model.shape import Shape

GPU_FLOPS = {90: 150e12, 80: 60e12, 0: 15e12}  # sustained in half precision, by capability
STARTING_SECONDS = 15  # for the ranks to import torch and load the model
COMPILING_SECONDS, COMPILING_SAVES = 60, 0.35  # when cold; and the share of the time


def evaluation_plan(machine: Machine, shape: Shape, tokens: int, val_tokens: int) -> Plan:
    """Choose how many GPUs to use, which precision, and whether to compile.

    Nothing is timed, since most evaluations are shorter than a trial, and a wrong guess costs only
    time. Of the `tokens`, only the `val_tokens` can use compiled code.
    """
    if not (gpus := machine.accelerators):
        return Plan()
    weakest = min(gpus, key=lambda gpu: (gpu.native_bf16, gpu.capability or 0))
    saved = _seconds(weakest, shape, tokens) * (1 - 1 / len(gpus))
    processes = len(gpus) if saved > STARTING_SECONDS else 1
    can_compile = weakest.type == "cuda" and bool(machine.compiler and machine.triton)
    repays = COMPILING_SAVES * _seconds(weakest, shape, val_tokens) / processes > COMPILING_SECONDS
    return Plan(
        device=weakest.type,
        processes=processes,
        precision=weakest.precisions[0],
        compile=can_compile and repays,
        peer_to_peer=False,  # the GPUs exchange nothing, and some hang on it
    )


def deadline(shape: Shape, tokens: int) -> float:
    """Return the seconds after which ranks count as hung: far more than the slowest GPU needs."""
    return 600 + 100 * _forward_flops(shape, tokens) / min(GPU_FLOPS.values())


def _seconds(gpu: Device, shape: Shape, tokens: int) -> float:
    speed = next(flops for oldest, flops in GPU_FLOPS.items() if (gpu.capability or 0) >= oldest)
    return _forward_flops(shape, tokens) / speed


def _forward_flops(shape: Shape, tokens: int) -> float:
    return tokens * shape.flops_per_token / 3
