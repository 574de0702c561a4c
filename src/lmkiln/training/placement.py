"""Agree on a layout with the other ranks, and put this rank's part of the model on its device.

The layouts' modules take a second to import, so only the runs that use them do.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from lmkiln.console import say
from lmkiln.distributed.data_parallel import Gradients, ShardedGradients, shard
from lmkiln.distributed.layouts.limits import gradient_rows, refusal
from lmkiln.distributed.ranks import Mesh, Rank
from lmkiln.distributed.tensors import allocate
from lmkiln.errors import LmkilnError
from lmkiln.hardware.machine import Link
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.process import DTYPES, measure_link
from lmkiln.kernels.weights import UsedRows, gradient_holder, renew_sums
from lmkiln.model.layers import HEAD
from lmkiln.model.pretrained import PretrainedModel
from lmkiln.model.protocol import Criterion, Execution, MicroBatch, Model
from lmkiln.model.shape import round_up
from lmkiln.model.transformer import Transformer
from lmkiln.training.config import TrainSettings
from lmkiln.training.job import Job, MultiNodePlan
from lmkiln.training.state import Heartbeat

if TYPE_CHECKING:
    from lmkiln.distributed.layouts.part import Part, PartGradients
    from lmkiln.distributed.layouts.pipeline import Pipeline


def agreed_plan(job: Job, rank: Rank, sequences: int) -> Plan:
    """Return this rank's plan. Nodes tune separately, so raise if their plans conflict."""
    _require_alike(rank, {"the recipe, data and code": Path(job.run_folder).name})
    plan = job.plan
    if job.nodes.count > 1 and all(rank.gather(bool(job.spreads))):
        plan = _fastest_layout(job.spreads, rank)
    _require_alike(
        rank,
        {
            "hardware.precision": plan.precision,
            "hardware.shard": plan.shard,
            "hardware.tensor_parallel": plan.tensor_parallel,
            "hardware.pipeline_parallel": plan.pipeline_parallel,
            "hardware.micro_batch": plan.divides_model and plan.micro_batch,
            "hardware.recompute": plan.tensor_parallel > 1 and plan.recompute,
        },
    )
    if rank.world_size > sequences * plan.tensor_parallel * plan.pipeline_parallel:
        raise LmkilnError(
            f"A step has {sequences} sequences, too few for {rank.world_size} processes. "
            "Use fewer nodes, or lower hardware.processes."
        )
    return plan.but(reduce_once=all(rank.gather(plan.reduce_once)))


def _require_alike(rank: Rank, mine: dict[str, object]) -> None:
    for theirs in rank.gather(mine):
        if differing := [key for key in mine if mine[key] != theirs[key]]:
            raise LmkilnError(f"The nodes differ in {'; '.join(differing)}. Set them alike on all.")


def _fastest_layout(offers: Sequence[MultiNodePlan], rank: Rank) -> Plan:
    """Measure the link between the nodes, and take the layout that is then predicted fastest."""
    by_rank = [
        {(offer := MultiNodePlan(**fields)).plan.layout: offer for fields in theirs}
        for theirs in rank.gather([offer.model_dump() for offer in offers])
    ]
    common = [name for name in by_rank[0] if all(name in theirs for theirs in by_rank)]
    if len(set(rank.gather(offers[0].plan.processes))) > 1:  # the mesh needs equal nodes
        common = [name for name in common if not by_rank[0][name].plan.splits_layers]
    if not common:
        raise LmkilnError(
            "No layout suits every node. Set hardware.processes, hardware.shard, "
            "hardware.tensor_parallel and hardware.pipeline_parallel alike on all."
        )
    chosen = common[0]
    if len(common) > 1:
        link = Link(**rank.gather(measure_link(rank).model_dump())[0])
        chosen = min(common, key=lambda name: max(x[name].cost(link) for x in by_rank))
        if rank.leads:
            say(f"The link between the nodes has {link}, so the layout is {chosen}.")
    plans = [theirs[chosen].plan for theirs in by_rank]
    if not (plan := plans[rank.index]).divides_model:
        return plan
    micro_batch, recompute = min(p.micro_batch for p in plans), any(p.recompute for p in plans)
    return plan.but(micro_batch=micro_batch, recompute=recompute)


def place(
    model: Model, settings: TrainSettings, plan: Plan, rank: Rank, mesh: Mesh
) -> "Gradients | ShardedGradients | PartGradients":
    """Change the model in place, and return what keeps its gradients."""
    optimizer = settings.optimizer
    if not plan.splits_layers:
        rows = gradient_rows(model.shape, optimizer, settings.batch_tokens, plan.shard)
        return _along_data(model, plan, rank, mesh, rows)
    from lmkiln.distributed.layouts.part import PartGradients, keep_part

    if problem := refusal(model.shape, optimizer, plan.tensor_parallel, plan.pipeline_parallel):
        raise LmkilnError(problem)
    over_data = _along_data(part := keep_part(model, mesh), plan, rank, mesh)
    part.mark_cuts()
    return PartGradients(part, over_data)


def _along_data(
    model: Model, plan: Plan, rank: Rank, mesh: Mesh, ngram_rows: int = 0
) -> Gradients | ShardedGradients:
    if model.shape.lora_rank:
        cast("Transformer | PretrainedModel", model).hold_frozen_in(DTYPES[plan.precision])
    if plan.shard:
        dtype = DTYPES[plan.precision] if model.shape.traits.casts_weights else torch.float32
        shard(model, rank, mesh, dtype, plan.reduce_once)
        return ShardedGradients(model.trained_weights().values(), mesh.data)
    allocate(model.network, rank.device)
    weights, roles = model.to(rank.device).trained_weights(), model.roles()
    if (table := weights.get("ngrams")) is not None and 0 < ngram_rows < len(table):
        vars(table)["used_rows"] = UsedRows(table, ngram_rows, cast(Transformer, model).ngram_rows)
    in_order_of_use = [
        gradient_holder(weights[name]) for name in sorted(weights, key=lambda n: roles[n] == HEAD)
    ]
    return Gradients(in_order_of_use, mesh.data, overlap=not plan.graphs)  # no graph can send


def pipeline_of(
    model: Model, plan: Plan, execution: Execution, criterion: Criterion, heartbeat: Heartbeat
) -> "Pipeline":
    """Return what runs a placed model's stage."""
    from lmkiln.distributed.layouts.pipeline import Pipeline

    part, weights = cast("Part", model), list(model.parameters())

    def run(stream: Tensor, batch: MicroBatch) -> Tensor:
        heartbeat()
        renew_sums(weights)
        return part.run_stage(stream, batch, execution, criterion)

    return Pipeline(
        part, run, execution.dtype, round_up(plan.micro_batch, model.shape.rows_together)
    )
