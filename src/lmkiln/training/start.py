"""The weights that a run starts from. A rank with a part of the model builds only that part."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.config import is_plugin
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.distributed.dtensor import local, rows_for
from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.plan import Plan
from lmkiln.model.build import Model, build_model, hollow_model
from lmkiln.model.shape import Shape, base_shape
from lmkiln.model.store import load_into, weights_for
from lmkiln.training.config import TrainSettings
from lmkiln.training.job import Job
from lmkiln.training.step import Trainer


def starting_model(job: Job) -> Model:
    model = build_model(_shape(job), job.train.seed)
    if base_shape(base := Path(job.base)):
        load_into(model, base, load_tokenizer(Path(job.tokenizer)).hash)
    return model


def starting_trainer(
    job: Job, settings: TrainSettings, plan: Plan, rank: Rank, heartbeat: Callable[[], object]
) -> Trainer:
    plugin, shape = job.plugins.get(settings.optimizer), _shape(job)
    if not builds_in_parts(shape, plan):
        return Trainer(starting_model(job), settings, plan, rank, heartbeat, plugin)
    trainer = Trainer(hollow_model(shape), settings, plan, rank, heartbeat, plugin)
    take_own_parts(trainer, _starting_weights(job, shape))
    return trainer


def builds_in_parts(shape: Shape, plan: Plan) -> bool:
    """A user's model is built whole on the CPU, as its own code makes it."""
    return plan.divides_model and not shape.is_custom


@torch.no_grad()
def take_own_parts(trainer: Trainer, weights: Iterable[tuple[str, Tensor]]) -> None:
    """Copy this rank's part of each whole weight into its model."""
    own = dict(trainer.model.named_parameters())
    for name, values in weights:
        trainer.heartbeat()
        if name in own:
            local(own[name]).copy_(rows_for(own[name], values))
    if is_plugin(trainer.settings.optimizer):  # it may have copied the weights
        trainer.reset_optimizer()


def _shape(job: Job) -> Shape:
    tokenizer, base = load_tokenizer(Path(job.tokenizer)), base_shape(Path(job.base))
    shape = job.model.shape(tokenizer.vocab_size, tokenizer.end_of_text, base, job.plugins)
    return job.chat.shape(shape) if job.chat else shape


def _starting_weights(job: Job, shape: Shape) -> Iterator[tuple[str, Tensor]]:
    """Yield what `starting_model` has, a weight at a time. A later one replaces an earlier."""
    model, has_base = hollow_model(shape), base_shape(base := Path(job.base))
    if shape.lora_rank or not has_base:
        yield from model.starting_weights(job.train.seed)
    if has_base:
        stored = weights_for(model, base, load_tokenizer(Path(job.tokenizer)).hash)
        for name, values in stored.items():
            padding = len(model.get_parameter(name)) - len(values)  # of the vocabulary
            yield name, F.pad(values, (0, 0, 0, padding)) if padding else values
