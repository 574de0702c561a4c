"""What a recipe will take, before anything is downloaded."""

from dataclasses import dataclass

from lmkiln.data.corpus import TRAIN_BYTES_PER_TOKEN, VAL_BYTES_PER_TOKEN
from lmkiln.data.sources import TEXT_BYTES
from lmkiln.hardware.cards import Card
from lmkiln.pipeline.params import Params
from lmkiln.training.loop import validation_interval
from lmkiln.tuning.estimate import predict_memory
from lmkiln.tuning.options import options_for
from lmkiln.tuning.search import DoesNotFit, first_guesses, memory_advice
from lmkiln.tuning.trial import Trial
from lmkiln.tuning.workload import Workload, workload_of

COMPRESSED = 0.35  # parquet's size, as a share of the text's
UTILISATION = 0.4  # of a data sheet's peak: what published 124M runs reach on an H100


@dataclass(frozen=True)
class Storage:
    download_bytes: float
    disk_bytes: float
    epochs: float


def planned_workload(params: Params) -> Workload:
    return workload_of(params.model, params.train, params.tokenizer.resolved().vocab_size)


def storage(params: Params) -> Storage:
    data, workload = params.data, planned_workload(params)
    val_text = data.val_tokens * VAL_BYTES_PER_TOKEN
    train_text = max(1, TEXT_BYTES[data.source] - val_text)
    tokens = train_text / VAL_BYTES_PER_TOKEN
    if data.tokens != "all":
        train_text = min(train_text, data.tokens * TRAIN_BYTES_PER_TOKEN)
        tokens = min(tokens, data.tokens)
    parquet = COMPRESSED * (train_text + val_text)
    shards = (tokens + data.val_tokens) * (2 if workload.shape.vocab_size <= 2**16 else 4)
    outputs = parquet + shards + 4 * workload.shape.parameters
    return Storage(
        download_bytes=0 if data.source == "demo" else parquet,
        disk_bytes=2 * outputs,  # in the workspace, and in DVC's cache
        epochs=workload.tokens / tokens,
    )


def training_seconds(params: Params, trial: Trial) -> float:
    """Steps and validation at the trial's speeds."""
    assert trial.tokens_per_second and trial.val_tokens_per_second
    workload, val_tokens = planned_workload(params), params.data.val_tokens
    interval = validation_interval(workload.steps, workload.batch_tokens, val_tokens)
    validated = -(-workload.steps // interval) * val_tokens
    return workload.tokens / trial.tokens_per_second + validated / trial.val_tokens_per_second


def predicted_trial(params: Params, card: Card, count: int) -> Trial:
    """What the tuner would start from on such cards, and what it would probably measure."""
    workload = planned_workload(params)
    options = options_for(workload, params.hardware, card.machine(count))
    plan = next(first_guesses(workload, options))
    memory = predict_memory(workload, plan)
    if memory > options.memory_for(plan.processes):
        raise DoesNotFit(memory_advice(plan, options, f"predicted for the {card.name}"))
    speed = plan.processes * UTILISATION * card.tflops * 1e12 / workload.shape.flops_per_token
    speed *= 0.75 if plan.recompute else 1  # a second forward pass
    return Trial(
        plan=plan.but(compile=True in options.compile),
        verdict="chosen",
        tokens_per_second=speed,
        val_tokens_per_second=3 * speed,
        memory_bytes=memory,
    )
