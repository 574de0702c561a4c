"""Tensor memory by formula, for the first trial and for GPUs that are not here.

Tests hold it within 10% of the CUDA allocator's peak at 124M, and 15% of the CPU's at a tiny size.
For a user's own model it is a guess, which the trials correct.
"""

import torch

from lmkiln.hardware.plan import Plan
from lmkiln.hardware.process import DTYPES
from lmkiln.kernels.loss import chunk_rows
from lmkiln.optim.muon import batch_elements
from lmkiln.tuning.workload import Workload


def predict_memory(workload: Workload, plan: Plan) -> int:
    """Predict the peak bytes in one process."""
    shape = workload.shape
    by_muon = shape.block_parameters if workload.optimizer == "muon" and not shape.lora_rank else 0
    # In fp32: the weights, their gradients, and Adam's two moments or Muon's one.
    resident = 4 * (shape.parameters + 3 * shape.trained_parameters - by_muon)
    if plan.shard:
        resident //= plan.processes
    return resident + max(
        _whole_weights(workload, plan) + _backward(workload, plan), _update(workload, plan)
    )


def _whole_weights(workload: Workload, plan: Plan) -> int:
    """Return the bytes of the weights' casts, or of the gathered weights and their gradients."""
    shape, item = workload.shape, DTYPES[plan.precision].itemsize
    block, head = shape.block_parameters // shape.layers, shape.padded_vocab * shape.width
    if plan.shard:
        tables = shape.parameters - shape.block_parameters
        if plan.reduce_once:  # and the tables' gradients, before they are added to the fp32 sum
            return item * (shape.parameters + tables) + 4 * shape.trained_parameters
        return 2 * item * (tables + 2 * block)
    if item == 4:
        return 0
    return item * (max(head, block) if plan.recompute else head + shape.block_parameters)


def _backward(workload: Workload, plan: Plan) -> int:
    shape, tokens = workload.shape, plan.micro_batch * workload.shape.context
    item = DTYPES[plan.precision].itemsize
    half = item == 2
    block = tokens * _saved_per_token(workload, plan, item)
    stream = 4 * tokens * shape.width
    convolution = tokens * _saved_per_token(workload, plan, item, convolves=True)
    blocks = shape.attention_layers * block + (shape.layers - shape.attention_layers) * convolution
    saved = (shape.layers * stream if plan.recompute else blocks) + 3 * stream
    saved += stream * (2 * shape.value_tables + shape.layers // 2 * shape.architecture.skips)
    saved += stream * shape.architecture.bigrams
    if shape.has_boundaries and not plan.attention.startswith("flex"):
        saved += 2 * tokens * shape.context * item  # a dense mask for each of the two windows

    head = 0 if shape.lora_rank else shape.padded_vocab * shape.width  # its gradient
    chunk = min(tokens, chunk_rows(plan.device, shape.padded_vocab)) * shape.padded_vocab
    fused = plan.loss == "triton" or (plan.compile and plan.device != "cpu")
    fp32_copies = 0 if fused else half + bool(shape.architecture.softcap)
    logits = chunk * (item + 4 * fp32_copies + (2 if half and fp32_copies else 0))
    if shape.counts and not shape.counts.chunked_loss:  # all logits, their softmax and gradient
        logits = tokens * shape.vocab_size * (item + 8)
    if plan.precision == "fp8":  # both layouts of the gradient and of the weight
        logits += chunk * (2 if plan.compile else 8) + 2 * shape.padded_vocab * shape.width
    product = 2 * head if half and plan.device != "cuda" else 0  # before it is added in fp32
    in_loss = 4 * head + product + logits + 2 * tokens * shape.width * item
    in_block = (block if plan.recompute else 0) + 2 * tokens * shape.mlp_width * item
    return saved + max(in_loss, in_block)


def _saved_per_token(workload: Workload, plan: Plan, item: int, convolves: bool = False) -> int:
    """Return the bytes a token that one block keeps for its backward pass."""
    shape, architecture = workload.shape, workload.shape.architecture
    width, keys = shape.width, shape.kv_heads * shape.head_size
    norms = 2 * width * (4 + item)  # each one's input and output
    if architecture.norm == "rms" and plan.device != "cuda":
        norms += 2 * width * 4  # unfused, it also keeps its output before the gain
    attention = (2 * width + 2 * keys) * item  # the projections, and the result
    if architecture.rotation:
        attention += (width + keys) * item
    if architecture.qk_norm:
        attention += (width + keys) * (item if plan.device == "cuda" else 4)
    if architecture.value_embeddings:
        attention += keys * item
    if plan.attention == "math":
        attention += 2 * 4 * shape.heads * shape.context
    if plan.attention == "strips":
        attention += item * (shape.heads * shape.context * 3 // 4 + width)
    if architecture.token_shift:  # compiled, the convolutions' shifted inputs are computed again
        attention += ((2 if plan.compile else 7) * width + 2 * keys) * item
    if convolves:
        attention = (5 if plan.compile else 8) * width * item
    if architecture.activation != "swiglu":
        return norms + attention + 2 * shape.mlp_width * item
    if plan.compile:  # it computes the gate's SiLU again, and does not keep the unrotated q and k
        return norms + attention - (width + keys) * item + 3 * shape.mlp_width * item
    return norms + attention + (5 if plan.precision == "fp16" else 4) * shape.mlp_width * item


def _update(workload: Workload, plan: Plan) -> int:
    shape = workload.shape
    if workload.optimizer != "muon" or shape.lora_rank:
        return 0
    batch = min(shape.block_parameters, batch_elements(plan.device, plan.processes))
    head = 0 if shape.architecture.tied_head else shape.padded_vocab * shape.width
    whitening = 8 * head // (plan.processes if plan.shard else 1)
    # The batch's updates in fp32, and copies of its largest part within the iteration.
    return max(whitening, batch * (9 if DTYPES[plan.precision] == torch.bfloat16 else 11))
