"""When a run counts as lost, and when it is submitted again."""

from datetime import UTC, datetime, timedelta
from uuid import uuid4

import httpx
import pytest
from prefect.client.schemas.objects import FlowRun, Worker
from prefect.states import Cancelled, Cancelling, Completed, Crashed, Failed, Running, Scheduled

from lmkiln.scheduling import submissions
from lmkiln.scheduling.submissions import Silences


def run_in(state, worker="one"):
    labels = {"prefect.worker.name": worker} if worker else {}
    return FlowRun(
        flow_id=uuid4(), state=state, state_id=state.id, state_type=state.type, labels=labels
    )


def heard(name="one", *, at=0, interval=30):
    return Worker(
        name=name,
        work_pool_id=uuid4(),
        last_heartbeat_time=datetime(2025, 1, 1, tzinfo=UTC) + timedelta(seconds=at),
        heartbeat_interval_seconds=interval,
    )


def lost_after(silences, run, workers_at):
    """The seconds until a run counts as lost, looking once a second for ten minutes."""
    return next((now for now in range(600) if silences.lost(run, workers_at(now), 1)), None)


@pytest.mark.parametrize(("interval", "seconds"), [(30, 90), (100, 300), (1, 20)])
def test_a_worker_is_lost_after_three_missed_heartbeats_but_20_seconds_at_least(interval, seconds):
    def workers(now):
        return [heard("other", at=now), heard(interval=interval)]

    assert lost_after(Silences(), run_in(Running()), workers) == seconds


def test_a_late_heartbeat_starts_the_count_again():
    assert lost_after(Silences(), run_in(Running()), lambda now: [heard(at=now // 89)]) is None


def test_a_run_that_waits_for_a_worker_is_never_lost():
    assert lost_after(Silences(), run_in(Scheduled(), None), lambda _: []) is None


def test_a_run_is_lost_whose_worker_died_before_labelling_it():
    assert lost_after(Silences(), run_in(Running(), None), lambda now: [heard(at=now)]) == 90


def test_an_outage_starts_the_count_again_with_time_to_reconnect():
    silences, run = Silences(), run_in(Running())
    assert not any(silences.lost(run, [heard()], 80) for _ in range(2))
    silences.excuse(60)
    assert lost_after(silences, run, lambda _: [heard()]) == 60 + 90 - 1


class Pool:
    """A client whose runs each go through the next list of states at once."""

    def __init__(self, histories, outages=0):
        self.histories, self.outages, self.runs = list(histories), outages, {}

    def create_flow_run_from_deployment(self, *_, **__):
        run = run_in(Scheduled())
        self.runs[run.id] = self.histories.pop(0)
        return run

    def read_workers_for_work_pool(self, _):
        if self.outages:
            self.outages -= 1
            raise httpx.ConnectError("refused")
        return []

    def read_flow_runs(self, flow_run_filter):
        found = [run for run in flow_run_filter.id.any_ if self.runs[run]]
        return [run_in(self.runs[run][-1]).model_copy(update={"id": run}) for run in found]

    def read_flow_run_states(self, run):
        return self.runs[run]


def outcome(pool, monkeypatch):
    monkeypatch.setattr(submissions, "POLL_SECONDS", 0)
    waiting = submissions.Submissions(pool, "gpus", uuid4())
    return waiting.wait(waiting.add("point", {}))


@pytest.mark.parametrize(
    ("histories", "problem"),
    [
        ([[Crashed()], [Completed()]], None),
        ([[Crashed(message="Killed.")]] * 6, "Crashed on the pool 6 times: Killed."),
        ([[Failed(message="train failed.")]], "Failed on the pool: train failed."),
        ([[Cancelled()]], submissions.CANCELLED),
        ([[Cancelling()]], submissions.CANCELLED),
        ([[Cancelling(), Crashed()]], submissions.CANCELLED),
        ([[]], submissions.CANCELLED),  # deleted
    ],
)
def test_only_a_crash_is_submitted_again(histories, problem, monkeypatch):
    pool = Pool(histories)
    assert outcome(pool, monkeypatch) == problem and len(pool.runs) == len(histories)


def test_a_sweep_waits_through_an_outage_and_says_so_once(monkeypatch, capsys):
    pool = Pool([[Completed()]], outages=3)
    assert outcome(pool, monkeypatch) is None and len(pool.runs) == 1
    said = capsys.readouterr().out
    assert said.count("Cannot reach the Prefect server") == said.count("server is back") == 1
    assert "No worker of the pool gpus is online" in said
