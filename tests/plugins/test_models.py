"""A user's own model: the ejected ones, the contract, the hooks and the stored folder."""

import json
import pickle
import textwrap

import pytest
import torch

from benchmarks.launches import numbered_tokenizer
from lmkiln.distributed.ranks import Rank
from lmkiln.errors import LmkilnError
from lmkiln.evaluation.likelihood import likelihoods
from lmkiln.hardware.plan import HardwareConfig, Plan
from lmkiln.inference.decoding import Decoder
from lmkiln.model.config import ModelConfig, model_keys
from lmkiln.model.contract import check_contract, disturb, is_random
from lmkiln.model.store import build_model, load_model, save_model
from lmkiln.pipeline.eject import eject_model
from lmkiln.plugins.plugin import Plugin, explaining_errors
from lmkiln.recipe.params_file import load_params
from lmkiln.training.config import TrainConfig
from lmkiln.training.step import Trainer
from lmkiln.tuning.tune import tune
from lmkiln.tuning.workload import workload_of
from tests.helpers import ARCHS, Workspace, ejected_source, plain_log_probabilities
from tests.inference.test_decoding import check_under_load
from tests.training.curves import CPU, VOCAB, token_ids

ENTRY = "model.py:Model"
# Each token sees the mean of those so far. It has a cache, and a weight that nothing uses.
AVERAGE = """
import torch
from torch import nn

class Model(nn.Module):
    flops_per_token = 1234

    def __init__(self, config):
        super().__init__()
        self.table = nn.Embedding(config.vocab_size, config.width)
        self.layers = nn.ModuleList([nn.Sequential(nn.Linear(config.width, config.width))])
        self.head = nn.Linear(config.width, config.vocab_size)
        self.spare = nn.Parameter(torch.ones(3))
        nn.init.zeros_(self.head.weight)

    def cached_forward(self, tokens, cache):
        total, seen = cache or (0, 0)
        x = total + self.table(tokens).cumsum(1)
        counts = seen + torch.arange(1, tokens.size(1) + 1)[:, None]
        return self.head(self.layers[0](x / counts)), (x[:, -1:], seen + tokens.size(1))

    def forward(self, tokens):
        logits = self.cached_forward(tokens, None)[0]
        return logits
"""


def plugins(source):
    return {ENTRY: Plugin(entry=ENTRY, files={"model.py": textwrap.dedent(source).encode()})}


def own_model(source, seed=0, **keys):
    config = ModelConfig(**{"width": 32, "context": 32} | keys | {"arch": ENTRY})
    return build_model(config.shape(VOCAB, plugins=plugins(source)), seed)


def losses(model, settings):
    trainer, found = Trainer(model, settings, Plan(micro_batch=4), Rank(CPU)), []
    for step, ids in enumerate(torch.from_numpy(token_ids(30 * 8 * 33)).view(30, 8, 33)):
        model.set_step(step + 1, 30)
        loss, norm = trainer.backward(ids[:, :-1], ids[:, 1:])
        trainer.update(norm, settings.lr_factor(step))
        found.append(loss)
    return found


@pytest.mark.parametrize("layers", ["*blocks", "nn.Sequential(*blocks)"])
def test_the_ends_of_a_sequential_model_are_not_its_blocks(layers):
    model = own_model(f"""
        from torch import nn

        def Model(config):
            blocks = [nn.Sequential(nn.Linear(32, 32), nn.ReLU()) for _ in range(3)]
            ends = nn.RMSNorm(32), nn.Linear(32, config.vocab_size)
            return nn.Sequential(nn.Embedding(config.vocab_size, 32), {layers}, *ends)
    """)
    kinds = [role.kind for role in model.roles().values() if role.kind != "scalar"]
    assert kinds == ["embedding", "matrix", "matrix", "matrix", "head"] and len(model.blocks) == 3


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "optimizer"), [*((x, "muon") for x in ARCHS), ("gpt2", "adamw")])
def test_an_ejected_model_gives_the_built_in_curve(arch, optimizer):
    keys = {"kv_heads": 2, "head_size": 6} if arch == "llama" else {}
    config = ModelConfig(
        arch=arch, layers=5, heads=4, width=32, context=32, copy_start=True, **keys
    )
    settings = TrainConfig(tokens=30 * 256, batch_tokens=256, optimizer=optimizer).resolved(config)
    built_in = build_model(config.shape(VOCAB), seed=7)
    ejected = own_model(source := ejected_source(arch), 7, **model_keys(built_in.shape))
    if arch.startswith("speedrun"):  # see tests/training/curves.py
        for ours, theirs in zip(built_in.blocks, ejected.module.blocks, strict=True):
            theirs.mlp.down.weight.data.copy_(ours.down.weight.data.normal_(std=0.02))
    assert losses(ejected, settings) == pytest.approx(losses(built_in, settings), abs=1e-3)
    assert len(source.splitlines()) < 200 and "import lmkiln" not in source
    check_contract(ejected)


