"""What chat, dpo and grpo share: tune the last model so far, with the trainer that trained it."""

import math
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from lmkiln.console import say
from lmkiln.data.chat.stored import read_split
from lmkiln.data.shards import replay
from lmkiln.data.tokenizer import INFO_FILE
from lmkiln.distributed.nodes import Nodes, nodes_from_environment
from lmkiln.errors import LmkilnError
from lmkiln.files import sha256
from lmkiln.hardware.plan import HardwareConfig, Plan
from lmkiln.hardware.probe import probe
from lmkiln.inference.questions import write_questions
from lmkiln.model.bases import WEIGHTS
from lmkiln.model.config import ModelConfig, model_keys
from lmkiln.model.shape import Shape
from lmkiln.pipeline.jobs import Inputs, train_resumably
from lmkiln.pipeline.plans import training_job
from lmkiln.recipe.recipe import Launch, Recipe
from lmkiln.training import post_inputs
from lmkiln.training.config import TrainSettings
from lmkiln.training.job import Job, MultiNodePlan, PostJob
from lmkiln.training.objectives.distillation import require_teachable
from lmkiln.training.post_config import ChatConfig, DpoConfig, GrpoConfig, PostConfig
from lmkiln.training.rewards import own_reward
from lmkiln.tuning.layouts import most_processes, within_node
from lmkiln.tuning.options import options_for
from lmkiln.tuning.trial import Trial
from lmkiln.tuning.tune import stored_tuning, tune
from lmkiln.tuning.workload import Workload
from lmkiln.workspace import paths

WHOLE_MODEL = {"shard": False, "tensor_parallel": 1, "pipeline_parallel": 1}


class Choice(NamedTuple):
    """How a job will be computed, and by which nodes."""

    plan: Plan
    trials: Sequence[Trial] = ()
    spreads: Sequence[MultiNodePlan] = ()
    nodes: Nodes = Nodes()


def tune_on(
    records: Path, config: PostConfig, recipe: Recipe, launch: Launch, *, published: bool
) -> None:
    """Tune the model. Every node calls this, and node 0 writes the outputs."""
    stage, previous = config.section, paths.last_model(before=config.section)
    if isinstance(config, GrpoConfig) and (plugin := recipe.plugins().get(config.reward)):
        # A fault shows at once, and the files that it opens become part of the run's name.
        own_reward(plugin)("42", next(read_split(records, "train"))["record"])
    (out := paths.TUNED[stage]).mkdir(parents=True, exist_ok=True)
    # Within the output, which DVC clears before each run, so that not even a kill leaves it behind.
    with tempfile.TemporaryDirectory(prefix="inputs-", dir=out) as name:
        choose = partial(_tuning, stage, launch.hardware)
        job = post_job(config, records, previous, Path(name), out, choose, published=published)
        if job.nodes.index < job.nodes.count:  # or else a step has no row for this node
            train_resumably(job, _inputs(records, previous), recipe, launch)
    if not job.nodes.index:
        write_questions(read_split(records, "val"), out)


def post_job(
    config: PostConfig,
    records: Path,
    previous: Path,
    inputs: Path,
    out: Path,
    choose: Callable[[Workload], Choice],
    *,
    published: bool,
) -> Job:
    """Write what the job reads to `inputs`, and return it with the plan that is chosen for it."""
    shape, post, settings = _prepare(config, records, previous, inputs, published)
    sizes = {"batch_tokens": settings.batch_tokens, "steps": settings.steps}
    plan, trials, spreads, nodes = choose(
        Workload.model_validate({"shape": shape, "optimizer": settings.optimizer, **sizes})
    )
    model = ModelConfig(**model_keys(shape), init=str(inputs), lora_rank=shape.lora_rank)
    tried = [trial.model_dump() for trial in trials]
    job = training_job(model, settings, plan, probe(), out, tried, spreads=spreads)
    folders = {
        **dict.fromkeys(("base", "tokenizer"), inputs),
        "train_shards": inputs / "train",
        "val_shards": inputs / "val",
        "model_out": out / "model",
        "train_out": out,
    } | ({"teacher": records / paths.TEACHER} if settings.teacher != "none" else {})
    named = {key: str(x) for key, x in folders.items()}
    return job.model_copy(update={"post": post, "nodes": nodes} | named)


