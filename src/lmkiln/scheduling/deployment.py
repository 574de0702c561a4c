"""The flow's deployment and its schedules.

It has the name of its work pool, whose workers each bring a workspace.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import (
    DeploymentScheduleCreate,
    DeploymentUpdate,
    WorkPoolCreate,
)
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import DeploymentSchedule
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from prefect.exceptions import MissingFlowError, ObjectAlreadyExists, ObjectNotFound, ScriptError
from prefect.flows import Flow, load_flow_from_entrypoint
from prefect.workers.process import ProcessWorker
from pydantic import ValidationError

from lmkiln.console import duration, say, warn
from lmkiln.errors import LmkilnError
from lmkiln.recipe.params_file import preset_files
from lmkiln.scheduling import failures
from lmkiln.workspace.graph import read_graph
from lmkiln.workspace.template import template_folder

FLOW = "lmkiln"
ENTRY = "flows/pipeline.py:pipeline"
WORKSPACE_VARIABLE = "LMKILN_WORKSPACE"
JOB_VARIABLES = {"command": "python -m prefect.engine"}  # the default may install packages
PAUSED_TAG = "paused-until-served"


@contextmanager
def client() -> Iterator[SyncPrefectClient]:
    with failures.explained(), get_client(sync_client=True) as connected:
        yield connected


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
    """Create the deployment, or update what the code decides and keep what users have set.

    It gets no concurrency limit: a run that cannot renew its lease with the server is killed.
    """
    flow = _load_flow(root)
    template = ProcessWorker.get_default_base_job_template()
    try:
        api.read_work_pool(pool)  # first, since a worker's key may not be allowed to create one
    except ObjectNotFound:
        with suppress(ObjectAlreadyExists):
            api.create_work_pool(
                WorkPoolCreate(name=pool, type="process", base_job_template=template)
            )
    directory = {"directory": "{{ $" + WORKSPACE_VARIABLE + " }}"}
    code: dict[str, Any] = {
        "entrypoint": ENTRY,
        "pull_steps": [{"prefect.deployments.steps.set_working_directory": directory}],
        "parameter_openapi_schema": _form(flow.parameters.model_dump_for_openapi(), root),
        "enforce_parameter_schema": False,  # the flow knows of new presets, and says more
    }
    if identity := find(api, pool):  # creating it again would replace its schedules and the rest
        _update(api, api.read_deployment(identity), code)
    else:
        identity = api.create_deployment(
            api.create_flow_from_name(FLOW),
            name=pool,
            description=(flow.description or "").partition("\n")[0],
            work_pool_name=pool,
            job_variables=JOB_VARIABLES,
            **code,
        )
    if cron:
        _replace_schedules(api, identity, cron)
    return identity


def _form(schema: dict[str, Any], root: Path) -> dict[str, Any]:
    """Make the UI show each parameter as a box or a list. For `X | None`, it first asks which."""
    choices = {"preset": [*preset_files(template_folder(), root)], "target": [*read_graph(root)]}
    for name, field in schema["properties"].items():
        kinds = [kind for kind in field.get("anyOf", []) if kind != {"type": "null"}]
        if len(kinds) == 1 and field.get("default") is None:
            plain = {key: field[key] for key in field.keys() - {"anyOf", "default"}} | kinds[0]
            schema["properties"][name] = plain | (
                {"enum": choices[name]} if name in choices else {}
            )
    return schema


def _load_flow(root: Path) -> Flow[..., Any]:
    try:
        return load_flow_from_entrypoint(str(root / ENTRY), use_placeholder_flow=False)
    except (ScriptError, MissingFlowError) as error:  # not to be blamed on the server
        raise LmkilnError(f"Cannot load {ENTRY}. {error}") from None


def _update(api: SyncPrefectClient, found: DeploymentResponse, code: dict[str, Any]) -> None:
    """Send the server the fields of `code` that have changed, and no others."""
    wanted = code | {"job_variables": JOB_VARIABLES | (found.job_variables or {})}
    if found.work_pool_name is None:  # its pool was deleted
        wanted["work_pool_name"] = found.name
    elif found.work_pool_name != found.name:
        warn(f"The deployment was moved to the pool {found.work_pool_name}, so runs go there.")
    if changed := {key: value for key, value in wanted.items() if getattr(found, key) != value}:
        try:
            api.update_deployment(found.id, DeploymentUpdate.model_validate(changed))
        except httpx.HTTPStatusError as error:
            if error.response.status_code != httpx.codes.CONFLICT:
                raise
            # Not fatal: the UI, where this is mended, may be up only while this command is.
            warn(
                f"The deployment's settings do not fit {ENTRY}, so it is not updated "
                f"({failures.reason(error)}). Change them in the UI, and start this again."
            )


def _replace_schedules(api: SyncPrefectClient, identity: UUID, cron: CronSchedule) -> None:
    """Make `cron` the deployment's only schedule. One that equals it stays as the UI left it."""
    entries = api.read_deployment_schedules(identity)
    kept = next((entry for entry in entries if entry.schedule == cron), None)
    if kept is None:
        api.create_deployment_schedules(identity, [DeploymentScheduleCreate(schedule=cron)])
    for entry in entries:
        if entry is not kept:
            say(f"--cron replaces the schedule {_timing(entry)}.")
            api.delete_deployment_schedule(identity, entry.id)


