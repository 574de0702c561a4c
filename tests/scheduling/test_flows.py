"""Flows, workers and sweeps, with a real Prefect server on loopback."""

import json
import os
import re
import signal
import time
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import psutil
import pytest

from lmkiln.checkpoint.folder import MANIFEST, step_of
from lmkiln.processes import descendants, is_alive
from lmkiln.scheduling.deployment import ENTRY, JOB_VARIABLES
from lmkiln.scheduling.text import as_text
from tests.helpers import Workspace, family, free_port, live_steps, stages_run, wait_until
from tests.scheduling.profiles import prefect_home
from tests.scheduling.served import Served, serving

YEARLY = "0 0 1 1 *"
EXTRA_STAGE = """
  count:
    cmd: wc -c artifacts/samples.json > artifacts/count.txt
    deps: [artifacts/samples.json]
    outs: [artifacts/count.txt]

plots:"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flows")
    workspace = Workspace.create(folder / "w", HOME=str(folder))  # a home with no Prefect profile
    graph = workspace.root / "dvc.yaml"
    graph.write_text(graph.read_text().replace("\nplots:", EXTRA_STAGE))
    with serving(workspace, free_port(), "--cron", "* * * * *") as made:
        filters = {"flow_runs": {"state": {"type": {"any_": ["RUNNING"]}}}}
        made.first = wait_until(
            lambda: made.post("/flow_runs/filter", **filters), "cron", every=0.5
        )[0]
        made.clear_schedules()
        yield made


@pytest.fixture
def page(page):
    """The UI does not repeat a request that finds the server's SQLite file locked. A user does."""

    def repeat(route):
        for _ in range(20):
            if (response := route.fetch()).status != 503:
                break
            time.sleep(1)
        route.fulfill(response=response)

    page.route(
        re.compile(r"^http://127\.0\.0\.1:\d+/api/.*/(create_flow_run|set_state|resume)$"), repeat
    )
    return page


def machine(served, folder, name):
    """A workspace with a cache of its own, whose Prefect profile names the shared server."""
    home = prefect_home(
        folder / f"{name}-prefect",
        PREFECT_API_URL=str(served.api.base_url).rstrip("/"),
        PREFECT_API_KEY="pnu_dummy",
        PREFECT_WORKER_HEARTBEAT_SECONDS="2",
    )
    cache = os.environ["LMKILN_CACHE"] if name == "one" else str(folder / f"{name}-cache")
    workspace = Workspace.create(
        folder / name, "checkpoint.every_seconds=1", PREFECT_HOME=home, LMKILN_CACHE=cache
    )
    graph = workspace.root / "dvc.yaml"
    graph.write_text(graph.read_text().partition("\n  evaluate:")[0])  # the rest adds only time
    return workspace


def saved_steps(folder):
    """The steps of the whole checkpoints of every run in a folder."""
    return sorted(step_of(path.parent.name) for path in folder.glob(f"*/[0-9]*/{MANIFEST}"))


def test_text_cannot_leave_its_fence():
    assert as_text("```\n<b>\x1b") == "````text\n```\n<b>\\x1b\n````\n"


def test_a_bad_schedule_is_refused_before_anything_starts(tmp_path):
    workspace = Workspace.create(tmp_path / "w", PREFECT_HOME=str(tmp_path))
    assert "--cron is" in workspace.lmkiln("schedule", "--cron", "nightly", code=2)
    assert "PREFECT_API_URL" in workspace.lmkiln("schedule", "--pool", "gpus", code=2)


@pytest.mark.slow
def test_a_scheduled_run_finishes_and_the_next_is_cached(served):
    assert (
        served.first["auto_scheduled"] and served.end_of(served.first["id"])["name"] == "Completed"
    )
    tasks = served.tasks(served.first["id"], 23)
    assert {task["state_name"] for task in tasks.values()} == {"Completed"}
    assert [edge["id"] for edge in tasks["count"]["task_inputs"]["wait_for"]] == [
        tasks["sample"]["id"]
    ]
    logs = served.post("/logs/filter", logs={"task_run_id": {"any_": [tasks["train"]["id"]]}})
    assert any("tokens/s" in entry["message"] for entry in logs)
    shown = {artifact["key"]: artifact["data"] for artifact in served.post("/artifacts/filter")}
    assert "chosen" in shown["hardware-plan"] and r"val\_bpb" in shown["metrics"]
    assert served.workspace.read("samples.json")[0]["prompt"].split()[0] in shown["samples"]

    again = served.start()
    assert served.end_of(again)["name"] == "Completed"
    states = {name: task["state_name"] for name, task in served.tasks(again, 23).items()}
    assert {name for name, state in states.items() if state != "Cached"} == {"recipe"}


