"""A kernel that is wrong, crashes or hangs is named, and hides no other kernel."""

import math
import os
import signal
import threading
from dataclasses import replace
from functools import partial
from typing import get_args

import pytest
import torch

from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.gpus import GPUS
from lmkiln.hardware.isolation import Failure
from lmkiln.hardware.kernels import KERNELS
from lmkiln.hardware.plan import Attention, BlockKernel, LossKernel, Plan
from lmkiln.kernels import attention, block, loss
from lmkiln.model.config import ModelConfig
from lmkiln.selfcheck.checks import kernel_cases
from lmkiln.selfcheck.report import FULL, SMALL
from lmkiln.selfcheck.runs import Runner
from lmkiln.tuning.kernels import OPERATIONS, check_and_time, try_kernels

CPU = Rank(torch.device("cpu"))


def cases_on(probe, size):
    return kernel_cases(Runner(size, probe, None), Runner(size.speedrun, probe, None))


def raises(*_):
    raise RuntimeError("No available kernel. Aborting execution.")


def dies(*_):
    os.kill(os.getpid(), signal.SIGSEGV)


def hangs(*_):
    signal.setitimer(signal.ITIMER_REAL, min(0.1, signal.getitimer(signal.ITIMER_REAL)[0]))
    threading.Event().wait()  # the timer, if it was set, has been wound forward


def with_values(change, *arguments):
    real = attention._sdpa
    attention._sdpa = lambda q, k, v, **keys: real(q, k, change(v), **keys)
    try:
        return check_and_time(*arguments)
    finally:
        attention._sdpa = real


def a_tenth_more_gradient(x):
    return 1.1 * x - 0.1 * x.detach()


def not_a_number(x):
    return x * math.nan


def test_each_fault_is_named_and_the_kernels_after_it_still_run(here):
    real, _ = cases_on(here, SMALL)
    wrong = [partial(with_values, change) for change in (not_a_number, a_tenth_more_gradient)]
    faulty = [replace(real[0], work=fault) for fault in (raises, dies, hangs, *wrong)]
    first, *faults = (trials := try_kernels([real[0], *faulty, *real[1:]], []))[:6]
    assert [(x.verdict, x.reason[:30]) for x in faults] == [
        ("crashed", "RuntimeError: No available ker"),
        ("crashed", "crashed with SIGSEGV"),
        ("hung", "no answer within 300 s"),
        ("wrong", "the result is nan% off the CPU"),
        ("wrong", "the gradient of v is 10.0% off"),
    ]
    assert len(trials) == 15
    for trial in (first, *trials[6:]):
        assert trial.verdict == "right" and trial.error < 1e-4 and trial.milliseconds > 0


@pytest.mark.parametrize("arch", ["lfm2", "speedrun2"])
@pytest.mark.parametrize("operation", ["loss", "block"])
def test_a_faulty_row_of_a_table_is_found(operation, arch, monkeypatch):
    def rows(*arguments):
        losses, gradient = loss.torch_rows(*arguments)
        return losses, 1.1 * gradient

    faulty = block.BlockKernels(activate=lambda x, n: block.activate(a_tenth_more_gradient(x), n))
    shape = ModelConfig(arch=arch, width=64, context=32, dropout=0.1).shape(300)
    plan, built = Plan(micro_batch=3, precision="bf16"), {"loss": rows, "block": faulty}[operation]
    assert check_and_time(operation, shape, plan, CPU)[0] > 1e-3
    row = replace(KERNELS[operation]["torch"], build=lambda _: built)
    monkeypatch.setitem(KERNELS[operation], "torch", row)
    with pytest.raises(Failure, match="the gradient of"):
        check_and_time(operation, shape, plan, CPU)


def test_the_tables_have_the_kernels_that_can_be_pinned():
    names = {"attention": Attention, "loss": LossKernel, "block": BlockKernel}
    assert {key: set(x) for key, x in KERNELS.items()} == {
        key: set(get_args(x)) for key, x in names.items()
    }
    assert OPERATIONS.keys() == KERNELS.keys()


def test_what_a_gpu_is_offered_is_decided_from_its_description(here):
    def offered(gpu):
        cases, _ = cases_on(here.model_copy(update={"machine": GPUS[gpu].machine()}), FULL)
        return {f"{getattr(x.plan, x.operation)} {x.operation}, {x.shape.arch}" for x in cases}

    new, old = offered("4090"), offered("t4")
    assert "flash attention, lfm2" in new and "flash attention, speedrun3" not in new
    assert {"flex attention, speedrun3", "triton loss, lfm2", "triton-mlp block, lfm2"} < new
    assert "efficient attention, speedrun3" in old
    assert not {"flash attention, lfm2", "triton block, lfm2"} & old
