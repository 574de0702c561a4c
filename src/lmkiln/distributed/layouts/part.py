"""One rank's part of the transformer: the layers of its stage, and its pieces of their weights."""

from dataclasses import replace
from functools import partial
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from lmkiln.distributed.data_parallel import Gradients, ShardedGradients, squared_norm
from lmkiln.distributed.layouts.limits import stage_layers
from lmkiln.distributed.layouts.tensor import (
    PARTIAL,
    gathered_rows,
    replicated,
    split_layers,
    split_lookup,
    split_rows,
)
from lmkiln.distributed.ranks import Mesh
from lmkiln.distributed.tensors import Cut, local, with_cut
from lmkiln.model.protocol import Criterion, Execution, MicroBatch, Model
from lmkiln.model.scorer import Pass, Scorer
from lmkiln.model.transformer import Transformer


class Part(Transformer):
    """Its weights keep the names that they have in the whole model. See `keep_part`."""

    mesh: Mesh
    cuts: dict[str, Cut]
    _pieces: tuple[DeviceMesh, int] | None  # the ranks that split each layer, and this one's index

    def mark_cuts(self) -> None:
        """Attach its `Cut` to each piece. Moving a weight or sharding it loses that mark."""
        for name, cut in self.cuts.items():
            with_cut(self.get_parameter(name), cut)

    def matmul_weights(self) -> list[Tensor]:
        return super().matmul_weights()[: None if self.mesh.is_last else -1]

    def run_stage(
        self, stream: Tensor, batch: MicroBatch, execution: Execution, criterion: Criterion
    ) -> Tensor:
        """Continue the stream of the stage before. Returns it, or on the last stage the loss."""
        (tokens, targets, keys), mesh = batch, self.mesh
        rows = self.head_rows(targets, execution) if mesh.is_last else None
        stream = self.forward(tokens, execution, keys, stream=None if mesh.is_first else stream)
        passed = Pass(tokens, targets, stream, rows)
        return criterion(self, passed, execution) if mesh.is_last else stream

    def _look_up(self, tokens: Tensor, table: Tensor) -> Tensor:
        if self._pieces is None:
            return super()._look_up(tokens, table)
        return split_lookup(tokens, table, *self._pieces)

    def _values(self, tokens: Tensor, table: Tensor, dtype: torch.dtype) -> Tensor:
        values = super()._values(tokens, table, dtype)
        if self._pieces is None:
            return values
        mesh, index = self._pieces
        return replicated(values, mesh).chunk(mesh.size(), -1)[index]  # of this rank's heads

    def scorer(self, execution: Execution) -> Scorer:
        if self._pieces is None:
            return super().scorer(execution)
        mesh, index = self._pieces
        return replace(
            super().scorer(execution),
            kernel=partial(execution.fuse(split_rows), mesh=mesh, index=index),
            shared=partial(replicated, mesh=mesh),
            gathering=lambda kernel: partial(gathered_rows, kernel, mesh, index),
        )


def keep_part(model: Model, mesh: Mesh) -> Part:
    """Turn a transformer into this rank's part of it, in place as FSDP2 does."""
    model.__class__, part, shape = Part, cast(Part, model), model.shape
    part.mesh, part.layers = mesh, stage_layers(shape, mesh.pipeline.size)[mesh.pipeline.index]
    for layer in set(range(shape.layers)) - set(part.layers):
        part.blocks[layer] = nn.Identity()
    first, last = {"embedding", "positions"}, {"final_norm", "head"}
    if shape.head.is_tied:  # both ends then have the embedding
        last.add("embedding")
    here = (first if mesh.is_first else set()) | (last if mesh.is_last else set())
    for name in (first | last) - here:
        setattr(part, name, None)
    part.cuts, part._pieces = {}, None
    if mesh.tensor.size > 1:
        part._pieces = (mesh.along("tensor"), mesh.tensor.index)
        part.cuts = split_layers(part, mesh.along("tensor"))
    return part


class PartGradients:
    """Adds the tensor and pipeline axes to the gradients of the data axis.

    No sum overlaps the backward pass: NCCL may deadlock if two groups are busy on one GPU.
    """

    in_lockstep = True

    def __init__(self, part: Part, over_data: Gradients | ShardedGradients) -> None:
        self.final = False
        self.tensors, self.clear, self.scale = over_data.tensors, over_data.clear, over_data.scale
        self.mesh, self.over_data, self.loss = part.mesh, over_data, over_data.loss
        self.weights = part.trained_weights()
        self.uncut = [name for name in self.weights if name not in part.cuts]
        self.is_tied = part.architecture.tied_head and "embedding" in self.weights
        # Of the ranks that have the same values, the first counts them in the norm.
        copies = set(self.uncut if self.mesh.tensor.index else ())
        if self.is_tied and self.mesh.ends.index:
            copies.add("embedding")
        if self.mesh.data.index and isinstance(over_data, Gradients):
            copies.update(self.weights)
        self.counted = [name for name in self.weights if name not in copies]

    def sum_over_ranks(self) -> None:
        self.over_data.sum_over_ranks()
        if self.is_tied:
            self.mesh.ends.all_reduce(self._gradient("embedding"))
        if self.mesh.tensor.size > 1 and self.uncut:
            self._combine_uncut()

    def _combine_uncut(self) -> None:
        """Add the partial gradients. Average the rest, or rounding would let the copies drift."""
        gradients = [self._gradient(name) for name in self.uncut]
        shares = [1 if name.endswith(PARTIAL) else 1 / self.mesh.tensor.size for name in self.uncut]
        flat = torch.cat([x.flatten() for x in torch._foreach_mul(gradients, shares)])
        self.mesh.tensor.all_reduce(flat)
        sums = flat.split_with_sizes([gradient.numel() for gradient in gradients])
        torch._foreach_copy_(gradients, list(map(Tensor.view_as, sums, gradients)))

    def loss_and_norm(self) -> tuple[float, float]:
        totals = self.loss.new_zeros(2)
        if self.mesh.stage.index == 0:  # and only the last stage has any
            totals[0] = self.loss
        if self.counted:
            totals[1] = squared_norm([self._gradient(name) for name in self.counted])
        dist.all_reduce(totals)
        loss, squares = totals.tolist()
        return loss, squares**0.5

    def _gradient(self, name: str) -> Tensor:
        return local(self.weights[name].grad)
