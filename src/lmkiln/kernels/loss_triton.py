"""`loss.torch_rows` as one Triton kernel. Import it only when needed: a Mac has no Triton.

One program takes one row. It reads the row to find its log-sum-exp, then reads it again and
overwrites it with its gradient. A program has as many threads as a GPU allows, so that few rows are
at work at once and the second read finds its row in the cache. There is no `tl.dot`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

LOG2_E = tl.constexpr(1.4426950408889634)  # a GPU's exponential is to the base 2
EACH = tl.constexpr(8)  # neighbouring logits that a thread takes at once: 16 bytes of them
THREADS = 1024


@triton.jit
def _squashed(raw: tl.tensor, SOFTCAP: tl.constexpr, ROUGH: tl.constexpr) -> tl.tensor:
    """Return tanh(raw / SOFTCAP), or without a softcap the logits themselves."""
    z = raw.to(tl.float32)
    if SOFTCAP > 0 and ROUGH:  # one instruction, within 2 ** -11: finer than the logits in bf16
        z = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [z * (1 / SOFTCAP)], tl.float32, True, 1
        )
    elif SOFTCAP > 0:
        z = 2 * tl.sigmoid(z * (2 / SOFTCAP)) - 1
    return z


@triton.jit
def cross_entropy_rows(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    VOCAB: tl.constexpr,
    PADDED: tl.constexpr,
    SOFTCAP: tl.constexpr,
    ROUGH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * PADDED
    target = tl.load(targets + row).to(tl.int32)
    TO_BITS: tl.constexpr = LOG2_E * (SOFTCAP if SOFTCAP > 0 else 1.0)
    BLOCK: tl.constexpr = LANES * EACH
    within = tl.arange(0, LANES)[:, None] * EACH + tl.arange(0, EACH)[None, :]
    own = _squashed(tl.load(logits + tl.maximum(target, 0)), SOFTCAP, ROUGH) * TO_BITS

    # Each thread keeps its own maximum and sum, so the threads meet only once.
    top, total = tl.full((LANES,), -1e30, tl.float32), tl.zeros((LANES,), tl.float32)
    for start in tl.static_range(0, VOCAB, BLOCK):
        ids = start + within
        # Masking by the padded width, a multiple of 64, lets the loads be vectorised.
        z = _squashed(tl.load(logits + ids, mask=ids < PADDED, other=0.0), SOFTCAP, ROUGH) * TO_BITS
        if start + BLOCK > VOCAB:
            z = tl.where(ids < VOCAB, z, -float("inf"))
        new_top = tl.maximum(top, tl.max(z, 1))
        total = total * tl.exp2(top - new_top) + tl.sum(tl.exp2(z - new_top[:, None]), 1)
        top = new_top
    row_top = tl.max(top)
    log_total = row_top + tl.log2(tl.sum(total * tl.exp2(top - row_top)))
    tl.store(losses + row, tl.where(target >= 0, (log_total - own) / LOG2_E, 0.0))
    tl.debug_barrier()  # every thread has read the target's logit before one overwrites it

    for start in range(0, PADDED, BLOCK):
        ids = start + within
        raw = tl.load(logits + ids, mask=ids < PADDED, other=0.0, eviction_policy="evict_first")
        z = _squashed(raw, SOFTCAP, ROUGH)
        grad = tl.exp2(z * TO_BITS - log_total) - (ids == target).to(tl.float32)
        if SOFTCAP > 0:
            grad *= 1 - z * z
        tl.store(
            logits + ids, tl.where((target >= 0) & (ids < VOCAB), grad, 0.0), mask=ids < PADDED
        )


def triton_rows(
    logits: Tensor, targets: Tensor, vocab_size: int, softcap: float
) -> tuple[Tensor, Tensor]:
    logits, (rows, padded) = logits.contiguous(), logits.shape
    losses = torch.empty(rows, dtype=torch.float32, device=logits.device)
    warp, lanes = 64 if torch.version.hip else 32, triton.next_power_of_2(padded) // EACH.value
    lanes = min(THREADS, max(warp, lanes))
    rough = logits.dtype == torch.bfloat16 and logits.is_cuda and not torch.version.hip
    sizes = vocab_size, padded, softcap, rough, lanes
    cross_entropy_rows[(rows,)](
        logits, targets.contiguous(), losses, *sizes, num_warps=lanes // warp
    )
    return losses, logits
