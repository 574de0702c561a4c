"""A plan's memory and traffic by formula, for the first trial and for GPUs that are not here.

Tests hold the memory within 10% of the CUDA allocator's peak at 124M and 1B, and 15% of the CPU's
at a tiny size. For a user's own model it is a guess, which the trials correct.
`python -m benchmarks.layouts` checks the traffic on sockets.
"""

import math
from dataclasses import dataclass
from functools import cache

import torch

from lmkiln.distributed.layouts.limits import gradient_rows, rounds_of, stage_layers
from lmkiln.hardware.machine import Link, ring_share
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.process import DTYPES
from lmkiln.kernels.loss import chunk_rows
from lmkiln.model.costs import BlockParts, Mode
from lmkiln.model.protocol import stream_dtype
from lmkiln.model.shape import Shape
from lmkiln.optim.adamw import REFRESH_STEPS
from lmkiln.optim.muon import batch_elements
from lmkiln.tuning.workload import Workload

POOL_SLACK = 1.03  # the blocks of a graph's pool are not all full at its peak


@dataclass(frozen=True)
class Share:
    """What a rank has of the model under a layout, before FSDP2 divides that again."""

    blocks: list[BlockParts]
    is_first: bool
    is_last: bool
    in_flight: int  # micro-batches whose activations it keeps at once
    # Numbers of weights.
    matrices: int  # in its blocks
    tables: int
    trained: int
    head: int
    # For each token, forward and backward.
    block_flops: float
    head_flops: float

    @property
    def block(self) -> int:
        return self.matrices // max(1, len(self.blocks))

    @property
    def neighbours(self) -> int:
        return (not self.is_first) + (not self.is_last)


def shares_of(shape: Shape, plan: Plan) -> list[Share]:
    """Return the share of a rank in each stage."""
    return _shares(shape.model_dump_json(), plan.pipeline_parallel, plan.tensor_parallel)


@cache  # a search asks for the same ones thousands of times
def _shares(shape_json: str, stages: int, ways: int) -> list[Share]:
    shape, shares = Shape.model_validate_json(shape_json), []
    for stage, layers in enumerate(stage_layers(shape, stages)):
        is_first, is_last = stage == 0, stage == stages - 1
        blocks = shape.blocks[layers.start : layers.stop]
        if stages == 1:  # from the totals, which are all that is known of a user's model
            matrices, trained = shape.block_parameters, shape.trained_parameters
            tables, flops = shape.parameters - matrices, shape.flops_per_token - shape.head.flops
        else:
            matrices, flops = sum(x.parameters for x in blocks), sum(x.flops for x in blocks)
            tables = is_first * shape.tables.parameters + is_last * shape.head.parameters
            trained = sum(x.trained_parameters for x in blocks) + tables * shape.trains_tables
        share = Share(
            blocks,
            is_first,
            is_last,
            in_flight=stages - stage,
            matrices=matrices // ways,
            tables=tables // ways,
            trained=trained // ways,
            head=is_last * shape.padded_vocab * shape.width // ways,
            block_flops=flops / ways,
            head_flops=is_last * shape.head.flops / ways,
        )
        shares.append(share)
    return shares


def _mode(plan: Plan) -> Mode:
    dtype, kernels = DTYPES[plan.precision], (plan.attention, plan.block != "torch", plan.compile)
    sizes = dtype.itemsize, stream_dtype(dtype).itemsize, plan.tensor_parallel
    return Mode(*sizes, plan.precision, *kernels, on_cuda=plan.device == "cuda")


