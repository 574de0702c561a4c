"""docs/extending.md, followed word for word through real DVC and torchrun."""

import json
import re
import shutil
from pathlib import Path

import httpx
import pytest

from lmkiln import stage
from lmkiln.recipe.code import LIBRARY
from lmkiln.workspace.dvc import environment
from tests.helpers import (
    Workspace,
    free_port,
    live_steps,
    read_log,
    stages_run,
    stale_stages,
    wait_until,
)

PAGE = (LIBRARY.parent / "docs/extending.md").read_text()


def follow(heading, workspace, *, commands=True):
    """Save each file of a section, and run its commands. Returns what they printed."""
    section, said = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0], ""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL):
        if language == "python":
            (workspace.root / block.split()[1]).write_text(block)
        elif language == "yaml":
            graph = workspace.root / "dvc.yaml"
            graph.write_text(graph.read_text().replace("\nplots:", f"\n{block}\nplots:"))
        elif commands:
            workspace.variables["PATH"] = environment()["PATH"]
            said += workspace.call("sh", "-ec", block)
    return said


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("convolution")
    item = {"query": "We", "choices": ["must", "shall not", "are the people"], "gold": 0}
    workspace = Workspace.create(folder / "w", "eval.tasks=[mine=items.jsonl]")
    (workspace.root / "items.jsonl").write_text(json.dumps(item))
    return workspace, follow("A model from nothing", workspace)


@pytest.fixture
def workspace(trained, tmp_path):
    return Workspace(shutil.copytree(trained[0].root, tmp_path / "w"))


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def wait_for_step(root, process, step):
    wait_until(lambda: process.poll() is not None or live_steps(root) > step, f"step {step}")


@pytest.mark.slow
def test_a_model_from_nothing_gets_the_whole_pipeline(trained):
    workspace, said = trained
    log, scores = read_log(workspace.root), workspace.read("eval/metrics.json")
    assert log[-1]["loss"] < log[0]["loss"] - 0.5 and scores["mine"]["count"] == 1
    assert scores["val_loss"] == pytest.approx(log[-1]["val_loss"])
    assert "warning" not in said
    report = (workspace.root / "artifacts/report.html").read_text()
    assert "custom.taps=4" in report and "--needs=convolution.py=" in report


@pytest.mark.slow
def test_the_filter_is_shown_at_work_and_an_edit_to_it_downloads_nothing(tmp_path):
    workspace = Workspace.create(tmp_path / "w", "data.val_tokens=20K")
    said = follow("A filter", workspace)
    assert re.search(r"dropped +\d+ .* by the filter", said) and re.search(r"rewritten +\d+", said)
    edit(workspace.root / "tidy.py", "Navy", "Army")
    stale = stale_stages(workspace)
    assert "download" not in stale and "tidy.py" in stale["clean"]


@pytest.mark.slow
def test_its_code_and_its_keys_make_it_stale_and_comments_do_not(workspace):
    edit(workspace.root / "convolution.py", "class Block", "# a remark\nclass Block")
    workspace.set("hardware.micro_batch=2")
    assert stages_run(workspace.dvc("repro")) == {"tune"}
    edit(workspace.root / "convolution.py", "F.silu", "F.gelu")
    workspace.set("custom.taps=3")
    stale = stale_stages(workspace)
    assert "download" not in stale and re.search(r"custom.taps.*convolution.py", stale["train"])


@pytest.mark.slow
def test_a_leak_or_an_error_is_refused_before_any_stage_with_its_line(workspace):
    source = workspace.root / "convolution.py"
    edit(source, "(self.taps - 1, 0)", "(self.taps - 2, 1)")
    said = workspace.lmkiln("run", code=2)
    assert "convolution.py:build" in said and stages_run(said) == set()
    edit(source, "self.norm(x)", "self.nrom(x)")
    said = workspace.lmkiln("run", code=2)
    assert "convolution.py, line 14: AttributeError" in said and "Traceback" not in said
    assert "export.formats" in workspace.lmkiln("set", "export.formats=[gguf]", code=2)


