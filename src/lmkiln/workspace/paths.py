"""Where things are in a workspace, relative to its root. dvc.yaml names the same paths."""

from pathlib import Path

from lmkiln.config import TUNING_STAGES

PARAMS = Path("params.yaml")
GRAPH = Path("dvc.yaml")
LOCK = Path("dvc.lock")
PROJECT = Path(".lmkiln-project")  # a random id, which tells projects on one remote apart
STAMP = Path(".lmkiln-template.json")
PRESETS = Path("presets")
SCALING = Path("scaling.json")  # the fit of `lmkiln scale`
COMPARISON = Path("compare.html")
SUMMARY = Path("summary")  # the headline metrics and the curve, which go into git

ARTIFACTS = Path("artifacts")
RECIPES = ARTIFACTS / "recipe"
ADDED_DEPS = RECIPES / "_deps.json"  # what the user has added to each stage's `deps`
TEXT = ARTIFACTS / "text"
CLEANING = ARTIFACTS / "cleaning"
DESCRIPTION = ARTIFACTS / "description.json"
BASE = ARTIFACTS / "base"
TOKENIZER = ARTIFACTS / "tokenizer"
TRAIN_SHARDS = ARTIFACTS / "shards/train"
VAL_SHARDS = ARTIFACTS / "shards/val"
PROBE = ARTIFACTS / "probe.json"
WORKLOAD = ARTIFACTS / "workload.json"
PLAN = ARTIFACTS / "plan.json"
MODEL = ARTIFACTS / "model"
TRAIN = ARTIFACTS / "train"
CONVERSATIONS = ARTIFACTS / "conversations"
PREFERENCES = ARTIFACTS / "preferences"
PROMPTS = ARTIFACTS / "prompts"
TUNED = {stage: ARTIFACTS / stage for stage in TUNING_STAGES}  # each has model/ and metrics.json
CHAT, DPO, GRPO = TUNED.values()
CHAT_MODEL = CHAT / "model"
MODELS = (MODEL, *(folder / "model" for folder in TUNED.values()))  # in the order of their making
TEACHER = "teacher"  # a folder within BASE or CONVERSATIONS
TRAIN_METRICS = TRAIN / "metrics.json"
CHAT_METRICS = CHAT / "metrics.json"
EVAL_METRICS = ARTIFACTS / "eval/metrics.json"
SAMPLES = ARTIFACTS / "samples.json"
TASKS = ARTIFACTS / "tasks.json"
EXPORT = ARTIFACTS / "export"
REPORT = ARTIFACTS / "report.html"

STATE = Path(".lmkiln")  # local, and ignored by git
CHECKPOINTS = STATE / "checkpoints"
RESULTS = STATE / "results"
DOWNLOADS = STATE / "downloads"
SOURCES = STATE / "sources"
PAST_RECIPES = STATE / "recipes"
PLANNED = STATE / "planned.json"  # the trials of `lmkiln plan`, which the next tune takes over
SIZED = STATE / "sized.json"  # which values of params.yaml `lmkiln size` may choose again
CHECKED = STATE / "checked"  # an empty file for each plugin and shape that has passed its check
RAN = STATE / "ran"  # when each stage last ran here
EDITED = STATE / "edited"  # outputs that had been changed by hand when they were replaced
OPENED = STATE / "opened"  # the files that the user's code has opened, for each recipe
RECORDS = STATE / "records"  # of finished runs
KEPT = STATE / "runs"  # a folder for each run of the flow, with its report and exports
BEFORE_UPGRADE = STATE / "before-upgrade"  # copies of the files that an upgrade has changed
SCRATCH = STATE / "scratch"
LOGS = STATE / "logs"
RUN_LOG = LOGS / "run.log"  # what the stages and DVC print


def is_workspace(folder: Path) -> bool:
    return (folder / GRAPH).is_file() and (folder / "stages/recipe.py").is_file()


def enclosing_workspace(folder: Path) -> Path | None:
    return next(filter(is_workspace, (folder, *folder.parents)), None)


def home(root: Path = Path()) -> Path:
    """Return the real workspace, even from its scratch copy or that of `dvc exp run --temp`."""
    parts = root.resolve().parts
    if parts[-2:] == SCRATCH.parts:
        return Path(*parts[:-2])
    for index in range(len(parts)):
        if parts[index : index + 3] == (".dvc", "tmp", "exps"):
            return Path(*parts[:index])
    return root.resolve()


def last_model(root: Path = Path(), before: str | None = None) -> Path:
    """Return the last model that the workspace has, or the last that is made `before` a stage."""
    tuned = MODELS[1 : 1 + TUNING_STAGES.index(before)] if before else MODELS[1:]
    return next((model for model in reversed(tuned) if (root / model).exists()), MODEL)


def past_recipe(root: Path, digest: str) -> Path:
    """Return the file that keeps a recipe's text, of which dvc.lock has only the hash."""
    return home(root) / PAST_RECIPES / f"{digest}.json"


def recipe_path(stage: str) -> Path:
    """Return a stage's recipe file. The stages of a `foreach` or `matrix`, NAME@ITEM, share one."""
    return RECIPES / f"{stage.partition('@')[0]}.json"
