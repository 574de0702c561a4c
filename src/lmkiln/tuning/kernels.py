"""Check and time each kernel alone, forward and backward, at a run's shapes.

Every sequence of the micro-batch is the same, and only the last is scored. So the reference, which
is the same work in plain fp32 on the CPU, needs to compute only one.
"""

import signal
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from lmkiln.config import Config
from lmkiln.distributed.ranks import Rank
from lmkiln.distributed.tensors import gradient_of
from lmkiln.hardware.graphs import CudaRecorder, Graphs
from lmkiln.hardware.isolation import Failure, run_isolated
from lmkiln.hardware.kernels import execution_of
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.process import seconds_each
from lmkiln.kernels.attention import Mask
from lmkiln.kernels.loss import IGNORE, chunked_loss, reference_loss
from lmkiln.kernels.matmuls import tf32_matmuls
from lmkiln.kernels.weights import prepared
from lmkiln.model.contract import small_random_model
from lmkiln.model.protocol import PLAIN, Execution
from lmkiln.model.shape import Shape
from lmkiln.tuning.verify import PLAIN_PYTORCH, Results, inputs_of, largest_error

SCORED_ROWS = 256  # of the loss
TIMING_SECONDS = 0.05

# Given the shape, the execution, the number of sequences and the device, it prepares the work.
Work = Callable[[], Results]
Operation = Callable[[Shape, Execution, int, torch.device], Work]
KERNEL_DEADLINE = 300.0  # seconds for one kernel, with its compilation and its reference


def _attention(shape: Shape, execution: Execution, count: int, device: torch.device) -> Work:
    length, heads = shape.context, {"q": shape.heads, "k": shape.kv_heads, "v": shape.kv_heads}
    inputs = {name: torch.randn(1, n, length, shape.head_size) for name, n in heads.items()}
    inputs = {n: _leaf(x.repeat(count, 1, 1, 1), execution, device) for n, x in inputs.items()}
    documents = (torch.rand(1, length) < 4 / length).cumsum(1).repeat(count, 1).to(device)
    mask = Mask(length, shape.windows()[0], documents if shape.has_boundaries else None)
    attend, upstream = execution.attention(mask, device), _upstream(inputs["q"])

    def work() -> Results:
        result = attend(*inputs.values())
        gradients = torch.autograd.grad(result, list(inputs.values()), upstream)
        named = {f"gradient of {name}": x[-1] for name, x in zip(inputs, gradients, strict=True)}
        return {"result": result[-1].detach(), **named}

    return work


