"""The train stage: the job, the run's lock, its checkpoints, and their mirror.

Only the ranks need torch, so what imports it is imported where it is used.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from lmkiln.checkpoint import folder
from lmkiln.console import say, warn
from lmkiln.data.shards.format import stored_lengths
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.distributed.nodes import Nodes, nodes_from_environment
from lmkiln.errors import LmkilnError
from lmkiln.files import hold_lock, md5, write_versioned
from lmkiln.hardware.probe import probe
from lmkiln.interop.export.tokenizer import require_tokenizer
from lmkiln.pipeline.jobs import training_job
from lmkiln.pipeline.loggers import logged
from lmkiln.pipeline.tuning import current_plan, fitted_workload
from lmkiln.processes import run_child, start_child
from lmkiln.recipe import opened
from lmkiln.recipe.reading import Recipe
from lmkiln.signals import stop_signals
from lmkiln.storage import mirror, runs
from lmkiln.training.config import TrainSettings
from lmkiln.training.epochs import length_notes
from lmkiln.training.job import Job, fitted_settings
from lmkiln.training.launch import launch, library_copy
from lmkiln.workspace import lockfile, paths
from lmkiln.workspace.dvc import has_remote


def train(recipe: Recipe, setup: Recipe) -> None:
    """Train a recipe on this machine's plan. The plan is read without being a dependency."""
    if not recipe.settings["train"]["tokens"]:
        from lmkiln.training.results import write_untrained

        model = recipe.section("model")
        write_untrained(paths.BASE, model, paths.MODEL, paths.TRAIN, paths.VAL_SHARDS)
        return
    here, pins = probe(), setup.section("hardware")
    nodes = nodes_from_environment().count
    plan, trials, spreads = current_plan(fitted_workload(recipe), pins, here, nodes)
    model, settings = recipe.section("model"), recipe.section("train", TrainSettings)
    mix = {name: (early, late) for name, (early, late) in recipe.settings.get("mix", {}).items()}
    job = training_job(model, settings, plan, here, trials=trials, mix=mix, spreads=spreads)
    train_resumably(job, recipe, setup)


def train_resumably(job: Job, recipe: Recipe, setup: Recipe) -> None:
    """Train, from wherever this recipe has got to on this machine or in shared storage."""
    checkpoint = setup.section("checkpoint")
    # Refused now, and not after training.
    require_tokenizer(setup.settings["export"]["formats"], load_tokenizer(Path(job.tokenizer)))
    # Other nodes have no pretrained model, so a chat is tuned on the first alone.
    root, nodes = paths.home(Path()), Nodes() if job.chat else nodes_from_environment()
    if plugins := recipe.plugins():  # what they opened in an earlier stage, the ranks will too
        opened.inherit("train" if job.chat else "tune")
    code = recipe.code | opened.dependencies(recipe.stage, recipe.opened)
    name = (runs.chat_run_name if job.chat else runs.run_name)(recipe.settings, code, Path())
    run = root / paths.CHECKPOINTS / name
    place = {"run_folder": str(run), "checkpoint": checkpoint, "nodes": nodes}
    job = job.model_copy(update=place | {"plugins": plugins})
    if nodes.index:  # node 0 keeps the checkpoints and the outputs
        _launch(job, recipe)
        return
    try:
        lock = hold_lock(run / "run.lock")
    except BlockingIOError:
        raise LmkilnError(f"This run ({run.name}) is already training on this machine.") from None

    with closing(lock):
        model, settings = job.model, fitted_settings(job)
        if not job.chat:
            for note in length_notes(job.train, stored_lengths(paths.TRAIN_SHARDS), model, job.mix):
                warn(note)
        description = (
            f"{'chat: ' * bool(job.chat)}{model.arch}, {model.layers} layers of width "
            f"{model.width}, {settings.optimizer} at "
            f"{settings.lr:g}, seed {settings.seed}, {settings.steps:,} steps"
        )
        runs.write_about(run, description, settings.steps, settings.batch_tokens, _needs(job))
        (run / runs.FINISHED).unlink(missing_ok=True)
        adopt = bool(os.environ.get(runs.ADOPT_VARIABLE))
        _consider_other_code(run, adopt=adopt)
        with (
            _mirrored(root, run, checkpoint.keep, adopt=adopt),
            logged(setup.section("logging"), root, run, recipe.settings),
        ):
            is_rerun = os.environ.get(runs.RERUN_VARIABLE, "0") != "0"
            if settings.lineage and not (is_rerun or folder.newest_sound(run)):
                from lmkiln.storage.ancestors import start_from_ancestor

                start_from_ancestor(job, recipe)
            # A stopping run gives way at once. The next waits at the writer lock for its save.
            _launch(job, recipe, on_stop=lock.close)
        outputs = (Path(job.model_out, "model.safetensors"), Path(job.train_out, "metrics.json"))
        write_versioned(run / runs.FINISHED, runs.VERSION, {"md5": [md5(p) for p in outputs]})


def _needs(job: Job) -> list[str]:
    """List the outputs without which a job cannot be resumed, and which must not be freed."""
    text = (paths.BASE, paths.TOKENIZER, paths.TRAIN_SHARDS, paths.VAL_SHARDS)
    read = (paths.MODEL, paths.CONVERSATIONS) if job.chat else text
    made = lockfile.output_hashes(lockfile.read_lock(Path()))
    return [name for path, name in made.items() if Path(path) in read]


def _launch(job: Job, recipe: Recipe, on_stop: Callable[[], object] = lambda: None) -> None:
    with library_copy() as library:
        recipe.require_same_code()  # after copying, so that the copy is the recipe's code too
        launch(job, on_stop, library)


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


@contextmanager
def _mirrored(root: Path, run: Path, keep: int, *, adopt: bool) -> Iterator[None]:
    if not has_remote(root):
        yield
        return
    command, arguments = [sys.executable, "-m", mirror.__name__], [str(root), str(run), str(keep)]
    if code := run_child([*command, "adopt" if adopt else "fetch", *arguments], {}, root):
        raise LmkilnError(f"Looking for checkpoints in shared storage ended with code {code}.")
    # Leaving the block closes the uploader's input, and waits while it sends the last checkpoint.
    with start_child(
        [*command, "upload", *arguments],
        {},
        ignoring=stop_signals(),  # the checkpoint that they cause is yet to come
        outlives=True,
        stdin=subprocess.PIPE,
        start_new_session=True,
    ) as uploader:
        yield
        if uploader.poll() is not None:
            warn("The process that mirrors checkpoints died during training.")
        uploader.kill()  # the result itself is pushed next
