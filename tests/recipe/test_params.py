import re

import pytest

from lmkiln.cli.main import main
from lmkiln.config import parse_count
from lmkiln.recipe.params import KEYS, Params
from lmkiln.recipe.params_file import load_params
from lmkiln.workspace.template import template_folder
from lmkiln.workspace.yaml_files import read_yaml

MIX = "data.mix=[{name: a, source: demo, weight: 3}, {name: b, source: fineweb, tokens: 1M}]"


@pytest.fixture
def params(tmp_path, monkeypatch):
    assert main(["init", str(tmp_path / "my répertoire")]) == 0
    monkeypatch.chdir(tmp_path / "my répertoire/stages")  # commands work from below the root
    return tmp_path / "my répertoire/params.yaml"


def comments(path):
    return re.findall("#.*", path.read_text())


@pytest.mark.parametrize("written", [1_500_000, 1.5e6, "1.5M", "1500k", "1_500_000", "15e5"])
def test_counts_are_read_as_people_write_them(written):
    assert parse_count(written) == 1_500_000


def test_the_shipped_file_lists_every_key_with_its_default_and_a_comment():
    path = template_folder() / "params.yaml"
    assert {f"{s}.{key}" for s, keys in read_yaml(path).items() for key in keys} == set(KEYS)
    assert load_params(template_folder()) == Params()
    assert all("#" in line for line in path.read_text().splitlines() if re.match(r"  \w+:", line))


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("train.batch_token=1", "train.batch_tokens"),
        ("model.lr=1", "train.lr"),
        ("layers=2", "model.layers"),
        ("model.arch=lama", "llama?"),
        ("train.optimizer=Adam", "adamw?"),
        ("train.lr=-1", "train.lr"),
        ("train.lr=.nan", "train.lr"),
        ("train.tokens=lots", "train.tokens"),
        ("model.context=10M", "model.context"),
        ("train.tokens=0", "model.init"),
        ("chat.source=nowhere.jsonl", "chat.source"),
        ("chat.epochs=0", "chat.epochs"),
        ("export.quantize=q4_0", "export.formats"),
        ("model.layers=true", "model.layers"),
        ("model.layers=2.5", "model.layers"),
        ("model.layers=", "model.layers"),
        ("hardware.compile=yes", "hardware.compile"),
        ("sample.prompts=[1]", "sample.prompts"),
        ("sample.prompts=[a", "sample.prompts"),
        ("train.batch_tokens=1000", "1024"),
        ("model.heads=3", "126"),
        ("model.kv_heads=3", "model.kv_heads"),
        ("train.tokens=100", "train.batch_tokens"),
        ("hardware.processes=9", "hardware.processes"),
        ("train.lr", "KEY=VALUE"),
        ("sample.prompts=Well, I", """lmkiln set 'sample.prompts=["Well, I"]'"""),
        ("eval.tasks=hellaswag,piqua", "piqa?"),
        ("data.mix=demo", "lmkiln set 'data.mix=[{name: web, source: fineweb, weight: 0.8}]'"),
        ("data.mix=[demo]", "item 1 of data.mix"),
        ("data.mix=[{name: a}]", "item 1 of data.mix"),
        ("data.mix=[{name: a, source: demo, wieght: 1}]", "weight?"),
        ("data.mix=[{name: a, source: demo, dedup: near}]", "data.dedup"),
        ("data.mix=[{name: a, source: demo, weight: -1}]", "data.mix: weight"),
        ("data.mix=[{name: a, source: demo, split: x}]", "data.split"),
        ("data.mix=[{name: ../a, source: demo}]", "data.mix: name"),
        ("data.mix=[{name: a, source: demo}, {name: A, source: demo}]", "data.mix"),
        ("data.mix=[{name: a, source: demo, final_weight: 0}]", "final_weight"),
        ("data.mix=[{name: a, source: finewb}]", "data.mix.a.source"),
        ("data.mix=[{name: a, source: 'gen.py:f'}]", "gen.py"),
        ("data.mix.a.weight=1", "data.mix"),
        ("data.val_source=held.txt", "data.val_source"),
        ("data.val_source=hf:org/set", "data.val_source"),
        ("eval.tasks=[mine=nowhere.jsonl]", "eval.tasks.mine"),
        ("data.decontaminate=true", "eval.tasks"),
        ("data.filter=keep", "data.filter"),
        ("tokenizer.pattern=deepseek_v3", "tokenizer.train_pattern"),
    ],
)
def test_a_bad_value_is_refused_by_name_and_nothing_is_written(assignment, message, params, capsys):
    before = params.read_bytes()
    assert main(["set", "train.seed=5", assignment]) == 2
    assert message in capsys.readouterr().err
    assert params.read_bytes() == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trian:\n  lr: 1\n", "train?"),
        ("train.lr: 1\n", "train.lr"),
        ("train:\n  lr: 1\n  lr: 2\n", "line 3"),
        ("train:\n\tlr: 1\n", "line 2"),
        ("eval:\n  tasks: hellaswag,piqa\n", "lmkiln set 'eval.tasks=[hellaswag, piqa]'"),
        ("train: 3\n", "params.yaml: train"),
        ("- 1\n", "params.yaml"),
    ],
)
def test_a_bad_file_stops_a_run_before_dvc_starts(text, message, params, capsys):
    params.write_text(text)
    assert main(["run"]) == 2
    assert message in capsys.readouterr().err
    assert not (params.parent / "artifacts").exists()