def rounds_in_step(workload: Workload, plan: Plan) -> tuple[int, int]:
    """Return a step's rounds, and the micro-batches in each. Without a pipeline there is one."""
    count = -(-workload.busiest_rank(plan.data_parallel) // plan.micro_batch)
    return rounds_of(count, plan.pipeline_parallel) if plan.pipeline_parallel > 1 else (1, count)


def predict_memory(workload: Workload, plan: Plan) -> int:
    """Predict the peak bytes in the process that needs most."""
    return max(stage_memory(workload, plan))


def stage_memory(workload: Workload, plan: Plan) -> list[int]:
    """Predict the peak bytes of a process in each stage."""
    shape, peaks = workload.shape, []
    for share in shares_of(shape, plan):
        update = _update(workload, plan, share)
        at_work = max(update, _gathered(shape, plan, share) + _backward(shape, plan, share))
        if plan.graphs:  # their pool is kept whole, beside an update that is not replayed
            at_work = int(POOL_SLACK * at_work) + update * (plan.processes > 1)
        peaks.append(_resident(workload, plan, share) + at_work)
    return peaks


def _resident(workload: Workload, plan: Plan, share: Share) -> int:
    shape, mode = workload.shape, _mode(plan)
    # In fp32: the trained weights, their gradients, and Adam's two moments or Muon's one.
    weights = share.tables + 3 * share.trained + (0 if workload.uses_muon else share.matrices)
    frozen, cast = 0, share.head + share.matrices
    if shape.lora_rank:
        weights, frozen = (
            4 * share.trained,
            share.matrices + share.tables * (not shape.trains_tables),
        )
        cast = share.head * shape.trains_tables
    table, gradient = _ngram_values(workload, plan)  # it has almost no optimizer state
    weights += (gradient - 3 * table) * shape.trains_tables
    # A pipeline has a buffer for all that each neighbour sends in a round.
    buffered = rounds_in_step(workload, plan)[1] * share.neighbours * plan.micro_batch
    has_casts = mode.item < 4 and not (plan.shard or plan.recompute)
    return (
        (4 * weights + mode.item * frozen) // (plan.data_parallel if plan.shard else 1)
        + mode.item * cast * has_casts
        + mode.stream * buffered * shape.context * shape.width
    )


def _ngram_values(workload: Workload, plan: Plan) -> tuple[int, int]:
    """Return the values in a rank's share of the n-gram table, and in its gradient."""
    shape = workload.shape
    kept = gradient_rows(shape, workload.optimizer, workload.batch_tokens, plan.divides_model)
    per_row = shape.width // plan.tensor_parallel
    return (shape.ngram_rows or 0) * per_row, kept * per_row


def _gathered(shape: Shape, plan: Plan, share: Share) -> int:
    """Return the bytes of the weights that are gathered or cast as the passes need them."""
    item = DTYPES[plan.precision].itemsize
    if not plan.shard:
        largest = max(share.head * shape.trains_tables, share.block * (not shape.lora_rank))
        return item * largest * (plan.recompute and item < 4)
    if not plan.reduce_once:
        return 2 * item * (share.tables + 2 * share.block)
    sums = 4 * (share.trained - share.trained // plan.data_parallel)  # its own shard comes later
    return item * (share.matrices + 2 * share.tables) + sums  # with the tables' own gradients


def _backward(shape: Shape, plan: Plan, share: Share) -> int:
    mode, tokens = _mode(plan), plan.micro_batch * shape.context
    item, stream = mode.item, mode.stream * shape.width  # from here on, bytes are for each token
    blocks = [block.saved_bytes(mode) for block in share.blocks]
    saved = share.in_flight * (len(blocks) * stream if plan.recompute else sum(blocks))
    saved += (1 + share.in_flight) * stream + shape.tables.saved_bytes(mode)
    if shape.needs_mask and not plan.attention.startswith("flex"):
        saved += 2 * shape.context * item  # a dense mask for each of the two windows
    in_block = max(blocks, default=0) * plan.recompute + 2 * item * shape.mlp_width // mode.ways
    return tokens * saved + max(tokens * in_block, share.is_last * _in_loss(shape, plan, share))


def _in_loss(shape: Shape, plan: Plan, share: Share) -> int:
    item, tokens = DTYPES[plan.precision].itemsize, plan.micro_batch * shape.context
    vocab = shape.padded_vocab // plan.tensor_parallel
    chunk = min(tokens, chunk_rows(plan.device, vocab)) * vocab
    fused = plan.loss == "triton" or (plan.compile and plan.device != "cpu")
    logits = chunk * shape.head.bytes_per_logit(item, fused=fused)
    if not shape.traits.chunks_loss:  # all logits, their softmax and their gradient
        logits = tokens * shape.vocab_size * (item + 8)
    if plan.precision == "fp8":  # both layouts of the gradient and of the weight
        logits += chunk * (2 if plan.compile else 8) + 2 * share.head
    # The head's gradient in fp32, and unless cuBLAS adds into that, a product in half precision.
    gradient = 0 if shape.lora_rank else 6 if item == 2 and plan.device != "cuda" else 4
    return gradient * share.head + logits + 2 * tokens * shape.width * item


def _update(workload: Workload, plan: Plan, share: Share) -> int:
    if not workload.uses_muon:
        return 0
    ranks = plan.data_parallel * plan.tensor_parallel
    sizes = (math.prod(size) for block in share.blocks for size in block.matrices.values())
    least = min(ranks, len(share.blocks)) * max(sizes, default=0)  # a matrix for every rank
    most = share.matrices * plan.tensor_parallel
    batch = min(most, max(least, batch_elements(plan.device, ranks)))
    head = 0 if workload.shape.head.is_tied else share.head
    whitening = 8 * head // (plan.data_parallel if plan.shard else 1)
    # The batch's updates in fp32, and copies of its largest part within the iteration.
    return max(whitening, batch * (9 if DTYPES[plan.precision] == torch.bfloat16 else 11))


@dataclass(frozen=True)
class Sent:
    n_bytes: float = 0
    messages: float = 0  # that must follow each other

    def __add__(self, other: "Sent") -> "Sent":
        return Sent(self.n_bytes + other.n_bytes, self.messages + other.messages)

    def __rmul__(self, times: float) -> "Sent":
        return Sent(times * self.n_bytes, times * self.messages)

    def seconds(self, link: Link) -> float:
        return link.seconds(self.n_bytes, self.messages)


@dataclass(frozen=True)
class Traffic:
    """What a rank sends in a step, along each axis of the mesh."""

    data: Sent
    tensor: Sent
    pipeline: Sent

    @property
    def total(self) -> Sent:
        return self.data + self.tensor + self.pipeline


def predict_traffic(workload: Workload, plan: Plan) -> list[Traffic]:
    """Predict the traffic of a rank in each stage."""
    shape, (rounds, length) = workload.shape, rounds_in_step(workload, plan)
    count, sequences = rounds * length, rounds * length * plan.micro_batch
    if plan.pipeline_parallel == 1 and not plan.compile:  # a short micro-batch is not padded
        sequences = workload.busiest_rank(plan.data_parallel)
    tokens, found = sequences * workload.shape.context / count, []
    for share in shares_of(workload.shape, plan):
        data = _of_weights(workload, plan, share, count)
        tensor = count * _within_layers(workload, plan, share, tokens)
        if plan.data_parallel > 1:
            data += _of_muon(workload, plan, share)
        else:
            tensor += _of_muon(workload, plan, share)
        pipeline = count * share.neighbours * Sent(_mode(plan).stream * tokens * shape.width, 1)
        if share.neighbours == 1 and shape.head.is_tied:  # both ends add their gradients of it
            ways = plan.tensor_parallel * (plan.data_parallel if plan.shard else 1)
            tied = shape.trains_tables * 4 * shape.padded_vocab * shape.width / ways
            pipeline += _all_reduce(tied, 2)
        found.append(Traffic(data, tensor, pipeline))
    return found


def _all_gather(n_bytes: float, ranks: int, pieces: int = 1) -> Sent:
    return Sent(ring_share(ranks) * n_bytes, pieces * (ranks - 1))


def _all_reduce(n_bytes: float, ranks: int, pieces: int = 1) -> Sent:
    return 2 * _all_gather(n_bytes, ranks, pieces)


def _of_weights(workload: Workload, plan: Plan, share: Share, count: int) -> Sent:
    """Return what the data axis sends for `count` micro-batches."""
    ranks, modules = plan.data_parallel, len(share.blocks) + 1
    if not plan.shard:
        table, gradient = _ngram_values(workload, plan)
        flags = (gradient < table) * _all_reduce(4 * table / workload.shape.width, ranks)
        return _all_reduce(4 * (share.trained - table + gradient), ranks) + flags
    item = DTYPES[plan.precision].itemsize if workload.shape.traits.casts_weights else 4
    reduce_scatter = _all_reduce if plan.device == "cpu" else _all_gather  # gloo has none
    forward = _all_gather(item * (share.matrices + share.tables), ranks, modules)
    if plan.reduce_once:
        return forward + reduce_scatter(4 * share.trained, ranks, modules)
    backward = _all_gather(item * share.matrices, ranks, modules - 1)
    return count * (forward + backward + reduce_scatter(item * share.trained, ranks, modules))


def _within_layers(workload: Workload, plan: Plan, share: Share, tokens: float) -> Sent:
    """Return what the tensor axis sends for one micro-batch."""
    shape, ranks, layers = workload.shape, plan.tensor_parallel, len(share.blocks)
    item = DTYPES[plan.precision].itemsize
    # Each of a block's two branches sums once forward and once backward. Recomputing repeats the
    # first sum, and stops before the second. In fp16 an MLP's result is fp32.
    blocks = item * (4 + plan.recompute) + 2 * (plan.precision == "fp16")
    per_token = shape.width * (layers * blocks + item * share.is_last)
    per_token += share.is_first * shape.tables.summed_bytes(item)
    sums = layers * (4 + plan.recompute) + share.is_first + share.is_last
    in_loss = share.is_last * _all_reduce(12 * tokens * ranks, ranks)
    return _all_reduce(tokens * per_token, ranks, sums) + in_loss


def _of_muon(workload: Workload, plan: Plan, share: Share) -> Sent:
    """Return what it takes to gather each matrix, to share the results, and to whiten the head."""
    shape, ways, ranks = workload.shape, plan.tensor_parallel, plan.data_parallel
    if not workload.uses_muon:
        return Sent()
    item = 2 if plan.precision in ("bf16", "fp8") else 4
    piece, count = item * share.matrices, 4 * len(share.blocks)
    gathered = plan.shard * _all_gather(piece, ranks, count)
    gathered += _all_gather(ways * piece, ways, count)
    covariance = 4 * shape.width**2 * (share.is_last and not shape.head.is_tied)
    whitening = _all_reduce(covariance, ways) + plan.shard * _all_reduce(covariance, ranks)
    return gathered + _all_gather(ways * piece, ways * ranks, 4) + 1 / REFRESH_STEPS * whitening
