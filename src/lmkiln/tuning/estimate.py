"""Tensor memory by formula, for the first trial and for cards that are not here.

It describes the uncompiled step with fused attention; compilation only lowers it.
"""

from lmkiln.hardware.plan import Plan
from lmkiln.kernels.loss import chunk_rows
from lmkiln.optim.muon import BATCH_ELEMENTS
from lmkiln.tuning.workload import Workload


def predict_memory(workload: Workload, plan: Plan) -> int:
    """Peak bytes in one process."""
    shape = workload.shape
    by_muon = shape.block_parameters if workload.optimizer == "muon" and not shape.lora_rank else 0
    # In fp32: the weights, their gradients, and Adam's two moments or Muon's one.
    resident = 4 * (shape.parameters + 3 * shape.trained_parameters - by_muon)
    if plan.shard:  # the tables and two blocks at a time are whole, with their gradients
        tables = shape.parameters - shape.block_parameters
        resident = resident // plan.processes + 8 * (
            tables + 2 * shape.block_parameters // shape.layers
        )
    return resident + max(_backward(workload, plan), _update(workload, plan))


def _backward(workload: Workload, plan: Plan) -> int:
    shape, tokens = workload.shape, plan.micro_batch * workload.shape.context
    half = plan.precision != "fp32"
    item = 2 if half else 4
    block = tokens * _saved_per_token(workload, plan, item)
    if half:
        block += 2 * shape.block_parameters // shape.layers  # the weights' low-precision copies
    stream = 4 * tokens * shape.width
    saved = shape.layers * (stream if plan.recompute else block) + 3 * stream
    saved += stream * (3 * shape.value_tables + shape.layers // 2 * shape.architecture.skips)

    head = 0 if shape.lora_rank else shape.padded_vocab * shape.width  # its gradient
    chunk = min(tokens, chunk_rows(plan.device)) * shape.padded_vocab
    fp32_copies = 0 if plan.loss == "triton" else half + bool(shape.architecture.softcap)
    logits = chunk * (item + 4 * fp32_copies + (2 if half and fp32_copies else 0))
    in_loss = max(head * (6 if half else 4) + logits, 8 * head) + 2 * tokens * shape.width * item
    in_block = (block if plan.recompute else 0) + 3 * tokens * shape.mlp_width * item
    if shape.architecture.tied_head:
        in_block += 4 * head  # the head's gradient waits for the embedding's
    return saved + max(in_loss, in_block)


def _saved_per_token(workload: Workload, plan: Plan, item: int) -> int:
    """Bytes that one block keeps for its backward pass."""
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
        attention += item * (shape.heads * shape.context * 5 // 8 + width)
    mlp = shape.mlp_width * item * (4 if architecture.activation == "swiglu" else 2)
    return norms + attention + mlp


def _update(workload: Workload, plan: Plan) -> int:
    shape = workload.shape
    if workload.optimizer != "muon" or shape.lora_rank:
        return 0
    largest = max(rows * columns for rows, columns in shape.block_matrices.values())
    together = min(shape.layers, plan.processes * max(1, BATCH_ELEMENTS // largest))
    head = 0 if shape.architecture.tied_head else shape.padded_vocab * shape.width
    whitening = 8 * head // (plan.processes if plan.shard else 1)
    return max(whitening, largest * together * (12 if plan.precision == "bf16" else 16))