def _timing(entry: DeploymentSchedule) -> str:
    if isinstance(entry.schedule, CronSchedule):
        return f"at {entry.schedule.cron} ({entry.schedule.timezone or 'UTC'})"
    if isinstance(entry.schedule, IntervalSchedule):
        return f"every {duration(entry.schedule.interval.total_seconds())}"
    return "by a recurrence rule"


def describe_schedules(api: SyncPrefectClient, identity: UUID) -> str:
    """Return when runs start, as the end of the sentence "Runs start ..."."""
    found = api.read_deployment(identity)
    if found.paused:
        return "by hand, since the deployment is paused in the UI"
    active = [_timing(entry) for entry in found.schedules if entry.active]
    when = f"{', '.join(active)}, and by hand" if active else "by hand"
    off = [_timing(entry) for entry in found.schedules if not entry.active]
    return when + (f". Turned off in the UI: {', '.join(off)}" if off else "")


def pause(api: SyncPrefectClient, identity: UUID) -> None:
    """Pause the schedules until `resume`. A tag tells this from a pause by the user."""
    with suppress(ObjectNotFound):  # the user has deleted it
        found = api.read_deployment(identity)
        if not found.paused and any(entry.active for entry in found.schedules):
            tags = sorted({*found.tags, PAUSED_TAG})
            api.update_deployment(identity, DeploymentUpdate(paused=True, tags=tags))


def resume(api: SyncPrefectClient, identity: UUID) -> None:
    """Undo `pause`, and no other pause."""
    if PAUSED_TAG in (tags := api.read_deployment(identity).tags):
        others = [tag for tag in tags if tag != PAUSED_TAG]
        api.update_deployment(identity, DeploymentUpdate(paused=False, tags=others))


def drop_missed_runs(api: SyncPrefectClient, identity: UUID) -> None:
    """Delete the runs that a schedule made and that are overdue. Those started by hand stay."""
    overdue = FlowRunFilter.model_validate(
        {
            "deployment_id": {"any_": [identity]},
            "state": {"name": {"any_": ["Scheduled", "Late"]}},
            "expected_start_time": {"before_": datetime.now(UTC)},
        }
    )
    missed: list[UUID] = []
    offset = 0
    while page := api.read_flow_runs(flow_run_filter=overdue, offset=offset):
        missed += [run.id for run in page if run.auto_scheduled and not run.run_count]
        offset += len(page)
    for run_id in missed:
        with suppress(ObjectNotFound):
            api.delete_flow_run(run_id)
    if missed:
        say(f"Skipping the scheduled runs that fell due while nobody served them: {len(missed):,}.")
