"""A stage as a Prefect task."""

import logging
import os
import signal
import threading
from functools import cache
from typing import Any

from prefect import State, Task, get_run_logger
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.exceptions import Pause, TerminationSignal
from prefect.states import Cancelled, Completed, Failed

from lmkiln.errors import EXIT_REFUSED, EXIT_STOPPED, LmkilnError, StageFailed, Transient
from lmkiln.experiments.experiment import Experiment
from lmkiln.processes import watch_parent
from lmkiln.scheduling.artifacts import publish
from lmkiln.scheduling.text import plain

RETRY_SECONDS: list[float] = [5, 30, 120]
LEVELS = {"warning": logging.WARNING, "error": logging.ERROR}  # by a line's first word
WORKER_VARIABLE = "LMKILN_WORKER_PID"


@cache
def _stop_with_worker(pid: int) -> None:
    """Have this flow save and stop if its worker is killed, as a sweep will run it elsewhere."""

    watch_parent(signal.SIGTERM, pid)
    if threading.current_thread() is threading.main_thread():
        # A hangup reaches the whole process group. The worker answers it, with SIGTERM.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)


def _is_transient(task: Any, run: Any, state: State[Any]) -> bool:
    """Return whether a retry may succeed, as after a dead rank or a network fault."""
    error = state.data
    if isinstance(error, StageFailed):
        return error.args[0] not in (EXIT_REFUSED, EXIT_STOPPED)
    return isinstance(error, Transient)


class _StageTask(Task[[], State[Any]]):
    """A task that ends as Cancelled when its flow is stopped, and only then lets the flow know.

    Raised within the task, the same exception would show it as Crashed.
    """

    interruption: BaseException | None = None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result = super().__call__(*arguments, **keywords)
        if self.interruption:
            raise self.interruption
        return result


def _stop_if_suspended() -> None:
    """Prefect itself would notice a suspension only between two tasks."""
    if context := FlowRunContext.get():
        context.flow_run_suspension_request.raise_if_requested()


def stage_task(experiment: Experiment, stage: str) -> Task[[], State[Any]]:
    if worker := os.environ.get(WORKER_VARIABLE):
        _stop_with_worker(int(worker))
    last = ""

    def log(line: str) -> None:
        nonlocal last
        get_run_logger().log(LEVELS.get(line.partition(":")[0].lower(), logging.INFO), line)
        last = line

    def run() -> State[Any]:
        experiment.on_line, experiment.tick = log, _stop_if_suspended
        try:
            computed = experiment.advance(stage)
        except (StageFailed, LmkilnError) as error:  # returned, as raising logs a traceback
            return Failed(message=plain(str(error)), data=error)
        except (TerminationSignal, Pause) as interruption:
            task.interruption = interruption
            return Cancelled(message=plain(last) if last.startswith("Stopped") else "Stopped.")
        if stage in experiment.wanted or computed:
            publish(stage, experiment.root)
        return Completed() if computed else Completed(name="Cached")

    task = _StageTask(
        run,
        name=stage,
        task_run_name=stage,
        log_prints=True,
        cache_policy=NO_CACHE,  # DVC is the only cache
        persist_result=False,
        retries=len(RETRY_SECONDS),
        retry_delay_seconds=RETRY_SECONDS,
        retry_condition_fn=_is_transient,
    )
    return task
