"""Score a model on this machine: in this process, or shared between GPUs.

Half precision and compiled code are used only where they agree with plain fp32.
"""

import math
import pickle
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
import torch

from lmkiln.console import Report, detail, progress, warn
from lmkiln.distributed.ranks import Rank
from lmkiln.errors import LmkilnError
from lmkiln.hardware.isolation import Failure, run_isolated
from lmkiln.hardware.kernels import execution_of
from lmkiln.hardware.machine import Device, Machine
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.process import is_out_of_memory, use_compiler_cache
from lmkiln.inference.runtime import inference_machine, placed
from lmkiln.model.protocol import PLAIN, Execution, Model
from lmkiln.model.shape import Shape

# In nats. A mean of n losses may differ from fp32's by BIAS + NOISE / sqrt(n).
BIAS, NOISE = 0.003, 0.1
GPU_FLOPS = {90: 150e12, 80: 60e12, 0: 15e12}  # sustained in half precision, by capability
STARTING_SECONDS = 15  # for the ranks to import torch and load the model
COMPILING_SECONDS, COMPILING_SAVES = 60, 0.35  # when cold; and the share of the time
T = TypeVar("T")


@dataclass
class Score:
    """How likely the model finds one continuation, or the part of it that one rank has scored."""

    log_probabilities: list[float] = field(default_factory=list)  # of each token, in no order
    greedy: bool = True  # whether each was the likeliest

    @property
    def total(self) -> float:
        return sum(self.log_probabilities)


Scores = list[list[Score]]  # for each request, for each of its continuations


class Part(Protocol):
    """The validation text, or one task. It must pickle."""

    @property
    def name(self) -> str: ...

    @property
    def tokens(self) -> int:
        """About how many tokens pass through the model."""

    @property
    def compiles(self) -> bool:
        """Whether its batches all have one shape, so that compiled code can serve them."""

    def first_losses(self, model: Model, execution: Execution) -> tuple[list[float], int]:
        """Return the losses of a first batch, and the number of tokens that each is the mean of."""

    def score(
        self, model: Model, execution: Execution, rank: Rank, advance: Callable[[float], None]
    ) -> Scores:
        """Score the rank's share. `advance` is told the fraction of that share that is done."""


def merge(shares: Iterable[Scores]) -> Scores:
    """Join the ranks' scores of one part."""
    return [
        [
            Score([x for s in pieces for x in s.log_probabilities], all(s.greedy for s in pieces))
            for pieces in zip(*request, strict=True)
        ]
        for request in zip(*shares, strict=True)
    ]


def checked_scores(
    part: Part,
    model: Model,
    plan: Plan,
    rank: Rank,
    advance: Callable[[float], None],
    warn: Callable[[str], None],
) -> Scores:
    """Score the rank's share in the fastest way that agrees with fp32, and warn of any other."""
    for candidate in _fast_plans(plan.but(compile=plan.compile and part.compiles)):
        execution = execution_of(candidate, model.shape.context, rank.device)
        execution = replace(execution, attention=PLAIN.attention)  # PyTorch picks the kernel
        if not (fault := _first_batch_fault(part, model, execution)):
            scores = part.score(model, execution, rank, advance)
            if all(math.isfinite(score.total) for request in scores for score in request):
                return scores
            fault = "a loss is not finite"
        way = f"{'compiled ' * candidate.compile}{candidate.precision}"
        warn(f"{part.name} is not scored in {way}: {fault}.")
    return part.score(model, PLAIN, rank, advance)


def _fast_plans(plan: Plan) -> list[Plan]:
    """List the plan and its uncompiled form, leaving out any that is plain fp32."""
    plans = [plan, plan.but(compile=False)] if plan.compile else [plan]
    return [each for each in plans if each.compile or each.precision != "fp32"]


