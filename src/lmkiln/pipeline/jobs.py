"""Run a training job in a workspace: its lock, its checkpoints and their mirror.

Only the ranks need torch, so what imports it is imported where it is used.
"""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from lmkiln.checkpoint import folder
from lmkiln.console import say, warn
from lmkiln.data.shards.format import stored_lengths
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.distributed.nodes import nodes_from_environment
from lmkiln.errors import LmkilnError
from lmkiln.files import md5, sha256, write_versioned
from lmkiln.hardware.probe import probe
from lmkiln.interop.export.tokenizer import require_tokenizer
from lmkiln.migrations.results import adopt_checkpoints
from lmkiln.model.config import ModelConfig
from lmkiln.model.shape import base_shape
from lmkiln.pipeline.loggers import logged
from lmkiln.pipeline.plans import current_plan, training_job
from lmkiln.recipe import opened
from lmkiln.recipe.recipe import Launch, Recipe
from lmkiln.storage import mirror, runs
from lmkiln.training.config import TrainSettings
from lmkiln.training.epochs import length_notes
from lmkiln.training.job import Job, fitted_settings
from lmkiln.training.launch import launch as launch_ranks
from lmkiln.training.launch import library_copy
from lmkiln.tuning.workload import Workload, workload_of
from lmkiln.workspace import lockfile, paths


def recipe_workload(recipe: Recipe) -> Workload:
    vocab_size, base = load_tokenizer(paths.TOKENIZER).vocab_size, base_shape(paths.BASE)
    model, train = recipe.section("model"), recipe.section("train")
    return workload_of(model, train, vocab_size, base, recipe.plugins())


def fitted_workload(recipe: Recipe) -> Workload:
    """Return the workload with the steps that will be taken, if the shards are here to tell.

    Those decide what is worth compiling. They are not in workload.json, which needs no shards.
    """
    workload = recipe_workload(recipe)
    if not (paths.TRAIN_SHARDS / "manifest.json").exists():
        return workload
    settings = recipe.section("train").resolved(recipe.section("model"))
    fitted = settings.fitted(stored_lengths(paths.TRAIN_SHARDS), workload.shape.context)
    return workload.model_copy(update={"steps": len(fitted.segments[-1])})


def pretrain(
    model: ModelConfig,
    train: TrainSettings,
    mix: dict[str, list[float]],
    recipe: Recipe,
    launch: Launch,
) -> None:
    here, nodes = probe(), nodes_from_environment()
    if plugin := recipe.plugins().get(train.loss):
        from lmkiln.training.objectives.distillation import try_loss

        # A fault shows at once, and the files that it opens become part of the run's name.
        try_loss(plugin, recipe_workload(recipe).shape.vocab_size)
    plan, trials, spreads = current_plan(
        fitted_workload(recipe), launch.hardware, here, nodes.count
    )
    weights = {name: (early, late) for name, (early, late) in mix.items()}
    job = training_job(model, train, plan, here, trials=trials, mix=weights, spreads=spreads)
    for note in length_notes(train, stored_lengths(paths.TRAIN_SHARDS), model, weights):
        warn(note)
    shards = (paths.TRAIN_SHARDS, paths.VAL_SHARDS)
    manifests = [file for split in shards for file in sorted(split.rglob("manifest.json"))]
    data = [file.read_text(encoding="utf-8") for file in manifests]
    data += map(sha256, sorted(paths.BASE.rglob("model.safetensors")))
    if train.teacher != "none":
        job = job.model_copy(update={"teacher": str(paths.BASE / paths.TEACHER)})
    inputs = Inputs(data, outputs=(paths.BASE, paths.TOKENIZER, *shards), stage="tune")
    train_resumably(job.model_copy(update={"nodes": nodes}), inputs, recipe, launch)


class Inputs(NamedTuple):
    """What a job trains from."""

    contents: list[str]  # or their hashes, by which its checkpoints are named
    outputs: tuple[Path, ...]  # without which it cannot be resumed, and which must not be freed
    stage: str  # in which the user's code has already opened the files that it needs


