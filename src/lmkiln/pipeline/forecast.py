"""What a recipe will take, before anything is downloaded."""

from dataclasses import dataclass
from pathlib import Path

from lmkiln.data import demo
from lmkiln.data.config import DataConfig
from lmkiln.data.corpus import VAL_BYTES_PER_TOKEN, wanted_bytes
from lmkiln.data.hub.listing import hub_errors, list_files
from lmkiln.data.local import find_files
from lmkiln.data.sources import DISK_PER_BYTE, OFFLINE, text_bytes
from lmkiln.data.vocabulary import existing_tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.hardware.cards import Card
from lmkiln.hardware.config import HardwareConfig
from lmkiln.pipeline.base import check_claims
from lmkiln.pipeline.params import Params, claims_of
from lmkiln.training.loop import validation_interval
from lmkiln.tuning.estimate import predict_memory
from lmkiln.tuning.options import options_for
from lmkiln.tuning.search import DoesNotFit, first_guesses, memory_advice
from lmkiln.tuning.trial import Trial
from lmkiln.tuning.workload import Workload, workload_of

COMPRESSED = 0.6  # of the text's size, in the hub's snappy parquet
UTILISATION = 0.4  # of a data sheet's peak: what published 124M runs reach on an H100


@dataclass(frozen=True)
class Storage:
    download_bytes: float
    disk_bytes: float
    epochs: float


def planned_workload(params: Params, root: Path) -> Workload:
    """A tokenizer other than GPT-2's is opened, or fetched, to learn its size."""
    config = params.tokenizer.resolved()
    if params.model.init != "scratch":
        base = check_claims(claims_of(params), config, root)
        return workload_of(params.model, params.train, base.vocab_size, base)
    known = config.source in ("train", "gpt2")
    vocab_size = config.vocab_size if known else existing_tokenizer(config, root).vocab_size
    return workload_of(params.model, params.train, vocab_size)


def _available(data: DataConfig, root: Path) -> float:
    """Roughly how many bytes of text the source has. A hub data set is listed to find out."""
    if data.known_subset:
        return data.known_subset[1]
    if data.repository:
        with hub_errors(data.repository, OFFLINE):
            return text_bytes({file.path: file.size for file in list_files(data, data.repository)})
    if not data.is_local:
        return demo.TEXT_BYTES
    if (files := find_files(data.source, root)) is None:
        raise LmkilnError(f"data.source {data.source} is not on this machine to be measured.")
    return text_bytes({name: path.stat().st_size for name, path in files.items()})


def storage(data: DataConfig, workload: Workload, root: Path) -> Storage:
    available = _available(data, root)
    text = min(available, wanted_bytes(data))
    tokens = max(1, available / VAL_BYTES_PER_TOKEN - data.val_tokens)
    if data.tokens != "all":
        tokens = min(tokens, data.tokens)
    weights = 4 * workload.shape.parameters
    return Storage(
        download_bytes=COMPRESSED * text if data.repository else 0,
        disk_bytes=DISK_PER_BYTE * text + (2 + 4 * 3) * weights,  # two models, four checkpoints
        epochs=workload.tokens / tokens,
    )


def training_seconds(workload: Workload, val_tokens: int, trial: Trial) -> float:
    """Steps and validation at the trial's speeds."""
    assert trial.tokens_per_second and trial.val_tokens_per_second
    interval = validation_interval(workload.steps, workload.batch_tokens, val_tokens)
    validated = -(-workload.steps // interval) * val_tokens
    return workload.tokens / trial.tokens_per_second + validated / trial.val_tokens_per_second


def predicted_trial(workload: Workload, pins: HardwareConfig, card: Card, count: int) -> Trial:
    """What the tuner would start from on such cards, and what it would probably measure."""
    options = options_for(workload, pins, card.machine(count))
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
