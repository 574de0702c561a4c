"""`lmkiln.Workspace`, from outside its folder."""

import numpy as np
import pytest

import lmkiln
from lmkiln.errors import LmkilnError, StageFailed
from lmkiln.recipe.params_file import load_params
from tests.helpers import stages_run


@pytest.fixture
def workspace(tmp_path):
    return lmkiln.Workspace(tmp_path / "w").init()


def test_keys_are_set_in_any_spelling_or_not_at_all(workspace, tmp_path):
    (text := tmp_path / "a.txt").write_text("Some text.")
    workspace.set("train.seed=3", {"train": {"lr": np.float32(0.5)}, "data.source": text})
    params = load_params(workspace.path)
    assert (params.train.seed, params.train.lr, params.data.source) == (3, 0.5, str(text))
    for wrong, message in (({"train": {"lrr": 1}}, "train.lr\\?"), ({"train": 1}, "is a section")):
        with pytest.raises(LmkilnError, match=message):
            workspace.set("train.seed=4", wrong)
    assert load_params(workspace.init(exist_ok=True).path) == params


def test_what_is_not_there_is_said_to_be_missing(workspace):
    assert workspace.runs() == []
    with pytest.raises(LmkilnError, match="no finished model"):
        workspace.metrics()
    with pytest.raises(LmkilnError, match="a workspace already"):
        workspace.init()
    with pytest.raises(LmkilnError, match="is not a workspace"):
        lmkiln.Workspace(workspace.path / "stages").run()


def test_a_failing_stage_raises_its_cause_and_the_next_run_goes_on(workspace, tmp_path, capsys):
    (tmp_path / "a.txt").write_text("Few words.\n\n" * 400)
    workspace.set({"data.source": tmp_path / "a.txt", "data.dedup": "none"})
    with pytest.raises(StageFailed, match=r"tokenizer\.vocab_size is 4,096, but"):
        workspace.run("tokenizer")
    said = capsys.readouterr().out
    assert "tokenizer      failed after" in said and "ERROR" not in said
    workspace.set("tokenizer.vocab_size=260")
    assert workspace.run("tokenizer") is None
    assert stages_run(capsys.readouterr().out) == {"tokenizer"}
