"""Tensor parallelism, as Megatron-LM has it (Mohammad Shoeybi and others, 2019).

Each rank has some of a block's heads and of its MLP's neurons, and some rows of every table. All
have the whole residual stream. A branch reads it through `replicated` and writes it through
`summed`, which are the only places where a block communicates. Between them tensors are plain, so
every kernel runs as it does on one device.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate

from lmkiln.distributed.tensors import Cut, is_unallocated, stacked, unallocated
from lmkiln.kernels.loss import IGNORE, RowKernel
from lmkiln.kernels.weights import linear, lookup, vector
from lmkiln.model.block import AttentionBlock
from lmkiln.model.layers import Linear, Matmul
from lmkiln.model.transformer import Transformer

TABLES = ("embedding", "head", "value_embeddings", "bigrams", "ngrams")
READERS, WRITERS = ("qkv", "conv_in", "up"), ("out", "conv_out", "down")  # of the stream
# The dimension in which each weight is cut, by the end of its name.
DIMS = {
    **{f"{name}.{weight}": 0 for name in READERS for weight in ("weight", "bias", "lora_out")},
    **{f"{name}.{weight}": 1 for name in WRITERS for weight in ("weight", "lora_in")},
    **{"key_mix": 0, "query_gain": 0, "taps": 1},
}
# Weights that stay whole and are used within a branch, so each rank has a part of their gradient.
PARTIAL = (
    *(f".{name}.lora_in" for name in READERS),
    *(f".{name}.lora_out" for name in WRITERS),
    *(".query_norm.weight", ".key_norm.weight", ".value_mix"),
)


def replicated(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """Mark an input that every rank has. The backward pass adds up the ranks' gradients of it."""
    everywhere = DTensor.from_local(x, mesh, [Replicate()], run_check=False)
    return everywhere.to_local(grad_placements=[Partial()])


def summed(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """Add up the ranks' parts. The backward pass gives each the whole gradient."""
    return DTensor.from_local(x, mesh, [Partial()], run_check=False).full_tensor()


class _Reader(Linear):
    """A projection from the residual stream to this rank's heads or neurons."""

    mesh: DeviceMesh

    def forward(self, x: Tensor, matmul: Matmul = linear, scale: Tensor | None = None) -> Tensor:
        return super().forward(replicated(x, self.mesh), matmul, scale)


class _Writer(Linear):
    """A projection back to the stream. Its bias is added once, to the sum over the ranks."""

    mesh: DeviceMesh

    def forward(self, x: Tensor, matmul: Matmul = linear, scale: Tensor | None = None) -> Tensor:
        y = matmul(x, self.weight)
        y = y + self.adaptation(x) if self.rank else y
        y = summed(y if scale is None else y * scale, self.mesh)
        return y if self.bias is None else y + vector(self.bias, y.dtype)


def split_layers(model: Transformer, mesh: DeviceMesh) -> dict[str, Cut]:
    """Replace the model's weights by this rank's pieces, and return the cuts by name."""
    cuts = dict(_cuts(model, mesh))
    for name, cut in cuts.items():
        weight, (owner, _, own_name) = model.get_parameter(name), name.rpartition(".")
        if is_unallocated(weight):
            piece = unallocated(*weight.chunk(mesh.size(), cut.dim)[0].shape)
        else:
            piece = cut.piece(weight.detach())
        setattr(model.get_submodule(owner), own_name, nn.Parameter(piece, weight.requires_grad))
    for name, module in model.named_modules():
        if isinstance(module, AttentionBlock):
            module.heads = tuple(count // mesh.size() for count in module.heads)
        elif isinstance(module, Linear):
            module.__class__ = _Reader if name.endswith(READERS) else _Writer
            vars(module)["mesh"] = mesh
    return cuts


def _cuts(model: Transformer, mesh: DeviceMesh) -> Iterator[tuple[str, Cut]]:
    shape = model.shape
    # The projections whose output a block takes apart, and the rows of each part.
    fused = {"qkv": shape.qkv_rows, "conv_in": (shape.width,) * 3, "up": shape.mlp.up_rows}
    for name, weight in model.named_parameters():
        within = name.split(".", 2)[-1]  # its block, as "qkv.weight"
        if name.partition(".")[0] in TABLES:
            yield name, Cut(mesh, 0, (len(weight),))
        elif (dim := DIMS.get(within)) is not None:
            yield name, Cut(mesh, dim, fused.get(within.partition(".")[0], (weight.size(dim),)))


def split_lookup(tokens: Tensor, table: Tensor, mesh: DeviceMesh, index: int) -> Tensor:
    """Look tokens up in a table of which this rank has the `index`th share of the rows."""
    rows = tokens - index * len(table)
    here = (rows >= 0) & (rows < len(table))
    return summed(lookup(rows * here, table) * here[..., None], mesh)


def gathered_rows(
    kernel: RowKernel, mesh: DeviceMesh, index: int, logits: Tensor, *arguments: Any
) -> tuple[Tensor, Tensor]:
    """Run a `RowKernel` that needs the whole vocabulary, given the `index`th share of it."""
    losses, grad = kernel(stacked(logits, mesh).transpose(0, 1).flatten(1), *arguments)
    return losses, grad.chunk(mesh.size(), 1)[index]


def split_rows(
    logits: Tensor, targets: Tensor, vocab_size: int, softcap: float, mesh: DeviceMesh, index: int
) -> tuple[Tensor, Tensor]:
    """The loss's `RowKernel`, for the `index`th share of the vocabulary.

    The ranks exchange three numbers for each row, and never its logits.
    """
    z, start = logits.float(), index * logits.size(1)
    gate = z.div_(softcap).tanh_() if softcap else None
    if gate is not None:
        z = gate * softcap
    if vocab_size < start + z.size(1):
        z[:, max(0, vocab_size - start) :] = -torch.inf
    columns = targets[:, None] - start
    here = (columns >= 0) & (columns < z.size(1))
    own = z.gather(1, columns * here).where(here, 0)
    top = z.amax(1, keepdim=True).clamp(min=torch.finfo(z.dtype).min)  # all may be padding
    total = z.sub_(top).exp_().sum(1, keepdim=True)

    by_rank = z.new_zeros(mesh.size(), 3, *top.shape)  # compiled code must sum: see `stacked`
    by_rank[index] = torch.stack((top, total, own))
    tops, totals, owns = summed(by_rank, mesh).unbind(1)
    log_total = (tops + totals.log()).logsumexp(0)
    scored = (targets != IGNORE).float()[:, None]
    z.mul_((top - log_total).exp() * scored).scatter_add_(1, columns * here, -scored * here)
    if gate is not None:
        torch.ops.aten.tanh_backward.grad_input(z, gate, grad_input=z)
    return ((log_total - owns.sum(0)) * scored)[:, 0], z.to(logits.dtype)