def _first_batch_fault(part: Part, model: Model, execution: Execution) -> str | None:
    try:
        found, tokens = part.first_losses(model, execution)
    except Exception as error:  # the compiler's errors have no base class in common
        return f"it fails with {type(error).__name__}: {' '.join(str(error).split())[:200]}"
    if not all(map(math.isfinite, found)):
        return "a loss is not finite"
    wanted, _ = part.first_losses(model, PLAIN)
    distance = math.dist(found, wanted) / math.sqrt(len(wanted))  # the root mean square
    allowed = BIAS + NOISE / math.sqrt(tokens)
    if distance <= allowed:
        return None
    return f"its first losses are {distance:.2g} from fp32's, and {allowed:.2g} is allowed"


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


def on_every_rank(
    work: Callable[[Rank, Report], T], plan: Plan, deadline: float, report: Report
) -> list[T]:
    """Run the work on every rank and return their results. `report` gets their summed progress."""
    with tempfile.TemporaryDirectory(prefix="lmkiln-") as name:
        folder = Path(name)
        # As an argument, the work would go through a pipe, so that the ranks would start one after
        # another, and its tensors through /dev/shm, which is small in a container.
        with (folder / "work").open("wb") as file:
            pickle.dump(work, file)
        done = np.memmap(folder / "done", np.int64, "w+", shape=plan.processes)
        try:
            with _polling(lambda: report(int(done.sum()))):
                return run_isolated(partial(_run_rank, folder), plan, deadline)
        except Failure as failure:
            raise LmkilnError(
                f"One of {plan.processes} evaluating processes gave no result ({failure.kind}: "
                f"{failure.reason}). To leave a GPU out, list the others in CUDA_VISIBLE_DEVICES."
            ) from None


def _run_rank(folder: Path, rank: Rank) -> Any:
    with (folder / "work").open("rb") as file:
        work = pickle.load(file)
    counts = np.memmap(folder / "done", np.int64, "r+")

    def report(done: int, note: str = "") -> None:
        counts[rank.index] = done

    return work(rank, report)


@contextmanager
def _polling(poll: Callable[[], None]) -> Iterator[None]:
    """Call `poll` twice a second from a thread, and once more at the end."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(0.5):
            poll()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
    poll()


def score_parts(model: Model, parts: Sequence[Part], plan: Plan | None = None) -> list[Scores]:
    """Score each part. Without a plan, one is made for this machine and this much work."""
    tokens = sum(part.tokens for part in parts)
    if plan is None:
        val_tokens = sum(part.tokens for part in parts if part.compiles)
        plan = evaluation_plan(inference_machine(), model.shape, tokens, val_tokens)
    if plan.device != "cpu":
        way = f"{plan.precision}{', compiled' * plan.compile}"
        detail(f"Evaluating on {plan.processes} x {plan.device}, in {way}.")

    work = partial(score_share, model, parts, plan)
    with progress("evaluate", tokens * plan.processes) as report:
        if plan.processes == 1:
            results = [work(Rank(torch.device(plan.device)), report)]
        else:
            results = on_every_rank(work, plan, deadline(model.shape, tokens), report)
    for warning in dict.fromkeys(warning for _, warnings in results for warning in warnings):
        warn(warning)
    return [merge(shares) for shares in zip(*(scores for scores, _ in results), strict=True)]


def score_share(
    model: Model, parts: Sequence[Part], plan: Plan, rank: Rank, report: Report
) -> tuple[list[Scores], list[str]]:
    """Score one rank's share of each part, and return the scores and any warnings."""
    if plan.compile:
        use_compiler_cache()
    scores, warnings, done = list[Scores](), list[str](), 0

    def advance(fraction: float) -> None:
        report(done + int(fraction * part.tokens), part.name)

    try:
        placed(model, rank.device)
        for part in parts:
            scores.append(checked_scores(part, model, plan, rank, advance, warnings.append))
            advance(1)  # even if the share was empty
            done += part.tokens
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise LmkilnError(f"Out of memory on {rank.device}. Stop what else uses it.") from None
    return scores, warnings
