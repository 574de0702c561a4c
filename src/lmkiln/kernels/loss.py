"""The output head and cross-entropy together, a chunk of rows at a time.

Logits are the largest tensor of a small model's step: 16 sequences of 1,024 tokens make 3 GB of
them in fp32. Here each chunk's logits become their own gradient, which is multiplied out at once,
so no more than one chunk exists at any time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.kernels.weights import add_product, cast, grad_sum

IGNORE = -1  # a target that is not scored
SAFE_SOFTCAP = 30.0  # up to here, a row's exponentials sum within fp32 with no maximum taken off

# (logits [rows, padded_vocab], targets [rows], vocab_size, softcap)
#   -> (losses [rows] in fp32, their gradient with respect to the logits)
# The logits may be overwritten. A softcap of 0 is none.
RowKernel = Callable[[Tensor, Tensor, int, float], tuple[Tensor, Tensor]]


def capped_logits(
    hidden: Tensor,
    head: Tensor,
    vocab_size: int,
    softcap: float,
    matmul: Callable[[Tensor, Tensor], Tensor] = lambda x, head: F.linear(x, head.to(x.dtype)),
) -> Tensor:
    """Compute the real vocabulary's logits in fp32, so padding is neither scored nor sampled."""
    logits = matmul(hidden, head)[..., :vocab_size].float()
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def reference_loss(
    hidden: Tensor, head: Tensor, targets: Tensor, vocab_size: int, softcap: float
) -> Tensor:
    """Compute the summed cross-entropy of hidden [rows, width] under head [vocab, width]."""
    logits = capped_logits(hidden, head, vocab_size, softcap)
    return F.cross_entropy(logits, targets, ignore_index=IGNORE, reduction="sum")


def torch_rows(
    logits: Tensor, targets: Tensor, vocab_size: int, softcap: float
) -> tuple[Tensor, Tensor]:
    """Compute each row's loss and gradient on any device, in place to stay in the CPU's cache."""
    z, index = logits.float(), targets.clamp(min=0)[:, None]
    # tanh(x) is 2 sigmoid(2x) - 1, and sigmoid costs a third. Softmax ignores any shift.
    gate = z.mul_(2 / softcap).sigmoid_() if softcap else None
    if gate is not None:
        z = gate * (2 * softcap)
    if vocab_size < z.size(1):
        z[:, vocab_size:] = -torch.inf
    if not 0 < softcap <= SAFE_SOFTCAP:
        z.sub_(z.amax(1, keepdim=True))
    own = z.gather(1, index)
    total = z.exp_().sum(1, keepdim=True)
    scored = (targets != IGNORE).float()[:, None]
    z.scatter_add_(1, index, -total)  # softmax minus one-hot, times the total
    z.mul_((4 if softcap else 1) * scored / total)
    if gate is not None:
        torch.ops.aten.sigmoid_backward.grad_input(z, gate, grad_input=z)
    return ((total.log() - own) * scored)[:, 0], z.to(logits.dtype)


def chunk_rows(device_type: str, padded_vocab: int = 2**16) -> int:
    """Return the rows in a chunk: few enough for a CPU's cache, or enough to fill a GPU."""
    if device_type != "cpu":
        return 4096
    return 1024 if padded_vocab <= 2**12 else 512 if padded_vocab <= 2**13 else 256


class Head(Protocol):
    """The head's matmuls, for one chunk of rows."""

    def logits(self, hidden: Tensor) -> Tensor: ...

    def backward(self, grad_logits: Tensor, hidden: Tensor, grad_head: Tensor | None) -> Tensor:
        """Add the weight's gradient to `grad_head`, and return that of `hidden`."""


class PlainHead:
    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden @ self.weight.T

    def backward(self, grad_logits: Tensor, hidden: Tensor, grad_head: Tensor | None) -> Tensor:
        if grad_head is not None:
            add_product(grad_head, grad_logits.T, hidden)
        return grad_logits @ self.weight


