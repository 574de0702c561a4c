"""A running `lmkiln schedule`, for tests to drive through its Prefect server."""

import os
import signal
import time
from contextlib import contextmanager

import httpx

from lmkiln.checkpoint.folder import MANIFEST, step_of
from lmkiln.processes import descendants, is_alive
from tests.helpers import Workspace, wait_until
from tests.scheduling.profiles import prefect_home

YEARLY = "0 0 1 1 *"


class Served:
    """`lmkiln schedule`, and the API of its server."""

    def __init__(self, workspace, port):
        self.workspace, self.port = workspace, port
        self.log = workspace.root.with_suffix(".log")
        self.api = httpx.Client(
            base_url=f"http://127.0.0.1:{port}/api", trust_env=False, timeout=60
        )

    def launch(self, *arguments):
        """Start the command, in a process group of its own as a shell would, with a new log."""
        command = ("lmkiln", "schedule", "--port", str(self.port), *arguments)
        with self.log.open("w") as log:
            self.process = self.workspace.start(*command, stdout=log, process_group=0)
        wait_until(
            lambda: self.process.poll() is not None or "The UI is" in self.log.read_text(), "a UI"
        )
        said = self.log.read_text()
        assert "The UI is" in said, said
        address = said.split("The UI is at ")[1].split()[0]
        self.ui, self.deployment = address.split("/deployments/deployment/")
        return said

    def stop(self, send=os.kill, number=signal.SIGTERM):
        """Signal the command, and wait until it and all that it started have ended."""
        if self.process.poll() is None:
            everyone = descendants(self.process)
            send(self.process.pid, number)
            self.process.wait(120)
            wait_until(lambda: not any(map(is_alive, everyone)), "every process to end")
        print(self.log.read_text())
        return self.process.returncode

    def settings(self):
        return self.call("GET", f"/deployments/{self.deployment}").json()

    def change(self, **fields):
        self.call("PATCH", f"/deployments/{self.deployment}", json=fields)

    def add_schedule(self, **entry):
        self.call("POST", f"/deployments/{self.deployment}/schedules", json=[entry])

    def clear_schedules(self):
        for entry in self.settings()["schedules"]:
            self.call("DELETE", f"/deployments/{self.deployment}/schedules/{entry['id']}")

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

    def logs(self, run):
        return self.post("/logs/filter", logs={"flow_run_id": {"any_": [run]}})

    def tasks(self, run, count):
        """They reach the server a little after the run's own state."""

        def settled():
            found = self.post("/task_runs/filter", flow_runs={"id": {"any_": [run]}})
            done = {t["name"]: t for t in found if t["state_type"] in ("COMPLETED", "FAILED")}
            return len(done) == count and done

        return wait_until(settled, "the tasks", every=0.5)


@contextmanager
def serving(workspace, port, *arguments):
    served = Served(workspace, port)
    try:
        served.launch(*arguments)
        yield served
    finally:
        served.stop()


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
