"""Score a model on this machine: in this process, or shared between GPUs."""

import pickle
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from lmkiln.console import Report, detail, progress, warn
from lmkiln.distributed.ranks import Rank
from lmkiln.errors import LmkilnError
from lmkiln.evaluation.checking import Part, Scores, checked_scores, merge
from lmkiln.evaluation.planning import deadline, evaluation_plan
from lmkiln.hardware.isolation import Failure, run_isolated
from lmkiln.hardware.memory import is_out_of_memory
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.process import use_compiler_cache
from lmkiln.inference.device import inference_machine
from lmkiln.model.build import Model

T = TypeVar("T")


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
        model.to(rank.device)
        for part in parts:
            scores.append(checked_scores(part, model, plan, rank, advance, warnings.append))
            advance(1)  # even if the share was empty
            done += part.tokens
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise LmkilnError(f"Out of memory on {rank.device}. Stop what else uses it.") from None
    return scores, warnings
