"""Put a model on a rank's device: whole, or as the part that the plan's layout gives that rank.

The layouts' modules take a second to import, so only the runs that use them do.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import torch

from lmkiln.distributed.fsdp import shard
from lmkiln.distributed.gradients import Gradients, ShardedGradients
from lmkiln.distributed.hollow import fill_in
from lmkiln.distributed.layouts.limits import refusal
from lmkiln.distributed.mesh import Mesh
from lmkiln.distributed.ranks import Rank
from lmkiln.errors import LmkilnError
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.process import DTYPES
from lmkiln.model.build import Model
from lmkiln.model.transformer import Execution, Transformer

if TYPE_CHECKING:
    from lmkiln.distributed.layouts.gradients import PartGradients
    from lmkiln.distributed.layouts.part import Part
    from lmkiln.distributed.layouts.pipeline import Pipeline


def place(
    model: Model, optimizer: str, plan: Plan, rank: Rank, mesh: Mesh
) -> "Gradients | ShardedGradients | PartGradients":
    """Change the model in place, and return what keeps its gradients."""
    if not plan.splits_layers:
        return _along_data(model, plan, rank, mesh)
    from lmkiln.distributed.layouts.gradients import PartGradients
    from lmkiln.distributed.layouts.part import keep_part

    if problem := refusal(model.shape, optimizer, plan.tensor_parallel, plan.pipeline_parallel):
        raise LmkilnError(problem)
    part = keep_part(cast(Transformer, model), mesh)
    over_data = _along_data(part, plan, rank, mesh)
    part.mark_cuts()
    return PartGradients(part, over_data)


def _along_data(model: Model, plan: Plan, rank: Rank, mesh: Mesh) -> Gradients | ShardedGradients:
    if not plan.shard:
        fill_in(model, rank.device)
        weights = model.to(rank.device).weights_in_order_of_use()
        return Gradients(weights, mesh.data, overlap=not plan.graphs)  # no graph has a collective
    # Under autocast, a user's model expects its weights in fp32.
    dtype = torch.float32 if model.shape.is_custom else DTYPES[plan.precision]
    shard(model, rank, dtype, plan.reduce_once, mesh)
    return ShardedGradients(model.trained_weights().values(), mesh.data)


def pipeline_of(
    model: Model, plan: Plan, execution: Execution, heartbeat: Callable[[], object]
) -> "Pipeline | None":
    """Return what runs a placed model's stage, if the plan has several."""
    if plan.pipeline_parallel == 1:
        return None
    from lmkiln.distributed.layouts.pipeline import Pipeline

    return Pipeline(cast("Part", model), execution, plan.micro_batch, heartbeat, plan.reduce_once)
