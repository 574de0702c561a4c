"""A flow run saves when it is cancelled, or loses its server, a rank or its terminal."""

import json
import os
import signal
from contextlib import suppress

import pytest

from lmkiln.processes import is_alive
from tests.helpers import family, live_steps, wait_until
from tests.scheduling.served import YEARLY, Served, machine, saved_steps


@pytest.mark.slow
@pytest.mark.long
def test_cancelling_saves_and_the_next_run_resumes_through_a_dead_server_and_rank(served):
    served.end_of(served.start(target="train"))
    root, weights = served.workspace.root, served.workspace.weights()
    params = (root / "params.yaml").read_bytes()
    overrides = {
        "train.tokens": 2000 * 256,
        "checkpoint.restarts": 0,
        "checkpoint.every_seconds": 1,
    }
    run = served.start(overrides=overrides, target="train")
    wait_until(lambda: live_steps(root) > 5, "steps")
    members = family(served.process)
    served.post(f"/flow_runs/{run}/set_state", state={"type": "CANCELLING"})
    assert served.end_of(run)["type"] == "CANCELLED"
    working = [p for name, group in members.items() if name != "prefect" for p in group]
    wait_until(lambda: not any(map(is_alive, working)), "the run's processes to end")
    step = live_steps(root)

    run = served.start(overrides=overrides, target="train", note="resumed")
    wait_until(lambda: live_steps(root) > step + 5, "more steps")
    assert f"Resuming from step {step:,}." in served.log.read_text()
    members = family(served.process)
    members["prefect"][0].kill()
    reached = live_steps(root)
    wait_until(lambda: live_steps(root) > reached + 50, "steps with no server")
    members["lmkiln.training.worker"][0].kill()
    wait_until(lambda: "being started again" in served.log.read_text(), "a new server")
    wait_until(
        lambda: "Trained to" in served.log.read_text().split("being started again")[-1],
        "the end",
        400,
    )
    assert served.end_of(run)["name"] == "Completed"
    assert served.workspace.weights() == weights and (root / "params.yaml").read_bytes() == params
    last = json.loads(served.workspace.lmkiln("runs", "--json"))[-1]
    assert last["note"] == "resumed" and last["metrics"]["resumed_from_step"] >= step


@pytest.mark.slow
@pytest.mark.long
def test_a_hangup_saves_and_a_restart_keeps_what_was_set_in_the_ui(served):
    root, overrides = served.workspace.root, {"train.tokens": 1_000_000 * 256}
    served.add_schedule(schedule={"cron": YEARLY}, parameters={"target": "probe"})
    served.change(parameters={"note": "from the UI"}, tags=["mine"], description="Mine.")
    before = served.settings()
    run = served.start(overrides=overrides, target="train")
    wait_until(lambda: live_steps(root) > 5, "steps")
    assert saved_steps(root / ".lmkiln/checkpoints") == []
    earlier = served.log.read_text()  # other tests have made runs fail

    code = served.stop(os.killpg, signal.SIGHUP)  # as a shell passes it on to a job
    stopping = served.log.read_text().removeprefix(earlier)
    starting = served.launch()  # before any check, since later tests need the server
    assert code == 0 and "Traceback" not in stopping
    assert saved_steps(root / ".lmkiln/checkpoints") == [live_steps(root)]
    assert f"Runs start at {YEARLY} (UTC), and by hand." in starting
    after = served.settings()
    for field in ("id", "schedules", "parameters", "tags", "description", "paused"):
        assert after[field] == before[field]
    assert served.state(run)["type"] == "CRASHED"
    served.clear_schedules()
    served.change(parameters={})
    served.workspace.lmkiln("clean", "--all")


@pytest.mark.slow
@pytest.mark.long
def test_closing_the_terminal_saves(served, tmp_path):
    workspace, (window, terminal) = machine(served, tmp_path, "one"), os.openpty()
    workspace.set("checkpoint.every_seconds=300", "train.tokens=256M")
    own = Served(workspace, served.port)
    own.process = workspace.start(
        "lmkiln", "schedule", "--pool", "terminal", preexec_fn=lambda: os.login_tty(terminal)
    )
    os.close(terminal)
    os.set_blocking(window, False)

    def training():
        with own.log.open("ab") as log, suppress(BlockingIOError):
            log.write(os.read(window, 65536))
        return live_steps(workspace.root) > 5

    try:
        wait_until(lambda: training() or "The UI is" in own.log.read_text(), "a UI")
        own.deployment = own.call("GET", "/deployments/name/lmkiln/terminal").json()["id"]
        own.start()
        wait_until(training, "steps", 400)
    finally:
        code = own.stop(lambda *_: os.close(window))
    assert code == 0
    assert saved_steps(workspace.root / ".lmkiln/checkpoints") == [live_steps(workspace.root)]
