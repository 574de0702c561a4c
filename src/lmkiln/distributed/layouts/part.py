"""One rank's part of the transformer: the layers of its stage, and its pieces of their weights."""

from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from lmkiln.distributed.dtensor import Cut, with_cut
from lmkiln.distributed.layouts.limits import stage_layers
from lmkiln.distributed.layouts.tensor import replicated, split_layers, split_lookup, split_rows
from lmkiln.distributed.mesh import Mesh
from lmkiln.model.dropout import dropout
from lmkiln.model.roles import Role
from lmkiln.model.transformer import Execution, Transformer


class Part(Transformer):
    """Its weights keep the names that they have in the whole model. See `keep_part`."""

    mesh: Mesh
    layers: range
    cuts: dict[str, Cut]
    _roles: dict[str, Role]
    _pieces: tuple[DeviceMesh, int] | None  # the ranks that split each layer, and this one's index

    @property
    def device(self) -> torch.device:
        return self.rotary.device  # a later stage has no embedding

    def mark_cuts(self) -> None:
        """Let each piece say how it was cut. Moving a weight or sharding it loses the mark."""
        for name, cut in self.cuts.items():
            with_cut(self.get_parameter(name), cut)

    def roles(self) -> dict[str, Role]:
        return {name: self._roles[name] for name in self.trained_weights()}

    def matmul_weights(self) -> list[Tensor]:
        return super().matmul_weights()[: None if self.mesh.is_last else -1]

    def run_stage(
        self,
        stream: Tensor,
        tokens: Tensor,
        targets: Tensor,
        execution: Execution,
        dropout_keys: Tensor | None,
    ) -> Tensor:
        """Take the stream on from the stage before. Returns it, or on the last stage the loss."""
        rows = self.head_rows(targets, execution) if self.mesh.is_last else None
        tokens, starts, positions = self._locate(tokens)
        attends, shift = self._attends(tokens, starts, execution), self._shift(starts)
        fuse, dtype = execution.fuse, execution.dtype
        rotary, (first_keys, keys) = (
            self._rotary(positions, dtype),
            self._dropout_keys(dropout_keys),
        )
        if self.mesh.is_first:
            stream = fuse(Part._embed)(self, tokens, positions, dtype, shift)[0]
            if first_keys is not None:
                stream = fuse(dropout)(stream, self.shape.dropout, first_keys)
        for n in self.layers:
            how = attends[n], execution.block, dtype, shift, keys[n]
            stream = self.blocks[n](execution.run_block, stream, rotary, None, *how)
        if not self.mesh.is_last:
            return stream
        return self._head_loss(fuse(Part._finish)(self, stream, dtype), targets, rows, execution)

    def _look_up(self, tokens: Tensor, table: Tensor) -> Tensor:
        if self._pieces is None:
            return super()._look_up(tokens, table)
        return split_lookup(tokens, table, *self._pieces)

    def _head_loss(
        self, hidden: Tensor, targets: Tensor, rows: int | None, execution: Execution
    ) -> Tensor:
        if self._pieces is not None:
            mesh, index = self._pieces
            kernel = partial(execution.fuse(split_rows), mesh=mesh, index=index)
            hidden, execution = replicated(hidden, mesh), replace(execution, loss_rows=kernel)
        return super()._head_loss(hidden, targets, rows, execution)


def keep_part(model: Transformer, mesh: Mesh) -> Part:
    """Turn a model into this rank's part of it, in place as FSDP2 does. It may be hollow."""
    roles, model.__class__ = model.roles(), Part
    part = cast(Part, model)
    part.mesh, part._roles = mesh, roles
    part.layers = stage_layers(model.shape, mesh.pipeline.size)[mesh.pipeline.index]
    for layer in set(range(model.shape.layers)) - set(part.layers):
        part.blocks[layer] = nn.Identity()
    for name in _held_elsewhere(model, mesh):
        setattr(part, name, None)
    part.cuts, part._pieces = {}, None
    if mesh.tensor.size > 1:
        part._pieces = (mesh.along("tensor"), mesh.tensor.index)
        part.cuts = split_layers(part, mesh.along("tensor"))
    return part


def _held_elsewhere(model: Transformer, mesh: Mesh) -> list[str]:
    """Name what lies outside the blocks and on other stages. Both ends have a tied embedding."""
    first, last = {"embedding", "positions"}, {"final_norm", "head"}
    if model.architecture.tied_head:
        last.add("embedding")
    here = (first if mesh.is_first else set()) | (last if mesh.is_last else set())
    return sorted((first | last) - here)
