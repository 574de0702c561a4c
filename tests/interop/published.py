"""Tiny random models, as transformers saves them."""

import json

import torch

from lmkiln.data.tokenizer.tokenizers import CHAT_TOKENS
from lmkiln.interop.export.tokenizer import tokenizer_json

SCALING = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
SLIDING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
# The model_type and settings of each. The windows are shorter than the tests' texts.
BUILT_IN = {
    "llama": ("llama", {}),
    "llama3": ("llama", {"rope_parameters": SCALING}),
    "mistral": ("mistral", {"sliding_window": 8}),
    "qwen2": ("qwen2", {"sliding_window": 32, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32}),
}
OTHERS = {
    "gemma2": ("gemma2", {"head_dim": 16, "final_logit_softcapping": 2.0, **SLIDING}),
    "gemma3": ("gemma3_text", {"head_dim": 16, **SLIDING}),
    "phi": ("phi", {}),  # its head has a bias
    "phi3": ("phi3", {}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "granite": ("granite", {"logits_scaling": 4.0, "residual_multiplier": 0.5}),
    "olmo2": ("olmo2", {}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "mamba": ("mamba", {}),
    "yarn": ("llama", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}}),
    "gpt2 with relu": ("gpt2", {"activation_function": "relu"}),
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>' if add_generation_prompt }}"
)


def publish(folder, pieces, family="llama", *, chats=True, **settings):
    """Save a model whose tokenizer adds <s>. One that chats ends a turn with a token of its own."""
    import tokenizers
    import transformers

    pieces = pieces.with_tokens(CHAT_TOKENS) if chats else pieces
    backend = tokenizers.Tokenizer.from_str(json.dumps(tokenizer_json(pieces)))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 2)]
    )
    names = {"bos_token": "<s>", "eos_token": "<|endoftext|>", "pad_token": "<unk>"}
    names |= {"eos_token": "<|im_end|>", "chat_template": TEMPLATE} if chats else {}
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names)
    kind, own = (BUILT_IN | OTHERS)[family]
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 300}
    sizes |= {"vocab_size": 640 if chats else 600, "eos_token_id": theirs.eos_token_id}
    sizes |= {"bos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **sizes | own | settings)
    peer = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False).eval()
    for weight in peer.parameters():
        weight.add_(torch.randn_like(weight), alpha=0.1)
    peer.save_pretrained(folder)
    theirs.save_pretrained(folder)
    return peer, theirs


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
