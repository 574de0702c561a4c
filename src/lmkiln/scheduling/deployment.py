"""The flow's deployment. It has the name of its work pool, whose workers each bring a workspace."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolCreate
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound
from prefect.flows import Flow, load_flow_from_entrypoint
from prefect.workers.process import ProcessWorker
from pydantic import ValidationError

from lmkiln.errors import LmkilnError
from lmkiln.pipeline.remote import without_secrets
from lmkiln.scheduling.server import API_VARIABLE

FLOW = "lmkiln"
ENTRY = "flows/pipeline.py:pipeline"
WORKSPACE_VARIABLE = "LMKILN_WORKSPACE"


@contextmanager
def client() -> Iterator[SyncPrefectClient]:
    try:
        with get_client(sync_client=True) as connected:
            yield connected
    except (httpx.HTTPError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise LmkilnError(
            without_secrets(f"The Prefect server at {os.environ[API_VARIABLE]} fails: {reason}")
            + f" Check {API_VARIABLE}."
        ) from None


def cron_schedule(cron: str, timezone: str) -> CronSchedule:
    try:
        return CronSchedule(cron=cron, timezone=timezone)
    except ValidationError as invalid:
        if invalid.errors()[0]["loc"][:1] == ("timezone",):
            raise LmkilnError(f"--timezone is {timezone}. Name one such as Europe/Paris.") from None
        raise LmkilnError(
            f'--cron is "{cron}", and should be minute, hour, day, month and weekday, '
            'as "0 2 * * *".'
        ) from None


def find(api: SyncPrefectClient, pool: str) -> UUID | None:
    with suppress(ObjectNotFound):
        return api.read_deployment_by_name(f"{FLOW}/{pool}").id
    return None


def register(api: SyncPrefectClient, root: Path, pool: str, cron: CronSchedule | None) -> UUID:
    """It has no concurrency limit: a run that cannot renew its lease with the server is killed."""
    flow: Flow[..., Any] = load_flow_from_entrypoint(str(root / ENTRY), use_placeholder_flow=False)
    template = ProcessWorker.get_default_base_job_template()
    with suppress(ObjectAlreadyExists):
        api.create_work_pool(WorkPoolCreate(name=pool, type="process", base_job_template=template))
    directory = {"directory": "{{ $" + WORKSPACE_VARIABLE + " }}"}
    return api.create_deployment(
        api.create_flow_from_name(FLOW),
        name=pool,
        description=(flow.description or "").partition("\n")[0],
        schedules=[DeploymentScheduleCreate(schedule=cron)] if cron else [],
        work_pool_name=pool,
        entrypoint=ENTRY,
        pull_steps=[{"prefect.deployments.steps.set_working_directory": directory}],
        parameter_openapi_schema=flow.parameters.model_dump_for_openapi(),
        job_variables={"command": "python -m prefect.engine"},  # the default may install packages
    )
