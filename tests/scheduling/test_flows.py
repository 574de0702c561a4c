"""Flows, workers and sweeps, with a real Prefect server on loopback."""

import json
import os
import time
from contextlib import contextmanager

import httpx
import psutil
import pytest

from lmkiln.processes import is_alive
from lmkiln.scheduling.artifacts import as_text
from tests.helpers import Workspace, family, free_port, live_steps, stages_run, wait_until

EXTRA_STAGE = """
  count:
    cmd: wc -c artifacts/samples.json > artifacts/count.txt
    deps: [artifacts/samples.json]
    outs: [artifacts/count.txt]

plots:"""


class Served:
    """`lmkiln schedule`, and the API of its server."""

    def __init__(self, workspace, port, log):
        self.workspace, self.log = workspace, log
        self.api = httpx.Client(
            base_url=f"http://127.0.0.1:{port}/api", trust_env=False, timeout=60
        )

    def post(self, path, **body):
        return self.call("POST", path, json=body).json()

    def call(self, method, path, **options):
        """The server answers 503 while its SQLite file is locked, and its own client retries."""
        for _ in range(20):
            if (response := self.api.request(method, path, **options)).status_code != 503:
                break
            time.sleep(1)
        return response.raise_for_status()

    def start(self, **parameters):
        return self.post(f"/deployments/{self.deployment}/create_flow_run", parameters=parameters)[
            "id"
        ]

    def state(self, run):
        return self.call("GET", f"/flow_runs/{run}").json()["state"]

    def end_of(self, run):
        final = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")
        wait_until(lambda: self.state(run)["type"] in final, "the run", 400, every=0.5)
        return self.state(run)

    def tasks(self, run, count):
        """They reach the server a little after the run's own state."""

        def settled():
            found = self.post("/task_runs/filter", flow_runs={"id": {"any_": [run]}})
            done = {t["name"]: t for t in found if t["state_type"] in ("COMPLETED", "FAILED")}
            return len(done) == count and done

        return wait_until(settled, "the tasks", every=0.5)


@contextmanager
def serving(workspace, port, *arguments):
    served = Served(workspace, port, workspace.root.with_suffix(".log"))
    with served.log.open("w") as log:
        served.process = process = workspace.start("lmkiln", "schedule", *arguments, stdout=log)
    try:
        wait_until(
            lambda: process.poll() is not None or "The UI is" in served.log.read_text(), "a UI"
        )
        served.deployment = served.log.read_text().split("/deployments/deployment/")[1].split()[0]
        yield served
    finally:
        everyone = (
            psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
        )
        process.terminate()
        process.wait(120)
        print(served.log.read_text())
    wait_until(lambda: not any(map(is_alive, everyone)), "every process to end")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    workspace, port = Workspace.create(tmp_path_factory.mktemp("flows") / "w"), free_port()
    graph = workspace.root / "dvc.yaml"
    graph.write_text(graph.read_text().replace("\nplots:", EXTRA_STAGE))
    with serving(workspace, port, "--port", str(port), "--cron", "* * * * *") as made:
        filters = {"flow_runs": {"state": {"type": {"any_": ["RUNNING"]}}}}
        made.first = wait_until(
            lambda: made.post("/flow_runs/filter", **filters), "cron", every=0.5
        )[0]
        for schedule in made.call("GET", f"/deployments/{made.deployment}/schedules").json():
            made.call("DELETE", f"/deployments/{made.deployment}/schedules/{schedule['id']}")
        yield made


def test_text_cannot_leave_its_fence():
    assert as_text("```\n<b>\x1b") == "````text\n```\n<b>\\x1b\n````\n"


def test_a_bad_schedule_is_refused_before_anything_starts(tmp_path):
    workspace = Workspace.create(tmp_path / "w")
    assert "--cron is" in workspace.lmkiln("schedule", "--cron", "nightly", code=2)
    assert "PREFECT_API_URL" in workspace.lmkiln("schedule", "--pool", "gpus", code=2)


@pytest.mark.slow
def test_a_scheduled_run_finishes_and_the_next_is_cached(served):
    assert (
        served.first["auto_scheduled"] and served.end_of(served.first["id"])["name"] == "Completed"
    )
    tasks = served.tasks(served.first["id"], 14)
    assert {task["state_name"] for task in tasks.values()} == {"Completed"}
    assert [edge["id"] for edge in tasks["count"]["task_inputs"]["wait_for"]] == [
        tasks["sample"]["id"]
    ]
    logs = served.post("/logs/filter", logs={"task_run_id": {"any_": [tasks["train"]["id"]]}})
    assert any("tokens/s" in entry["message"] for entry in logs)
    shown = {artifact["key"]: artifact["data"] for artifact in served.post("/artifacts/filter")}
    assert "chosen" in shown["hardware-plan"] and "val_bpb" in shown["metrics"]
    assert "We must" in shown["samples"]

    again = served.start()
    assert served.end_of(again)["name"] == "Completed"
    states = {name: task["state_name"] for name, task in served.tasks(again, 14).items()}
    assert {name for name, state in states.items() if state != "Cached"} == {"recipe"}


@pytest.mark.slow
def test_a_bad_parameter_fails_at_once(served):
    state = served.end_of(served.start(overrides={"model.arch": "lama"}))
    assert state["type"] == "FAILED" and "Did you mean llama?" in state["message"]
    run = served.start(overrides={"tokenizer.vocab_size": "1M"}, target="tokenizer")
    assert served.end_of(run)["type"] == "FAILED"
    task = served.tasks(run, 4)["tokenizer"]
    assert (task["state_type"], task["run_count"]) == ("FAILED", 1)


@pytest.mark.slow
def test_cancelling_saves_and_the_next_run_resumes_through_a_dead_server_and_rank(served):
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
def test_a_sweep_on_two_workers_with_a_workspace_each(served, tmp_path):
    address, machines = str(served.api.base_url).rstrip("/"), []
    for name in ("one", "two", "laptop"):
        cache = os.environ["LMKILN_CACHE"] if name == "one" else str(tmp_path / f"{name}-cache")
        variables = {
            "PREFECT_API_URL": address,
            "PREFECT_HOME": str(tmp_path),
            "LMKILN_CACHE": cache,
        }
        machines.append(Workspace.create(tmp_path / name, **variables))
        graph = machines[-1].root / "dvc.yaml"
        graph.write_text(graph.read_text().partition("\n  evaluate:")[0])  # the rest adds only time
        machines[-1].lmkiln("remote", str(tmp_path / "storage"))
    one, two, laptop = machines
    laptop.set("model.width=48")
    with serving(one, 0, "--pool", "gpus") as first, serving(two, 0, "--pool", "gpus") as second:
        said = laptop.lmkiln("sweep", "train.lr=0.01,0.02", "--pool", "gpus")
    assert stages_run(said) == set()
    logs = [worker.log.read_text() for worker in (first, second)]
    assert [log.count("Running stage 'train'") for log in logs] == [1, 1]
    assert "".join(logs).count("Running stage 'tokenize'") == 1
    runs = json.loads(laptop.lmkiln("runs", "--json"))
    assert sorted((r["params"]["train.lr"], r["params"]["model.width"]) for r in runs) == [
        (0.01, 48),
        (0.02, 48),
    ]
