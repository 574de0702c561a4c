"""The layouts of two and of four processes, and a way to run work on several of them in turn."""

from functools import partial

from lmkiln.hardware.isolation import run_isolated
from lmkiln.hardware.plan import Plan

TENSOR, PIPELINE = {"tensor_parallel": 2}, {"pipeline_parallel": 2}
FSDP, ONCE = {"shard": True}, {"shard": True, "reduce_once": True}
LAYOUTS = {
    "tensor": {"processes": 2} | TENSOR,
    "pipeline": {"processes": 2} | PIPELINE,
    "tensor 4": {"processes": 4, "tensor_parallel": 4},
    "pipeline 4": {"processes": 4, "pipeline_parallel": 4},
    "tensor, pipeline": {"processes": 4} | TENSOR | PIPELINE,
    "tensor, data": {"processes": 4} | TENSOR,
    "tensor, FSDP2": {"processes": 4} | TENSOR | FSDP,
    "pipeline, data": {"processes": 4} | PIPELINE,
    "pipeline, FSDP2": {"processes": 4} | PIPELINE | FSDP,
    "pipeline, FSDP2 once": {"processes": 4} | PIPELINE | ONCE,
}


def _in_turn(works, rank):
    return [work(rank) for work in works]


def on_ranks(processes, works):
    """Return, for each work, its results on every rank. One start of the processes serves all."""
    ranks = run_isolated(partial(_in_turn, works), Plan(processes=processes), 800)
    return list(zip(*ranks, strict=True))
