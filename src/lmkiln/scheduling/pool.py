"""A sweep on a work pool. Its results come back through shared storage."""

from collections.abc import Sequence
from pathlib import Path

from lmkiln.console import say, warn
from lmkiln.errors import LmkilnError
from lmkiln.experiments.experiment import workspace_for
from lmkiln.experiments.sweep import Outcome, Point, describe, run_here, run_points
from lmkiln.recipe.params_file import load_params, recipe_values
from lmkiln.scheduling import deployment
from lmkiln.scheduling.submissions import CANCELLED, Submissions
from lmkiln.workspace import paths
from lmkiln.workspace.dvc import has_remote
from lmkiln.workspace.graph import maker_of, read_graph

DATA_KEYS = ("data.", "tokenizer.", "model.init")


def run_on_pool(
    root: Path, pool: str, points: Sequence[Point], note: str | None, target: str | None = None
) -> list[Outcome]:
    if not has_remote(root):
        raise LmkilnError("--pool needs shared storage. Set it with `lmkiln remote URL`.")
    with deployment.client() as api:
        if (served := deployment.find(api, pool)) is None:
            raise LmkilnError(f"There is no pool {pool}. `lmkiln schedule --pool {pool}` makes it.")
        recipes = _recipes(root, points)
        submissions = Submissions(api, pool, served)
        tokenize = maker_of(read_graph(root), paths.TRAIN_SHARDS)
        say("Preparing the data.")  # first, or every machine would prepare its own
        preparing = {
            data: submissions.add("data", {"overrides": recipe, "target": tokenize})
            for data, recipe in {_data_of(recipe): recipe for recipe in recipes.values()}.items()
        }
        for submission in preparing.values():
            if problem := submissions.wait(submission):
                warn(f"The data is not prepared. {problem}")
        submitted = {}
        for name, recipe in recipes.items():
            if (data := preparing[_data_of(recipe)]).problem == CANCELLED:
                submitted[name] = data  # the point's own run would redo what was cancelled
            else:
                until = {"target": target} if target else {}
                submitted[name] = submissions.add(
                    name, {"overrides": recipe, "note": note, **until}
                )

        def collect(point: Point) -> str | None:
            if (run := submitted.get(describe(point))) and (problem := submissions.wait(run)):
                raise LmkilnError(problem)
            # This enters it in the journal.
            return run_here(root, point, note, may_run=False, target=target)

        return run_points(points, collect)


def _data_of(recipe: Point) -> str:
    return str([value for key, value in recipe.items() if key.startswith(DATA_KEYS)])


def _recipes(root: Path, points: Sequence[Point]) -> dict[str, Point]:
    """Expand each valid point to a whole recipe, since a worker's params.yaml may differ."""
    recipes = {}
    for point in points:
        try:
            with workspace_for(root, None, point, computes=False) as scratch:
                recipes[describe(point)] = recipe_values(load_params(scratch))
        except LmkilnError:
            continue  # collecting it meets the same error, and reports it
    return recipes
