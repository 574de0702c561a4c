"""Models that store only adapters, and PEFT's folders, in and out."""

import json
import shutil

import pytest
import torch

import lmkiln
from lmkiln.cli.main import main
from lmkiln.data.tokenizer.chatml import with_chatml
from lmkiln.errors import LmkilnError
from lmkiln.hardware.plan import Plan
from lmkiln.interop.export.folders import write_hf
from lmkiln.interop.loading import model_files, open_model
from lmkiln.model.adapters import with_tokens
from lmkiln.model.store import mapped_weights, save_changes, starting_model
from lmkiln.training.config import TrainConfig
from lmkiln.training.step import Trainer
from tests.helpers import random_model, stored
from tests.training.test_resume import CPU

IDS = torch.arange(570, 600)[None]


def logits(model):
    with torch.no_grad():
        return model.logits(model(IDS))


def adapted(base, folder, rank, *, chatml=False):
    """Store random adapters on a base. Returns the model that has them unmerged."""
    model, tokenizer = open_model(str(base))
    own, shape, tables = with_chatml(tokenizer) if chatml else tokenizer, model.shape, {}
    model, weights = starting_model(
        shape.model_copy(update={"lora_rank": rank}), 0, base, tokenizer.hash
    )
    Trainer(model, TrainConfig().resolved(shape), Plan(), CPU, weights=weights)
    for weight in model.trained_weights().values():
        weight.data.normal_(std=0.1)
    if chatml:
        shape, tables = with_tokens(shape, mapped_weights(base), own.vocab_size, [600, 601], 0)
    folder.mkdir()
    save_changes(
        shape,
        {k: x.data for k, x in model.trained_weights().items()} | tables,
        base,
        own.hash,
        folder,
    )
    own.save(folder)
    return model


@pytest.mark.parametrize(
    ("arch", "chatml", "keys"),
    [
        ("llama", False, {"kv_heads": 2}),
        ("gpt2", True, {}),
        ("lfm2", True, {}),
        ("qwen3", True, {"tied_head": True}),
    ],
)
def test_adapters_of_two_stages_load_here_and_in_peft(arch, chatml, keys, tokenizer, tmp_path):
    from peft import AutoPeftModelForCausalLM

    base = stored(random_model(arch, 600, **keys), tokenizer, tmp_path / "base")
    out = tmp_path / "peft"
    adapted(base, tmp_path / "first", 2, chatml=chatml)
    wanted, last = logits(adapted(tmp_path / "first", tmp_path / "last", 3)), tmp_path / "last"
    torch.testing.assert_close(logits(open_model(str(last))[0]), wanted, atol=1e-4, rtol=0)
    assert (last / "model.safetensors").stat().st_size < (
        base / "model.safetensors"
    ).stat().st_size / 10

    assert main(["export", str(last), "--format", "peft", "--out", str(out)]) == 0
    again = lmkiln.load(out)
    torch.testing.assert_close(logits(again.module.cpu()), wanted, atol=1e-4, rtol=0)
    assert bool(again.tokenizer.special.chat_template) == chatml
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(out)  # its base is not on the hub, so it lies within
        peer = AutoPeftModelForCausalLM.from_pretrained(".")
    torch.testing.assert_close(peer(IDS).logits.detach(), wanted, atol=1e-4, rtol=0)


def test_a_base_that_is_gone_or_has_changed_is_named(tokenizer, tmp_path):
    base = stored(random_model("llama", 600), tokenizer, tmp_path / "base")
    wanted = logits(adapted(base, tmp_path / "tuned", 2))
    copy = shutil.copytree(tmp_path / "tuned", tmp_path / "elsewhere/copy")
    with pytest.raises(LmkilnError, match=r"is missing.*runs --get"):
        open_model(str(copy))
    shutil.copytree(base, copy / "base")
    torch.testing.assert_close(logits(open_model(str(copy))[0]), wanted, atol=1e-4, rtol=0)
    stored(random_model("llama", 600), tokenizer, base)
    with pytest.raises(LmkilnError, match="has changed"):
        open_model(str(tmp_path / "tuned"))
    assert main(["export", str(base), "--format", "peft", "--out", str(tmp_path / "out")]) == 2


@pytest.mark.parametrize(
    ("arch", "options"),
    [
        ("llama", {"target_modules": ["q_proj", "v_proj"], "lora_alpha": 5}),
        (
            "llama",
            {
                "target_modules": "all-linear",
                "use_rslora": True,
                "rank_pattern": {"k_proj": 2},
                "alpha_pattern": {"up_proj": 3},
            },
        ),
        (
            "gpt2",
            {
                "target_modules": ["c_attn", "c_proj"],
                "fan_in_fan_out": True,
                "modules_to_save": ["lm_head"],
            },
        ),
        ("qwen2", {"target_modules": ["embed_tokens", "lm_head", "q_proj"], "bias": "all"}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_folder_that_peft_saved_is_a_model(arch, options, tokenizer, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    write_hf(random_model(arch, 600), tokenizer, "", tmp_path / "base")
    peer = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    peer = get_peft_model(peer, LoraConfig(r=4, **options)).eval()
    for weight in filter(lambda weight: weight.requires_grad, peer.parameters()):
        weight.data.add_(torch.randn_like(weight), alpha=0.1)
    peer.save_pretrained(folder := tmp_path / "adapter")
    torch.testing.assert_close(
        logits(open_model(str(folder))[0]), peer(IDS).logits.detach(), atol=2e-4, rtol=0
    )
    assert {"adapter_model.safetensors", "base/model.safetensors"} < model_files(folder).keys()

    config = json.loads((folder / "adapter_config.json").read_text())
    for change, said in (
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"base_model_name_or_path": "/gone/x"}, "not on this machine"),
    ):
        (folder / "adapter_config.json").write_text(json.dumps(config | change))
        with pytest.raises(LmkilnError, match=said):
            open_model(str(folder))


def test_frozen_weights_are_held_once_in_the_plans_precision(tokenizer, tmp_path):
    base = stored(plain := random_model("lfm2", 600), tokenizer, tmp_path)
    shape = plain.shape.model_copy(update={"lora_rank": 2})
    model, weights = starting_model(shape, 0, base, tokenizer.hash)
    trainer = Trainer(
        model, TrainConfig().resolved(shape), Plan(precision="bf16"), CPU, weights=weights
    )
    halved = sum(x.numel() for x in model.parameters() if x.dtype == torch.bfloat16)
    assert halved >= shape.parameters and all(x.requires_grad for x in trainer.casts)
    assert all(".lora_" in name for name in trainer.state())
    found, wanted = trainer.backward(IDS, IDS, scored=30)[0], plain.loss(IDS, IDS).item() / 30
    assert found == pytest.approx(wanted, abs=0.03)
