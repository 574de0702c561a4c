"""A faulty device is stood in for by breaking one operation after the reference is computed."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.graphs import Graphs
from lmkiln.hardware.isolation import Failure
from lmkiln.hardware.plan import Plan
from lmkiln.kernels import attention
from lmkiln.kernels.matmuls import onednn_is_usable
from lmkiln.model import transformer_cache
from lmkiln.model.config import ModelConfig
from lmkiln.training import step
from lmkiln.training.config import TrainConfig
from lmkiln.training.optimizer import Optimizer
from lmkiln.tuning.verify import TOLERANCE, reference_results, verify
from lmkiln.tuning.workload import workload_of
from tests.training.tape import TapeRecorder

RANK = Rank(torch.device("cpu"))
REAL_SDPA = attention._sdpa


def workload(arch="modern"):
    train = TrainConfig(batch_tokens=256, sampled_softmax=64 if arch == "speedrun3" else "none")
    return workload_of(ModelConfig(arch=arch, layers=4, width=64, context=32), train, 300)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["gpt2", "lfm2", "speedrun2", "speedrun3"])
@pytest.mark.parametrize(
    ("precision", "micro_batch", "margin"),
    [("fp32", 1, 100), ("tf32", 2, 5), ("fp16", 3, 5), ("bf16", 4, 1.8), ("fp8", 2, 1.4)],
)
def test_a_sound_device_passes_with_room_to_spare(arch, precision, micro_batch, margin):
    plan = Plan(precision=precision, micro_batch=micro_batch, attention="flash")
    reference = reference_results(workload(arch))
    with RoundingOfACard():
        error = verify(workload(arch), plan, RANK, reference)
    assert (1e-4 if precision == "tf32" else 0) < error < TOLERANCE[precision] / margin


@pytest.mark.skipif(not onednn_is_usable(), reason="this CPU's fp32 matmuls cannot use oneDNN")
def test_onednn_takes_the_matmuls_and_keeps_all_of_fp32(capfd):
    plan, reference = Plan(micro_batch=4, matmul="onednn"), reference_results(workload("lfm2"))
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        assert verify(workload("lfm2"), plan, RANK, reference) < TOLERANCE["fp32"] / 10
    assert ",matmul," in capfd.readouterr().out
    assert torch.backends.mkldnn.matmul.fp32_precision != "bf16"


class RoundingOfACard(TorchDispatchMode):
    """Matmuls sum in another order, and their factors are cut to 10 bits while TF32 is allowed."""

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.__name__.split(".")[0] in ("mm", "bmm", "addmm_", "baddbmm", "baddbmm_"):
            *others, a, b = arguments
            if torch.backends.cuda.matmul.allow_tf32 and a.dtype == torch.float32:
                a, b = ((x.view(torch.int32) & -(2**13)).view(torch.float32) for x in (a, b))
            arguments = (*others, a.flip(-1), b.flip(-2))
        return function(*arguments, **(keywords or {}))


def gradient_off_by_a_tenth(*arguments, **keywords):
    result = REAL_SDPA(*arguments, **keywords)
    return result + 0.1 * (result - result.detach())


FAULTS = {
    "forward pass": (attention, "_sdpa", lambda q, k, v, **_: v),
    "gradient of blocks.0.qkv.weight": (attention, "_sdpa", gradient_off_by_a_tenth),
    "update of embedding": (torch, "_fused_adamw_", lambda *_, **__: None),
    "update of blocks.0.qkv.weight": (torch, "baddbmm", lambda x, *_, **__: x * 0),
    "decoding": (transformer_cache._AppendAndAttend, "__call__", lambda _, q, k, v: q),
    "sampling drew id 0": (torch.Tensor, "argmax", lambda *_: torch.tensor([0])),
}


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("operation", FAULTS)
def test_a_faulty_operation_is_named(operation, precision, monkeypatch):
    reference = reference_results(workload())
    monkeypatch.setattr(*FAULTS[operation])
    with pytest.raises(Failure, match=operation):
        verify(workload(), Plan(micro_batch=2, precision=precision), RANK, reference)


def frozen_rate(self, lr_factor, run=lambda function: function()):
    if sum(head.count_step() for head in self._heads):
        run(self._renew)
    run(lambda: (self._lr_factor.fill_(lr_factor), self._move())[1])


def frozen_count(self, *batch):
    (loss := self._loss(*batch) / self._scored.tolist()).backward()
    self.gradients.loss += loss.detach()


def waiting_update(self, move=Optimizer._move):
    self._lr_factor.item()
    move(self)


def stale_validation(self, function, *arguments, run=Graphs.run):
    if function.__name__ == "_loss" and self.recorder:
        arguments = vars(self).setdefault("first", arguments)
    return run(self, function, *arguments)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (None, None),
        ((Optimizer, "step", frozen_rate), "when replayed"),
        ((step.Trainer, "_add_gradient", frozen_count), "gradient of .* when replayed"),
        ((Graphs, "run", stale_validation), "change in the loss .* when replayed"),
        ((Optimizer, "_move", waiting_update), "cannot be replayed"),
    ],
)
def test_replayed_steps_must_match_plain_ones(fault, said, monkeypatch):
    monkeypatch.setattr(step, "CudaRecorder", TapeRecorder)
    work, plan = workload("speedrun3"), Plan(micro_batch=2, graphs=True)
    reference = reference_results(work)
    if not fault:
        assert verify(work, plan, RANK, reference) < 1e-4
        return
    monkeypatch.setattr(*fault)
    with pytest.raises(Failure, match=said):
        verify(work, plan, RANK, reference)
