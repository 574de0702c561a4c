"""What the tests run on the null card. Each argument is a function here, with its arguments.

`python -m tests.null_card.scenarios 'candidates lfm2' captures` prints their results as JSON.
"""

import gc
import json
import sys
import tempfile
import time
import traceback
from contextlib import redirect_stdout, suppress
from functools import partial
from itertools import count
from pathlib import Path

import torch
import torch._inductor.config
from safetensors.torch import save_file

from benchmarks.launches import (
    count_decoding,
    count_kernels,
    counted,
    likeliest_plan,
    measure,
    new_trainer,
    numbered_tokenizer,
    stepper,
    workload_124m,
)
from lmkiln.distributed.ranks import Rank
from lmkiln.errors import LmkilnError, Stopped
from lmkiln.hardware.graphs import CudaRecorder, Graphs
from lmkiln.hardware.isolation import Failure, run_isolated
from lmkiln.hardware.kernels import KERNELS
from lmkiln.hardware.plan import HardwareConfig, Plan
from lmkiln.hardware.probe import probe
from lmkiln.inference import runtime
from lmkiln.inference.decoding import Decoder
from lmkiln.model.config import ModelConfig
from lmkiln.model.store import load_model, save_model
from lmkiln.model.transformer import Transformer
from lmkiln.pipeline.plans import training_job
from lmkiln.selfcheck.runs import write_synthetic_data
from lmkiln.training.config import TrainConfig
from lmkiln.training.loop import train
from lmkiln.training.objectives.distillation import USUAL, Distillation
from lmkiln.training.objectives.dpo import dpo_loss
from lmkiln.training.objectives.grpo import grpo_loss
from lmkiln.training.step import Trainer
from lmkiln.tuning import kernels, trial, verify
from lmkiln.tuning.estimate import predict_memory
from lmkiln.tuning.options import options_for
from lmkiln.tuning.search import first_guesses
from lmkiln.tuning.tune import tune
from lmkiln.tuning.workload import workload_of
from lmkiln.workspace import paths

GPU = torch.device("cuda", 0)
TRAIN = TrainConfig(tokens=4 * 1024, batch_tokens=1024)


def small(arch):
    return ModelConfig(arch=arch, layers=3, heads=2, width=128, context=256)


def candidates(arch):
    """Replayed steps with each precision and kernel that is offered. Gives what each raised.

    FlexAttention is slow to compile, so each of its two tilings runs once: the large one in
    `speedrun3`'s 124M step, with masks, and the small one here, for `lfm2`.
    """
    workload, machine = workload_of(small(arch), TRAIN, 300), probe().machine
    options = options_for(workload, HardwareConfig(), machine)
    plans = [plan for plan in first_guesses(workload, options) if plan.graphs]
    left_out = ["flex"] if arch == "lfm2" else ["flex", "flex-small"]
    plans = [plan for plan in plans if plan.attention not in left_out]
    plans.sort(key=lambda plan: plan.attention == "cudnn")  # it cannot start on the null card
    if machine.accelerators[0].has_fp8:
        plans.append(plans[0].but(precision="fp8"))
    chosen = {f"{getattr(p, x)} {x}": p for p in reversed(plans) for x in ("precision", *KERNELS)}
    raised = dict.fromkeys(chosen)
    for name, plan in chosen.items():
        try:
            trainer = verify.FixedTrainer(
                Transformer(workload.shape), workload.settings(), plan, Rank(GPU)
            )
            step = stepper(trainer)
            for _ in range(3):
                step()
        except (RuntimeError, Failure) as error:
            raised[name] = str(error)
    return raised


def step_124m(arch, precision="auto"):
    workload = workload_124m(arch)
    plan = likeliest_plan(workload, precision=precision, compile=True)
    is_modelled = arch in ("lfm2", "speedrun3") and torch.cuda.get_device_capability() == (9, 0)
    found, _ = measure(workload, plan, is_modelled)
    step = stepper(trainer := new_trainer(workload, plan))
    for _ in range(3):
        step()
    trainer.model.set_step(1, 6)  # shorter windows
    with torch.compiler.set_stance("fail_on_recompile"):
        found["step_waits"] = counted(step)[1]  # a capture would wait too
    return found | {"plan": trainer.plan.model_dump()}


def decoding(arch):
    return count_decoding(workload_124m(arch))


