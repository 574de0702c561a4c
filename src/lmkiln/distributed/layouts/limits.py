"""Which layouts can hold a model, and how a pipeline divides its layers and micro-batches."""

from functools import cache
from itertools import accumulate, pairwise

from lmkiln.config import is_plugin
from lmkiln.model.architectures import NGRAMS
from lmkiln.model.shape import Shape

ROUND_PER_STAGE = 8  # micro-batches at most, which idles the stages for under a ninth of the time


def why_not_split(shape: Shape, optimizer: str, tensor: int = 1, pipeline: int = 1) -> str | None:
    """Say why the layers cannot be split that many ways and into that many stages, if so."""
    if tensor == pipeline == 1:
        return None
    if shape.is_custom:
        return f"{shape.arch} is a model of your own, whose layers lmkiln cannot divide"
    if not shape.is_built_in:
        return "the model runs on transformers' code, whose layers lmkiln cannot divide"
    if is_plugin(optimizer):
        return f"{optimizer} is an optimizer of your own, which expects the whole model"
    sizes = {
        "model.heads": shape.heads,
        "model.kv_heads": shape.kv_heads,
        "model.mlp_width": shape.mlp_width,
        "model.width": shape.width * (shape.attention_layers < shape.layers),
        "the padded vocabulary": shape.padded_vocab,
        "the table of n-grams": shape.bigram_rows or shape.ngram_rows or 0,
    }
    for name, size in sizes.items():
        if size % tensor:
            return f"{name} ({size:,}) does not divide by {tensor}"
    if pipeline > 1 and shape.tables.value_tables:
        return f"{shape.arch} has tables that every layer reads, which would cross the stages"
    if shape.layers < fewest_layers(shape, pipeline):
        return f"model.layers ({shape.layers}) is too few for {pipeline} stages"
    return None


def refusal(shape: Shape, optimizer: str, tensor: int, pipeline: int) -> str | None:
    """Return the error for a pinned layout that cannot hold the model, or None if it can."""
    for axis, count in (("tensor", tensor), ("pipeline", pipeline)):
        if why := why_not_split(shape, optimizer, **{axis: count}):
            return f"hardware.{axis}_parallel is {count}, but {why}. Set it to auto."
    return None


def gradient_rows(shape: Shape, optimizer: str, batch_tokens: int, is_divided: bool) -> int:
    """Return the rows of the n-gram table for which a gradient is kept.

    They are those that a step can use, unless the table is divided, a user's optimizer reads it,
    or steps vary in size.
    """
    rows = shape.ngram_rows or 0
    needs_all = is_divided or is_plugin(optimizer) or shape.ragged
    return rows if needs_all else min(rows, NGRAMS * batch_tokens)


def fewest_layers(shape: Shape, stages: int) -> int:
    """Return the layers that those stages need. The last may hold only the head, if that trains."""
    return stages if shape.lora_rank else stages - 1


def stage_layers(shape: Shape, stages: int) -> list[range]:
    """Assign layers to stages so that the costliest stage costs least. The last has the head."""
    costs = [block.flops for block in shape.blocks]
    if shape.lora_rank:  # see `fewest_layers`
        costs[-1] += shape.head.flops
    else:
        costs.append(shape.head.flops)
    ends = (min(end, shape.layers) for end in _balanced_ends(tuple(costs), stages))
    return [range(start, end) for start, end in pairwise([0, *ends])]


@cache
def _balanced_ends(costs: tuple[int, ...], stages: int) -> tuple[int, ...]:
    """Return where each stage ends. In a tie early stages get less: they keep more activations."""
    if stages == 1:
        return (len(costs),)
    before = [0, *accumulate(costs)]

    def loads(ends: tuple[int, ...]) -> list[int]:
        return sorted((before[b] - before[a] for a, b in pairwise((0, *ends))), reverse=True)

    starts = range(stages - 1, len(costs))  # of the last stage
    return min(((*_balanced_ends(costs[:n], stages - 1), len(costs)) for n in starts), key=loads)


def rounds_of(micro_batches: int, stages: int, per_stage: int = ROUND_PER_STAGE) -> tuple[int, int]:
    """Return a pipeline's number of rounds, and the micro-batches in each, including padding.

    torch keeps buffers for every micro-batch of a schedule, so one schedule cannot span hundreds.
    Between two rounds the pipeline drains, which idles each stage for (stages - 1) micro-batches.
    """
    rounds = -(-micro_batches // (per_stage * stages))
    return rounds, max(stages, -(-micro_batches // max(1, rounds)))
