"""What a node other than the first does in a run. It keeps no outputs, and only helps to train."""

from functools import partial
from pathlib import Path

from lmkiln.errors import StageFailed
from lmkiln.processes import run_child
from lmkiln.runner.executor import Executor
from lmkiln.storage.runs import RERUN_VARIABLE
from lmkiln.workspace import dvc
from lmkiln.workspace.graph import leading_to, named_stages, training_stages, upstream


def assist(root: Path, target: str | None, *, again: bool = False) -> None:
    """Help with all training up to `target`. A model to be tuned comes from the remote."""
    graph = (executor := Executor(root)).graph
    targets = named_stages(graph, target) if target else list(graph)

    def has_result(stage: str) -> bool:
        known = executor.known_results(stage)
        return bool(known) and not executor.link.has_lost(stage, known[-1], graph[stage].outs)

    for stage in filter(executor.takes_all_nodes, leading_to(graph, targets)):
        for earlier in leading_to(graph, upstream(graph, stage)):
            if earlier in training_stages(graph):
                executor.link.wait(f"node 0 to push {earlier}", partial(has_result, earlier))
        is_rerun = again and stage in targets
        if is_rerun or not has_result(stage):
            executor.prepare(stage)
            number = len(executor.known_results(stage)) if is_rerun else 0
            variables = dvc.environment() | {RERUN_VARIABLE: str(number)}
            if code := run_child(["sh", "-c", graph[stage].command], variables, root):
                raise StageFailed(code)
    executor.finish()
