"""Exports that hold their own code, as transformers loads them."""

import subprocess
import sys

import pytest
import torch

from lmkiln.cli.main import main
from lmkiln.model.config import ModelConfig
from lmkiln.model.contract import disturb
from lmkiln.model.store import build_model
from lmkiln.plugins.plugin import Plugin
from tests.helpers import ejected_source, grown, random_model, stored

transformers = pytest.importorskip("transformers")
SEVERAL_FILES = {
    "lab/net.py": b"import lab.base\n\ndef Net(config):\n"
    b"    config.layers = config.custom['depth']\n    return lab.base.Model(config)\n",
    "lab/base.py": ejected_source("gpt2").encode(),
}


@pytest.fixture(autouse=True)
def modules(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("HF_MODULES_CACHE", folder := str(tmp_path / "modules"))
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", folder)
    yield
    for name in [x for x in sys.modules if x.startswith(("transformers_modules", "lab."))]:
        del sys.modules[name]


def own_model(vocab_size):
    plugin = Plugin(entry="lab/net.py:Net", files=SEVERAL_FILES, custom={"depth": 3})
    config = ModelConfig(arch=plugin.entry, width=32, context=32, tied_head=True)
    disturb(model := build_model(config.shape(vocab_size, plugins={plugin.entry: plugin})))
    return model


def exported(model, tokenizer, folder, *flags):
    command = ["export", str(stored(model, tokenizer, folder / "model")), "--format", "hf"]
    assert main([*command, "--out", str(folder / "out"), *flags]) == 0
    return folder / "out"


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)


@pytest.mark.parametrize("arch", ["speedrun", "speedrun2", "speedrun3", "own"])
@torch.no_grad()
def test_transformers_gives_the_same_logits_and_text(arch, tokenizer, tmp_path):
    size = tokenizer.vocab_size
    if arch == "own":
        model = own_model(size)
    else:  # as after chat tuning has added tokens
        model = random_model(arch, size - 2, layers=5, kv_heads=2, rotary_base=77)
        model = grown(model, size, [size - 2, size - 1], 0)
    theirs = load(out := exported(model, tokenizer, tmp_path, "--trust-code"))
    tokens = torch.randint(size, (2, 32))
    tokens[:, 9] = model.shape.end_of_text
    wanted = model.logits(model(tokens))
    torch.testing.assert_close(theirs(tokens).logits, wanted, atol=1e-4, rtol=0)
    loss = model.loss(tokens[:, :-1], tokens[:, 1:]) / 62
    assert theirs(tokens, labels=tokens).loss.item() == pytest.approx(loss.item(), abs=1e-4)

    splitter = transformers.AutoTokenizer.from_pretrained(out, trust_remote_code=True)
    prompts = ["We must", "The state of our Union is"]
    batch = splitter(prompts, padding=True, padding_side="left", return_tensors="pt")
    replies = theirs.generate(**batch, max_new_tokens=4, do_sample=False)[:, -4:]
    for prompt, reply in zip(prompts, replies, strict=True):
        ids = torch.tensor([splitter(prompt).input_ids + reply.tolist()])
        assert model.logits(model(ids))[0, -5:-1].argmax(-1).equal(reply)
    with pytest.raises(ValueError, match="the context is 32"):
        theirs(tokens.repeat(1, 2))
    assert "trust_remote_code=True" in (out / "README.md").read_text()


def test_half_precision_is_written_and_other_formats_are_refused(tokenizer, tmp_path, capsys):
    model = random_model("speedrun3", tokenizer.vocab_size)
    theirs = load(exported(model, tokenizer, tmp_path, "--quantize", "f16"))
    tokens = torch.randint(300, (1, 32))
    assert theirs.dtype == torch.float16
    assert (theirs(tokens).logits - model.logits(model(tokens))).abs().mean() < 0.02
    command = ["export", str(tmp_path / "model"), "--format", "gguf", "--out", str(tmp_path / "g")]
    assert main(command) == 2 and "It can be written as [hf]" in capsys.readouterr().err


@pytest.mark.slow
def test_a_saved_copy_loads_without_lmkiln_or_the_users_files(tokenizer, tmp_path, capsys):
    model = own_model(tokenizer.vocab_size)
    folder = stored(model, tokenizer, tmp_path / "theirs")
    assert main(["export", str(folder), "--format", "hf", "--out", str(tmp_path / "o")]) == 2
    assert "--trust-code" in capsys.readouterr().err
    load(exported(model, tokenizer, tmp_path, "--trust-code")).save_pretrained(tmp_path / "copy")
    code = """
import sys; sys.modules["lmkiln"] = None
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("copy", trust_remote_code=True)
print(model(torch.arange(9)[None]).logits.square().sum().item())
"""
    said = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)
    wanted = model.logits(model(torch.arange(9)[None])).square().sum().item()
    assert float(said) == pytest.approx(wanted, rel=1e-4)
