"""The commands that need no run."""

import shlex
import subprocess
import sys

import pytest

import lmkiln
from lmkiln.cli.main import main
from lmkiln.recipe.params_file import load_params
from lmkiln.workspace.dvc import environment


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_version_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"lmkiln {lmkiln.__version__}\n"


def test_presets_are_listed_anywhere_and_with_a_workspaces_own(tmp_path, monkeypatch, capsys):
    assert main(["preset"]) == 0 and "on 12 MB of speeches" in capsys.readouterr().out
    main(["init", "w"])
    monkeypatch.chdir("w")
    (tmp_path / "w/presets/own.yaml").write_text("# Mine.\ntrain:\n  seed: 1\n")
    main(["preset"])
    assert "own Mine." in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("comp", {"compare", "completion"}),
        ("run --v", {"--verbose"}),
        ("run tok", {"tokenize", "tokenizer"}),
        ("preset tiny", {"tinystories-15m"}),
        ("set train.lr", {"train.lr="}),
    ],
)
def test_bash_completes(line, offered, capsys):
    main(["completion", "bash"])
    words = ["lmkiln", *line.split()]
    asking = f"COMP_WORDS=({shlex.join(words)}); COMP_CWORD={len(words) - 1}; _shtab_lmkiln"
    script = f'{capsys.readouterr().out}\n{asking}\necho "${{COMPREPLY[@]}}"'
    assert set(subprocess.check_output(["bash"], input=script, text=True).split()) == offered


@pytest.mark.parametrize(
    ("data", "source"),
    [("my: texts", "{}/my: texts"), ("w/inside", "inside"), (".", "{}"), ("fineweb", "fineweb")],
)
def test_init_names_the_data_as_the_workspace_will_find_it(tmp_path, data, source):
    for folder in ("my: texts", "w/inside"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "a.txt").write_text("Some text.")
    assert main(["init", "w", "--preset", "tinystories-15m", "--data", data]) == 0
    params = load_params(tmp_path / "w")
    assert (params.data.source, params.sample.prompts) == (source.format(tmp_path), "auto")


@pytest.mark.parametrize(
    ("data", "said"),
    [("finweb", "fineweb?"), ("hf:a b", "hf:ORG/NAME")],
)
def test_init_leaves_nothing_when_the_data_is_wrong(tmp_path, capsys, data, said):
    (tmp_path / "a.txt").write_text("Some text.")
    assert main(["init", "w", "--data", data]) == 2 and said in capsys.readouterr().err
    assert not (tmp_path / "w").exists()


@pytest.mark.parametrize(
    ("model", "hint"),
    [
        ("artifacts/model", "`lmkiln run`"),
        ("artifacts/chat/model", "chat.source"),
        ("run-0a1b2c-3d4", "`lmkiln runs --get run-0a1b2c-3d4`"),
        ("openai-community/gpt2", "hf:openai-community/gpt2"),
        ("latest", "artifacts/model"),
    ],
)
def test_a_missing_model_gets_the_hint_for_its_case(model, hint, capsys):
    assert main(["generate", model, "A"]) == 2 and hint in capsys.readouterr().err


def test_an_unexpected_skip_fails_the_tests(tmp_path, request):
    (tmp_path / "test_one.py").write_text("import pytest\ndef test(): pytest.skip('no moon')")
    (tmp_path / "conftest.py").write_text("from tests.conftest import pytest_sessionfinish")
    for expected, code in (("no sun", 1), ("no sun|no moon", 0)):
        variables = {"LMKILN_EXPECTED_SKIPS": expected, "PYTHONPATH": str(request.config.rootpath)}
        command = [sys.executable, "-m", "pytest", str(tmp_path)]
        assert subprocess.run(command, env=environment() | variables).returncode == code
