"""Convert between a shape and transformers' config."""

import json
import re
from typing import Any

from lmkiln.model.architectures import TAPS, TRANSFORMERS
from lmkiln.model.shape import Pretrained, RotaryScaling, Shape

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
# The values that the built-in model computes exactly. An export writes the first.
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
# Keys that change no logit, and those that `_built_in` reads apart from KEYS.
_ACCOUNTED = re.compile(
    r".*(_token_id|_pdrop|_dropout|label.*|_version)|(summary|block|output)_.*|_name_or_path|dtype"
    r"|architectures|initializer_range|use_cache|return_dict|problem_type|pretraining_tp|vocab_size"
    r"|reorder_and_upcast_attn|max_window_layers|full_attn_idxs|layer_types|sliding_window|head_dim"
    r"|tie_word_embeddings|rope_parameters"
)
UNSTATED_CONTEXT = 2048  # of a model with no limit of its own, such as Mamba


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
    if shape.window:
        mistral = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
        config |= mistral | {"sliding_window": shape.window}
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


def shape_of(config: Any) -> Shape:
    """Return the built-in shape that computes exactly that config, or else transformers' own."""
    return _built_in(config) or _pretrained(config)


def _built_in(config: Any) -> Shape | None:
    archs = {model_type: arch for arch, (model_type, _) in FAMILIES.items()} | {"mistral": "llama"}
    if (arch := archs.get(config.model_type)) is None:
        return None
    values, usual = config.to_dict(), type(config)().to_dict() | {"is_causal": True}
    rope = dict(values.get("rope_parameters") or {})
    values["rope_theta"] = rope.get("rope_theta")
    allowed = {key: (x,) for key, x in usual.items() if not _ACCOUNTED.fullmatch(key)}
    allowed |= {key: x for key, x in SUPPORTED[arch].items() if key in usual}
    if (
        any(
            values.get(k, x[0]) not in x for k, x in allowed.items() if k not in KEYS[arch].values()
        )
        or rope.get("partial_rotary_factor") not in (None, 1)
        or rope.get("rope_type", "default") not in ("default", "llama3")[: 1 + (arch == "llama")]
    ):
        return None

    fields = {ours: values.get(theirs) for ours, theirs in KEYS[arch].items()}
    fields = {"kv_heads": fields["heads"], "mlp_width": 4 * fields["width"]} | {
        key: x for key, x in fields.items() if x is not None
    }
    if arch != "gpt2" and values.get("head_dim") not in (None, fields["width"] // fields["heads"]):
        fields["head_dim"] = values["head_dim"]
    if rope.get("rope_type") == "llama3":
        fields["rotary_scaling"] = {key: rope[key] for key in RotaryScaling.model_fields}
    if config.model_type == "mistral" and 0 < (config.sliding_window or 0) < fields["context"]:
        fields["window"] = config.sliding_window
    if arch == "modern":
        fields.setdefault("softcap", 0.0)
    if arch == "lfm2":
        convolving = [n for n, kind in enumerate(config.layer_types) if kind != ATTENDS]
        fields |= {"embedding_norm": False, "convolution_layers": convolving}
        fields["mlp_width"] = _lfm2_mlp_width(config)
    tied = bool(config.tie_word_embeddings)
    return Shape(arch=arch, vocab_size=config.vocab_size, tied_head=tied, **fields)


def _lfm2_mlp_width(config: Any) -> int:
    import torch
    from transformers.models.lfm2.modeling_lfm2 import Lfm2MLP

    with torch.device("meta"):
        return int(Lfm2MLP(config).w1.out_features)


def _pretrained(config: Any) -> Shape:
    """Its sizes serve only to describe it, and to estimate its memory."""
    text = config.get_text_config()

    def size(*keys: str, otherwise: int) -> int:
        values = (getattr(text, key, None) for key in keys)
        return next((x for x in values if type(x) is int and x > 0), otherwise)

    width, heads = size("hidden_size", otherwise=1), size("num_attention_heads", otherwise=1)
    context = size("max_position_embeddings", "max_seq_len", otherwise=UNSTATED_CONTEXT)
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past it, a token's logits depend on later ones
        context = rope.get("original_max_position_embeddings", context)
    kept = {
        key: x for key, x in config.to_dict().items() if key not in ("_name_or_path", "auto_map")
    }
    return Shape(
        arch=TRANSFORMERS,
        layers=size("num_hidden_layers", otherwise=1),
        heads=heads,
        kv_heads=size("num_key_value_heads", otherwise=heads),
        width=width,
        mlp_width=size("intermediate_size", "ffn_dim", otherwise=4 * width),
        context=context,
        vocab_size=text.vocab_size,
        tied_head=bool(getattr(config, "tie_word_embeddings", False)),
        pretrained=Pretrained(config=json.dumps(kept, sort_keys=True)),
    )
