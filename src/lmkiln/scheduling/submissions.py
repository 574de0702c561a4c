"""Submit runs to a work pool and wait for them. One that loses its worker is submitted again."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.client.schemas.objects import FlowRun, StateType, Worker, WorkerStatus
from prefect.states import Crashed

from lmkiln.console import say, warn
from lmkiln.files import digest
from lmkiln.scheduling import failures

POLL_SECONDS = 2
RESUBMISSIONS = 5
RECONNECT_SECONDS = 60  # Prefect's client backs off for up to about 40
STALLED_SECONDS = 30  # a poll this slow hid an outage behind the client's retries
PAGE = 200  # the most runs that the server lists at once
CANCELLED = "Cancelled on the pool."
CANCELLING = (StateType.CANCELLING, StateType.CANCELLED)
# Every parameter is given, or a default set in the UI would change what a sweep computes.
NO_DEFAULTS = dict.fromkeys(("preset", "overrides", "target", "note"))
MISSED_HEARTBEATS = 3  # as the server counts, to show a worker as offline
DEFAULT_INTERVAL = 30  # Prefect's, in seconds
LEAST_SILENCE = 20  # seconds; a busy machine can be late by several


@dataclass
class Submission:
    name: str
    parameters: dict[str, Any]
    run: UUID | None = None  # None while it is to be submitted
    resubmissions: int = 0
    ended: bool = False
    problem: str | None = None


class Submissions:
    """A sweep's runs on one deployment. Waiting for any of them looks after them all."""

    def __init__(self, api: SyncPrefectClient, pool: str, deployment: UUID) -> None:
        self._api, self._pool, self._deployment = api, pool, deployment
        self._open: list[Submission] = []
        self._silences = Silences()
        self._reachable = self._staffed = True

    def add(self, name: str, parameters: dict[str, Any]) -> Submission:
        """Queue a run. The next `wait` submits it."""
        self._open.append(Submission(name, parameters))
        return self._open[-1]

    def wait(self, submission: Submission) -> str | None:
        """Wait, through any outage of the server, and return what went wrong, if anything did."""
        while not submission.ended:
            began = time.monotonic()
            try:
                self._poll()
            except httpx.HTTPError as error:
                if not failures.is_outage(error):
                    raise
                if self._reachable:
                    why = failures.reason(error)
                    warn(f"Cannot reach the Prefect server ({why}). Waiting for it.")
                self._reachable = False
            else:
                if not self._reachable:
                    say("The Prefect server is back.")
                self._reachable = True
            if not self._reachable or time.monotonic() - began > STALLED_SECONDS:
                self._silences.excuse(RECONNECT_SECONDS)
            if not submission.ended:
                time.sleep(POLL_SECONDS)
        return submission.problem

    def _poll(self) -> None:
        self._open = [submission for submission in self._open if not submission.ended]
        by_run = []
        for submission in self._open:
            submission.run = submission.run or self._submit(submission)
            by_run.append((submission.run, submission))
        workers = self._api.read_workers_for_work_pool(self._pool)
        self._report_workers(any(map(is_online, workers)))
        runs = self._read([run_id for run_id, _ in by_run])
        for run_id, submission in by_run:
            if (run := runs.get(run_id)) and self._silences.lost(run, workers, POLL_SECONDS):
                worker = worker_of(run) or "that claimed it"
                # Not forced, so that the server keeps an end or a cancellation that came first.
                crashed: Any = Crashed(message=f"The worker {worker} has stopped answering.")
                self._api.set_flow_run_state(run_id, crashed)
            else:
                self._settle(submission, run)

    def _submit(self, submission: Submission) -> UUID:
        """Create its run, or find the unfinished one that an interrupted sweep left."""
        key = digest([str(self._deployment), submission.parameters])
        while True:
            run = self._api.create_flow_run_from_deployment(
                self._deployment,
                parameters=NO_DEFAULTS | submission.parameters,
                name=submission.name,
                idempotency_key=key,
            )
            if not (run.state and (run.state.is_final() or run.state.is_cancelling())):
                return run.id
            key = f"after {run.id}"

    def _read(self, ids: Sequence[UUID]) -> dict[UUID, FlowRun]:
        runs: dict[UUID, FlowRun] = {}
        for start in range(0, len(ids), PAGE):
            page = FlowRunFilter(id=FlowRunFilterId(any_=list(ids[start : start + PAGE])))
            runs |= {run.id: run for run in self._api.read_flow_runs(flow_run_filter=page)}
        return runs

    def _settle(self, submission: Submission, run: FlowRun | None) -> None:
        """Record how its run ended, if it has, or have it submitted again."""
        if run is None or self._was_cancelled(run):  # deleting a run is as deliberate
            submission.ended, submission.problem = True, CANCELLED
        elif not (run.state and run.state.is_final()):
            return
        elif run.state.is_crashed() and submission.resubmissions < RESUBMISSIONS:
            submission.run, submission.resubmissions = None, submission.resubmissions + 1
            warn(
                f"The run of {submission.name} crashed: {run.state.message} Submitting it again "
                f"({submission.resubmissions} of {RESUBMISSIONS}), to go on from shared storage."
            )
        else:
            submission.ended = True
            if not run.state.is_completed():
                times = f" {RESUBMISSIONS + 1} times" if run.state.is_crashed() else ""
                submission.problem = f"{run.state.name} on the pool{times}: {run.state.message}"

    def _was_cancelled(self, run: FlowRun) -> bool:
        """Return whether a user cancelled it.

        A dead worker never confirms that, and one cancelled as it starts can end as crashed.
        """
        if run.state_type != StateType.CRASHED:
            return run.state_type in CANCELLING
        return any(state.type in CANCELLING for state in self._api.read_flow_run_states(run.id))

    def _report_workers(self, staffed: bool) -> None:
        if self._staffed and not staffed:
            warn(
                f"No worker of the pool {self._pool} is online. Waiting for one: "
                f"`lmkiln schedule --pool {self._pool}` starts it."
            )
        elif staffed and not self._staffed:
            say(f"A worker of the pool {self._pool} is online.")
        self._staffed = staffed


