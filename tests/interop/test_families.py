"""Other people's models as transformers saves them, in lmkiln and out again."""

import json

import pytest
import torch

from lmkiln.cli.main import main
from lmkiln.data.config import TokenizerConfig
from lmkiln.data.task_items import Task
from lmkiln.data.tokenizer.fast_encoder import GroupEncoder
from lmkiln.data.tokenizer.tokenizers import CHAT_TOKENS
from lmkiln.evaluation.tasks import score_task
from lmkiln.inference.completion import Completion, Settings
from lmkiln.inference.decoding import Decoder
from lmkiln.inference.sampling import Sampling
from lmkiln.interop.export.tokenizer import tokenizer_json
from lmkiln.interop.loading import open_model, store_base
from lmkiln.model.cache import decoded_logits
from lmkiln.model.config import ModelConfig
from lmkiln.training.results import write_untrained

SCALING = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama": {},
    "llama3": {"rope_parameters": SCALING},
    "qwen2": {"sliding_window": 32, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>' if add_generation_prompt }}"
)
TEXT = "The people of the United States."


def publish(folder, pieces, family="llama"):
    """Save a random model whose tokenizer adds <s>, and ends a turn with a token of its own."""
    import tokenizers
    import transformers

    backend = tokenizers.Tokenizer.from_str(
        json.dumps(tokenizer_json(pieces.with_tokens(CHAT_TOKENS)))
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 2)]
    )
    names = {"bos_token": "<s>", "eos_token": "<|im_end|>", "pad_token": "<unk>"}
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=TEMPLATE, **names
    )
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 640}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 300}
    config = transformers.AutoConfig.for_model(
        family.replace("llama3", "llama"),
        **sizes | FAMILIES[family],
        eos_token_id=601,
        bos_token_id=2,
    )
    peer = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for weight in peer.parameters():
        weight.add_(torch.randn_like(weight), alpha=0.1)
    peer.save_pretrained(folder)
    theirs.save_pretrained(folder)
    return peer, theirs


@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_are_those_of_transformers_in_and_out(family, pieces, tmp_path):
    from transformers import AutoModelForCausalLM

    peer, _ = publish(tmp_path / "theirs", pieces, family)
    model, _ = open_model(str(tmp_path / "theirs"))
    wanted = peer(ids := torch.randint(600, (1, 300))).logits
    torch.testing.assert_close(model.logits(model(ids)), wanted, rtol=0, atol=1e-4)
    torch.testing.assert_close(
        decoded_logits(model, ids[0].tolist(), 50), wanted[0, -1], rtol=0, atol=1e-4
    )
    assert (
        main(["export", str(tmp_path / "theirs"), "--format", "hf", "--out", str(tmp_path / "out")])
        == 0
    )
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out")(ids).logits.equal(wanted)


def test_a_beginning_token_leads_every_text(pieces, tmp_path):
    peer, theirs = publish(tmp_path, pieces)
    model, tokenizer = open_model(str(tmp_path))
    ids = theirs(TEXT, return_tensors="pt").input_ids
    scores = score_task(model, tokenizer, "text", Task(texts=[TEXT]))
    assert scores["loss"] == pytest.approx(float(peer(ids, labels=ids).loss), abs=1e-5)
    completion = Completion(Decoder(model, tokenizer), TEXT, Settings(1, Sampling()))
    assert completion.generation.prompt == ids[0].tolist()
    assert GroupEncoder(tokenizer)([TEXT]).tolist() == [1, *ids[0].tolist()] and ids[0, 0] == 2


def test_its_special_tokens_template_and_length_outlast_fine_tuning(pieces, tmp_path):
    from transformers import AutoConfig, AutoTokenizer, GenerationConfig

    _, theirs = publish(tmp_path / "theirs", pieces)
    store_base(
        {"init": "theirs", "context": 32},
        TokenizerConfig(source="init"),
        tmp_path,
        tmp_path / "base",
    )
    out = tmp_path / "out"
    write_untrained(
        tmp_path / "base", ModelConfig(init="theirs", context=32), tmp_path / "model", tmp_path
    )
    assert (
        main(
            [
                "export",
                str(tmp_path / "model"),
                "--format",
                "hf",
                "--out",
                str(out),
            ]
        )
        == 0
    )
    again = AutoTokenizer.from_pretrained(out)
    assert (again.bos_token, again.eos_token, again.pad_token) == ("<s>", "<|im_end|>", "<unk>")
    assert again.chat_template == TEMPLATE and again(TEXT).input_ids == theirs(TEXT).input_ids
    assert set(again.all_special_tokens) >= {"<|im_start|>", *theirs.all_special_tokens}
    assert again.model_max_length == AutoConfig.from_pretrained(out).max_position_embeddings == 300
    generating = GenerationConfig.from_pretrained(out)
    assert (generating.eos_token_id, generating.pad_token_id, generating.max_length) == (
        [601, 1],
        0,
        300,
    )
