"""Each part of the check fails when the thing that it checks is broken.

The faults run in the check's own child processes, so what they patch stays there.
"""

import copy
import json
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch

from lmkiln.data.shards.format import TokenStream
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.evaluation import scoring
from lmkiln.evaluation.stage import evaluate
from lmkiln.hardware.gpus import GPUS
from lmkiln.hardware.isolation import Failure
from lmkiln.hardware.plan import Plan
from lmkiln.inference import batch
from lmkiln.model.transformer import Transformer
from lmkiln.selfcheck import checks as checks_module
from lmkiln.selfcheck.checks import Checks, check_evaluation, check_generation
from lmkiln.selfcheck.report import FULL, SMALL
from lmkiln.selfcheck.runs import NotRun, Runner, isolated, require_agreement
from lmkiln.selfcheck.speed import Baseline, measure_baseline, top_kernels
from lmkiln.training import checkpoints
from lmkiln.training.loop import train
from lmkiln.workspace import paths
from tests.helpers import stored

pytestmark = pytest.mark.slow


def training_with(checks, fault):
    faulty = copy.deepcopy(checks)
    faulty.runner = replace(faulty.runner, train=fault)
    return faulty


def replanned(job, **changes):
    return job.model_copy(update={"plan": job.plan.but(**changes)})


def forgets_the_optimizer(job, rank, stop):
    def mapped(folder, shapes, mapped=checkpoints.mapped):
        stored = mapped(folder, shapes).items()
        return {name: x if name.startswith("model.") else 0 * x for name, x in stored}

    checkpoints.mapped = mapped
    train(job, rank, stop)


def starts_afresh(job, rank, stop):
    shutil.rmtree(job.run_folder, ignore_errors=True)
    train(job, rank, stop)


def never_stops(job, rank, stop):
    train(job, rank)


def does_not_learn(job, rank, stop):
    still = job.train.model_copy(update={"lr": 1e-9, "adam_lr": 1e-9})
    train(job.model_copy(update={"train": still}), rank, stop)


def learns_slowly_in_fp8(job, rank, stop):
    if job.plan.precision == "fp8":
        job = job.model_copy(update={"train": job.train.model_copy(update={"adam_lr": 0.004})})
    train(replanned(job, precision="fp32"), rank, stop)  # emulating the others is slow


def gives_one_rank_zeros(job, rank, stop):
    if rank.index:
        read = TokenStream.read
        TokenStream.read = lambda *arguments: 0 * read(*arguments)
    train(job, rank, stop)