@pytest.mark.parametrize("prompts", ["[]", "[one]", "[a, 'b: c', d]"])
def test_set_keeps_every_comment(prompts, params):
    before = comments(params)
    assert main(["set", "train.lr=1e-4", "data.tokens=250M", f"sample.prompts={prompts}"]) == 0
    loaded = load_params(params.parent)
    assert (loaded.train.lr, loaded.data.tokens) == (1e-4, 250_000_000)
    assert str(loaded.sample.prompts).replace("'", "") == prompts.replace("'", "")
    assert comments(params) == before


def test_a_list_of_words_needs_no_brackets(params):
    assert main(["set", "eval.tasks=hellaswag, piqa", "export.formats=gguf"]) == 0
    loaded = load_params(params.parent)
    assert (loaded.eval.tasks, loaded.export.formats) == (["hellaswag", "piqa"], ["gguf"])


def test_a_mixtures_sources_inherit_and_are_set_by_name(params):
    before = comments(params)
    assert main(["set", MIX]) == main(["set", "data.mix.b.final_weight=2", "data.tokens=5K"]) == 0
    data = load_params(params.parent).data
    assert data.weights == {"a": (3, 3), "b": (1, 2)} and comments(params) == before
    assert [(x.tokens, x.sampling) for x in data.mix] == [(5000, "spread"), (10**6, "spread")]


def test_set_mends_a_bad_file_and_missing_keys_take_defaults(params):
    params.write_text("train:\n  lr: fast\nmodel:\n")
    assert main(["set", "train.lr=auto", "model.layers=2", "sample.seed=0"]) == 0
    assert load_params(params.parent) == Params()


@pytest.mark.parametrize(
    ("name", "weights"), [("tinystories-15m", 15e6), ("gpt2-124m", 124e6), ("fineweb-124m", 162e6)]
)
def test_a_preset_replaces_the_recipe_and_leaves_the_hardware(name, weights, params):
    before = comments(params)
    assert main(["set", "train.seed=9", "hardware.device=cpu"]) == main(["preset", name]) == 0
    loaded = load_params(params.parent)
    shape = loaded.model.shape(loaded.tokenizer.resolved().vocab_size)
    assert shape.parameters == pytest.approx(weights, rel=0.03)
    assert (loaded.train.seed, loaded.hardware.device) == (0, "cpu")
    assert main(["preset", "demo"]) == main(["set", "hardware.device=auto"]) == 0
    assert load_params(params.parent) == Params()
    assert comments(params) == before


def test_commands_refuse_what_they_cannot_do(params, capsys, monkeypatch):
    assert main(["preset", "gpt2"]) == main(["run", "trian"]) == main(["init", ".."]) == 2
    monkeypatch.chdir(params.parent.parent)
    assert main(["status"]) == main(["init", "new", "--preset", "nope"]) == 2
    errors = capsys.readouterr().err
    for part in ("gpt2-124m?", "train?", "lmkiln init"):
        assert part in errors
    assert not (params.parent.parent / "new").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_params_yaml_as_editors_save_it_is_read_by_lmkiln_and_by_dvc(encoding, params):
    from dvc.utils.serialize import load_yaml

    text = params.read_text().replace("prompts: auto", "prompts: [A, Café]")
    params.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert main(["run", "recipe"]) == 0
    assert load_params(params.parent).sample.prompts[1] == "Café"
    assert load_yaml(params)["sample"]["prompts"][1] == "Café"


@pytest.mark.parametrize("written", ["[]  # note", "[piqa]  # note", " # note\n  - piqa"])
def test_a_list_of_any_layout_can_be_emptied_and_filled(written, params):
    params.write_text(f"eval:\n  tasks: {written}\n  limit: 5\n")
    for tasks in ([], ["piqa", "lambada"], []):
        assert main(["set", f"eval.tasks={tasks}"]) == 0
        assert load_params(params.parent).eval.tasks == tasks and "# note" in params.read_text()