@pytest.mark.slow
def test_the_model_runs_elsewhere_only_with_trust(workspace, tmp_path):
    model = shutil.copytree(workspace.root / "artifacts/model", tmp_path / "shared/model")
    command = ("generate", str(model), "We must", "--max-tokens", "8", "--seed", "1")
    wanted, elsewhere = workspace.read("samples.json")[1]["text"], Workspace(model.parent)
    (workspace.root / "convolution.py").unlink()
    assert workspace.lmkiln(*command).split() == wanted.split()
    assert "--trust-code" in elsewhere.lmkiln(*command, code=2)

    port = free_port()
    with elsewhere.start("lmkiln", "serve", "model", "--trust-code", "--port", str(port)) as server:
        try:
            ask = {"model": "model", "prompt": "We must", "max_tokens": 8, "temperature": 0}
            address = f"http://127.0.0.1:{port}/v1/completions"
            assert any(str(port) in line for line in server.stdout)
            reply = httpx.post(address, json=ask, timeout=120, trust_env=False).json()
        finally:
            server.terminate()
    assert reply["usage"]["completion_tokens"] == 8


@pytest.mark.slow
@pytest.mark.long
def test_a_model_and_optimizer_of_ones_own_resume_on_other_processes(workspace, tmp_path):
    workspace.set("train.tokens=51200", "hardware.processes=1")
    other = Workspace(shutil.copytree(workspace.root, tmp_path / "other"))
    follow("An optimizer", workspace)
    shutil.copy(workspace.root / "optimizers.py", other.root)
    other.set("train.optimizer=optimizers.py:nadam", "hardware.processes=2", "hardware.shard=true")
    for steps, plan in (
        (10, ["hardware.processes=2", "hardware.shard=false"]),
        (60, ["hardware.shard=true"]),
    ):
        with other.start("lmkiln", "run", "train") as process:
            wait_for_step(other.root, process, steps)
            process.terminate()
            said = process.communicate()[0]
        assert process.returncode == 130, said
        other.set(*plan)
    other.lmkiln("run", "train")
    plans = other.read("train/plans.json")["plans"]
    assert [plan["shard"] for plan in plans] == [True, False, True]
    losses, wanted = ([row["loss"] for row in read_log(w.root)] for w in (other, workspace))
    assert losses == pytest.approx(wanted, abs=1e-3)


@pytest.mark.slow
@pytest.mark.long
def test_training_goes_on_from_a_model_of_ones_own(workspace):
    shutil.copytree(workspace.root / "artifacts/model", workspace.root / "first")
    last = read_log(workspace.root)[-1]["loss"]
    workspace.lmkiln("set", "model.init=first")
    workspace.dvc("exp", "run", "-S", "custom.taps=4", "train")
    assert read_log(workspace.root)[0]["loss"] < last + 0.3


@pytest.mark.slow
def test_a_researcher_ejects_edits_sweeps_and_reads_the_winner(tmp_path):
    workspace = Workspace.create(tmp_path / "w")
    said = follow("Change the built-in model", workspace)
    runs = json.loads(workspace.lmkiln("runs", "--json"))
    assert [run["params"]["model.arch"] for run in runs] == ["lfm2", "model.py:Model"]
    assert abs(runs[0]["metrics"]["val_loss"] - runs[1]["metrics"]["val_loss"]) > 1e-4
    best = min(runs, key=lambda run: run["metrics"]["val_bpb"])["name"]
    assert f": {best}." in said
    assert "F.sigmoid" in workspace.call("git", "show", f"{runs[1]['commit']}:model.py")


@pytest.mark.slow
def test_a_data_source_and_a_stage(tmp_path):
    workspace = Workspace.create(tmp_path / "w")
    follow("A data source", workspace)
    assert stages_run(follow("A stage", workspace)) == {"words@train", "words@val"}
    assert [word for word, _ in workspace.read("words/val.json")[:2]] == ["+", "="]
    assert len(workspace.read("words/train.json")) == 3

    workspace.set("custom.words.top=many")
    assert "words.top" in stale_stages(workspace)["words@val"]
    said = workspace.lmkiln("run", "words@val", code=2)
    assert "custom.words.top" in said
    assert stages_run(said) == {"words@val"}


def test_the_page_lists_all_that_stages_may_import():
    for name in stage.origins():
        assert re.search(rf"`{name}\b", PAGE) and getattr(stage, name)
    for path in Path(LIBRARY.parent, "stages").glob("*.py"):
        assert set(re.findall(r"from (lmkiln\S*)", path.read_text())) <= {"lmkiln.stage"}


@pytest.mark.slow
def test_the_loss_changes_training_and_its_fault_is_named(workspace):
    before = read_log(workspace.root)[0]
    follow("A loss", workspace)
    after = read_log(workspace.root)[0]
    assert after["loss"] > before["loss"] + 1e-3 and after["start_loss"] == before["start_loss"]
    edit(workspace.root / "losses.py", "logsumexp(1)", "logsumexp(2)")
    assert "losses.py, line 6: IndexError" in workspace.lmkiln("run", "train", code=2)
