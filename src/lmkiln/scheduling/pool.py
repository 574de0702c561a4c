"""A sweep on a work pool. Its results come back through shared storage."""

import hashlib
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun

from lmkiln.console import say
from lmkiln.errors import LmkilnError
from lmkiln.pipeline.params_file import load_params, recipe_values
from lmkiln.pipeline.passage import workspace_for
from lmkiln.pipeline.remote import has_remote
from lmkiln.pipeline.sweep import Outcome, Point, describe, run_here, run_points
from lmkiln.scheduling import deployment

POLL_SECONDS = 2
DATA_KEYS = ("data.", "tokenizer.", "model.init")


def run_on_pool(root: Path, pool: str, points: Sequence[Point], note: str | None) -> list[Outcome]:
    if not has_remote(root):
        raise LmkilnError("--pool needs shared storage. Set it with `lmkiln remote URL`.")
    with deployment.client() as api:
        if (target := deployment.find(api, pool)) is None:
            raise LmkilnError(f"There is no pool {pool}. `lmkiln schedule --pool {pool}` makes it.")
        recipes = _recipes(root, points)
        by_data = {
            str([value for key, value in recipe.items() if key.startswith(DATA_KEYS)]): recipe
            for recipe in recipes.values()
        }
        say("Preparing the data.")  # first, or every machine would prepare its own
        for run in [
            _submit(api, target, "data", {"overrides": recipe, "target": "tokenize"})
            for recipe in by_data.values()
        ]:
            _wait(api, run)
        submitted = {
            name: _submit(api, target, name, {"overrides": recipe, "note": note})
            for name, recipe in recipes.items()
        }

        def collect(point: Point) -> str | None:
            if (run := submitted.get(describe(point))) and (problem := _wait(api, run)):
                raise LmkilnError(problem)
            return run_here(root, point, note, may_run=False)  # this enters it in the journal

        return run_points(points, collect)


def _recipes(root: Path, points: Sequence[Point]) -> dict[str, Point]:
    """Whole recipes, since a worker's params.yaml may differ. An invalid point has none."""
    recipes = {}
    for point in points:
        try:
            with workspace_for(root, None, point, computes=False) as scratch:
                recipes[describe(point)] = recipe_values(load_params(scratch))
        except LmkilnError:
            continue  # collecting it meets the same error, and reports it
    return recipes


def _submit(api: SyncPrefectClient, target: UUID, name: str, parameters: dict[str, Any]) -> FlowRun:
    """A sweep that is started again takes up its unfinished runs, and does not double them."""
    key = hashlib.sha256(json.dumps([str(target), parameters], sort_keys=True).encode()).hexdigest()
    while True:
        run = api.create_flow_run_from_deployment(
            target, parameters=parameters, name=name, idempotency_key=key
        )
        if not (run.state and run.state.is_final()):
            return run
        key = f"after {run.id}"


def _wait(api: SyncPrefectClient, run: FlowRun) -> str | None:
    """Returns what went wrong, if anything did."""
    while not ((state := api.read_flow_run(run.id).state) and state.is_final()):
        time.sleep(POLL_SECONDS)
    return None if state.is_completed() else f"{state.name} on the pool: {state.message}"