def captures():
    """Why each function is refused a graph, if it is; and the calls that its third run makes."""
    x, other = torch.ones(8, device=GPU), torch.cuda.Stream()

    def joins_other_stream(x):
        torch.cuda.current_stream().wait_stream(other)
        return x + 1

    functions = {
        "kernels": lambda x: (x + 1).sum().sqrt().exp().neg(),
        "item": lambda x: x * x.sum().item(),
        "nonzero": lambda x: x.nonzero(),
        "a tensor from a list": lambda x: x + torch.tensor([1.0], device=GPU),
        "another stream": joins_other_stream,
    }
    found = {}
    for name, function in functions.items():
        graphs = Graphs(CudaRecorder())
        calls = [counted(partial(graphs.run, function, x)) for _ in range(3)]
        found[name] = {"refusal": graphs.refusal, "calls": calls[-1]}
    return found


def save_and_load(arch):
    """The real loop stops at step 2, resumes, and stores a model, which is put on the GPU."""
    with tempfile.TemporaryDirectory() as folder:
        write_synthetic_data(root := Path(folder), 300, 5000, 300)
        model, here, calls = small(arch), probe(), count()
        precision = here.machine.accelerators[0].precisions[0]
        plan = Plan(
            device="cuda", micro_batch=3, precision=precision, attention="efficient", graphs=True
        )
        job = training_job(model, TRAIN.resolved(model), plan, here, root)
        with suppress(Stopped):
            train(job, Rank(GPU), lambda: next(calls) == 2)
        train(job, Rank(GPU))
        stored = json.loads((root / paths.MODEL / "config.json").read_bytes())
        metrics = json.loads((root / paths.TRAIN / "metrics.json").read_bytes())
        device = load_model(root / paths.MODEL, stored["tokenizer"], GPU).device
        used = json.loads((root / paths.TRAIN / "plans.json").read_bytes())["plans"]
        found = {"resumed_from_step": metrics["resumed_from_step"], "device": device.type}
        return found | {"graphs": [plan["graphs"] for plan in used]}


def probed():
    return probe().model_dump()


def attempt(work, *arguments):
    """Its result, or its traceback, so that one failure hides no other."""
    gc.collect()
    torch.compiler.reset()
    try:
        return work(*arguments)
    except Exception:
        return {"error": traceback.format_exc()}


def rank_of_two(plans, rank):
    """For each plan of the 124M model: this rank's GPU, and its peak memory."""
    nccl = torch.distributed.group.WORLD._get_backend(rank.device)
    assert nccl._is_initialized(), "NCCL must take its memory before the model is built"
    workload, found = workload_124m("modern"), []
    for plan in plans:
        gc.collect()
        torch.cuda.empty_cache()
        with rank.device:
            model = Transformer(workload.shape)
        trainer = Trainer(model, workload.settings(), plan, rank)
        tokens = torch.zeros(2 * plan.micro_batch, 1024, dtype=torch.long, device=rank.device)
        torch.cuda.reset_peak_memory_stats()
        for _ in range(3 if plan.graphs else 1):
            trainer.update(trainer.backward(tokens, tokens)[1], 1.0)
        assert trainer.plan == plan, trainer.graphs.refusal
        peak = (
            torch.cuda.max_memory_reserved() if plan.graphs else torch.cuda.max_memory_allocated()
        )
        predicted = predict_memory(workload, plan)
        found.append({"gpu": model.device.index, "peak": peak, "predicted": predicted})
        del model, trainer
    return found


def two_gpus():
    plan = Plan(device="cuda", processes=2, micro_batch=4, precision="bf16", attention="flash")
    plans = [
        plan.but(graphs=True),
        plan,
        plan.but(shard=True),
        plan.but(shard=True, reduce_once=True),
    ]
    return run_isolated(partial(rank_of_two, plans), plan, 600)


def packed():
    """A step on packed conversations, with adapters and new tokens: plain, then compiled."""
    workload, found = workload_of(small("lfm2"), TRAIN, 300), {}
    chat = {"packed": True, "lora_rank": 4, "tuned_tables": True}
    workload = workload.model_copy(update={"shape": workload.shape.model_copy(update=chat)})
    plan = next(first_guesses(workload, options_for(workload, HardwareConfig(), probe().machine)))
    for each in (plan.but(attention="efficient", compile=False), plan.but(compile=True)):
        found[each.attention] = count_kernels(new_trainer(workload, each.but(graphs=False)))
        step = stepper(trainer := new_trainer(workload, each))
        found[each.attention]["host_calls"] = [sum(counted(step)) for _ in range(3)][-1]
        assert trainer.plan.graphs, trainer.graphs.refusal
    return found


SEVEN_B = {  # as Llama 2 and Qwen2.5 are
    "llama": ({"layers": 32, "heads": 32, "width": 4096, "mlp_width": 11008}, 32000),
    "qwen2": (
        {"layers": 28, "heads": 28, "kv_heads": 4, "width": 3584, "mlp_width": 18944},
        152064,
    ),
}


