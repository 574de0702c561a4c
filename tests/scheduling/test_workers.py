"""Workers that share a real Prefect server on loopback: their schedules, and sweeps on them."""

import json
import re
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import psutil
import pytest

from lmkiln.processes import descendants, is_alive
from lmkiln.scheduling.deployment import ENTRY, JOB_VARIABLES
from tests.helpers import Workspace, live_steps, stages_run, wait_until
from tests.scheduling.served import YEARLY, Served, machine, saved_steps, serving


def test_a_bad_schedule_is_refused_before_anything_starts(tmp_path):
    workspace = Workspace.create(tmp_path / "w", PREFECT_HOME=str(tmp_path))
    assert "--cron is" in workspace.lmkiln("schedule", "--cron", "nightly", code=2)
    assert "PREFECT_API_URL" in workspace.lmkiln("schedule", "--pool", "gpus", code=2)


@pytest.mark.slow
def test_only_cron_replaces_the_schedules_on_the_server_of_a_profile(served, tmp_path):
    with serving(machine(served, tmp_path, "one"), served.port, "--cron", YEARLY) as own:
        assert "Using the Prefect server at http://127.0.0.1:" in own.log.read_text()
        own.add_schedule(schedule={"interval": 86400 * 30}, active=False)
        own.change(parameters={"note": "from the UI"}, job_variables={"env": {"MINE": "1"}})
        own.change(entrypoint="flows/older.py:pipeline")  # what the code decides is put right
        before = own.settings()["schedules"]
        assert own.stop() == 0 and own.settings()["paused"]  # or unserved runs would pile up

        assert "Turned off in the UI: every 30.0 days" in own.launch()
        assert own.settings()["schedules"] == before and not own.settings()["paused"]
        own.change(paused=True)
        own.stop()

        said = own.launch("--cron", "0 0 2 2 *")
        assert said.count("--cron replaces the schedule") == 2 and "paused in the UI" in said
        after = own.settings()
        assert [entry["schedule"]["cron"] for entry in after["schedules"]] == ["0 0 2 2 *"]
        assert after["parameters"] == {"note": "from the UI"} and after["paused"]
        assert after["job_variables"] == JOB_VARIABLES | {"env": {"MINE": "1"}}
        assert after["entrypoint"] == ENTRY


@pytest.mark.slow
@pytest.mark.long
def test_scheduled_runs_that_nobody_served_are_skipped(served, tmp_path):
    with serving(machine(served, tmp_path, "one"), served.port, "--pool", "idle") as own:
        own.stop()
        own.change(parameters={"target": "recipe"})
        own.add_schedule(schedule={"interval": 10})

        def overdue():
            found = own.post(
                "/flow_runs/filter",
                deployments={"id": {"any_": [own.deployment]}},
                flow_runs={"expected_start_time": {"before_": datetime.now(UTC).isoformat()}},
            )
            return {run["id"] for run in found}

        missed, by_hand = wait_until(overdue, "an overdue run", every=1), own.start()
        assert "Skipping the scheduled runs" in own.launch("--pool", "idle")
        own.clear_schedules()
        assert not missed & overdue() and own.end_of(by_hand)["type"] == "COMPLETED"


@contextmanager
def sweeping(served, folder, values):
    """Start a sweep on two workers. Yield it, the one that trains past step 100, and the other."""
    one, two, laptop = machines = [machine(served, folder, n) for n in ("one", "two", "laptop")]
    for workspace in machines:
        workspace.lmkiln("remote", str(folder / "storage"))
    laptop.set("model.width=48")
    pool = ("--pool", folder.name)
    with serving(one, served.port, *pool) as first, serving(two, served.port, *pool) as second:
        first.change(parameters={"target": "probe"})  # a default, which a sweep must not take
        sweep = Served(laptop, served.port)
        with sweep.log.open("w") as log:
            sweep.process = laptop.start("lmkiln", "sweep", values, *pool, stdout=log)
        try:
            wait_until(
                lambda: max(saved_steps(folder / "storage/resume"), default=0) > 100,
                "a checkpoint in shared storage",
                400,
                every=0.1,
            )
            yield sweep, *sorted((first, second), key=lambda w: -live_steps(w.workspace.root))
        finally:
            sweep.stop()


@pytest.mark.slow
@pytest.mark.long
def test_a_sweep_on_two_workers_resumes_the_point_of_one_that_is_killed(served, tmp_path):
    with sweeping(served, tmp_path, "train.tokens=5120,384000") as (sweep, victim, survivor):
        for process in [victim.process, *descendants(victim.process)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        assert sweep.process.wait(400) == 0
    said = sweep.log.read_text()
    assert stages_run(said) == set()
    assert said.count("Submitting it again") == 1 and "has stopped answering" in said
    logs = [worker.log.read_text() for worker in (victim, survivor)]
    assert "".join(logs).count("Running stage 'tokenize'") == 1
    assert "".join(logs).count("Running stage 'train'") == 3
    fetched = re.search(r"Fetched the checkpoint of step ([\d,]+) from shared", logs[1])[1]
    assert f"Resuming from step {fetched}." in logs[1]
    runs = json.loads(sweep.workspace.lmkiln("runs", "--json"))
    assert [(r["params"]["train.tokens"], r["params"]["model.width"]) for r in runs] == [
        (5120, 48),
        (384000, 48),
    ]
    assert runs[1]["metrics"]["resumed_from_step"] == int(fetched.replace(",", "")) > 100


@pytest.mark.slow
@pytest.mark.long
def test_a_flow_saves_and_stops_when_only_its_worker_is_killed(served, tmp_path):
    with sweeping(served, tmp_path, "train.tokens=384000") as (sweep, victim, survivor):
        orphans = descendants(victim.process)
        victim.process.kill()
        wait_until(lambda: not any(map(is_alive, orphans)), "the flow to end")
        step = live_steps(victim.workspace.root)
        assert sweep.process.wait(400) == 0
    assert f"Resuming from step {step:,}." in survivor.log.read_text()