def _inputs(records: Path, previous: Path) -> Inputs:
    model = (previous / name for name in ("config.json", WEIGHTS, INFO_FILE))
    files = (*sorted(records.glob("*.jsonl")), *model, *records.glob(f"{paths.TEACHER}/{WEIGHTS}"))
    files += tuple(sorted(previous.glob(f"{replay.FOLDER}/*.json")))
    models = paths.BASE, paths.MODEL, *paths.TUNED.values()
    return Inputs([*map(sha256, files)], (*models, records), stage="train")


def _prepare(
    config: PostConfig, records: Path, previous: Path, out: Path, published: bool
) -> tuple[Shape, PostJob, TrainSettings]:
    """Write the starting model and the tokens. Returns what the job needs of them."""
    is_first = published and previous not in paths.MODELS[1:]
    shape, tokenizer, new = post_inputs.write_start(previous, records, out, is_published=is_first)
    if config.lora_rank > shape.width:
        raise LmkilnError(
            f"{config.section}.lora_rank must be at most model.width ({shape.width})."
        )
    own = {} if isinstance(config, ChatConfig) else {config.section: config}
    post = PostJob.model_validate({"previous": str(previous), "new_tokens": new, **own})
    shape = post.shape(shape.model_copy(update={"lora_rank": config.lora_rank}))
    if isinstance(config, ChatConfig):
        if config.teacher != "none":
            require_teachable("chat.teacher", records / paths.TEACHER, tokenizer, shape.context)
        train, counts = post_inputs.write_conversations(records, shape, tokenizer, out)
        if share := replay.replay_share(previous):
            say(f"General text takes {share:.0%} of the rows, beside those.")
        settings = config.settings(shape, round(train.rows / (1 - share)), published=published)
    elif isinstance(config, DpoConfig):
        train, counts = post_inputs.write_preferences(records, shape, tokenizer, out)
        settings = config.settings(shape, counts["pairs"], train.tokens)
    else:
        train, counts = post_inputs.write_prompts(records, shape, tokenizer, out, config.max_tokens)
        settings = config.settings(shape, counts["prompts"], train.tokens)
    return shape, post.model_copy(update={"counts": counts}), settings


def _tuning(stage: str, pins: HardwareConfig, workload: Workload) -> Choice:
    """Choose a plan of its own: packed rows need masks, and adapters need less memory."""
    if stage == "grpo":  # each process decodes with its own copy
        if pins.shard is True or math.prod(pins.pinned_layout) > 1:
            say("grpo needs the whole model in each process, so it leaves out the pinned layout.")
        pins = pins.model_copy(update=WHOLE_MODEL)
    nodes, rows = nodes_from_environment(), f"A step of {stage} has only {workload.sequences} rows"
    count, most = most_processes(workload.sequences, pins, nodes.count)
    if count < nodes.count:
        say(f"{rows}, so {count} of the {nodes.count} nodes take them.")
    if (wanted := pins.processes) == "auto":
        wanted = max(options_for(workload, within_node(pins, count), probe().machine).processes)
    if wanted > most:
        say(f"{rows}, so {most} processes{' on each node' * (count > 1)} take them.")
        pins = pins.model_copy(update={"processes": most})
    path = paths.home() / paths.STATE / f"{stage}-plan.json"  # so that it resumes without trials
    work = workload, pins, probe()
    (tuning := stored_tuning(path, *work, count) or tune(*work, nodes=count)).write(path)
    nodes = nodes.model_copy(update={"count": count})
    return Choice(tuning.require_plan(), tuning.trials, tuning.spreads, nodes)
