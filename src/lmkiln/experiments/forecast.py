"""What a recipe will take, before anything is downloaded."""

from dataclasses import dataclass, replace
from pathlib import Path

from lmkiln.config import Auto
from lmkiln.data.config import DataConfig
from lmkiln.data.corpus.splits import wanted_bytes
from lmkiln.data.download import DISK_PER_BYTE
from lmkiln.data.mixture import naming_source
from lmkiln.data.tokenizer.sources import existing_tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.experiments.data_size import available_bytes, is_shards
from lmkiln.hardware.gpus import GPT2_FLOPS, Gpu, Range, scaled
from lmkiln.hardware.plan import HardwareConfig, Plan
from lmkiln.interop.loading import check_claims
from lmkiln.pipeline.recipes import workspace_plugins
from lmkiln.recipe.params import Params, claims_of
from lmkiln.training.epochs import subset_stride, validation_interval
from lmkiln.tuning.estimate import predict_memory, predict_traffic
from lmkiln.tuning.layouts import Prediction, flops_in_step, predict_layouts
from lmkiln.tuning.options import Options, options_for
from lmkiln.tuning.search import DoesNotFit, first_guesses, memory_advice
from lmkiln.tuning.trial import Trial
from lmkiln.tuning.workload import Workload, workload_of

COMPRESSED = 0.6  # of the text's size, in the hub's snappy parquet
TF32_SPEED = (0.5, 0.62)  # of bf16's: the ratio of their peaks, and that of runs on an A100
FP8_SPEED = (0.9, 1.1)  # of bf16's: on an H100, at widths of 768 and of 2,048
EAGER_SPEED = 0.82  # of a compiled run's, on an A100
NEAR = 3  # a model is like the published ones within this factor of their FLOPs a token
SMALL_STEP = 2**16  # tokens a step on each GPU; the published runs have at least as many


@dataclass(frozen=True)
class Storage:
    download_bytes: float
    disk_bytes: float
    text_bytes: float  # to be read and tokenized


def planned_workload(params: Params, root: Path) -> Workload:
    """Return the workload before any download, except a tokenizer whose size is unknown."""
    config = params.tokenizer.resolved()
    plugins = workspace_plugins(params, root)
    if params.model.init != "scratch":
        base = check_claims(claims_of(params), config, root)
        return workload_of(params.model, params.train, base.vocab_size, base, plugins)
    known = config.source in ("train", "gpt2")
    vocab_size = config.vocab_size if known else existing_tokenizer(config, root).vocab_size
    return workload_of(params.model, params.train, vocab_size, None, plugins)


def storage(data: DataConfig, workload: Workload, root: Path) -> Storage:
    texts = {}
    for name, source in data.sources.items():
        with naming_source(name):
            texts[name] = min(available_bytes(source, root), wanted_bytes(source))
    fetched = sum(texts[name] for name, source in data.sources.items() if source.repository)
    # Two models with the optimizer's state, and four checkpoints that also hold the best weights.
    weights = (2 * 3 + 4 * 4) * 4 * workload.shape.parameters
    return Storage(
        download_bytes=COMPRESSED * fetched,
        disk_bytes=DISK_PER_BYTE * sum(texts.values()) + weights,
        text_bytes=sum(texts[n] for n, x in data.sources.items() if not is_shards(x, root)),
    )


