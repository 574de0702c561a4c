"""One run, interrupted in every way, must end with the weights of one that never was."""

import json
import os
import pty
import shutil
import signal
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from lmkiln.checkpoint.folder import step_of
from lmkiln.processes import is_alive
from lmkiln.recipe.code import LIBRARY
from lmkiln.storage import mirror
from lmkiln.storage.remote import Remote
from lmkiln.workspace.dvc import environment
from tests.helpers import (
    Workspace,
    conversations,
    family,
    free_port,
    live_steps,
    read_log,
    wait_until,
    write_lines,
)
from tests.pipeline.test_nodes import log_of, nodes_like, plan_of

STEPS = 600
LMKILN = shutil.which("lmkiln", path=environment()["PATH"])
WORKER, TORCHRUN = "lmkiln.training.worker", "torch.distributed.run"


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    keys = (f"train.tokens={STEPS * 256}", "checkpoint.every_seconds=0.2", "hardware.micro_batch=4")
    workspace = Workspace.create(tmp_path_factory.mktemp("prepared") / "w", *keys)
    workspace.dvc("repro", "tokenize", "tune")
    return workspace


def copy_of(prepared, folder, **variables):
    return Workspace(shutil.copytree(prepared.root, folder), **variables)


@pytest.fixture(scope="module")
def undisturbed(prepared, tmp_path_factory):
    workspace = copy_of(prepared, tmp_path_factory.mktemp("undisturbed") / "w")
    workspace.lmkiln("run", "train")
    return workspace


@contextmanager
def training(workspace, *arguments, past=0, command=("lmkiln",), stage="train"):
    """A command that has trained beyond step `past`, and its processes. None may outlive it."""
    with workspace.start(*command, "run", stage, *arguments) as process:
        try:
            wait_until(
                lambda: process.poll() is not None or live_steps(workspace.root) > past + 5, "steps"
            )
            assert process.poll() is None, process.stdout.read()
            members = family(process)
            yield process, members
            process.output = process.communicate(timeout=300)[0]
        finally:
            process.terminate()
    everyone = [member for group in members.values() for member in group]
    wait_until(lambda: not any(map(is_alive, everyone)), "every process to end")


def listens(process):
    return any(socket.status == psutil.CONN_LISTEN for socket in process.net_connections())


@pytest.mark.slow
def test_a_signal_or_a_killed_dvc_loses_no_step(prepared, undisturbed, tmp_path):
    workspace = copy_of(prepared, tmp_path / "w")
    with training(workspace) as (process, members):
        assert TORCHRUN not in members and not listens(members[WORKER][0])
        members[WORKER][0].suspend()
        assert "already running" in workspace.lmkiln("run", code=2)
        process.terminate()
        members[WORKER][0].resume()
    step = live_steps(workspace.root)
    assert process.returncode == 130 and f"step {step}." in process.output
    assert f"step {step}" in workspace.lmkiln("status")

    # What a power cut and a reused process id would leave.
    held = {"write": {"artifacts/model": {"pid": os.getpid(), "cmd": "dvc repro"}}, "read": {}}
    (workspace.root / ".dvc/tmp/rwlock").write_text(json.dumps(held))
    with training(workspace, past=step) as (process, members):
        members["lmkiln.workspace.dvc_internals"][0].kill()
    assert f"Resuming from step {step}." in process.output
    step = live_steps(workspace.root)

    (workspace.root / ".dvc/tmp/rwlock").write_text("")
    workspace.lmkiln("run", "train")
    assert workspace.read("train/metrics.json")["resumed_from_step"] == step
    assert workspace.weights() == undisturbed.weights()
    assert [row["step"] for row in read_log(workspace.root)] == list(range(1, STEPS + 1))
    assert not list((workspace.root / ".lmkiln/checkpoints").iterdir())