def chunked_loss(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    vocab_size: int,
    softcap: float,
    kernel: RowKernel = torch_rows,
    head_matmuls: Callable[[Tensor], Head] = PlainHead,
) -> Tensor:
    """Compute `reference_loss` without holding all the logits. `head_matmuls` is for training."""
    if not torch.is_grad_enabled():
        return token_losses(hidden, head, targets, vocab_size, softcap, kernel).sum()

    def row_losses(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return kernel(logits, targets, vocab_size, softcap)

    matmuls = head_matmuls(cast(head, hidden.dtype))
    loss: Tensor = _ChunkedLoss.apply(hidden, head, targets, matmuls, row_losses, grad_sum(head))
    return loss


class Candidates(NamedTuple):
    """The tokens that a sampled softmax scores."""

    tokens: Tensor
    boosts: Tensor  # added to their logits
    columns: Tensor  # each token's place among them. An absent one takes the last place


class _BoostedHead(PlainHead):
    def __init__(self, weight: Tensor, boosts: Tensor) -> None:
        self.weight, self.boosts = weight, boosts.to(weight.dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        return torch.addmm(self.boosts, hidden, self.weight.T)


def sampled_loss(
    hidden: Tensor,
    head: Tensor,
    own: Tensor,
    targets: Tensor,
    candidates: Candidates,
    softcap: float,
    kernel: RowKernel,
) -> Tensor:
    """Compute the summed loss over the candidates, whose rows of the head are given.

    Each row's `own` logit, that of its target, takes the place of one of theirs.
    """
    waiting = iter(own.detach()[:, None].split(chunk_rows(hidden.device.type, len(head))))
    grad_own = []

    def with_own(logits: Tensor, columns: Tensor, size: int, cap: float) -> tuple[Tensor, Tensor]:
        index = columns.clamp(min=0)[:, None]
        logits.scatter_(1, index, next(waiting).to(logits.dtype))
        losses, grad = kernel(logits, columns, size, cap)
        grad_own.append(grad.gather(1, index))
        return losses, grad.scatter_(1, index, 0)

    columns = candidates.columns[targets].where(targets != IGNORE, IGNORE)
    matmuls = partial(_BoostedHead, boosts=candidates.boosts)
    loss = chunked_loss(hidden, head, columns, len(head), softcap, with_own, matmuls)
    return loss + ((own - own.detach()) * torch.cat(grad_own)[:, 0]).sum()  # adds only a gradient


@torch.no_grad()
def token_losses(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    vocab_size: int,
    softcap: float,
    kernel: RowKernel = torch_rows,
) -> Tensor:
    """Compute the loss of each row, with no gradient."""
    weight, rows = cast(head, hidden.dtype), chunk_rows(hidden.device.type, len(head))
    chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
    return torch.cat([kernel(h @ weight.T, t, vocab_size, softcap)[0] for h, t in chunks])


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        matmuls: Head,
        row_losses: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
        total: Tensor | None,
    ) -> Tensor:
        grad_head = torch.zeros_like(head, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        losses, grad_hidden, rows = [], [], chunk_rows(hidden.device.type, len(head))
        for h, t in zip(hidden.split(rows), targets.split(rows), strict=True):
            loss, grad_logits = row_losses(matmuls.logits(h), t)
            losses.append(loss)
            grad_hidden.append(matmuls.backward(grad_logits, h, grad_head))
            del grad_logits  # or it would live on beside the next chunk's logits
        ctx.save_for_backward(grad_head, *grad_hidden)
        ctx.total = total
        return torch.cat(losses).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_head, *chunks = ctx.saved_tensors
        if ctx.total is not None:
            ctx.total.data.addcmul_(grad_head, grad)  # a tied embedding's graph has saved it too
            grad_head = None
        scaled = chunks[0].new_empty(sum(map(len, chunks)), chunks[0].size(1))
        for chunk, place in zip(chunks, scaled.split(len(chunks[0])), strict=True):
            torch.mul(chunk, grad[None], out=place)  # with a dimension, the factor stays in fp32
        return scaled, None if grad_head is None else grad_head * grad, *[None] * 4


def separate_losses(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    vocab_size: int,
    softcap: float,
    kernel: RowKernel = torch_rows,
) -> Tensor:
    """Compute the loss of each row, with a gradient, for a loss that is not their plain sum."""
    if not torch.is_grad_enabled():
        return token_losses(hidden, head, targets, vocab_size, softcap, kernel)
    matmuls = PlainHead(cast(head, hidden.dtype))

    def chunk(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return kernel(matmuls.logits(hidden), targets, vocab_size, softcap)

    losses: Tensor = _SeparateLosses.apply(hidden, head, targets, matmuls, chunk, grad_sum(head))
    return losses


class _SeparateLosses(torch.autograd.Function):
    """A row's factor is known only in the backward pass, so the head's gradient needs the logits a
    second time. The gradient of `hidden` does not, and is all that a frozen head needs."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        matmuls: PlainHead,
        chunk: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
        total: Tensor | None,
    ) -> Tensor:
        losses, grads, rows = [], [], chunk_rows(hidden.device.type, len(head))
        for h, t in zip(hidden.split(rows), targets.split(rows), strict=True):
            loss, grad_logits = chunk(h, t)
            losses.append(loss)
            grads.append(matmuls.backward(grad_logits, h, None))
            del grad_logits
        ctx.save_for_backward(hidden, targets, torch.cat(grads))
        ctx.weight, ctx.chunk, ctx.total = matmuls.weight, chunk, total
        return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, factors: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, targets, grad_hidden), grad_head = ctx.saved_tensors, None
        if ctx.needs_input_grad[1]:
            if (total := ctx.total) is None:
                total = grad_head = torch.zeros_like(ctx.weight, dtype=torch.float32)
            rows = chunk_rows(hidden.device.type, len(total))
            scaled = (hidden * factors[:, None]).to(hidden.dtype)
            for h, t, s in zip(*(x.split(rows) for x in (hidden, targets, scaled)), strict=True):
                add_product(total.data, ctx.chunk(h, t)[1].T, s)
        return (grad_hidden * factors[:, None]).to(hidden.dtype), grad_head, *[None] * 4


def with_values(targets: Tensor, values: Tensor) -> Tensor:
    """Put an fp32 value into the upper half of each scored target, such as a reply's advantage.

    So a batch stays two tensors, which micro-batching, padding and pipelines treat like any other.
    """
    return (values.float().view(torch.int32).long() << 32) | targets  # IGNORE has every bit set


def split_values(carrying: Tensor) -> tuple[Tensor, Tensor]:
    """Invert `with_values`. An unscored target's value is 0."""
    values = (carrying >> 32).int().view(torch.float32)
    return carrying.int().long(), values.where(carrying != IGNORE, 0)


def count_head_rows(targets: Tensor, padded_vocab: int, *, whole_chunks: bool) -> int:
    """Count the scored rows, which alone need logits. This waits for the device.

    The count is at least 1. With `whole_chunks` it is rounded up, so that few shapes occur.
    """
    unit = chunk_rows(targets.device.type, padded_vocab) if whole_chunks else 1
    count = max(1, int((targets != IGNORE).sum()))
    return min(targets.numel(), -(-count // unit) * unit)


def scored_first(targets: Tensor) -> Tensor:
    """Return the indices of the flat targets, the scored ones first."""
    return (targets == IGNORE).int().argsort(stable=True)
