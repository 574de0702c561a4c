"""The whole pipeline through real DVC and torchrun. One run is made, and each test copies it."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys

import pytest

from lmkiln.recipe.code import LIBRARY
from tests.helpers import Workspace, corpus_documents, read_log, stages_run, stale_stages

EVERY_STAGE = {"clean", "describe", "export", "report", "summary"}
EVERY_STAGE |= {"download", "tokenizer", "tokenize", "tune", "train", "evaluate", "sample"}
UNUSED = {"base", "tasks", "conversations", "preferences", "prompts", "chat", "dpo", "grpo"}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    new = "data.sampling=spread", "data.dedup=exact", "tokenizer.train_pattern=deepseek_v3"
    workspace = Workspace.create(tmp_path_factory.mktemp("first") / "my répertoire", *new)
    workspace.set("sample.prompts=auto")
    assert stale_stages(workspace).keys() == EVERY_STAGE | UNUSED
    return workspace, workspace.lmkiln("run")


@pytest.fixture
def workspace(first, tmp_path):
    """A finished workspace that imports its own copy of the library, which a test may edit."""
    shutil.copytree(first[0].root, tmp_path / "workspace")
    shutil.copytree(LIBRARY / "lmkiln", tmp_path / "lmkiln")
    return Workspace(tmp_path / "workspace", PYTHONPATH=str(tmp_path))


def edit_code(workspace, name, line="EDITED = True"):
    with (workspace.root.parent / "lmkiln" / name).open("a") as file:
        file.write(f"{line}\n")


def test_a_run_leaves_every_output_and_tells_of_them(first):
    workspace, output = first
    assert stages_run(output) == EVERY_STAGE
    assert not UNUSED & {line.partition(" ")[0] for line in output.splitlines()}
    log, scores = read_log(workspace.root), workspace.read("eval/metrics.json")
    assert len(log) == 20 and log[-1]["loss"] < log[0]["loss"] - 1
    assert scores["val_loss"] == pytest.approx(workspace.read("train/metrics.json")["val_loss"])
    assert workspace.read("plan.json")["trials"][0]["verdict"] == "chosen"
    prompts = [sample["prompt"] for sample in workspace.read("samples.json")]
    held_out = "".join(corpus_documents(workspace.root / "artifacts/text", "val"))
    assert len(prompts) == 2 and all(len(x) > 10 and x in held_out for x in prompts)
    assert len(output.splitlines()) <= 40 and "Running stage" not in output
    assert "Running stage" in (workspace.root / ".lmkiln/logs/run.log").read_text()
    summary = output[output.rindex("Validation loss") :]
    assert f"{scores['val_bpb']:.4f} bits per byte" in summary
    assert prompts[0].split()[0] in summary and "artifacts/model" in summary
    assert "\x1b" not in output and "Warning" not in output and "WARNING" not in output


def test_a_cached_run_starts_no_stage(first):
    workspace, output = first
    again = workspace.lmkiln("run")
    assert "done in" not in again and again.count(" cached\n") == len(EVERY_STAGE) + 2
    assert again.split("\n\n")[1:] == output.split("\n\n")[1:]


def test_only_the_processes_that_compute_import_torch(workspace):
    workspace.variables["PYTHONPROFILEIMPORTTIME"] = "1"
    workspace.set("train.seed=1", "hardware.micro_batch=2", "data.tokens=50K")
    imported = re.findall(r"\| +([\w.]+)$", workspace.lmkiln("run", "--verbose"), re.MULTILINE)
    assert imported.count("torch") == len(["tune", "the rank", "evaluate", "sample", "export"])
    assert not {"torch._dynamo", "torch.distributed.tensor", "pandas"} & set(imported)


def test_dvc_shows_the_metrics_the_curve_and_the_graph(workspace):
    shown = json.loads(workspace.dvc("metrics", "show", "--json"))[""]["data"]
    assert shown["artifacts/eval/metrics.json"]["data"] == workspace.read("eval/metrics.json")
    workspace.dvc("plots", "show")
    assert (
        f"{read_log(workspace.root)[3]['loss']:.5f}"
        in (workspace.root / "dvc_plots/index.html").read_text()
    )
    assert '"tune" -> "train"' in workspace.dvc("dag", "--dot")
    assert workspace.dvc("config", "core.analytics").strip() == "false"


@pytest.mark.slow
def test_what_is_not_the_recipe_never_retrains(workspace):
    workspace.set("train.tokens=5.12K", "train.lr=0.018")  # the same values, written otherwise
    edit_code(workspace, "runner/status.py")
    edit_code(workspace, "model/transformer.py", "# a comment")
    assert stages_run(workspace.dvc("repro")) == set()

    workspace.set("sample.temperature=0.1", "hardware.micro_batch=2")
    edit_code(workspace, "evaluation/validation.py")
    stale = stale_stages(workspace)
    assert "train" not in stale and "sample.temperature: 0.8 -> 0.1" in stale["sample"]
    assert "lmkiln/evaluation/validation.py" in stale["evaluate"]
    assert stages_run(workspace.dvc("repro")) == {"tune", "evaluate", "sample", "report"}


@pytest.mark.slow
def test_another_machine_tunes_again_and_does_not_retrain(workspace):
    workspace.variables["CXX"] = "no-such-compiler"
    assert stale_stages(workspace).keys() == {"tune"}
    output = workspace.lmkiln("run")
    assert stages_run(output) == {"tune"}
    assert "apt install g++" in output
    workspace.set("hardware.compile=true")
    assert "hardware.compile" in workspace.lmkiln("run", code=2)


@pytest.mark.slow
def test_the_learning_rate_retrains_and_an_edit_meanwhile_is_not_recorded(workspace):
    original = workspace.weights()
    workspace.set("train.lr=0.03")
    assert "train.lr: 0.018 -> 0.03" in workspace.lmkiln("status")
    with workspace.start("dvc", "repro", "train") as process:
        assert any(line.startswith("Running stage 'train'") for line in process.stdout)
        workspace.set("train.lr=0.05")
        process.communicate()
    assert process.returncode == 0
    assert read_log(workspace.root)[0]["lr"] == 0.03 and workspace.weights() != original
    assert "train.lr: 0.03 -> 0.05" in workspace.lmkiln("status")

    workspace.set("train.lr=auto")
    assert stages_run(workspace.dvc("repro")) == set()
    assert workspace.weights() == original


@pytest.mark.slow
def test_model_code_retrains_and_a_terminal_gets_bars(workspace):
    edit_code(workspace, "model/transformer.py")
    assert "transformer.py" in workspace.dvc("repro", "-sf", "train", code=255)
    workspace.variables |= {"TERM": "xterm", "COLUMNS": "120"}
    reader, terminal = pty.openpty()
    with workspace.start("lmkiln", "run", "train", stdout=terminal) as process:
        os.close(terminal)
        screen = subprocess.run(["cat"], stdin=reader, capture_output=True).stdout.decode()
    os.close(reader)
    assert process.returncode == 0
    assert re.search(r"train +done in", screen) and "Running stage" not in screen
    assert any(
        "━" in line and "loss" in line and "tokens/s" in line for line in screen.splitlines()
    )


@pytest.mark.slow
def test_an_experiment_overrides_a_key(workspace):
    workspace.dvc("exp", "run", "-S", "train.lr=2e-2", "-n", "faster")
    assert read_log(workspace.root)[0]["lr"] == 0.02
    rows = workspace.dvc("exp", "show", "--csv").splitlines()
    loss = workspace.read("eval/metrics.json")["val_loss"]
    assert any(row.startswith("faster") and str(loss) in row for row in rows)


@pytest.mark.slow
def test_the_journal_has_the_run_and_gives_its_model_back(workspace):
    original, scores = workspace.weights(), workspace.read("eval/metrics.json")
    workspace.lmkiln("run", "--note", "the first")  # the same run, so no second entry
    shutil.rmtree(workspace.root / "artifacts")
    (run,) = json.loads(workspace.lmkiln("runs", "--json"))
    assert (run["note"], run["metrics"]["val_bpb"]) == ("the first", scores["val_bpb"])
    workspace.lmkiln("runs", "--get", run["name"], "--out", "back")
    assert (workspace.root / "back/model.safetensors").read_bytes() == original

    recipe = (workspace.root / "params.yaml").read_bytes()
    workspace.set("train.seed=1")
    workspace.dvc("exp", "apply", run["name"])
    assert (workspace.root / "params.yaml").read_bytes() == recipe
    assert workspace.weights() == original
    workspace.call("git", "fsck", "--strict")


@pytest.mark.slow
@pytest.mark.long
def test_a_sweep_passes_a_failed_point_and_goes_on_after_a_stop(workspace):
    before = (workspace.root / "params.yaml").read_bytes(), workspace.weights()
    sweep = ("sweep", "model.heads=3,2,4", "--verbose")
    with workspace.start("lmkiln", *sweep) as process:
        assert any(line.startswith("Running stage 'train'") for line in process.stdout)
        process.terminate()
        process.communicate()
    assert process.returncode == 130
    said = workspace.lmkiln(*sweep, code=1)
    assert "model.width" in said
    assert said.count("Running stage 'train'") == 1 and "download" not in stages_run(said)
    table = workspace.lmkiln("runs").partition("\n\n")[0]
    header, *rows = map(str.split, table.splitlines())
    assert header[:3] == ["run", "model.heads", "loss"] and [row[1] for row in rows] == ["2", "4"]
    assert ((workspace.root / "params.yaml").read_bytes(), workspace.weights()) == before


def test_plain_dvc_refuses_a_wrong_key_before_any_expensive_stage(workspace):
    (workspace.root / "params.yaml").write_text("train:\n  batch_token: 512\n")
    output = workspace.dvc("repro", code=255)
    assert "train.batch_tokens" in output and "Traceback" not in output
    assert stages_run(output) == set()


@pytest.mark.slow
def test_an_archive_without_git_runs(tmp_path):
    workspace = Workspace.create(tmp_path / "archive")
    shutil.rmtree(workspace.root / ".git")
    assert stages_run(workspace.lmkiln("run", "download")) == {"download"}


@pytest.mark.parametrize(
    ("modules", "heavy"),
    [
        ("lmkiln.cli.main", "pydantic rich torch dvc"),
        ("stages.recipe, lmkiln.cli.setup, lmkiln.cli.run", "torch dvc"),
        (
            "stages.probe, stages.train, lmkiln.pipeline.jobs, lmkiln.evaluation.validation",
            "dvc prefect datasets pyarrow",
        ),
    ],
)
def test_imports_stay_light(modules, heavy):
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=LIBRARY.parent)
    assert not set(loaded.split()) & set(heavy.split())
