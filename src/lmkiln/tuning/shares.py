"""What a rank has of the model under a plan's layout, before FSDP2 divides that again."""

from dataclasses import dataclass
from functools import cache

from lmkiln.distributed.layouts.limits import head_flops, layer_flops, stage_layers
from lmkiln.distributed.layouts.rounds import rounds_of
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.process import DTYPES
from lmkiln.model.shape import Shape
from lmkiln.model.transformer import stream_dtype
from lmkiln.tuning.workload import Workload


@dataclass(frozen=True)
class Share:
    layers: range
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
        return self.matrices // max(1, len(self.layers))


def shares_of(shape: Shape, plan: Plan) -> list[Share]:
    """Return the share of a rank in each stage."""
    return _shares(shape.model_dump_json(), plan.pipeline_parallel, plan.tensor_parallel)


@cache  # a search asks for the same ones thousands of times
def _shares(shape_json: str, stages: int, ways: int) -> list[Share]:
    shape, shares = Shape.model_validate_json(shape_json), []
    all_tables, in_head = shape.parameters - shape.block_parameters, head_flops(shape)
    for stage, layers in enumerate(stage_layers(shape, stages)):
        is_first, is_last = stage == 0, stage == stages - 1
        matrices, tables, trained = shape.block_parameters, all_tables, shape.trained_parameters
        block_flops = shape.flops_per_token - in_head
        if stages > 1:
            sizes = [size for layer in layers for size in shape.matrices_of(layer).values()]
            matrices = sum(rows * columns for rows, columns in sizes)
            positions = 0 if shape.architecture.rotation else shape.context
            tables = shape.width * (shape.vocab_size * (is_first + is_last) + positions * is_first)
            adapters = shape.lora_rank * sum(map(sum, sizes))
            trained = (
                adapters + tables * bool(shape.tuned_tables) if adapters else matrices + tables
            )
            block_flops = sum(layer_flops(shape, layer) for layer in layers)
        shares.append(
            Share(
                layers,
                is_first,
                is_last,
                in_flight=stages - stage,
                matrices=matrices // ways,
                tables=tables // ways,
                trained=trained // ways,
                head=is_last * shape.padded_vocab * shape.width // ways,
                block_flops=block_flops / ways,
                head_flops=is_last * in_head / ways,
            )
        )
    return shares


def stream_bytes(plan: Plan) -> int:
    """Return the bytes of one value of the residual stream."""
    return stream_dtype(DTYPES[plan.precision]).itemsize


def rounds_in_step(workload: Workload, plan: Plan) -> tuple[int, int]:
    """Return a step's rounds, and the micro-batches in each. Without a pipeline there is one."""
    count = -(-workload.busiest_rank(plan.data_parallel) // plan.micro_batch)
    return rounds_of(count, plan.pipeline_parallel) if plan.pipeline_parallel > 1 else (1, count)
