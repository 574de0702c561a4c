"""The model's weights under transformers' names, as views that can be saved or loaded into."""

from torch import Tensor

from lmkiln.model.shape import Shape
from lmkiln.model.store import stored_weights
from lmkiln.model.transformer import Transformer

_ATTENTION = {
    "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "out": "self_attn.o_proj",
}
_ENDS = {"embedding": "model.embed_tokens", "final_norm": "model.norm", "head": "lm_head"}
# Several names split one of our matrices by rows. GPT-2's have no prefix, as in OpenAI's files.
NAMES: dict[str, dict[str, str]] = {
    "gpt2": {
        "embedding": "wte",
        "positions": "wpe",
        "final_norm": "ln_f",
        "head": "lm_head",
        "blocks": "h",
        "attention_norm": "ln_1",
        "qkv": "attn.c_attn",
        "out": "attn.c_proj",
        "mlp_norm": "ln_2",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
    },
    "llama": {
        **_ENDS,
        **_ATTENTION,
        "blocks": "model.layers",
        "attention_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm",
        "up": "mlp.gate_proj mlp.up_proj",
        "down": "mlp.down_proj",
    },
    "modern": {**_ENDS, **_ATTENTION, "blocks": "model.layers", "up": "mlp.fc1", "down": "mlp.fc2"},
    "lfm2": {
        **_ENDS,
        **_ATTENTION,
        "final_norm": "model.embedding_norm",
        "blocks": "model.layers",
        "attention_norm": "operator_norm",
        "query_norm": "self_attn.q_layernorm",
        "key_norm": "self_attn.k_layernorm",
        "out": "self_attn.out_proj",
        "conv_in": "conv.in_proj",
        "taps": "conv.conv",
        "conv_out": "conv.out_proj",
        "mlp_norm": "ffn_norm",
        "up": "feed_forward.w1 feed_forward.w3",
        "down": "feed_forward.w2",
    },
}
NAMES["qwen2"] = NAMES["llama"]
NAMES["qwen3"] = NAMES["llama"] | {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}


def renamed(model: Transformer, names: dict[str, str]) -> dict[str, Tensor]:
    views: dict[str, Tensor] = {}
    for name, weight in stored_weights(model).items():
        if name.endswith(".taps"):
            weight = weight.T  # [channels, taps]
        if name == "embedding" and model.shape.arch == "lfm2":  # LFM2 lacks this norm: fold it in
            weight = model.embedding_norm(weight)
        views |= pieces_of(model.shape, names, name, weight)
    return views


def pieces_of(shape: Shape, names: dict[str, str], name: str, weight: Tensor) -> dict[str, Tensor]:
    """Split the rows of one of our weights as those names do."""
    full = name if name.endswith((".weight", ".bias")) else f"{name}.weight"
    *place, module, kind = full.split(".")
    prefix, parts = f"{names['blocks']}.{place[1]}." if place else "", names[module].split()
    pieces = (
        weight.split_with_sizes(shape.qkv_rows) if len(parts) == 3 else weight.chunk(len(parts))
    )
    return {f"{prefix}{part}.{kind}": piece for part, piece in zip(parts, pieces, strict=True)}


def hf_weights(model: Transformer) -> dict[str, Tensor]:
    views = renamed(model, NAMES[model.shape.arch])
    views |= {name: w[:, None] for name, w in views.items() if name.endswith("conv.conv.weight")}
    # GPT-2's projections are stored as [inputs, outputs].
    return {name: w.t() if name.startswith("h.") else w for name, w in views.items()}
