"""A plan never changes the mathematics: shown through real launches."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from lmkiln.checkpoint.config import CheckpointConfig
from lmkiln.errors import LmkilnError
from lmkiln.files import hold_lock
from lmkiln.processes import is_alive
from lmkiln.training.launch import launch
from tests.helpers import read_log, wait_until


@pytest.fixture(scope="module")
def reference(new_job):
    root, job = new_job()
    launch(job)
    log = read_log(root)
    assert [row["step"] for row in log] == list(range(1, 101))
    assert log[-1]["loss"] < log[0]["loss"] - 2
    return log


@pytest.mark.slow
@pytest.mark.parametrize(
    "plan",
    [
        {"micro_batch": 3, "recompute": True, "attention": "math"},
        {"processes": 2, "micro_batch": 4},
        {"processes": 3, "micro_batch": 2},  # 3, 3 and 2 sequences; one rank has no validation
        {"processes": 3, "micro_batch": 2, "shard": True, "recompute": True},
        {"processes": 3, "micro_batch": 1, "shard": True, "reduce_once": True},
    ],
    ids=["micro-batch 3", "2 processes", "3 processes", "3 shards", "reducing once"],
)
def test_loss_curves_agree_over_100_steps(plan, reference, new_job, capfd):
    root, job = new_job(**plan)
    launch(job)
    log = read_log(root)
    assert [row["lr"] for row in log] == [row["lr"] for row in reference]
    assert [row["loss"] for row in log] == pytest.approx([r["loss"] for r in reference], abs=1e-3)
    assert log[-1]["val_loss"] == pytest.approx(reference[-1]["val_loss"], abs=1e-3)
    assert capfd.readouterr().err == ""


@pytest.mark.slow
def test_a_ranks_refusal_arrives_without_a_traceback(new_job, capfd):
    root, job = new_job()
    (root / "artifacts/shards/train/train_000000.bin").write_bytes(b"")
    with pytest.raises(LmkilnError, match=r"train_000000\.bin is missing, or too short"):
        launch(job)
    assert capfd.readouterr().err == ""


LAUNCHER = """
import sys
from lmkiln.training.job import Job
from lmkiln.training.launch import launch
launch(Job.model_validate_json(sys.argv[1]))
"""


@pytest.mark.slow
def test_a_single_rank_that_hangs_does_not_outlive_a_killed_launcher(new_job):
    _, job = new_job()
    job = job.model_copy(update={"checkpoint": CheckpointConfig(hang_seconds=15)})
    lock = Path(job.run_folder, "writer.lock")  # the rank waits for it, whatever signal comes
    with (
        hold_lock(lock),
        subprocess.Popen([sys.executable, "-c", LAUNCHER, job.model_dump_json()]) as launcher,
    ):
        ranks = psutil.Process(launcher.pid).children
        wait_until(lambda: any(has_open(rank, lock) for rank in ranks()), "the rank")
        (rank,) = ranks()
        launcher.kill()
        wait_until(lambda: not is_alive(rank), "the rank to end")


def has_open(process, path):
    return any(Path(file.path) == path.resolve() for file in process.open_files())
