"""Several machines, each a workspace, that share nothing but params.yaml and the storage."""

import shutil

import pytest

from lmkiln.storage import mirror
from lmkiln.storage.remote import Remote
from tests.helpers import Workspace, live_steps, read_log, stages_run, stale_stages, wait_until


@pytest.fixture
def machine(storage, tmp_path):
    def make(name, *keys, **variables):
        workspace = Workspace.create(tmp_path / name, "train.tokens=102400", *keys, **variables)
        workspace.lmkiln("remote", *storage.arguments)
        return workspace

    return make


def fetched(workspace):
    return {path.name for path in (workspace.root / "artifacts").glob("**/*") if path.is_dir()}


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["s3"], indirect=True)
def test_a_run_is_preempted_finished_elsewhere_and_evaluated_on_a_laptop(machine):
    first = machine("first")
    with first.start("lmkiln", "run") as process:
        wait_until(lambda: process.poll() is not None or live_steps(first.root) > 20, "steps")
        process.terminate()
        output = process.communicate()[0]
    step = live_steps(first.root)

    second = machine("second", "hardware.processes=2")
    output += (said := second.lmkiln("run", "train"))
    assert stages_run(said) == {"tune", "train"}
    assert second.read("train/metrics.json")["resumed_from_step"] == step
    assert [plan["processes"] for plan in second.read("train/plans.json")["plans"]] == [1, 2]
    assert len(read_log(second.root)) == 400 and "text" not in fetched(second)
    assert mirror.stored_checkpoints(Remote(second.root)) == {}

    laptop = machine("laptop", "hardware.memory_gb=0.0001")
    output += (said := laptop.lmkiln("run", "evaluate"))
    assert stages_run(said) == {"evaluate"}
    unused = {"base", "conversations", "preferences", "prompts", "chat", "dpo", "grpo"}
    assert fetched(laptop) - unused == {"recipe", "model", "train", "shards", "val", "eval"}
    assert [path.name for path in (laptop.root / "artifacts/train").iterdir()] == ["metrics.json"]
    assert not (laptop.root / "artifacts/shards/train").exists()
    assert laptop.weights() == second.weights()
    assert "dummy-secret" not in output + (first.root / ".dvc/config").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["folder"], indirect=True)
@pytest.mark.long
def test_outages_corruption_reruns_and_plain_dvc(machine, storage, tmp_path):
    first = machine("first", "checkpoint.every_seconds=0.1")
    with storage.outage():
        output = first.lmkiln("run")
    assert "Checkpoints are not reaching" in output and "Not yet in shared storage" in output
    assert stages_run(first.lmkiln("run")) == set()  # it only catches up

    plain = machine("plain")
    shutil.copy(first.root / "dvc.lock", plain.root)
    plain.dvc("pull")
    assert plain.weights() == first.weights()
    plain.dvc("push")

    second = machine("second", "hardware.micro_batch=3")
    assert stages_run(second.lmkiln("run")) == {"summary"}  # whose files only git keeps
    assert "train" not in stale_stages(second)
    assert stages_run(second.lmkiln("rerun", "evaluate")) == {"evaluate"}
    assert stages_run(second.lmkiln("rerun", "train")) == {"tune", "train"}
    assert second.read("train/metrics.json")["resumed_from_step"] == 0
    original, rerun = first.weights(), second.weights()
    assert rerun != original
    first.lmkiln("run", "train")
    assert first.weights() == rerun
    assert "\n2 " in second.lmkiln("results", "train")
    second.lmkiln("results", "train", "--use", "1")
    assert second.weights() == original

    shard = (first.root / "artifacts/shards/val/val_000000.bin").read_bytes()
    for path in storage.path.glob("files/md5/*/*"):
        if path.read_bytes() in (original, shard):
            path.chmod(0o644)
            path.write_bytes(path.read_bytes()[:-2] + b"\xff\xfe")
    third = machine("third")
    assert "lmkiln rerun train" in third.lmkiln("run", code=2)
    assert not (third.root / "artifacts/model/model.safetensors").exists()
    assert "Running tokenize here instead" in third.lmkiln("run", "tokenize")
    assert (third.root / "artifacts/shards/val/val_000000.bin").read_bytes() == shard