def _loss(shape: Shape, execution: Execution, count: int, device: torch.device) -> Work:
    repeats = -(-count * shape.context // SCORED_ROWS) if execution is not PLAIN_PYTORCH else 1
    hidden = _leaf(torch.randn(SCORED_ROWS, shape.width).repeat(repeats, 1), execution, device)
    head = _leaf(torch.randn(shape.padded_vocab, shape.width) * 4 / shape.width**0.5, PLAIN, device)
    targets = torch.full((len(hidden),), IGNORE)
    targets[-SCORED_ROWS:] = torch.randint(shape.vocab_size, (SCORED_ROWS,))
    targets[-SCORED_ROWS::7] = IGNORE
    given = hidden, head, targets.to(device), shape.vocab_size, shape.head.softcap
    fast = partial(chunked_loss, kernel=execution.loss_rows, head_matmuls=execution.head_matmuls)

    def work() -> Results:
        loss = reference_loss(*given) if execution is PLAIN_PYTORCH else fast(*given)
        of_hidden, of_head = torch.autograd.grad(loss, (hidden, head))
        named = {"gradient of hidden": of_hidden[-SCORED_ROWS:], "gradient of head": of_head}
        return {"loss": loss.detach(), **named}

    return work


def _block(shape: Shape, execution: Execution, count: int, device: torch.device) -> Work:
    """Run a block of each kind, between small tables, with PyTorch's choice of attention."""
    end = None if shape.end_of_text is None else 0
    model, tokens = small_random_model(
        shape.model_copy(update={"vocab_size": 256, "end_of_text": end})
    )
    inputs = inputs_of(model.to(device), tokens[:1]).repeat(count, 1).to(device)
    execution = replace(execution, attention=PLAIN.attention, fuse=PLAIN.fuse)
    weights, trained = list(model.parameters()), model.trained_weights()
    casts = {weight: weight.detach().to(execution.dtype) for weight in model.matmul_weights()}
    upstream = _upstream(inputs.new_empty(*inputs.shape, shape.width, dtype=execution.dtype))
    keys = inputs.new_zeros(count)

    def work() -> Results:
        for weight in trained.values():
            weight.grad = torch.zeros_like(weight)
        with prepared(weights, casts):
            (result := model(inputs, execution, keys)).backward(upstream)
        gradients = {f"gradient of {name}": gradient_of(x) for name, x in reversed(trained.items())}
        return {"result": result[-1].detach(), **gradients}

    return work


OPERATIONS: dict[str, Operation] = {"attention": _attention, "loss": _loss, "block": _block}


def _leaf(x: Tensor, execution: Execution, device: torch.device) -> Tensor:
    return x.to(device, execution.dtype).requires_grad_()


def _upstream(like: Tensor) -> Tensor:
    """Return a gradient for such a result, which is zero but for the last sequence."""
    upstream = torch.zeros_like(like)
    upstream[-1] = torch.randn(like.shape[1:]).to(like)
    return upstream


@cache
def _reference(operation: str, shape_json: str) -> Results:
    shape = Shape.model_validate_json(shape_json)
    torch.manual_seed(0)
    return OPERATIONS[operation](shape, PLAIN_PYTORCH, 1, torch.device("cpu"))()


def check_and_time(operation: str, shape: Shape, plan: Plan, rank: Rank) -> tuple[float, float]:
    """Return the error of the plan's kernel, and the seconds that it takes for a micro-batch."""
    reference = _reference(operation, shape.model_dump_json())
    alone = Plan(**plan.model_dump(include={"device", "precision", "compile", operation}))
    execution = execution_of(alone, shape.context, rank.device)
    torch.manual_seed(0)
    work = OPERATIONS[operation](shape, execution, plan.micro_batch, rank.device)

    def passes() -> None:
        work()

    with tf32_matmuls(plan.precision == "tf32"):
        results = {name: x.cpu() for name, x in work().items()}
        error = largest_error(results, reference, plan.precision)
        timed = partial(Graphs(CudaRecorder() if plan.graphs else None).run, passes)
        for _ in range(2 * plan.graphs):  # to warm up, and to capture
            timed()
        return error, seconds_each(timed, rank, budget=TIMING_SECONDS)


class KernelTrial(Config):
    operation: str
    kernel: str
    arch: str
    precision: str
    verdict: Literal["right", "wrong", "crashed", "hung", "not offered", "unfinished"]
    reason: str = ""
    error: float | None = None  # the largest, relative to the reference
    milliseconds: float | None = None  # for a micro-batch, forward and backward


@dataclass(frozen=True)
class Case:
    """The kernel that the plan names for the operation."""

    operation: str
    shape: Shape
    plan: Plan
    work: Callable[[str, Shape, Plan, Rank], tuple[float, float]] = check_and_time

    def trial(self, verdict: Any, **found: Any) -> KernelTrial:
        named: dict[str, Any] = {
            "operation": self.operation,
            "kernel": getattr(self.plan, self.operation),
        }
        named |= {"arch": self.shape.arch, "precision": self.plan.precision}
        return KernelTrial(verdict=verdict, **named, **found)


def try_kernels(
    cases: Sequence[Case], trials: list[KernelTrial], patience: float = KERNEL_DEADLINE
) -> list[KernelTrial]:
    """Add a trial of each case to `trials`, which keeps those so far if this is cut short.

    The cases share a process, since one takes seconds to start on a GPU. After a crash the rest
    get a new one: a CUDA error spoils its process for good.
    """
    first = len(trials)
    while waiting := cases[len(trials) - first :]:
        with tempfile.NamedTemporaryFile("r", prefix="lmkiln-", encoding="utf-8") as file:
            work, crash = partial(_measure, waiting, Path(file.name), patience), None
            try:
                run_isolated(work, waiting[0].plan.but(processes=1), (1 + len(waiting)) * patience)
            except Failure as failure:
                crash = failure
            finally:
                trials += (done := [KernelTrial.model_validate_json(line) for line in file])
        if crash and len(done) < len(waiting):
            hung = crash.kind == "hung" or signal.SIGALRM.name in crash.reason
            reason = f"no answer within {patience:.0f} s" if hung else crash.reason
            trials.append(waiting[len(done)].trial("hung" if hung else "crashed", reason=reason))
    return trials


def _measure(cases: Sequence[Case], results: Path, patience: float, rank: Rank) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # it ends even a process stuck in the driver
    for case in cases:
        signal.setitimer(signal.ITIMER_REAL, patience)
        try:
            error, seconds = case.work(case.operation, case.shape, case.plan, rank)
            trial = case.trial("right", error=error, milliseconds=round(1e3 * seconds, 4))
        except Failure as failure:
            trial = case.trial("wrong", reason=failure.reason)
        with results.open("a", encoding="utf-8") as file:
            print(trial.model_dump_json(), file=file)
    signal.setitimer(signal.ITIMER_REAL, 0)