@pytest.mark.slow
def test_a_lost_terminal_or_a_signal_to_everyone_saves_and_uploads(prepared, tmp_path):
    workspace = copy_of(prepared, tmp_path / "w")
    workspace.set("checkpoint.every_seconds=3600")
    workspace.lmkiln("remote", str(tmp_path / "storage"))

    def uploaded():
        (names,) = mirror.stored_checkpoints(Remote(workspace.root)).values()
        return max(map(step_of, names))

    terminal, screen = pty.openpty()
    os.set_blocking(terminal, False)

    def has_stepped():
        with suppress(OSError):
            os.read(terminal, 2**16)
        return process.poll() is not None or live_steps(workspace.root) > 5

    with workspace.start(
        "lmkiln", "run", "train", preexec_fn=lambda: os.login_tty(screen)
    ) as process:
        os.close(screen)
        wait_until(has_stepped, "steps")
        os.close(terminal)  # the kernel hangs up on the session, as when an ssh login drops
    step = live_steps(workspace.root)
    assert uploaded() == step > 5

    with training(workspace, past=step) as (process, _):
        for member in (*psutil.Process(process.pid).children(recursive=True), process):
            member.send_signal(signal.SIGUSR1)
    assert process.returncode == 130 and "Traceback" not in process.output
    assert uploaded() == live_steps(workspace.root) > step


@pytest.mark.slow
@pytest.mark.long
def test_nohup_trains_on_and_a_restart_keeps_the_code_it_began_with(
    prepared, undisturbed, tmp_path
):
    shutil.copytree(LIBRARY / "lmkiln", tmp_path / "lmkiln")
    workspace = copy_of(prepared, tmp_path / "w", PYTHONPATH=str(tmp_path))
    with training(workspace, command=("nohup", LMKILN)) as (process, members):
        for member in (*psutil.Process(process.pid).children(recursive=True), process):
            member.send_signal(signal.SIGHUP)
        step = live_steps(workspace.root)
        wait_until(lambda: process.poll() is not None or live_steps(workspace.root) > step + 9, "9")
        with (tmp_path / "lmkiln/optim/muon.py").open("a") as file:
            file.write("raise SystemExit('the edited code was imported')\n")
        members[WORKER][0].kill()
    assert process.returncode == 0 and "Restarting" in process.output, process.output
    assert workspace.weights() == undisturbed.weights()
    assert "lmkiln/optim/muon.py changed" in workspace.lmkiln("status")


@pytest.mark.slow
def test_every_other_way_of_stopping_saves_and_leaves_nothing(prepared, undisturbed, tmp_path):
    workspace, step = copy_of(prepared, tmp_path / "w"), 0
    for name, number in (
        (WORKER, signal.SIGUSR1),
        ("stages.train", signal.SIGINT),
        ("stages.train", signal.SIGKILL),
        (None, signal.SIGKILL),
    ):
        with training(workspace, past=step) as (process, members):
            (members[name][0] if name else process).send_signal(number)
        assert not step or f"Resuming from step {step}." in process.output
        step = live_steps(workspace.root)
    (orphan,) = members["lmkiln.workspace.dvc_internals"]
    wait_until(lambda: not orphan.is_running(), "init to reap it")  # a zombie holds DVC's lock
    workspace.dvc("repro", "train")
    assert workspace.read("train/metrics.json")["resumed_from_step"] == step
    assert workspace.weights() == undisturbed.weights()


@pytest.mark.slow
def test_a_dead_or_hung_rank_restarts_a_bounded_number_of_times(prepared, undisturbed, tmp_path):
    workspace = copy_of(prepared, tmp_path / "w")
    workspace.set("hardware.processes=2", "checkpoint.hang_seconds=30", "checkpoint.restarts=1")
    with training(workspace, past=20) as (process, members):
        members[WORKER][1].suspend()
        hung_at = live_steps(workspace.root)
        wait_until(lambda: live_steps(workspace.root) > hung_at + 5, "the restart")
        family(process)[WORKER][0].kill()
    assert process.returncode == 2
    assert "checkpoint.hang_seconds" in process.output and "checkpoint.restarts" in process.output

    with training(workspace, past=live_steps(workspace.root)) as (process, members):
        assert not listens(members[TORCHRUN][0])
        members[TORCHRUN][0].kill()
    assert process.returncode == 0, process.output
    losses = ([row["loss"] for row in read_log(w.root)[:100]] for w in (workspace, undisturbed))
    assert next(losses) == pytest.approx(next(losses), abs=1e-3)


