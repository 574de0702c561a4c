"""A plan never changes the mathematics: shown through real launches."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from lmkiln.checkpoint.folder import CheckpointConfig
from lmkiln.distributed.nodes import Nodes
from lmkiln.distributed.ranks import Rank
from lmkiln.errors import LmkilnError
from lmkiln.files import hold_lock
from lmkiln.processes import is_alive
from lmkiln.training.job import MultiNodePlan
from lmkiln.training.launch import launch
from lmkiln.training.loop import train
from tests.distributed.hosts import IPV6, NAMES
from tests.helpers import read_log, require_success, wait_until


@pytest.fixture(scope="module")
def reference(new_job):
    root, job = new_job()
    train(job, Rank(torch.device("cpu")))
    log = read_log(root)
    assert [row["step"] for row in log] == list(range(1, 101))
    assert log[-1]["loss"] < log[0]["loss"] - 2
    return log


@pytest.mark.slow
@pytest.mark.parametrize(
    "plan",
    [
        {"processes": 3, "micro_batch": 2},  # 3, 3 and 2 sequences; one rank has no validation
        {"processes": 2, "micro_batch": 3, "shard": True, "recompute": True, "attention": "math"},
    ],
    ids=["data parallel", "FSDP2"],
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
    with pytest.raises(LmkilnError, match=r"train_000000\.bin"):
        launch(job)
    assert capfd.readouterr().err == ""


LAUNCHER = """
import sys
from lmkiln.training.job import Job
from lmkiln.training.launch import launch
launch(Job.model_validate_json(sys.argv[1]))
"""


def two_launchers(hosts, jobs, *variables, address=NAMES[0], **changes):
    for index, (host, job) in enumerate(zip(hosts, jobs, strict=True)):
        nodes = Nodes(count=2, index=index, address=address)
        text = job.model_copy(update={"nodes": nodes} | changes).model_dump_json()
        yield subprocess.Popen([*host.within(), *variables, sys.executable, "-c", LAUNCHER, text])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("address", "variables"),
    [(IPV6[0], []), pytest.param(NAMES[0], ["GLOO_SOCKET_IFNAME=eth6"], marks=pytest.mark.long)],
    ids=["IPv6", "the user's own interface"],
)
def test_two_nodes_choose_a_layout_and_follow_one_process(
    address, variables, reference, new_job, hosts
):
    (root, first), (_, second) = new_job(), new_job()
    layouts = [({}, 100), ({"pipeline_parallel": 2, "micro_batch": 4}, 1)]  # and their seconds
    offers = [
        MultiNodePlan(plan=first.plan.but(**keys), seconds=seconds, bytes_sent=1, messages=1)
        for keys, seconds in layouts
    ]
    jobs = first, second
    require_success([*two_launchers(hosts, jobs, *variables, address=address, spreads=offers)])
    assert hosts[0].bytes_received("eth6") > 10 * hosts[0].bytes_received("eth4")
    (used,) = json.loads((root / "artifacts/train/plans.json").read_text())["plans"]
    assert (used["nodes"], used["pipeline_parallel"]) == (2, 2)
    losses = [row["loss"] for row in read_log(root)]
    assert losses == pytest.approx([row["loss"] for row in reference], abs=1e-3)


@pytest.mark.slow
@pytest.mark.long
def test_an_untried_layout_that_cannot_be_compiled_runs_uncompiled(new_job, hosts, tmp_path):
    (root, first), (_, second) = new_job(), new_job()
    plan = first.plan.but(pipeline_parallel=2, micro_batch=4, compile=True)
    offers = [MultiNodePlan(plan=plan, seconds=1, bytes_sent=1, messages=1)]
    broken = ("CXX=false", f"TORCHINDUCTOR_CACHE_DIR={tmp_path}")
    require_success([*two_launchers(hosts, (first, second), *broken, spreads=offers)])
    (used,) = json.loads((root / "artifacts/train/plans.json").read_text())["plans"]
    assert (used["pipeline_parallel"], used["compile"]) == (2, False)


@pytest.mark.slow
def test_a_single_rank_that_hangs_does_not_outlive_a_killed_launcher(new_job):
    _, job = new_job()
    job = job.model_copy(update={"checkpoint": CheckpointConfig(hang_seconds=12)})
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


def test_the_launcher_and_the_settings_import_no_torch():
    modules = ["training.launch", "training.epochs", "training.verdict", "tuning.workload"]
    modules += ["hardware.probe", "checkpoint.progress", "distributed.layouts.limits"]
    code = "".join(f"import lmkiln.{name}\n" for name in modules)
    subprocess.run(
        [sys.executable, "-c", code + "import sys; sys.exit('torch' in sys.modules)"], check=True
    )
