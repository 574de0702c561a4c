"""Rewrite an LFM2 with an untied head as a wider one with a tied head, which mlx-lm requires.

The residual stream gets a second half, which the model's layers neither read nor write. There the
embedding holds the head, scaled too small to alter any norm. One more layer copies the normalised
first half into the second, scaled so large that the final norm sees nothing else. The logits are
the same within fp32's rounding, for about three times the blocks' arithmetic.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

FAINT, STRONG = 2.0**-12, 2.0**20
ROOT_2 = 2**0.5  # with half of it zero, the stream must be this much larger for the same norm

Weights = dict[str, Tensor]  # under transformers' names


def tied(config: dict[str, Any], weights: Weights) -> tuple[dict[str, Any], Weights]:
    """Convert transformers' config and weights of an untied LFM2."""
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    kv_heads = config["num_key_value_heads"]
    wide = {
        name: _widened(name, weight, kv_heads)
        for name, weight in weights.items()
        if name.startswith("model.layers.")
    }
    wide |= _copying_layer(f"model.layers.{layers}", width, config["intermediate_size"])
    for name in [name for name in wide if ".conv." in name and name.endswith("weight")]:
        wide.setdefault(name.replace("weight", "bias"), torch.zeros(len(wide[name])))
    table = ROOT_2 * weights["model.embed_tokens.weight"], FAINT * weights["lm_head.weight"]
    gain = weights["model.embedding_norm.weight"] / (FAINT * ROOT_2)
    wide["model.embed_tokens.weight"] = torch.cat(table, dim=1)
    wide["model.embedding_norm.weight"] = F.pad(gain, (width, 0))
    changes = {
        "hidden_size": 2 * width,
        "block_dim": 2 * width,
        "num_attention_heads": 2 * config["num_attention_heads"],
        "num_hidden_layers": layers + 1,
        "layer_types": [*config["layer_types"], "conv"],
        "conv_bias": True,
        "tie_word_embeddings": True,
    }
    return config | changes, wide


def _widened(name: str, weight: Tensor, kv_heads: int) -> Tensor:
    """Pad a block's weight with zeros. Each group of query heads gains as many idle ones."""
    match name.split(".")[-2]:
        case "q_layernorm" | "k_layernorm":
            return weight
        case "operator_norm" | "ffn_norm":
            return _doubled(weight / ROOT_2, 0)
        case "k_proj" | "v_proj" | "w1" | "w3":
            return _doubled(weight, 1)
        case "q_proj":
            return _doubled(_doubled(weight, 1), 0, kv_heads)
        case "in_proj":
            return _doubled(_doubled(weight, 1), 0, 3)
        case "conv":
            return _doubled(weight, 0)
        case "out_proj":
            return _doubled(_doubled(ROOT_2 * weight, 0), 1, kv_heads if "attn" in name else 1)
        case _:  # the MLP's w2
            return _doubled(ROOT_2 * weight, 0)


def _doubled(weight: Tensor, dim: int, parts: int = 1) -> Tensor:
    """Follow each of so many parts, along that dimension, with as many zeros."""
    split = weight.unflatten(dim, (parts, -1))
    return torch.cat((split, torch.zeros_like(split)), dim=dim + 1).flatten(dim, dim + 1)


def _copying_layer(prefix: str, width: int, mlp_width: int) -> Weights:
    """Return a convolution layer whose gates its biases hold open, and whose MLP does nothing."""
    wide = 2 * width
    weights = {
        "operator_norm.weight": torch.ones(wide),
        "conv.in_proj.weight": F.pad(torch.eye(wide), (0, 0, 2 * wide, 0)),
        "conv.in_proj.bias": F.pad(torch.ones(2 * wide), (0, wide)),
        "conv.conv.weight": torch.tensor([0.0, 0.0, 1.0]).expand(wide, 1, 3),
        "conv.out_proj.weight": torch.diag(torch.full((width,), STRONG), -width),
        "ffn_norm.weight": torch.zeros(wide),
        "feed_forward.w1.weight": torch.zeros(mlp_width, wide),
        "feed_forward.w3.weight": torch.zeros(mlp_width, wide),
        "feed_forward.w2.weight": torch.zeros(wide, mlp_width),
    }
    return {f"{prefix}.{name}": weight for name, weight in weights.items()}
