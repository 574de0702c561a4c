"""Tensor memory by formula, for the first trial and for GPUs that are not here.

Tests hold it within 10% of the CUDA allocator's peak at 124M and 1B, and 15% of the CPU's at a tiny
size. For a user's own model it is a guess, which the trials correct.
"""

import math

import torch

from lmkiln.hardware.plan import Plan
from lmkiln.hardware.process import DTYPES
from lmkiln.kernels.loss import chunk_rows
from lmkiln.optim.muon import batch_elements
from lmkiln.tuning.shares import Share, rounds_in_step, shares_of
from lmkiln.tuning.workload import Workload


def predict_memory(workload: Workload, plan: Plan) -> int:
    """Predict the peak bytes in the process that needs most."""
    return max(stage_memory(workload, plan))


def stage_memory(workload: Workload, plan: Plan) -> list[int]:
    """Predict the peak bytes of a process in each stage."""
    return [
        _resident(workload, plan, share)
        + max(
            _whole_weights(plan, share) + _backward(workload, plan, share),
            _update(workload, plan, share),
        )
        for share in shares_of(workload.shape, plan)
    ]


def _resident(workload: Workload, plan: Plan, share: Share) -> int:
    shape = workload.shape
    by_muon = share.matrices if workload.optimizer == "muon" and not shape.lora_rank else 0
    # In fp32: the weights, their gradients, and Adam's two moments or Muon's one.
    weights = 4 * (share.matrices + share.tables + 3 * share.trained - by_muon)
    # A pipeline has a buffer for all that each neighbour sends in a round.
    buffers = rounds_in_step(workload, plan)[1] * ((not share.is_first) + (not share.is_last))
    stream = 4 * plan.micro_batch * shape.context * shape.width
    return weights // (plan.data_parallel if plan.shard else 1) + buffers * stream


def _whole_weights(plan: Plan, share: Share) -> int:
    """Return the bytes of the weights' casts, or of the gathered weights and their gradients."""
    item = DTYPES[plan.precision].itemsize
    if plan.shard:
        if plan.reduce_once:  # and the tables' gradients, before they are added to the fp32 sum
            sums = 4 * (
                share.trained - share.trained // plan.data_parallel
            )  # its shards come later
            return item * (share.matrices + 2 * share.tables) + sums
        return 2 * item * (share.tables + 2 * share.block)
    if item == 4:
        return 0
    return item * (max(share.head, share.block) if plan.recompute else share.head + share.matrices)


def _backward(workload: Workload, plan: Plan, share: Share) -> int:
    shape, tokens = workload.shape, plan.micro_batch * workload.shape.context
    item, vocab = DTYPES[plan.precision].itemsize, shape.padded_vocab // plan.tensor_parallel
    half = item == 2
    block = tokens * _saved_per_token(workload, plan, item)
    stream = 4 * tokens * shape.width
    convolution = tokens * _saved_per_token(workload, plan, item, convolves=True)
    blocks = sum(convolution if shape.is_convolution(layer) else block for layer in share.layers)
    saved = share.in_flight * (len(share.layers) * stream if plan.recompute else blocks)
    saved += (2 + share.in_flight) * stream
    saved += stream * (2 * shape.value_tables + shape.layers // 2 * shape.architecture.skips)
    saved += stream * shape.architecture.bigrams
    if shape.has_boundaries and not plan.attention.startswith("flex"):
        saved += 2 * tokens * shape.context * item  # a dense mask for each of the two windows
    in_block = block * plan.recompute + 2 * tokens * shape.mlp_width // plan.tensor_parallel * item
    if not share.is_last:
        return saved + in_block

    head = 0 if shape.lora_rank else share.head  # its gradient
    chunk = min(tokens, chunk_rows(plan.device, vocab)) * vocab
    fused = plan.loss == "triton" or (plan.compile and plan.device != "cpu")
    fp32_copies = 0 if fused else half + bool(shape.architecture.softcap)
    logits = chunk * (item + 4 * fp32_copies + (2 if half and fp32_copies else 0))
    if shape.counts and not shape.counts.chunked_loss:  # all logits, their softmax and gradient
        logits = tokens * shape.vocab_size * (item + 8)
    if plan.precision == "fp8":  # both layouts of the gradient and of the weight
        logits += chunk * (2 if plan.compile else 8) + 2 * share.head
    product = 2 * head if half and plan.device != "cuda" else 0  # before it is added in fp32
    in_loss = 4 * head + product + logits + 2 * tokens * shape.width * item
    return saved + max(in_loss, in_block)


def _saved_per_token(workload: Workload, plan: Plan, item: int, convolves: bool = False) -> int:
    """Return the bytes a token that one block keeps for its backward pass."""
    shape, architecture = workload.shape, workload.shape.architecture
    # Within a branch, a rank has only its own heads and neurons.
    width, heads, keys, neurons = (
        whole // plan.tensor_parallel
        for whole in (shape.width, shape.heads, shape.qkv_rows[1], shape.mlp_width)
    )
    norms = 2 * shape.width * (4 + item)  # each one's input and output
    if architecture.norm == "rms" and plan.device != "cuda":
        norms += 2 * shape.width * 4  # unfused, it also keeps its output before the gain
    attention = (2 * width + 2 * keys) * item  # the projections, and the result
    if architecture.rotation:
        attention += (width + keys) * item
    if architecture.qk_norm:
        attention += (width + keys) * (item if plan.device == "cuda" else 4)
    if architecture.value_embeddings:
        attention += keys * item
    if plan.attention == "math":
        attention += 2 * 4 * heads * shape.context
    if plan.attention == "strips":
        attention += item * (heads * shape.context * 3 // 4 + width)
    if architecture.token_shift:  # compiled, the convolutions' shifted inputs are computed again
        attention += ((2 if plan.compile else 7) * shape.width + 2 * keys) * item
    if convolves:
        attention = (5 if plan.compile else 8) * width * item
    if architecture.activation != "swiglu":
        return norms + attention + 2 * neurons * item
    if plan.compile:  # it computes the gate's SiLU again, and does not keep the unrotated q and k
        return norms + attention - (width + keys) * item + 3 * neurons * item
    return norms + attention + (5 if plan.precision == "fp16" else 4) * neurons * item


def _update(workload: Workload, plan: Plan, share: Share) -> int:
    shape = workload.shape
    if workload.optimizer != "muon" or shape.lora_rank:
        return 0
    ranks = plan.data_parallel * plan.tensor_parallel
    largest = 0 if shape.is_custom else max(map(math.prod, shape.block_matrices.values()))
    least = min(ranks, len(share.layers)) * largest  # a matrix for every rank
    most = share.matrices * plan.tensor_parallel
    batch = min(most, max(least, batch_elements(plan.device, ranks)))
    head = 0 if shape.architecture.tied_head else share.head
    whitening = 8 * head // (plan.data_parallel if plan.shard else 1)
    # The batch's updates in fp32, and copies of its largest part within the iteration.
    return max(whitening, batch * (9 if DTYPES[plan.precision] == torch.bfloat16 else 11))
