import re

import pytest

from lmkiln.cli.main import main
from lmkiln.config import parse_count
from lmkiln.recipe.params import KEYS, Params
from lmkiln.recipe.params_file import load_params
from lmkiln.workspace.template import template_folder
from lmkiln.workspace.yaml_files import read_yaml

SHIPPED = Params(  # a file without these keys still means what it did
    data={"val_tokens": "auto", "sampling": "spread", "dedup": "exact"},
    tokenizer={"train_pattern": "deepseek_v3", "chat_tokens": True},
    model={"arch": "lfm2", "layers": 2},
    sample={"prompts": "auto"},
    train={
        "tokens": "640K",
        "spikes": "recheck",
        "max_epochs": 4,
        "shift_windows": True,
        "keep": "best",
    },
)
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
    assert load_params(template_folder()) == SHIPPED
    assert all("#" in line for line in path.read_text().splitlines() if re.match(r"  \w+:", line))


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("train.batch_token=1", "Did you mean train.batch_tokens?"),
        ("model.lr=1", "Did you mean train.lr?"),
        ("layers=2", "Did you mean model.layers?"),
        ("model.arch=lama", "Did you mean llama?"),
        ("train.optimizer=Adam", "Did you mean adamw?"),
        ("train.lr=-1", "train.lr is -1, and should be auto or greater than 0"),
        ("train.lr=.nan", "train.lr is nan"),
        ("train.tokens=lots", "such as 2048, 250M"),
        ("model.context=10M", "model.context is '10M', and should be"),
        ("train.tokens=0", "It may be 0 with a built-in model in model.init"),
        ("chat.source=nowhere.jsonl", "chat.source is nowhere.jsonl: no such path"),
        ("chat.epochs=0", "chat.epochs is 0"),
        ("export.quantize=q4_0", "needs gguf in export.formats"),
        ("model.layers=true", "model.layers is True"),
        ("model.layers=2.5", "whole number"),
        ("model.layers=", "model.layers is empty"),
        ("hardware.compile=yes", "should be auto, true or false"),
        ("sample.prompts=[1]", "an item of sample.prompts is 1"),
        ("sample.prompts=[a", "not valid YAML"),
        ("train.batch_tokens=1000", "The nearest is 1024"),
        ("model.heads=3", "The nearest width that does is 126"),
        ("model.kv_heads=3", "Choose from 1, 2"),
        ("train.tokens=100", "at least one step"),
        ("hardware.processes=9", "at most 8"),
        ("train.lr", "KEY=VALUE"),
        ("sample.prompts=Well, I", """lmkiln set 'sample.prompts=["Well, I"]'"""),
        ("eval.tasks=hellaswag,piqua", "did you mean piqa?"),
        ("data.mix=demo", "lmkiln set 'data.mix=[{name: web, source: fineweb, weight: 0.8}]'"),
        ("data.mix=[demo]", "item 1 of data.mix should have a name and a source"),
        ("data.mix=[{name: a}]", "item 1 of data.mix should have a name and a source"),
        ("data.mix=[{name: a, source: demo, wieght: 1}]", "Did you mean weight?"),
        ("data.mix=[{name: a, source: demo, dedup: near}]", "data.dedup holds for all"),
        ("data.mix=[{name: a, source: demo, weight: -1}]", "item 1 of data.mix: weight is -1"),
        ("data.mix=[{name: a, source: demo, split: x}]", "split does not apply to demo"),
        ("data.mix=[{name: ../a, source: demo}]", "should be letters, digits"),
        ("data.mix=[{name: a, source: demo}, {name: A, source: demo}]", "two sources named a"),
        ("data.mix=[{name: a, source: demo, final_weight: 0}]", "Every final_weight"),
        ("data.mix=[{name: a, source: finewb}]", "data.mix.a.source is finewb: no such path"),
        ("data.mix=[{name: a, source: 'gen.py:f'}]", "has no module gen.py"),
        ("data.mix.a.weight=1", "data.mix has no source named a"),
        ("data.val_source=held.txt", "data.val_source is held.txt: no such path"),
        ("data.val_source=hf:org/set", "a file, folder or glob"),
        ("data.decontaminate=true", "eval.tasks has no task"),
        ("data.filter=keep", "FILE.py:NAME"),
        ("tokenizer.pattern=deepseek_v3", "takes tokenizer.train_pattern"),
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
        ("trian:\n  lr: 1\n", "trian is not a key. Did you mean train?"),
        ("train.lr: 1\n", "train.lr is not a key"),
        ("train:\n  lr: 1\n  lr: 2\n", "line 3"),
        ("train:\n\tlr: 1\n", "line 2"),
        ("eval:\n  tasks: hellaswag,piqa\n", "lmkiln set 'eval.tasks=[hellaswag, piqa]'"),
        ("train: 3\n", "train should be a section"),
        ("- 1\n", "should hold sections"),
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


def test_a_new_workspace_takes_other_tokenizers_as_an_old_one_does(params):
    assert main(["set", "tokenizer.source=gpt2"]) == 0
    old = Params(tokenizer={"source": "gpt2"})
    assert load_params(params.parent).tokenizer.resolved() == old.tokenizer.resolved()


def test_set_mends_a_bad_file_and_missing_keys_take_defaults(params):
    params.write_text("train:\n  lr: fast\nmodel:\n")
    assert main(["set", "train.lr=auto", "model.layers=4", "sample.seed=0"]) == 0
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
    assert load_params(params.parent) == SHIPPED
    assert comments(params) == before


def test_commands_refuse_what_they_cannot_do(params, capsys, monkeypatch):
    assert main(["preset", "gpt2"]) == main(["run", "trian"]) == main(["init", ".."]) == 2
    monkeypatch.chdir(params.parent.parent)
    assert main(["status"]) == main(["init", "new", "--preset", "nope"]) == 2
    errors = capsys.readouterr().err
    for part in ("mean gpt2-124m?", "mean train?", "a workspace already", "not in a workspace"):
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