def is_online(worker: Worker) -> bool:
    return worker.status == WorkerStatus.ONLINE


def is_claimed(run: FlowRun) -> bool:
    return run.state_type in (StateType.PENDING, StateType.RUNNING)


def worker_of(run: FlowRun) -> str | None:
    """Return the name of the run's worker, which labels the run a moment after claiming it."""
    name = run.labels.get("prefect.worker.name")
    return str(name) if name else None


class Silences:
    """For how long each claimed run's worker has sent no heartbeat.

    The server's own verdict will not do: after an outage it shows every worker as offline.
    So this counts only the time in which the server was seen to answer.
    """

    def __init__(self) -> None:
        self._seen: dict[str, tuple[object, float]] = {}  # by run: last heartbeat, seconds since

    def lost(self, run: FlowRun, workers: Sequence[Worker], seconds: float) -> bool:
        """Count `seconds` more, and return whether the run's worker is to be taken for dead."""
        if not is_claimed(run):
            return False
        worker = next((worker for worker in workers if worker.name == worker_of(run)), None)
        latest = (run.state_id, worker and worker.last_heartbeat_time)
        before, silence = self._seen.get(str(run.id), (None, 0.0))
        silence = silence + seconds if latest == before else 0.0
        self._seen[str(run.id)] = (latest, silence)
        interval = (worker and worker.heartbeat_interval_seconds) or DEFAULT_INTERVAL
        return silence >= max(MISSED_HEARTBEATS * interval, LEAST_SILENCE)

    def excuse(self, seconds: float) -> None:
        """Start counting again after an outage, and allow `seconds` for workers to reconnect."""
        self._seen = {run: (latest, -seconds) for run, (latest, _) in self._seen.items()}
