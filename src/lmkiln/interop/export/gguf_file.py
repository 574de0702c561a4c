"""One GGUF file for llama.cpp, and a Modelfile for Ollama."""

from pathlib import Path

import gguf
import torch
from torch import Tensor

from lmkiln.console import warn
from lmkiln.data.tokenizer.chatml import with_source
from lmkiln.data.tokenizer.template import ChatTemplate, Message
from lmkiln.data.tokenizer.tokenizers import TURN_END, JsonTokenizer, Tokenizer
from lmkiln.files import write_text
from lmkiln.interop.export.config import Quantization
from lmkiln.interop.export.differences import Comparison, Runtime
from lmkiln.interop.export.gguf_tokenizer import add_tokenizer
from lmkiln.interop.export.llama_cpp import LlamaCpp
from lmkiln.interop.export.modelfile import modelfile
from lmkiln.interop.export.quantizing import quantized, tensor_kind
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
    context = min(context, shape.window or context)  # llama.cpp's Llama has no sliding window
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
    add_tokenizer(writer, tokenizer, shape.vocab_size)
    written = LlamaCpp({key: x.value for key, x in writer.kv_data[0].items()})
    as_written = with_source(tokenizer, written.template) if written.template else tokenizer
    write_text(folder / "Modelfile", modelfile(as_written, context, written.added))
    _check(tokenizer, written, ChatTemplate(as_written))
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


def _check(tokenizer: Tokenizer, written: LlamaCpp, template: ChatTemplate) -> None:
    def prompt(talk: list[Message]) -> list[int]:
        return written.encode_chat(template.render(talk, reply=True))

    comparison, ends, stops = Comparison(tokenizer), written.ends, ChatTemplate(tokenizer).stop_ids
    if not written.template and not isinstance(tokenizer, JsonTokenizer):
        ends = ends - ({tokenizer.special_ids.get(TURN_END)} - stops)  # reserved, and never seen
    runtime = Runtime("llama.cpp", written.encode, written.decode, prompt)
    for said in (comparison.of_tokens(runtime), comparison.of_ends(runtime.name, ends)):
        if said:
            warn(said)
    if shown := [n for n in sorted(stops & ends) if written.decode([n])]:
        warn(f"llama-server stops at {comparison.listed(shown)}, but leaves that in its reply.")


def _interleaved(weight: Tensor, head_size: int) -> Tensor:
    """Reorder rows for llama.cpp's rotary, which pairs neighbouring channels and not halves."""
    return weight.view(-1, 2, head_size // 2, weight.size(1)).transpose(1, 2).flatten(0, 2)
