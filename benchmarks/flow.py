"""A flow run in which every stage is cached, from its creation on the server to its end."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from lmkiln.console import say
from lmkiln.recipe.params_file import set_params
from lmkiln.runner.workspaces import create_workspace

PORT = 4271


def seconds_of_a_run(api: httpx.Client, deployment: str) -> float:
    started = time.perf_counter()
    run = api.post(f"/deployments/{deployment}/create_flow_run", json={}).json()["id"]
    while (state := api.get(f"/flow_runs/{run}").json()["state_type"]) != "COMPLETED":
        if state in ("FAILED", "CRASHED"):
            raise RuntimeError(f"The flow run ended as {state}.")
        time.sleep(0.25)
    return time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        create_workspace(root := Path(folder, "w"), "demo")
        set_params(root, {"train.tokens": 20_480})
        lmkiln = [sys.executable, "-m", "lmkiln"]
        subprocess.run([*lmkiln, "run"], cwd=root, check=True, stdout=subprocess.DEVNULL)
        with (log := Path(folder, "log")).open("w") as output:
            served = subprocess.Popen(
                [*lmkiln, "schedule", f"--port={PORT}"], cwd=root, stdout=output
            )
        try:
            while "The UI is" not in log.read_text() and served.poll() is None:
                time.sleep(0.5)
            deployment = log.read_text().split("/deployment/")[1].split()[0]
            api = httpx.Client(base_url=f"http://127.0.0.1:{PORT}/api", trust_env=False, timeout=60)
            for _ in range(3):
                time.sleep(10)  # until the server has settled, and the last run's process gone
                say(f"a cached flow run: {seconds_of_a_run(api, deployment):.1f} s")
        finally:
            served.terminate()
            served.wait()


if __name__ == "__main__":
    main()
