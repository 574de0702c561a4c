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
from lmkiln.tuning.shares import Share, rounds_in_step, shares_of, stream_bytes
from lmkiln.tuning.workload import Workload

POOL_SLACK = 1.03  # the blocks of a graph's pool are not all full at its peak


def predict_memory(workload: Workload, plan: Plan) -> int:
    """Predict the peak bytes in the process that needs most."""
    return max(stage_memory(workload, plan))


def stage_memory(workload: Workload, plan: Plan) -> list[int]:
    """Predict the peak bytes of a process in each stage."""
    peaks = []
    for share in shares_of(workload.shape, plan):
        passes = _gathered(plan, share) + _backward(workload, plan, share)
        update = _update(workload, plan, share)
        at_work = max(passes, update)
        if (
            plan.graphs
        ):  # their pool is kept whole, and an update that is not replayed lies beside it
            at_work = int(POOL_SLACK * at_work) + update * (plan.processes > 1)
        peaks.append(_resident(workload, plan, share) + at_work)
    return peaks


def _resident(workload: Workload, plan: Plan, share: Share) -> int:
    shape = workload.shape
    by_muon = share.matrices if workload.optimizer == "muon" and not shape.lora_rank else 0
    # In fp32: the weights, their gradients, and Adam's two moments or Muon's one.
    weights = 4 * (share.matrices + share.tables + 3 * share.trained - by_muon)
    # A pipeline has a buffer for all that each neighbour sends in a round.
    buffers = rounds_in_step(workload, plan)[1] * ((not share.is_first) + (not share.is_last))
    stream = stream_bytes(plan) * plan.micro_batch * shape.context * shape.width
    item, has_casts = DTYPES[plan.precision].itemsize, not (plan.shard or plan.recompute)
    casts = item * (share.head + share.matrices) * (has_casts and item < 4)
    return weights // (plan.data_parallel if plan.shard else 1) + casts + buffers * stream


def _gathered(plan: Plan, share: Share) -> int:
    """Return the bytes of the weights that are gathered or cast as the passes need them."""
    item = DTYPES[plan.precision].itemsize
    if plan.shard:
        if plan.reduce_once:  # and the tables' gradients, before they are added to the fp32 sum
            sums = 4 * (
                share.trained - share.trained // plan.data_parallel
            )  # its shards come later
            return item * (share.matrices + 2 * share.tables) + sums
        return 2 * item * (share.tables + 2 * share.block)
    return item * max(share.head, share.block) * (plan.recompute and item < 4)


def _backward(workload: Workload, plan: Plan, share: Share) -> int:
    shape, tokens = workload.shape, plan.micro_batch * workload.shape.context
    item, vocab = DTYPES[plan.precision].itemsize, shape.padded_vocab // plan.tensor_parallel
    half = item == 2
    block = tokens * _saved_per_token(workload, plan, item)
    stream = stream_bytes(plan) * tokens * shape.width
    convolution = tokens * _saved_per_token(workload, plan, item, convolves=True)
    blocks = sum(convolution if shape.is_convolution(layer) else block for layer in share.layers)
    saved = share.in_flight * (len(share.layers) * stream if plan.recompute else blocks)
    saved += (1 + share.in_flight) * stream + (rows := 4 * tokens * shape.width)  # a table's
    saved += (rows + stream) * shape.value_tables + stream * shape.architecture.bigrams
    saved += stream * (shape.layers // 2) * shape.architecture.skips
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
    mlp = (3 if architecture.activation == "swiglu" else 2) * neurons  # its inputs and its result
    scores = 2 * 4 * heads * shape.context * (plan.attention == "math" and not convolves)
    if plan.block != "torch":  # these keep only a norm's output, unless it is shifted
        mixing = 4 * width if convolves else 3 * width + (3 + architecture.value_embeddings) * keys
        return item * ((4 if architecture.token_shift else 2) * width + mixing + mlp) + scores
    norms = 2 * shape.width * (stream_bytes(plan) + item)  # each one's input and output
    if architecture.norm == "rms" and plan.device != "cuda":
        norms += 2 * shape.width * 4  # unfused, it also keeps its output before the gain
    attention = (2 * width + 2 * keys) * item + scores  # the projections, and the result
    if architecture.rotation:
        attention += (width + keys) * item
    if architecture.qk_norm:
        attention += (width + keys) * (item if plan.device == "cuda" else 4)
    if architecture.value_embeddings:
        attention += keys * item
    if plan.attention == "strips":
        attention += item * (heads * shape.context * 3 // 4 + width)
    if architecture.token_shift:  # compiled, the convolutions' shifted inputs are computed again
        attention += ((2 if plan.compile else 7) * shape.width + 2 * keys) * item
    if convolves:
        attention = (5 if plan.compile else 8) * width * item
    if plan.precision == "fp8":  # a matmul keeps its input in one byte
        norms, mlp, attention = norms - 2 * shape.width, mlp - neurons // 2, attention + width
    if architecture.activation != "swiglu" and plan.precision != "fp8":
        return norms + attention + mlp * item
    if plan.compile:  # it computes the gate's SiLU again, and does not keep the unrotated q and k
        return norms + attention - (width + keys) * item + mlp * item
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
