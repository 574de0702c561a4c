"""Which layouts can hold a model, and which layers each stage of a pipeline gets."""

from functools import cache
from itertools import accumulate, pairwise

from lmkiln.config import is_plugin
from lmkiln.model.shape import Shape


def why_not_tensor(shape: Shape, optimizer: str, count: int) -> str | None:
    """Say why each layer cannot be split between that many ranks, if it cannot."""
    if count == 1:
        return None
    if own := _users_code(shape, optimizer):
        return own
    sizes = {
        "model.heads": shape.heads,
        "model.kv_heads": shape.kv_heads,
        "model.mlp_width": shape.mlp_width,
        "model.width": shape.width * (shape.attention_layers < shape.layers),
        "the padded vocabulary": shape.padded_vocab,
        "the table of bigrams": shape.bigram_rows,
    }
    uneven = (f"{name} ({size:,})" for name, size in sizes.items() if size % count)
    return next((f"{what} does not divide by {count}" for what in uneven), None)


def why_not_pipeline(shape: Shape, optimizer: str, stages: int) -> str | None:
    """Say why the layers cannot be dealt to that many stages, if they cannot."""
    if stages == 1:
        return None
    if own := _users_code(shape, optimizer):
        return own
    if shape.architecture.skips:
        return f"{shape.arch} has skips between its layers, which would cross the stages"
    if shape.layers < fewest_layers(shape, stages):
        return f"model.layers ({shape.layers}) is too few for {stages} stages"
    return None


def refusal(shape: Shape, optimizer: str, tensor: int, pipeline: int) -> str | None:
    """Return the error for a layout that is asked for and cannot hold the model, if it cannot."""
    reasons = {
        f"hardware.tensor_parallel is {tensor}": why_not_tensor(shape, optimizer, tensor),
        f"hardware.pipeline_parallel is {pipeline}": why_not_pipeline(shape, optimizer, pipeline),
    }
    return next((f"{pin}, but {why}. Set it to auto." for pin, why in reasons.items() if why), None)


def _users_code(shape: Shape, optimizer: str) -> str | None:
    if shape.is_custom:
        return f"{shape.arch} is a model of your own, whose layers lmkiln cannot divide"
    if is_plugin(optimizer):
        return f"{optimizer} is an optimizer of your own, which expects the whole model"
    return None


def fewest_layers(shape: Shape, stages: int) -> int:
    """Return the layers that it takes. The last stage may be the head alone, if that is trained."""
    return stages if shape.lora_rank else stages - 1


def layer_flops(shape: Shape, layer: int) -> int:
    """Return a layer's part of `shape.flops_per_token`."""
    weights = sum(rows * columns for rows, columns in shape.matrices_of(layer).values())
    attention = (
        0 if shape.is_convolution(layer) else shape.attention_flops // shape.attention_layers
    )
    return _flops_per_weight(shape) * weights + attention


def head_flops(shape: Shape) -> int:
    return _flops_per_weight(shape) * shape.vocab_size * shape.width


def _flops_per_weight(shape: Shape) -> int:
    return 4 if shape.lora_rank else 6


def stage_layers(shape: Shape, stages: int) -> list[range]:
    """Deal the layers out so that the costliest stage costs least, with the head in the last."""
    costs = [layer_flops(shape, layer) for layer in range(shape.layers)]
    if shape.lora_rank:  # see `fewest_layers`
        costs[-1] += head_flops(shape)
    else:
        costs.append(head_flops(shape))
    ends = (min(end, shape.layers) for end in _balanced_ends(tuple(costs), stages))
    return [range(start, end) for start, end in pairwise([0, *ends])]


@cache
def _balanced_ends(costs: tuple[int, ...], stages: int) -> tuple[int, ...]:
    """Return where each stage ends. In a tie the early ones get less, for their activations."""
    if stages == 1:
        return (len(costs),)
    before = [0, *accumulate(costs)]

    def loads(ends: tuple[int, ...]) -> list[int]:
        return sorted((before[b] - before[a] for a, b in pairwise((0, *ends))), reverse=True)

    starts = range(stages - 1, len(costs))  # of the last stage
    return min(((*_balanced_ends(costs[:n], stages - 1), len(costs)) for n in starts), key=loads)