def holds_a_spare_tensor(job, rank, stop):
    spare = torch.empty(job.plan.memory_limit // 4)
    train(job, rank, stop)
    del spare


def ignores_the_bound(job, rank, stop):
    train(replanned(job, micro_batch=SMALL.workload.sequences, recompute=False), rank, stop)


@pytest.mark.parametrize("precision", ["fp8", "fp16"])
def test_the_baseline_learns_at_each_precision(precision):
    shape = SMALL.workload.shape.model_copy(update={"layers": 1})
    baseline = Baseline(shape, Plan(precision=precision), torch.device("cpu"))
    tokens = torch.randint(shape.vocab_size, (1, 9))
    losses = [baseline.step(tokens[:, :-1], tokens[:, 1:], lr=1e-2) for _ in range(8)]
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize(
    ("part", "fault", "said"),
    [
        ("stop and resume", forgets_the_optimizer, "loss differs"),
        ("stop and resume", starts_afresh, "from step 0"),
        ("stop and resume", never_stops, "did not stop"),
        ("speedrun", does_not_learn, "the loss went from"),
        ("FSDP2", gives_one_rank_zeros, "loss differs"),
        ("fp8", learns_slowly_in_fp8, "loss differs"),
        ("loose memory bound", holds_a_spare_tensor, "with a bound of"),
        ("loose memory bound", ignores_the_bound, "changed nothing"),
    ],
)
def test_a_fault_in_training_fails_its_part(trained, part, fault, said):
    with pytest.raises(Failure, match=said):
        training_with(trained, fault).parts()[part]()


def test_a_gradient_of_the_wrong_scale_fails_although_the_losses_agree(trained):
    reference = trained.runs["unrestricted"]
    require_agreement(dict(reference), reference)
    with pytest.raises(Failure, match="first gradient"):
        require_agreement(
            reference | {"first_grad_norm": reference["first_grad_norm"] / 2}, reference
        )


def with_fault(name, fault, work, rank):
    setattr(checks_module, name, fault)
    return work(rank)


def loses_its_fast_path(model, shards, tasks, out, plan):
    scoring.BIAS = scoring.NOISE = 0  # so that rounding counts as a fault
    evaluate(model, shards, tasks, out, plan.but(precision="bf16"))


def misreports(key, model, shards, tasks, out, plan):
    evaluate(model, shards, tasks, out, plan)
    metrics = json.loads(out.read_text())
    (metrics if key == "val_loss" else metrics["text"])[key] += 0.01
    out.write_text(json.dumps(metrics))


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (partial(misreports, "val_loss"), "training gave"),
        (partial(misreports, "loss"), "CPU gives"),
        (loses_its_fast_path, "is not scored in bf16"),
    ],
)
def test_a_wrong_score_or_a_fallback_fails_evaluation(trained, fault, said):
    shards, loss = trained.runner.root / paths.VAL_SHARDS, trained.runs["unrestricted"]["val_loss"]
    work = partial(check_evaluation, trained.model_folder, shards, loss, Plan())
    with pytest.raises(Failure, match=said):
        isolated(partial(with_fault, "evaluate", fault, work), trained.plan)


def always_id_0(work, rank):
    batch.draw = lambda logits, *_: logits.argmax(1) * 0
    return work(rank)


def test_always_drawing_id_0_fails_generation(trained):
    with pytest.raises(Failure, match="drew id 0"):
        work = partial(check_generation, trained.model_folder)
        isolated(partial(always_id_0, work), Plan())


def test_a_model_that_learnt_nothing_cannot_vouch_for_generation(trained, tmp_path):
    blank = Transformer(SMALL.workload.shape)
    folder = stored(blank, load_tokenizer(trained.model_folder), tmp_path)
    with pytest.raises(Failure, match="no draw could be wrong"):
        isolated(partial(check_generation, folder), Plan())


def fits_four_sequences(workload, plan, rank):
    if plan.micro_batch > 4 or plan.precision == "fp32":
        raise torch.OutOfMemoryError
    return 1000.0


def test_the_baseline_halves_its_micro_batch_and_changes_nothing_else():
    plan = Plan(micro_batch=16, precision="bf16", compile=True)
    fitted = plan.but(micro_batch=4)
    assert measure_baseline(SMALL.workload, plan, fits_four_sequences) == (fitted, 1000)
    with pytest.raises(Failure, match="out of memory"):
        measure_baseline(SMALL.workload, Plan(micro_batch=2), fits_four_sequences)


def test_one_old_gpu_leaves_out_the_parts_that_need_more(here, tmp_path):
    one = here.model_copy(update={"machine": GPUS["a100"].machine(1)})
    checks = Checks(Runner(FULL, one, tmp_path))
    assert checks.plan.compile and checks.plan.precision == "bf16"
    for part in ("second GPU", "FSDP2"):
        with pytest.raises(NotRun, match="needs two GPUs"):
            checks.parts()[part]()
    with pytest.raises(NotRun, match="compute capability"):
        checks.fp8()


def test_a_profile_is_ranked_by_time_and_an_empty_one_is_no_pass():
    summary = top_kernels([("add", 30, 1000.0), ("gemm", 4, 3000.0)], Plan(device="cuda"))
    assert (summary["clock"], summary["calls"], summary["milliseconds"]) == ("device", 34, 4)
    assert [(row["name"], row["share"]) for row in summary["top"]] == [
        ("gemm", 0.75),
        ("add", 0.25),
    ]
    with pytest.raises(NotRun, match="saw no kernels"):
        top_kernels([], Plan(device="cuda"))
