"""The ladder of model sizes, and the tokens, batch and rates that suit each.

The large end follows nanochat's published rules, and the small end is fitted to the grid in
docs/sizing.md. Nothing here is part of a recipe: it only proposes values for params.yaml.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmkiln.model.config import ModelConfig
from lmkiln.model.shape import Shape

HEAD_SIZE = 64  # and the width for each layer
NARROW = (16, 24, 32, 48, 64, 96)  # the widths of two layers, below that rule
MOST_LAYERS = 64
TOKENS_PER_PARAMETER = {
    0.25e6: 3.0,
    1e6: 4.5,
    110e6: 12.0,
}  # by parameters; it is level beyond either
SMALL_BATCH, SMALL_RUN = 2048, 3e6  # the batch that suits runs of up to that many tokens
LARGE_BATCH, LARGE_RUN, LARGE_EXPONENT = 2**19, 1.32e9, 0.383
LEAST_STEPS = 100  # a shorter run takes a smaller batch

Rule = Callable[[float], float]  # from parameters to the tokens at which that size is the best
Loss = Callable[[float, float], float]  # from parameters and FLOPs to the loss, or NaN if unknown


@dataclass(frozen=True, order=True)
class Size:
    width: int
    layers: int

    @property
    def keys(self) -> dict[str, Any]:
        """The keys of `model` that it sets. Those that follow from the width return to `auto`."""
        heads = -(-self.width // HEAD_SIZE)
        following = dict.fromkeys(("kv_heads", "mlp_width", "head_size"), "auto")
        return {"layers": self.layers, "width": self.width, "heads": heads, **following}

    def of(self, model: ModelConfig) -> ModelConfig:
        return model.model_copy(update=self.keys)


def ladder() -> list[Size]:
    deep = [Size(HEAD_SIZE * layers, layers) for layers in range(2, MOST_LAYERS + 1)]
    return [Size(width, 2) for width in NARROW] + deep


def matmul_parameters(shape: Shape) -> int:
    """Count the weights that cost arithmetic: the blocks' and the head's."""
    return shape.block_parameters + shape.vocab_size * shape.width


def usual_tokens(parameters: float) -> float:
    """Return the tokens at which a model of that many matmul parameters is the best size."""
    sizes, ratios = (np.log([*x]) for x in (TOKENS_PER_PARAMETER, TOKENS_PER_PARAMETER.values()))
    return parameters * math.exp(np.interp(math.log(parameters), sizes, ratios))


def batch_for(tokens: float, context: int, least: int = 1) -> int:
    """Return the tokens in a step: a power of two of sequences. A GPU needs `least` to be busy."""
    between = np.interp(
        math.log(tokens), np.log([SMALL_RUN, LARGE_RUN]), np.log([SMALL_BATCH, LARGE_BATCH])
    )
    batch = math.exp(between) * max(1, tokens / LARGE_RUN) ** LARGE_EXPONENT
    batch = min(max(batch, least), tokens / LEAST_STEPS)
    return context << max(0, round(math.log2(batch / context)))
