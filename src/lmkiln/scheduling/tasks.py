"""A stage as a Prefect task."""

from typing import Any

from prefect import State, Task
from prefect.cache_policies import NO_CACHE
from prefect.states import Completed, Failed

from lmkiln.console import say
from lmkiln.errors import EXIT_REFUSED, EXIT_STOPPED, LmkilnError, StageFailed, Transient
from lmkiln.pipeline.passage import Passage
from lmkiln.scheduling.artifacts import publish

RETRY_SECONDS: list[float] = [5, 30, 120]


class TryAgain(Exception):
    """Prefect retries a task that raises. One that returns a failed state is left failed."""


def stage_task(passage: Passage, stage: str) -> Task[[], State[Any]]:
    def run() -> State[Any]:
        try:
            computed = passage.advance(stage)
        except StageFailed as failed:
            if failed.args[0] in (EXIT_REFUSED, EXIT_STOPPED):
                return Failed(message=f"{stage} was refused or stopped. Its log says why.")
            raise TryAgain(f"{stage} ended with code {failed.args[0]}") from None
        except Transient as error:
            raise TryAgain(str(error)) from None
        except LmkilnError as error:
            say(f"error: {error}")
            return Failed(message=str(error))
        if stage in passage.wanted or computed:
            publish(stage, passage.root)
        return Completed() if computed else Completed(name="Cached")

    return Task(
        run,
        log_prints=True,
        name=stage,
        task_run_name=stage,
        cache_policy=NO_CACHE,  # DVC is the only cache
        persist_result=False,
        retries=len(RETRY_SECONDS),
        retry_delay_seconds=RETRY_SECONDS,
    )
