"""The chat stage: tune the trained model on conversations, with the trainer that trained it."""

import math
import tempfile
from itertools import islice
from pathlib import Path

import torch

from lmkiln.console import say
from lmkiln.data.chat.conversations import read_conversations
from lmkiln.data.tokenizer import INFO_FILE
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.distributed.nodes import nodes_from_environment
from lmkiln.errors import LmkilnError
from lmkiln.files import sha256
from lmkiln.hardware.machine import Probe
from lmkiln.hardware.plan import HardwareConfig
from lmkiln.hardware.probe import probe
from lmkiln.inference.samples import QUESTIONS, write_questions
from lmkiln.model.config import ModelConfig, model_keys
from lmkiln.model.shape import Shape
from lmkiln.model.store import load_model, save_model
from lmkiln.pipeline.jobs import Inputs, train_resumably
from lmkiln.pipeline.plans import training_job
from lmkiln.recipe.recipe import Launch, Recipe
from lmkiln.training.config import ChatConfig
from lmkiln.training.job import ChatJob
from lmkiln.training.objectives.chat import pack_conversations, with_template
from lmkiln.tuning.layouts import within_node
from lmkiln.tuning.tune import Tuning, stored_tuning, tune
from lmkiln.tuning.workload import Workload
from lmkiln.workspace import paths


def tune_on(
    conversations: Path, config: ChatConfig, recipe: Recipe, launch: Launch, *, published: bool
) -> None:
    """Tune the model, on the first node alone: the others have no pretrained model."""
    paths.CHAT.mkdir(parents=True, exist_ok=True)
    # Within the output, which DVC clears before each run, so that not even a kill leaves it behind.
    with tempfile.TemporaryDirectory(prefix="inputs-", dir=paths.CHAT) as name:
        inputs = Path(name)
        shape, chat, rows = _prepare(config, conversations, inputs)
        settings, here = config.settings(shape, rows, published=published), probe()
        workload = Workload(
            shape=shape,
            optimizer=settings.optimizer,
            batch_tokens=settings.batch_tokens,
            steps=settings.steps,
            optimizer_plugin=None,
        )
        tuning = _tuning(workload, launch.hardware, here)
        model = ModelConfig(**model_keys(shape), init=name, lora_rank=shape.lora_rank)
        trials = [trial.model_dump() for trial in tuning.trials]
        job = training_job(model, settings, tuning.require_plan(), here, trials=trials)
        folders = {
            **dict.fromkeys(("base", "tokenizer"), inputs),
            "train_shards": inputs / "train",
            "val_shards": inputs / "val",
            "model_out": paths.CHAT_MODEL,
            "train_out": paths.CHAT,
        }
        job = job.model_copy(update={"chat": chat} | {k: str(x) for k, x in folders.items()})
        train_resumably(job, _inputs(), recipe, launch)
    held_out = islice(read_conversations(conversations, "val"), QUESTIONS)
    write_questions(held_out, paths.CHAT)


def _inputs() -> Inputs:
    model = (paths.MODEL / name for name in ("config.json", "model.safetensors", INFO_FILE))
    files = (*sorted(paths.CONVERSATIONS.glob("*.jsonl")), *model)
    return Inputs([*map(sha256, files)], (paths.MODEL, paths.CONVERSATIONS), stage="train")


def _prepare(config: ChatConfig, conversations: Path, out: Path) -> tuple[Shape, ChatJob, int]:
    """Write the starting model and the rows. Returns the shape in training, and the rows' count."""
    pretrained = load_tokenizer(paths.MODEL)
    model = load_model(paths.MODEL, pretrained.hash, torch.device("cpu"))
    if config.lora_rank > model.shape.width:
        raise LmkilnError(f"chat.lora_rank must be at most model.width ({model.shape.width}).")
    model, tokenizer = with_template(model, pretrained)
    save_model(model, tokenizer.hash, out)
    tokenizer.save(out)
    packing = pack_conversations(conversations, model, tokenizer, out)
    train, val = packing["train"], packing["val"]
    counts = {
        "val_tokens": val.scored,
        "conversations": train.conversations,
        "val_conversations": val.conversations,
        "cut": train.cut + val.cut,
        "dropped": train.dropped + val.dropped,
    }
    chat = ChatJob(new_tokens=not pretrained.special.chat_template, counts=counts)
    shape = chat.shape(model.shape.model_copy(update={"lora_rank": config.lora_rank}))
    return shape, chat, train.rows


def _tuning(workload: Workload, pins: HardwareConfig, here: Probe) -> Tuning:
    """Choose a plan of its own: packed rows need masks, and adapters need less memory."""
    pins = within_node(pins, nodes_from_environment().count)  # the first node tunes it alone
    most = workload.sequences * math.prod(pins.pinned_layout)
    if pins.processes != "auto" and pins.processes > most:
        say(f"A chat's step has only {workload.sequences} rows, so {most} processes take them.")
        pins = pins.model_copy(update={"processes": most})
    path = paths.home() / paths.CHAT_PLAN
    (tuning := stored_tuning(path, workload, pins, here) or tune(workload, pins, here)).write(path)
    return tuning
