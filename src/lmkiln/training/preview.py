"""The model of a run that is still training, made from a checkpoint."""

from contextlib import suppress
from pathlib import Path

import torch

from lmkiln.checkpoint.folder import step_of, uploading
from lmkiln.checkpoint.progress import OUTLINE
from lmkiln.checkpoint.storage import load
from lmkiln.data.tokenizer.tokenizers import Tokenizer, load_tokenizer
from lmkiln.files import read_versioned, replacing_folder, write_versioned
from lmkiln.model.build import Model, build_model
from lmkiln.model.shape import Shape
from lmkiln.model.store import load_into, read_own_shape, save_config
from lmkiln.training.job import Job
from lmkiln.training.step import model_state

VERSION = 1
TRAINING = "training.json"


def write_outline(job: Job, shape: Shape) -> None:
    """Keep what a checkpoint lacks of a model. A full disk is left for saves to report."""
    tokenizer = load_tokenizer(Path(job.tokenizer))
    with suppress(OSError), replacing_folder(Path(job.run_folder, OUTLINE)) as new:
        save_config(shape, tokenizer.hash, new)
        tokenizer.save(new)
        adapters = shape.model_dump(include={"lora_rank", "tuned_tables"})
        base = str(Path(job.base).resolve())  # has the weights that adapters leave as they are
        write_versioned(new / TRAINING, VERSION, {"adapters": adapters, "base": base})


def load_checkpoint(checkpoint: Path, steps: int, trust_code: bool) -> tuple[Model, Tokenizer]:
    """Load a checkpoint's model on the CPU, for a run of that many steps."""
    outline = checkpoint.with_name(OUTLINE)
    tokenizer, training = load_tokenizer(outline), read_versioned(outline / TRAINING, VERSION)
    model = build_model(read_own_shape(outline, trust_code).model_copy(update=training["adapters"]))
    if model.shape.lora_rank:
        load_into(model, Path(training["base"]), tokenizer.hash)
    with uploading(checkpoint), torch.no_grad():  # so that the run does not remove it meanwhile
        load(checkpoint, model_state(model))
    model.set_step(step_of(checkpoint.name), steps)
    return model, tokenizer
