"""Convert between a shape and transformers' config.json."""

from typing import Any

from pydantic import ValidationError

from lmkiln.errors import LmkilnError
from lmkiln.model.architectures import TAPS
from lmkiln.model.shape import RotaryScaling, Shape

FAMILIES: dict[str, tuple[str, str]] = {  # model_type, and class
    "gpt2": ("gpt2", "GPT2LMHeadModel"),
    "llama": ("llama", "LlamaForCausalLM"),
    "qwen2": ("qwen2", "Qwen2ForCausalLM"),
    "qwen3": ("qwen3", "Qwen3ForCausalLM"),
    "modern": ("nanochat", "NanoChatForCausalLM"),
    "lfm2": ("lfm2", "Lfm2ForCausalLM"),
}
LLAMA_LIKE = ("llama", "qwen2", "qwen3")
_LLAMA_KEYS = {
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "width": "hidden_size",
    "mlp_width": "intermediate_size",
    "context": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "rotary_base": "rope_theta",
}
KEYS: dict[str, dict[str, str]] = {  # Shape's fields, and their names there
    "gpt2": {
        "layers": "n_layer",
        "heads": "n_head",
        "width": "n_embd",
        "mlp_width": "n_inner",
        "context": "n_positions",
        "norm_eps": "layer_norm_epsilon",
    },
    **dict.fromkeys(LLAMA_LIKE, _LLAMA_KEYS),
    "modern": _LLAMA_KEYS | {"softcap": "final_logit_softcapping"},
    "lfm2": _LLAMA_KEYS | {"norm_eps": "norm_eps"},
}
# The values that lmkiln computes exactly. The first is what a missing key means.
SUPPORTED: dict[str, dict[str, tuple[Any, ...]]] = {
    "gpt2": {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
    "llama": {"hidden_act": ("silu", "swish"), "attention_bias": (False,), "mlp_bias": (False,)},
    "qwen2": {"hidden_act": ("silu",), "use_sliding_window": (False,)},
    "qwen3": {"hidden_act": ("silu",), "use_sliding_window": (False,), "attention_bias": (False,)},
    "modern": {"hidden_act": ("relu2",), "attention_bias": (False,)},
    "lfm2": {"conv_bias": (False,), "conv_L_cache": (TAPS,)},
}
ATTENDS = "full_attention"  # among LFM2's layer_types
_NONE_SUPPORTED = ("quantization_config", "auto_map", "sliding_window", "pruned_heads")


def config_of(shape: Shape, end_of_text: int) -> dict[str, Any]:
    values = shape.model_dump() | vars(shape.architecture)
    config = {
        "model_type": FAMILIES[shape.arch][0],
        "architectures": [FAMILIES[shape.arch][1]],
        "vocab_size": shape.vocab_size,
        **{theirs: values[ours] for ours, theirs in KEYS[shape.arch].items()},
        **{key: choices[0] for key, choices in SUPPORTED[shape.arch].items()},
        "tie_word_embeddings": shape.architecture.tied_head,
        "bos_token_id": end_of_text,
        "eos_token_id": end_of_text,
        "pad_token_id": None,
        "dtype": "float32",
    }
    if shape.head_dim or shape.arch == "qwen3":
        config["head_dim"] = shape.head_size
    if shape.rotary_scaling:
        config["rope_scaling"] = {"rope_type": "llama3", **shape.rotary_scaling.model_dump()}
    if shape.arch == "gpt2":  # mlx-lm needs n_ctx
        config |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        config["n_ctx"] = shape.context
    elif shape.arch == "modern":
        config["final_logit_softcapping"] = shape.architecture.softcap or None
    elif shape.arch == "lfm2":
        kinds = ("conv" if shape.is_convolution(n) else ATTENDS for n in range(shape.layers))
        config |= {"layer_types": list(kinds), "block_auto_adjust_ff_dim": False}
        # mlx-lm needs these too.
        config |= {"block_dim": shape.width, "block_multiple_of": 1, "block_ffn_dim_multiplier": 1}
    return config


def shape_of(config: dict[str, Any], name: str) -> Shape:
    """Convert transformers' config to a shape, refusing what lmkiln would have to approximate."""
    archs = {model_type: arch for arch, (model_type, _) in FAMILIES.items()}
    if (arch := archs.get(config.get("model_type", ""))) is None:
        raise LmkilnError(
            f"{name} has model_type {config.get('model_type')}. lmkiln loads {', '.join(archs)}."
        )
    config = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    config["rope_type"] = config.get("rope_type") or config.get("type", "default")
    if arch == "lfm2":
        config = _lfm2_spelt_out(config)
    elif arch in ("qwen2", "qwen3"):  # a window is stated even where it is not used
        config = ({"head_dim": 128} if arch == "qwen3" else {}) | config | {"sliding_window": None}
    fields = {ours: config.get(theirs) for ours, theirs in KEYS[arch].items()}
    needed = [KEYS[arch][key] for key in ("layers", "heads", "width", "context")] + ["vocab_size"]
    needed += [] if arch == "gpt2" else ["intermediate_size"]
    for key in needed:
        if type(config.get(key)) is not int or config[key] < 1:
            raise LmkilnError(f"{name} should have a positive whole {key} in its config.json.")

    head_size = config[KEYS[arch]["width"]] // config[KEYS[arch]["heads"]]
    unset: tuple[Any, ...] = (None, {})
    supported = SUPPORTED[arch] | dict.fromkeys(_NONE_SUPPORTED, unset)
    supported |= {"partial_rotary_factor": (1.0, None)}
    supported["rope_type"] = ("default", "llama3") if arch == "llama" else ("default",)
    if arch != "gpt2" and type(config.get("head_dim")) is int and config["head_dim"] != head_size:
        fields["head_dim"] = head_size = config["head_dim"]
    for key, choices in (supported | {"head_dim": (head_size, None)}).items():
        if config.get(key, choices[0]) not in choices:
            raise LmkilnError(
                f"{name} has {key} {config[key]}, and lmkiln computes only {choices[0]}."
            )

    defaults = {"kv_heads": fields["heads"], "mlp_width": 4 * config[KEYS[arch]["width"]]}
    if arch == "llama":
        defaults["norm_eps"] = 1e-6
    if arch == "modern":
        defaults["rotary_base"] = 10_000.0
    if config["rope_type"] == "llama3":
        defaults["rotary_scaling"] = _rotary_scaling(config, name)
    if "final_logit_softcapping" in config and arch == "modern":
        defaults["softcap"] = 0.0
    if arch == "lfm2":
        convolving = [n for n, kind in enumerate(config["layer_types"]) if kind != ATTENDS]
        defaults |= {"embedding_norm": False, "convolution_layers": convolving}
    given = {key: value for key, value in fields.items() if value is not None}
    tied = bool(config.get("tie_word_embeddings", arch == "gpt2"))
    return Shape(arch=arch, vocab_size=config["vocab_size"], tied_head=tied, **defaults | given)


def _rotary_scaling(config: dict[str, Any], name: str) -> RotaryScaling:
    try:
        return RotaryScaling(**{key: config[key] for key in RotaryScaling.model_fields})
    except (KeyError, ValidationError):
        keys = ", ".join(RotaryScaling.model_fields)
        raise LmkilnError(f"{name} has rope_type llama3, which needs numbers for {keys}.") from None


def _lfm2_spelt_out(config: dict[str, Any]) -> dict[str, Any]:
    """Replace LFM2's defaults, older names and derived values with what transformers uses."""
    config = {"norm_eps": 1e-5, "rope_theta": 1e6, "tie_word_embeddings": True} | config
    config["tie_word_embeddings"] = config.get("tie_embedding", config["tie_word_embeddings"])
    width = config.get("block_ff_dim", config.get("intermediate_size"))
    if type(width) is int and config.get("block_auto_adjust_ff_dim", True):
        width = 2 * width // 3
        if (factor := config.get("block_ffn_dim_multiplier", 1.0)) is not None:
            unit = config.get("block_multiple_of", 256)
            width = -(-int(factor * width) // unit) * unit
    if not config.get("layer_types") and type(layers := config.get("num_hidden_layers")) is int:
        attending = config.get("full_attn_idxs") or range(layers)
        config["layer_types"] = [ATTENDS if n in attending else "conv" for n in range(layers)]
    return config | {"intermediate_size": width}