@pytest.mark.slow
def test_a_bad_parameter_fails_at_once(served):
    state = served.end_of(served.start(overrides={"model.arch": "lama"}))
    assert state["type"] == "FAILED" and "llama?" in state["message"]
    assert state["message"].startswith("overrides: model.arch")
    run = served.start(overrides={"tokenizer.vocab_size": "1M"}, target="tokenizer")
    assert served.end_of(run)["message"].startswith("tokenizer.vocab_size")

    def all_logs():  # they are sent in batches, the last after the run's final state
        found = served.post("/logs/filter", logs={"flow_run_id": {"any_": [run]}})
        own = [entry["message"] for entry in found if not entry["task_run_id"]]
        return any(message.startswith("Finished in") for message in own) and found

    logs = wait_until(all_logs, "the flow's last log", every=0.5)
    assert not any("Traceback" in entry["message"] for entry in logs)
    assert [x["level"] for x in logs if x["message"].startswith("error: tokenizer.")] == [40]
    task = served.tasks(run, 5)["tokenizer"]
    assert (task["state_type"], task["run_count"]) == ("FAILED", 1)


@pytest.mark.slow
def test_a_run_from_the_form_is_named_and_shows_its_result(served, page):
    from playwright.sync_api import expect

    page.goto(f"{served.ui}/deployments/deployment/{served.deployment}")
    page.get_by_role("button", name="Run", exact=True).click()
    page.get_by_text("Custom run").click()
    preset, overrides, target = (page.get_by_role("group").nth(n) for n in range(3))
    for box, choice in ((preset, "tinystories-15m"), (target, "count")):
        box.locator("svg").click()  # the arrow: the older UI closes a list that its box opens
        expect(page.get_by_text(choice, exact=True).last).to_be_visible()
        page.keyboard.press("Escape")
    overrides.get_by_role("textbox").fill('{"train": {"lr": 0.005}}')
    with page.expect_response("**/create_flow_run") as created:
        page.get_by_role("button", name="Submit").click()
    assert created.value.ok, created.value.text()
    run = created.value.json()["id"]
    message = served.end_of(run)["message"]

    entry = json.loads(served.workspace.lmkiln("runs", "--json"))[-1]
    assert message == f"Verdict: {entry['metrics']['verdict']}"
    assert f" --from {entry['name']}`" in message
    name, loss = entry["name"], f"{entry['metrics']['val_loss']:.4f}"
    page.set_viewport_size({"width": 1280, "height": 2000})  # only rows in view are drawn
    page.goto(f"{served.ui}/runs")
    expect(page.get_by_text(f"{name} train.lr=0.005 loss {loss}")).to_be_visible()
    own = served.post("/artifacts/filter", flow_runs={"id": {"any_": [run]}})
    links = {x["key"]: f"{served.ui}/artifacts/artifact/{x['id']}" for x in own}
    page.goto(links["loss"])
    page.wait_for_function(
        "[...document.images].some(x => x.src[0] == 'd' && x.naturalWidth > 300)"
    )
    page.goto(links["result"])
    expect(page.get_by_role("cell", name=loss)).to_be_visible()
    report = served.workspace.root / ".lmkiln/runs" / name / "report.html"
    expect(page.get_by_text(f"Report: {report}")).to_be_visible()
    expect(page.get_by_text(f"lmkiln runs --get {name}")).to_be_visible()
    assert f"<h1>{name}</h1>" in report.read_text() and list(report.parent.glob("export/hf/*"))


@pytest.mark.slow
def test_the_buttons_suspend_resume_and_cancel_training(served, page):
    root = served.workspace.root
    run = served.start(overrides={"train.tokens": "256M"}, target="train")

    def press(button, confirmation):
        page.goto(f"{served.ui}/runs/flow-run/{run}")
        page.get_by_role("button", name=button, exact=True).click()
        page.get_by_role("dialog").get_by_role("button", name=confirmation).click()

    def stopped(times):
        tasks = served.post("/task_runs/filter", flow_runs={"id": {"any_": [run]}})
        return [x["state_name"] for x in tasks if x["name"] == "train"] == ["Cancelled"] * times

    def last_polled():  # a deployment shows as Not Ready once that is a minute ago
        queues = served.post(f"/work_pools/{served.settings()['work_pool_name']}/queues/filter")
        return queues[0]["last_polled"]

    wait_until(lambda: live_steps(root) > 5, "steps")
    polled = last_polled()
    wait_until(lambda: last_polled() != polled, "a poll during the run", every=0.5)
    press("Suspend", "Submit")
    wait_until(lambda: stopped(1), "the suspension", every=0.5)
    step = live_steps(root)
    assert saved_steps(root / ".lmkiln/checkpoints") == [step]
    press("Resume", "Submit")
    wait_until(lambda: live_steps(root) > step + 5, "more steps")
    assert f"Resuming from step {step:,}." in served.log.read_text()
    press("Cancel", "Confirm")
    assert served.end_of(run)["type"] == "CANCELLED"
    wait_until(lambda: stopped(2), "the cancellation", every=0.5)
    assert saved_steps(root / ".lmkiln/checkpoints")[-1] == live_steps(root) > step
    assert "Traceback" not in served.log.read_text()
    served.workspace.lmkiln("clean", "--all")


@pytest.mark.slow
@pytest.mark.long
def test_cancelling_saves_and_the_next_run_resumes_through_a_dead_server_and_rank(served):
    served.end_of(served.first["id"])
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
    served.end_of(served.first["id"])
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
