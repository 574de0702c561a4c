"""The pipeline as a Prefect flow: one task for each stage of dvc.yaml, run through DVC."""

from typing import Any

from prefect import State, flow

from lmkiln.errors import LmkilnError
from lmkiln.experiments.experiment import Experiment, workspace_for
from lmkiln.runner.workspaces import find_workspace
from lmkiln.scheduling.outcome import conclude, fail, introduce
from lmkiln.scheduling.parameters import check_in_workspace, check_values
from lmkiln.scheduling.tasks import stage_task
from lmkiln.workspace.graph import upstream


@flow(name="lmkiln", log_prints=True, validate_parameters=False)  # Prefect's check logs a traceback
def pipeline(
    preset: str | None = None,
    overrides: dict[str, Any] | None = None,
    target: str | None = None,
    note: str | None = None,
) -> State[Any]:
    """Train and evaluate a model. Stages that are already done come out Cached.

    Args:
        preset: A recipe in presets/, in place of the one in params.yaml.
        overrides: As {"train.lr": 0.02} or {"train": {"lr": 0.02}}. params.yaml is left unchanged.
        target: The stage to stop after.
        note: Shown beside the run in "lmkiln runs".
    """
    try:
        check_values({"preset": preset, "overrides": overrides, "target": target, "note": note})
        introduce(preset, overrides)
        check_in_workspace(workspace := find_workspace(), preset, overrides or {}, target)
        with workspace_for(workspace, preset, overrides or {}) as root:
            experiment = Experiment(root, target, relayed=True)
            done: dict[str, State[Any]] = {}
            for stage in experiment.stages:
                # Called, not submitted: cancelling the flow would not reach a submitted task.
                earlier = [done[name] for name in upstream(experiment.graph, stage)]
                done[stage] = stage_task(experiment, stage)(wait_for=earlier, return_state=True)
                if not done[stage].is_completed():
                    return fail(done[stage].message)
            return conclude(experiment, experiment.finish(note))
    except LmkilnError as error:
        return fail(str(error))