def training_seconds(
    workload: Workload, val_tokens: int, trial: Trial, val_every: int | Auto = "auto"
) -> float:
    """Predict the seconds of all steps and validation, at the trial's speeds."""
    assert trial.tokens_per_second and trial.val_tokens_per_second
    subset = val_tokens // subset_stride(workload.tokens, val_tokens)
    if val_every == "auto":
        val_every = validation_interval(workload.steps, workload.batch_tokens, subset)
    validated = (1 + -(-workload.steps // val_every)) * subset + val_tokens * (subset < val_tokens)
    return workload.tokens / trial.tokens_per_second + validated / trial.val_tokens_per_second


def predicted_range(
    workload: Workload, pins: HardwareConfig, gpu: Gpu, count: int
) -> tuple[Trial, Trial]:
    """Predict the likeliest plan on such GPUs, at its slowest and at its fastest."""
    options = gpu_options(workload, pins, gpu, count)
    plan = predicted_layouts(workload, pins, gpu, count)[0].plan
    assert plan is not None
    memory = predict_memory(workload, plan)
    if memory > options.memory_for(plan.processes):
        raise DoesNotFit(memory_advice(plan, options, f"predicted for the {gpu.name}"))
    trial = Trial(plan=plan, verdict="chosen", memory_bytes=memory)
    slow, fast = _tokens_per_second(workload, plan, gpu)
    return _at_speed(trial, slow), _at_speed(trial, fast)


def predicted_layouts(
    workload: Workload, pins: HardwareConfig, gpu: Gpu, count: int
) -> list[Prediction]:
    """Predict every layout of the likeliest kernels, the likeliest first."""
    options = gpu_options(workload, pins, gpu, count)
    return predict_layouts(next(first_guesses(workload, options)), workload, options)


def gpu_options(workload: Workload, pins: HardwareConfig, gpu: Gpu, count: int) -> Options:
    if pins.device not in ("auto", "cuda"):
        raise LmkilnError(f"hardware.device is {pins.device}. To plan for a GPU, set it to auto.")
    options = options_for(workload, pins, gpu.machine(count), None, gpu.peak_flops, link=gpu.link)
    return replace(options, compile=[True in options.compile])


def _at_speed(trial: Trial, speed: float) -> Trial:
    return trial.but(tokens_per_second=speed, val_tokens_per_second=3 * speed)


def _tokens_per_second(workload: Workload, plan: Plan, gpu: Gpu) -> Range:
    """Predict the speed of all the GPUs. The fast end hides traffic behind the backward pass."""
    flops = flops_in_step(workload, plan)
    is_fused = plan.compile or plan.block != "torch"
    slow, fast = scaled(_gpu_flops(plan, gpu), 1 if is_fused else EAGER_SPEED)
    traffic = max(stage.total.seconds(gpu.link) for stage in predict_traffic(workload, plan))
    return workload.batch_tokens / (flops / slow + traffic), workload.batch_tokens * fast / flops


def _gpu_flops(plan: Plan, gpu: Gpu) -> Range:
    if plan.precision == "fp32":
        return gpu.fp32_flops
    slow, fast = gpu.half_flops
    gains = {"tf32": TF32_SPEED, "fp8": FP8_SPEED}.get(plan.precision, (1.0, 1.0))
    return slow * gains[0], fast * gains[1]


def prediction_notes(workload: Workload, plan: Plan, gpu: Gpu) -> list[str]:
    """Explain where a prediction's speed comes from, and why this run may fall outside it."""
    if plan.precision == "fp32":
        notes = ["Speeds are scaled from published 124M runs in fp32, on a T4 and an A100."]
    elif gpu.scaled_from or not gpu.gpt2_tokens_per_second:
        relative = f"the {gpu.scaled_from}" if gpu.scaled_from else "other GPUs"
        notes = [
            f"No published 124M run in half precision is known for the {gpu.name}. "
            f"Speeds are scaled from runs on {relative}."
        ]
    elif gpu.is_measured:
        notes = [f"Speeds are from lmkiln's own 124M steps on the {gpu.name}."]
    else:
        notes = [f"Speeds are from published 124M runs on the {gpu.name}."]
    if plan.precision in ("tf32", "fp8"):
        notes.append(f"Those runs are in bf16, and the change for {plan.precision} is estimated.")
    ratio = workload.shape.flops_per_token / GPT2_FLOPS
    if ratio < 1 / NEAR:
        notes.append(
            f"This model has 1/{1 / ratio:.0f} of their arithmetic a token. It may not keep the "
            "GPU busy, and may be much slower than this range."
        )
    elif ratio > NEAR:
        notes.append(
            f"This model has {ratio:.0f} times their arithmetic a token, so it may fall outside "
            "this range. Larger matmuls tend to use a GPU better."
        )
    if (tokens := workload.batch_tokens // plan.processes) < SMALL_STEP:
        notes.append(
            f"A step has only {tokens:,} tokens a GPU, so the update takes a larger share of it."
        )
    return notes
