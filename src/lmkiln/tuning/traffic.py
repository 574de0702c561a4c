"""What a rank sends in a step, by formula. `python -m benchmarks.layouts` checks it on sockets."""

from dataclasses import dataclass

from lmkiln.hardware.links import Link, ring_share
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.process import DTYPES
from lmkiln.optim.whitened import REFRESH_STEPS
from lmkiln.tuning.shares import Share, rounds_in_step, shares_of, stream_bytes
from lmkiln.tuning.workload import Workload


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
    """Along each axis of the mesh."""

    data: Sent
    tensor: Sent
    pipeline: Sent

    @property
    def total(self) -> Sent:
        return self.data + self.tensor + self.pipeline


def predict_traffic(workload: Workload, plan: Plan) -> list[Traffic]:
    """Predict the traffic of a rank in each stage."""
    rounds, length = rounds_in_step(workload, plan)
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
        neighbours = (not share.is_first) + (not share.is_last)
        pipeline = count * neighbours * Sent(stream_bytes(plan) * tokens * workload.shape.width, 1)
        if neighbours == 1 and workload.shape.architecture.tied_head:
            pipeline += _all_reduce(_tied_bytes(workload, plan), 2)
        found.append(Traffic(data, tensor, pipeline))
    return found


def _all_gather(n_bytes: float, ranks: int, pieces: int = 1) -> Sent:
    return Sent(ring_share(ranks) * n_bytes, pieces * (ranks - 1))


def _all_reduce(n_bytes: float, ranks: int, pieces: int = 1) -> Sent:
    return 2 * _all_gather(n_bytes, ranks, pieces)


def _of_weights(workload: Workload, plan: Plan, share: Share, count: int) -> Sent:
    """Return what the data axis sends for `count` micro-batches."""
    ranks, modules = plan.data_parallel, len(share.layers) + 1
    if not plan.shard:
        return _all_reduce(4 * share.trained, ranks)
    item = 4 if workload.shape.is_custom else DTYPES[plan.precision].itemsize
    reduce_scatter = _all_reduce if plan.device == "cpu" else _all_gather  # gloo has none
    forward = _all_gather(item * (share.matrices + share.tables), ranks, modules)
    if plan.reduce_once:
        return forward + reduce_scatter(4 * share.trained, ranks, modules)
    backward = _all_gather(item * share.matrices, ranks, modules - 1)
    return count * (forward + backward + reduce_scatter(item * share.trained, ranks, modules))


def _within_layers(workload: Workload, plan: Plan, share: Share, tokens: float) -> Sent:
    """Return what the tensor axis sends for one micro-batch."""
    shape, ranks, layers = workload.shape, plan.tensor_parallel, len(share.layers)
    item, keys = DTYPES[plan.precision].itemsize, shape.qkv_rows[1]
    # Each of a block's two branches sums once forward and once backward. Recomputing repeats the
    # first sum, and stops before the second. In fp16 an MLP's result is fp32.
    blocks = item * (4 + plan.recompute) + 2 * (plan.precision == "fp16")
    values = item * layers * bool(shape.value_tables) + 4 * shape.value_tables
    lookups = 4 * share.is_first * (1 + shape.architecture.bigrams)
    per_token = shape.width * (layers * blocks + lookups + item * share.is_last) + keys * values
    sums = layers * (4 + plan.recompute) + share.is_first + share.is_last
    in_loss = share.is_last * _all_reduce(12 * tokens * ranks, ranks)
    return _all_reduce(tokens * per_token, ranks, sums) + in_loss


def _of_muon(workload: Workload, plan: Plan, share: Share) -> Sent:
    """Return what it takes to gather each matrix, to share the results, and to whiten the head."""
    shape, ways, ranks = workload.shape, plan.tensor_parallel, plan.data_parallel
    if workload.optimizer != "muon" or shape.lora_rank:
        return Sent()
    item = 2 if plan.precision in ("bf16", "fp8") else 4
    piece, count = item * share.matrices, 4 * len(share.layers)
    gathered = plan.shard * _all_gather(piece, ranks, count) + _all_gather(
        ways * piece, ways, count
    )
    covariance = 4 * shape.width**2 * (share.is_last and not shape.architecture.tied_head)
    whitening = _all_reduce(covariance, ways) + plan.shard * _all_reduce(covariance, ranks)
    return gathered + _all_gather(ways * piece, ways * ranks, 4) + 1 / REFRESH_STEPS * whitening


def _tied_bytes(workload: Workload, plan: Plan) -> float:
    shape = workload.shape
    is_trained = not shape.lora_rank or bool(shape.tuned_tables)
    ways = plan.tensor_parallel * (plan.data_parallel if plan.shard else 1)
    return is_trained * 4 * shape.padded_vocab * shape.width / ways