@pytest.mark.slow
@pytest.mark.long
def test_a_new_recipe_starts_anew_and_new_code_adopts_only_when_told(prepared, tmp_path):
    shutil.copytree(LIBRARY / "lmkiln", tmp_path / "lmkiln")
    workspace = copy_of(prepared, tmp_path / "w", PYTHONPATH=str(tmp_path))
    runs = workspace.root / ".lmkiln/checkpoints"

    def interrupted(past):
        for log in runs.glob("*/log.jsonl"):
            log.unlink()
        with training(workspace, past=past) as (process, _):
            process.terminate()
        return process.output, live_steps(workspace.root)

    _, step = interrupted(200)
    workspace.set("train.lr=0.02")
    assert "Resuming" not in interrupted(0)[0]
    workspace.set("train.lr=auto")
    with (tmp_path / "lmkiln/optim/muon.py").open("a") as file:
        file.write("EDITED = True\n")
    output, _ = interrupted(0)
    assert "--adopt" in output and "Resuming" not in output

    workspace.lmkiln("run", "train", "--adopt")
    assert workspace.read("train/metrics.json")["resumed_from_step"] == step
    first, second = sorted(run.name for run in runs.iterdir())
    assert "muon at 0.02," in workspace.lmkiln("status")
    assert second in workspace.lmkiln("clean", code=2)
    workspace.lmkiln("clean", first)
    assert [run.name for run in runs.iterdir()] == [second]


@pytest.mark.slow
@pytest.mark.long
def test_an_experiment_in_a_passing_copy_resumes(prepared, tmp_path):
    workspace = copy_of(prepared, tmp_path / "w")
    workspace.call("git", "commit", "-qam", "Shrink the model")
    with workspace.start("dvc", "exp", "run", "--temp", "train") as process:
        wait_until(lambda: process.poll() is not None or live_steps(workspace.root) > 5, "steps")
        family(process)["stages.train"][0].terminate()
        process.communicate()
    step = live_steps(workspace.root)
    assert f"Resuming from step {step}." in workspace.dvc("exp", "run", "--temp", "train")


@pytest.mark.slow
@pytest.mark.parametrize("late", [0, pytest.param(45, marks=pytest.mark.long)])
def test_two_nodes_wait_for_each_other_survive_a_dead_rank_and_tune_together(
    late, prepared, undisturbed, hosts, tmp_path
):
    write_lines(tmp_path / "talk.jsonl", ({"messages": turns} for turns in conversations(60)))
    workspace = copy_of(prepared, tmp_path / "w")
    workspace.set(f"chat.source={tmp_path / 'talk.jsonl'}")
    workspace.lmkiln("remote", str(tmp_path / "storage"))
    if late:
        workspace.set(f"checkpoint.hang_seconds={late - 5}")
    first, second = nodes_like(workspace, hosts)
    with second.start("lmkiln", "run", "chat") as helper:
        try:
            assert any("Waiting for node 0 at first" in line for line in helper.stdout)
            time.sleep(late)
            with training(first, past=50, stage="chat") as (process, _):
                family(helper)[WORKER][0].kill()
            assert process.returncode == 0, process.output
            assert helper.wait(120) == 0
        finally:
            helper.terminate()
    assert first.read("train/metrics.json")["resumed_from_step"] > 0
    assert [plan_of(first, stage)["nodes"] for stage in ("train", "chat")] == [2, 2]
    assert not (second.root / "artifacts/chat/model").exists()
    losses = ([row["loss"] for row in read_log(w.root)[:100]] for w in (first, undisturbed))
    assert next(losses) == pytest.approx(next(losses), abs=1e-3)

    together = [row["loss"] for row in log_of(first, "chat")]
    Workspace(first.root).lmkiln("rerun", "chat")
    assert plan_of(first, "chat")["nodes"] == 1
    assert [row["loss"] for row in log_of(first, "chat")] == pytest.approx(together, abs=1e-3)


@pytest.mark.slow
@pytest.mark.long
def test_two_nodes_are_the_stages_of_a_pipeline(prepared, undisturbed, tmp_path):
    meeting = {"NNODES": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    first, second = (copy_of(prepared, tmp_path / rank, NODE_RANK=rank, **meeting) for rank in "01")
    for node in (first, second):
        node.set("hardware.pipeline_parallel=2", "hardware.processes=1")
    with second.start("lmkiln", "run", "train") as helper:
        try:
            first.lmkiln("run", "train")
            assert helper.wait(120) == 0
        finally:
            helper.terminate()
    (plan,) = first.read("train/plans.json")["plans"]
    assert (plan["nodes"], plan["processes"], plan["pipeline_parallel"]) == (2, 1, 2)
    losses = ([row["loss"] for row in read_log(w.root)[:100]] for w in (first, undisturbed))
    assert next(losses) == pytest.approx(next(losses), abs=1e-3)