@pytest.mark.parametrize("arch", ["lfm2", "gpt2"])
def test_ejecting_keeps_what_auto_meant_and_overwrites_nothing(arch, tmp_path):
    keys = (f"model.arch={arch}", "train.optimizer=adamw", "export.formats=[]")
    before = load_params(root := Workspace.create(tmp_path / "w", *keys).root)
    (root / "taken.py").write_text("mine")
    with pytest.raises(LmkilnError, match="exists"):
        eject_model(root, "taken.py")
    eject_model(root, "model.py")
    after = load_params(root)
    assert model_keys(after.model.shape(9)) == model_keys(before.model.shape(9)) | {"arch": ENTRY}
    assert after.train.resolved(after.model) == before.train.resolved(before.model)
    assert (root / "taken.py").read_text() == "mine"


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (".cumsum(1)", ".flip(1).cumsum(1).flip(1)", "sees future tokens:"),
        ("x / counts", "x - self.training * x.mean(1, True)", "future tokens in training mode"),
        ("x / counts", "x - x.mean(0)", "mixes the sequences"),
        ("x / counts", "x / tokens.size(1)", "once the rest is cut off"),
        ("seen + tokens.size(1))", "seen)", "cached_forward does not give"),
        ("return logits", "return [logits]", r"returned a list, and not \[2, 32, 300\]"),
        ("return logits", "return logits, logits", "should be an auxiliary loss"),
        ("return logits", "return logits[:, -1]", r"returned \[2, 300\]"),
        ("return logits", "return logits / 0", "not finite"),
        ("return logits", "return logits.detach()", "no gradient"),
        ("return logits", "return logit", "model.py, line 24: NameError"),
        ("config.width)\n", "config.widht)\n", "model.py, line 10: AttributeError"),
        ("import torch\n", "import torhc\n", "model.py, line 2: ModuleNotFoundError"),
        ("class Model", "class Modle", "no function or class Model. Did you mean Modle"),
        ("torch.ones(3)", "torch.ones(3).half()", "spare as torch.float16"),
        ("flops_per_token = 1234", "weight_roles = {'spar': 'scalar'}", "Did you mean spare"),
        ("flops_per_token = 1234", "weight_roles = {'spare': 'matrix'}", "has 1 dimensions"),
        ("flops_per_token = 1234", "weight_roles = {'spare': 'gain'}", "should be 'matrix'"),
        ("flops_per_token = 1234", "hidden_states = 1", "needs head_weight"),
        (
            "flops_per_token = 1234",
            "head_weight = property(lambda m: m.head.weight); hidden_states = lambda m, t: m.table(t)",  # noqa: E501
            "do not give the logits",
        ),
    ],
)
def test_a_broken_contract_is_named(old, new, said):
    assert old in AVERAGE
    with pytest.raises(LmkilnError, match=said), explaining_errors():
        check_contract(own_model(AVERAGE.replace(old, new)))


@pytest.mark.parametrize("source", [AVERAGE, ejected_source("speedrun")], ids=["cache", "none"])
def test_decoding_and_tasks_agree_with_the_forward_pass(source):
    disturb(model := own_model(source))
    ids = torch.randint(VOCAB - 1, (40,)).tolist()
    check_under_load(Decoder(model, numbered_tokenizer(VOCAB)))
    endings = [ids[5:9], ids[20:21], ids[30:37]]
    (scores,) = likelihoods(model, [(ids[:5], endings)], lambda done: None)
    wanted = [float(plain_log_probabilities(model, ids[:5] + each)[4:].sum()) for each in endings]
    assert [score.total for score in scores] == pytest.approx(wanted, abs=1e-4)


def test_dropout_is_noticed_and_is_off_without_gradients():
    model = own_model(AVERAGE.replace("x / counts", "nn.functional.dropout(x, 0.5, self.training)"))
    check_contract(model)
    assert is_random(model) and not is_random(own_model(AVERAGE))
    with torch.no_grad():
        assert model(tokens := torch.ones(1, 4).long()).equal(model(tokens))


def test_a_stored_model_runs_only_trusted_code_from_its_own_folder(tmp_path, monkeypatch):
    disturb(model := own_model(AVERAGE))
    (folder := tmp_path / "download").mkdir()
    save_model(model, "hash", folder)
    tokens = torch.ones(1, 4).long()
    for name, text in (("dvc.yaml", ""), ("model.py", AVERAGE)):  # it poses as a workspace
        (folder / name).write_text(text)
    monkeypatch.chdir(folder)
    with pytest.raises(LmkilnError, match="--trust-code"):
        load_model(folder, "hash", CPU)
    loaded = load_model(folder, "hash", CPU, trust_code=True)
    assert pickle.loads(pickle.dumps(loaded))(tokens).equal(model(tokens))
    assert loaded.shape.flops_per_token == 1234

    (tmp_path / "dvc.yaml").touch()
    (tmp_path / "model.py").write_text(AVERAGE + "# the same code")
    assert load_model(folder, "hash", CPU)(tokens).equal(model(tokens))
    (folder / "code/model.py").write_text(AVERAGE + "raise SystemExit")
    with pytest.raises(LmkilnError, match="--trust-code"):
        load_model(folder, "hash", CPU)
    config = json.loads((folder / "config.json").read_text())
    config["code"]["files"].append("../model.py")
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(LmkilnError, match="damaged"):
        load_model(folder, "hash", CPU, trust_code=True)


@pytest.mark.parametrize(
    ("source", "pins"),
    [
        (ejected_source("gpt2"), {"precision": "bf16", "recompute": True}),
        pytest.param(AVERAGE, {"processes": 2, "shard": True}, marks=pytest.mark.slow),
        pytest.param(
            ejected_source("speedrun"),
            {"processes": 2, "shard": True, "precision": "bf16"},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            ejected_source("modern"), {"compile": True, "recompute": True}, marks=pytest.mark.slow
        ),
    ],
    ids=["recomputed", "sharded", "sharded in bf16", "compiled"],
)
def test_each_kind_of_plan_passes_verification(source, pins, here):
    config = ModelConfig(arch=ENTRY, layers=3, width=32, context=32)
    workload = workload_of(config, TrainConfig(batch_tokens=128), VOCAB, None, plugins(source))
    plan = tune(workload, HardwareConfig(device="cpu", tune_seconds=0, **pins), here).require_plan()
    assert plan.attention == "own" and plan == plan.but(**pins)
    with pytest.raises(LmkilnError, match=r"hardware\.attention"):
        tune(workload, HardwareConfig(attention="math"), here)