def train_resumably(job: Job, inputs: Inputs, recipe: Recipe, launch: Launch) -> None:
    """Train, from wherever this recipe has got to on this machine or in shared storage."""
    require_tokenizer(launch.export.formats, tokenizer := load_tokenizer(Path(job.tokenizer)))
    if problem := launch.export.problem((shape := job.shape(tokenizer)).arch, shape=shape):
        raise LmkilnError(problem)  # params.yaml need not state a starting model's shape
    if plugins := recipe.plugins():
        opened.inherit(inputs.stage)
    root, code = paths.home(), recipe.code | opened.dependencies(recipe.stage, recipe.opened)
    name = runs.run_name(recipe.settings, inputs.contents, [code, recipe.revision])
    run = root / paths.CHECKPOINTS / name
    place = {"run_folder": str(run), "checkpoint": launch.checkpoint, "plugins": plugins}
    job = job.model_copy(update=place)
    if job.nodes.index:  # node 0 keeps the checkpoints and the outputs
        _launch(job, recipe)
        return
    former = adopt_checkpoints(
        run, recipe.stage, inputs.contents, has_same_code=code == recipe.code
    )
    with runs.locked(run) as lock:
        _describe(job, recipe.stage, inputs.outputs)
        (run / runs.FINISHED).unlink(missing_ok=True)
        adopt = bool(os.environ.get(runs.ADOPT_VARIABLE))
        _consider_other_code(run, adopt=adopt)
        with (
            mirror.mirrored(root, run, launch.checkpoint.keep, former, adopt=adopt),
            logged(launch.logging, root, run, recipe.settings),
        ):
            is_rerun = os.environ.get(runs.RERUN_VARIABLE, "0") != "0"
            if job.train.lineage and not (is_rerun or folder.newest_sound(run)):
                from lmkiln.pipeline.ancestors import start_from_ancestor

                start_from_ancestor(job)
            # A stopping run gives way at once. The next waits at the writer lock for its save.
            _launch(job, recipe, on_stop=lock.close)
        outputs = (Path(job.model_out, "model.safetensors"), Path(job.train_out, "metrics.json"))
        write_versioned(run / runs.FINISHED, runs.VERSION, {"md5": [md5(p) for p in outputs]})


def _describe(job: Job, stage: str, inputs: tuple[Path, ...]) -> None:
    """Write what `lmkiln status` and `lmkiln clean` need to know of the run."""
    model, settings = job.model, fitted_settings(job)
    description = (
        f"{stage}: {model.arch}, {model.layers} layers of width {model.width}, "
        f"{settings.optimizer} at {settings.lr:g}, seed {settings.seed}, {settings.steps:,} steps"
    )
    made = lockfile.output_hashes(lockfile.read_lock(Path()))
    needs = [name for path, name in made.items() if Path(path) in inputs]
    runs.write_about(
        Path(job.run_folder), description, settings.steps, settings.batch_tokens, needs
    )


def _launch(job: Job, recipe: Recipe, on_stop: Callable[[], object] = lambda: None) -> None:
    with library_copy() as library:
        recipe.require_same_code()  # after copying, so that the copy is the recipe's code too
        launch_ranks(job, on_stop, library)


def _consider_other_code(run: Path, *, adopt: bool) -> None:
    def reached(candidate: Path) -> int:
        return max((folder.step_of(path.name) for path in folder.checkpoints(candidate)), default=0)

    furthest = max(run.parent.glob(run.name.partition("-")[0] + "-*"), key=reached)
    if reached(furthest) <= reached(run):
        return
    if not adopt:
        warn(mirror.other_code_message("This machine", reached(furthest)))
    elif source := folder.newest_sound(furthest):
        with folder.staging(run) as new:
            shutil.copytree(source, new, dirs_exist_ok=True)
            folder.publish(new, source.name)
        say(f"Adopted the checkpoint of step {folder.step_of(source.name):,} from {furthest.name}.")