def adapters_7b(arch, *flags):
    """Steps of the tuner's first guess, with adapters of rank 16 on conversations."""
    sizes, vocab_size = SEVEN_B[arch]
    train = TrainConfig(batch_tokens=4 * 2048, optimizer="adamw")
    workload = workload_of(ModelConfig(arch=arch, context=2048, **sizes), train, vocab_size)
    changes = {"lora_rank": 16, "packed": True} | dict.fromkeys(flags, True)
    workload = workload.model_copy(update={"shape": workload.shape.model_copy(update=changes)})
    plan = likeliest_plan(workload, attention="efficient", compile=False)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    model = Transformer(workload.shape, allocated=False)
    trainer = verify.FixedTrainer(model, workload.settings(), plan, Rank(GPU))
    if workload.shape.paired:
        trainer.criterion = dpo_loss(0.1)
    step = stepper(trainer)
    for _ in range(3):
        step()
    peak, predicted = torch.cuda.max_memory_reserved(), predict_memory(workload, plan)
    return {"plan": str(plan), "peak": peak, "predicted": predicted}


def halved():
    """The dtypes of a model that would fill the GPU and of its loss, and its copies to decode."""
    runtime.FULL = 1e-5
    model = runtime.placed(Transformer(small("lfm2").shape(300)), GPU)
    runtime.FULL, tokens = 0.8, torch.zeros(1, 8, dtype=torch.long, device=GPU)
    casts = runtime.runtime_of(model, runtime.Way()).casts
    return [str(model.head.dtype), str(model.loss(tokens, tokens).dtype), len(casts)]


def criteria():
    """Whether steps are still replayed with each of the other losses, on rows that are short."""
    workload, found = workload_of(small("lfm2"), TRAIN, 300), {}
    shape = workload.shape.for_conversations(False, ragged=True, paired=True)
    workload = workload.model_copy(update={"shape": shape})
    plan = likeliest_plan(workload, attention="efficient", compile=False)
    tokens, tokenizer = torch.zeros(2, 40, dtype=torch.long, device=GPU), numbered_tokenizer(300)
    with tempfile.TemporaryDirectory() as folder:
        save_model(Transformer(small("llama").shape(300)), tokenizer.hash, Path(folder))
        taught = Distillation(Path(folder), 0.5, tokenizer, USUAL)
        for name, criterion in {"dpo": dpo_loss(0.1), "grpo": grpo_loss, "teacher": taught}.items():
            trainer = new_trainer(workload, plan)
            trainer.criterion, decoder = criterion, Decoder(trainer.model, tokenizer, "fp32")
            for _ in range(3):
                decoder.refresh()
                trainer.update(trainer.backward(tokens, tokens)[1], 1.0)
            size = list(trainer.target_losses(tokens, tokens).shape)
            found[name] = [trainer.plan.graphs, trainer.graphs.refusal, size]
    return found


def checks():
    """The verdicts of the tuner's own code, with the comparison of values left out."""
    kernels.largest_error = verify.largest_error = lambda *_, **__: 0.0
    verify._decode = lambda *_: torch.zeros(1)
    found = {}
    for arch in ("lfm2", "speedrun3"):
        workload = workload_of(small(arch), TRAIN, 300)
        plan = likeliest_plan(workload, block="triton-mlp", attention="efficient", compile=False)
        for operation in KERNELS:
            kernels.check_and_time(operation, workload.shape, plan, Rank(GPU))
        with tempfile.NamedTemporaryFile() as file:
            save_file(verify.reference_results(workload), file.name)
            measured = trial.measure(workload, plan, file.name, Rank(GPU), timing=0)
        found[arch] = measured.verdict, measured.plan.graphs
    return found


def tuning():
    """Why the tuner refuses a GPU that computes nothing."""
    pins = HardwareConfig(precision="bf16", attention="flash", loss="torch", compile=False)
    try:
        return tune(workload_of(small("modern"), TRAIN, 300), pins, probe()).model_dump()
    except LmkilnError as error:
        return {"refusal": str(error)}


if __name__ == "__main__":
    torch._inductor.config.triton.autotune_pointwise = False  # one tiling of each kernel will do
    torch._inductor.config.compile_threads = 1
    torch._inductor.config.benchmark_kernel = True  # for the model of the H100
    results = {}
    with redirect_stdout(sys.stderr):
        for scenario in sys.argv[1:]:
            name, *arguments = scenario.split()
            started, results[scenario] = time.monotonic(), attempt(globals()[name], *arguments)
            print(f"{scenario} took {time.monotonic() - started:.0f} s")
    print(json.dumps(results))
