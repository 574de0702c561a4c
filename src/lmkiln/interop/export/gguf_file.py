"""One GGUF file for llama.cpp, and a Modelfile for Ollama."""

from pathlib import Path
from unicodedata import category

import gguf
import torch
from torch import Tensor

from lmkiln.console import warn
from lmkiln.data.tokenizer.template import token_names
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.files import write_text
from lmkiln.interop.export.config import Quantization
from lmkiln.interop.export.modelfile import adds_begin, modelfile
from lmkiln.interop.export.quantizing import quantized, tensor_kind
from lmkiln.interop.export.tokenizer import (
    BYTES,
    UNMERGED,
    gguf_splitter,
    scored_pieces,
    tokenizer_json,
)
from lmkiln.interop.hf_weights import renamed
from lmkiln.model.architectures import TAPS
from lmkiln.model.transformer import Transformer

_COMMON = {
    "embedding": "token_embd",
    "final_norm": "output_norm",
    "head": "output",
    "blocks": "blk",
    "attention_norm": "attn_norm",
    "out": "attn_output",
    "mlp_norm": "ffn_norm",
    "down": "ffn_down",
}
NAMES = {
    "gpt2": _COMMON | {"positions": "position_embd", "qkv": "attn_qkv", "up": "ffn_up"},
    "llama": _COMMON | {"qkv": "attn_q attn_k attn_v", "up": "ffn_gate ffn_up"},
}
NAMES["qwen2"] = NAMES["llama"]
NAMES["qwen3"] = NAMES["llama"] | {"query_norm": "attn_q_norm", "key_norm": "attn_k_norm"}
NAMES["lfm2"] = NAMES["qwen3"] | {
    "final_norm": "token_embd_norm",
    "conv_in": "shortconv.in_proj",
    "taps": "shortconv.conv",
    "conv_out": "shortconv.out_proj",
}
FILE_TYPES = {"none": "ALL_F32", "f16": "MOSTLY_F16", "q8_0": "MOSTLY_Q8_0", "q4_0": "MOSTLY_Q4_0"}


def write_gguf(
    model: Transformer,
    tokenizer: Tokenizer,
    history: str,
    folder: Path,
    quantization: Quantization = "none",
) -> None:
    shape, architecture = model.shape, model.architecture
    context = shape.full_context(tokenizer.special.max_length)
    write_text(folder / "Modelfile", modelfile(tokenizer, context))
    writer = gguf.GGUFWriter(folder / "model.gguf", shape.arch)
    writer.add_name(f"lmkiln {shape.arch}")
    writer.add_description(history)
    writer.add_file_type(gguf.LlamaFileType[FILE_TYPES[quantization]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(shape.layers)
    writer.add_context_length(context)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.mlp_width)
    writer.add_head_count(shape.heads)
    if shape.arch == "lfm2":  # a layer with no heads of keys is a convolution
        layers = range(shape.layers)
        writer.add_head_count_kv([0 if shape.is_convolution(n) else shape.kv_heads for n in layers])
        writer.add_shortconv_l_cache(TAPS)
    else:
        writer.add_head_count_kv(shape.kv_heads)
    if shape.arch == "gpt2":
        writer.add_layer_norm_eps(architecture.norm_eps)
    else:
        writer.add_layer_norm_rms_eps(architecture.norm_eps)
        writer.add_rope_freq_base(architecture.rotary_base)
        writer.add_rope_dimension_count(shape.head_size)
        if shape.head_dim:
            writer.add_key_length(shape.head_dim)
            writer.add_value_length(shape.head_dim)
    _add_tokenizer(writer, tokenizer, shape.vocab_size)
    if shape.arch == "lfm2" and _has_marked_words(tokenizer):
        warn(
            "Ollama cuts an lfm2 model's prompts at every combining mark, whatever the file says, "
            "and this tokenizer does not. llama.cpp is exact, as is Ollama with model.arch=llama."
        )
    for name, weight in gguf_weights(model).items():
        kind = tensor_kind(name, weight, quantization)
        writer.add_tensor(name, quantized(name, weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_weights(model: Transformer) -> dict[str, Tensor]:
    shape, weights = model.shape, renamed(model, NAMES[model.shape.arch])
    for name, weight in weights.items():
        if shape.arch == "llama" and name.endswith(("attn_q.weight", "attn_k.weight")):
            weights[name] = _interleaved(weight, shape.head_size)
    if shape.rotary_scaling:
        weights["rope_freqs.weight"] = torch.tensor(shape.rotary_slowdown)
    return weights


def _has_marked_words(tokenizer: Tokenizer) -> bool:
    """Return whether over 1% of the tokens have a combining mark after a letter, as in Hindi."""
    texts = (tokenizer.decode([n]) for n in range(tokenizer.vocab_size))
    kinds = ("".join(category(character)[0] for character in text) for text in texts)
    return sum("LM" in kind for kind in kinds) > tokenizer.vocab_size / 100


def _interleaved(weight: Tensor, head_size: int) -> Tensor:
    """Reorder rows for llama.cpp's rotary, which pairs neighbouring channels and not halves."""
    return weight.view(-1, 2, head_size // 2, weight.size(1)).transpose(1, 2).flatten(0, 2)


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, vocab_size: int) -> None:
    definition, kinds = tokenizer_json(tokenizer), gguf.TokenType
    known = {n: (text, kinds.NORMAL) for text, n in definition["model"]["vocab"].items()}
    for token in definition["added_tokens"]:
        kind = kinds.CONTROL if token["special"] else kinds.USER_DEFINED
        known[token["id"]] = (token["content"], kind)
    if pieces := scored_pieces(definition):
        own = dict.fromkeys(BYTES, kinds.BYTE)
        own[definition["model"].get("unk_token")] = kinds.UNKNOWN
        known = {n: (text, own.get(text, kind)) for n, (text, kind) in known.items()}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(pieces.scores + [UNMERGED] * (vocab_size - len(pieces.scores)))
        writer.add_add_space_prefix(pieces.leading_space)
    else:
        merges = [x if isinstance(x, str) else " ".join(x) for x in definition["model"]["merges"]]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(gguf_splitter(definition))
        # llama.cpp refuses a file without merges. This one names no token, so it never applies.
        writer.add_token_merges(merges or ["<> <>"])
    tokens = [known.get(n, (f"[unused {n}]", kinds.UNUSED)) for n in range(vocab_size)]
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    ids = {role: tokenizer.special_ids[name] for role, name in token_names(tokenizer).items()}
    writer.add_bos_token_id(ids["bos_token"])
    writer.add_eos_token_id(ids["eos_token"])
    writer.add_pad_token_id(ids["pad_token"])
    writer.add_add_bos_token(adds_begin(tokenizer))
    if tokenizer.special.chat_template:
        writer.add_chat_template(tokenizer.special.chat_template)
