"""The stages of dvc.yaml, and which of them needs which."""

from collections.abc import Iterable
from pathlib import Path

from lmkiln.errors import LmkilnError, suggest
from lmkiln.workspace import paths
from lmkiln.workspace.dvc_internals import Stage, read_stages

Graph = dict[str, Stage]


def read_graph(root: Path) -> Graph:
    """Return the stages by name, each after those that it depends on."""
    stages = read_stages(root)
    return {name: stages[name] for name in leading_to(stages, stages)}


def named_stages(graph: Graph, name: str) -> list[str]:
    """Return the stage of that name, or those that its `foreach` or `matrix` makes."""
    if found := [stage for stage in graph if name in (stage, stage.partition("@")[0])]:
        return found
    raise LmkilnError(
        f"There is no stage {name}.{suggest(name, graph)} The stages are: {', '.join(graph)}."
    )


def maker_of(graph: Graph, path: Path) -> str:
    """Return the stage that writes a path. lmkiln knows stages by their outputs, not by name."""
    if makers := _makers(graph, path):
        return min(makers)
    raise LmkilnError(f"No stage in {paths.GRAPH} has {path} among its outputs.")


def machine_stages(graph: Graph) -> set[str]:
    """Return the stages that every machine runs for itself, and whose results are never shared."""
    return _makers(graph, paths.RECIPES, paths.PROBE, paths.PLAN, paths.SUMMARY)


def training_stages(graph: Graph) -> set[str]:
    """Return the stages that train. Their results are costly, and they leave checkpoints."""
    return _makers(graph, paths.MODEL, *paths.TUNED.values())


def _makers(graph: Graph, *outputs: Path) -> set[str]:
    return {x for x in graph if any(_overlap(a, str(b)) for a in graph[x].outs for b in outputs)}


def _overlap(first: str, second: str) -> bool:
    return f"{first}/".startswith(f"{second}/") or second.startswith(f"{first}/")


def leading_to(graph: Graph, targets: Iterable[str]) -> list[str]:
    """List the targets and all that they need, in running order. DVC itself refuses a cycle."""
    order, seen = [], set()

    def visit(stage: str) -> None:
        if stage not in seen:
            seen.add(stage)
            for earlier in upstream(graph, stage):
                visit(earlier)
            order.append(stage)

    for target in targets:
        visit(target)
    return order


def upstream(graph: Graph, stage: str) -> list[str]:
    """Return the stages whose outputs this one reads."""
    return [name for name in graph if needed_outputs(graph, name, stage)]


def needed_outputs(graph: Graph, maker: str, reader: str) -> list[str]:
    """Return the outputs of `maker` that `reader` depends on, in whole or in part."""
    return [out for out in graph[maker].outs if any(_overlap(out, d) for d in graph[reader].deps)]
