"""The parts of the check, and their order."""

import io
import json
import math
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmkiln.console import size as show_bytes
from lmkiln.data.task_items import Task
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.distributed.ranks import Rank
from lmkiln.evaluation.scoring import evaluation_plan
from lmkiln.evaluation.stage import evaluate
from lmkiln.hardware.kernels import KERNELS, kernel_of
from lmkiln.hardware.plan import Plan
from lmkiln.inference.batch import Generation
from lmkiln.inference.decoding import Decoder
from lmkiln.inference.sampling import Sampling
from lmkiln.model.store import load_model
from lmkiln.selfcheck.runs import (
    CURVE_TOLERANCE,
    NotRun,
    Run,
    Runner,
    isolated,
    require,
    require_agreement,
    require_learning,
    stopping_half_way,
    within_limit,
)
from lmkiln.selfcheck.speed import measure_baseline, profile_step, top_kernels
from lmkiln.tuning.estimate import predict_memory
from lmkiln.tuning.kernels import Case, try_kernels
from lmkiln.tuning.search import first_guesses
from lmkiln.tuning.trial import Trial
from lmkiln.tuning.tune import tune
from lmkiln.workspace import paths

TEXT = "A kiln fires clay, and clay keeps."  # fits the smallest context, at a token a byte
NEW_TOKENS = 16
LOGIT_TOLERANCE = 0.05  # by which a greedy token may trail the CPU's likeliest


class Checks:
    """Each part adds to `results`, and then raises if what it found is wrong."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.workload = runner, runner.size.workload
        self.model_folder = runner.root / paths.MODEL
        self.plan = _likeliest(runner)  # until tuning has fitted it to the memory
        self.trials: list[Trial] = []
        self.runs: dict[str, Run] = {}
        self.results: dict[str, Any] = {"comparison": {}, "kernels": [], "runs": self.runs}

    def parts(self) -> dict[str, Callable[[], None]]:
        """Return the checks by name, the most valuable first, since time may run out."""
        return {
            "kernels": self.kernels,
            "tuning": self.tuning,
            "training": self.training,
            "stop and resume": self.resume,
            **({"graphs": self.graphs} if self.plan.device == "cuda" else {}),
            "speedrun": self.speedrun,
            "evaluation": self.evaluation,
            "generation": self.generation,
            "loose memory bound": partial(self.memory_bound, 0.7),
            "second GPU": partial(self.on_two, "two processes"),
            "FSDP2": partial(self.on_two, "sharded", shard=True),
            "pipeline": partial(self.on_two, "2 pipeline stages", pipeline_parallel=2),
            "tensor parallel": partial(self.on_two, "2-way tensor parallel", tensor_parallel=2),
            "baseline": self.baseline,
            "fp8": self.fp8,
            "profile": self.profile,
            "tight memory bound": partial(self.memory_bound, 0.35),
        }

    def kernels(self) -> None:
        cases, absent = kernel_cases(self.runner, self._speedrunner())
        trials = [case.trial("not offered") for case in absent]
        try:
            try_kernels(cases, trials)
        finally:  # also when the check is cut short
            trials += [case.trial("unfinished") for case in cases[len(trials) - len(absent) :]]
            self.results["kernels"] = [trial.model_dump() for trial in trials]
        faults = [x for x in trials if x.verdict not in ("right", "not offered")]
        require(not faults, "; ".join(f"{x.kernel} {x.operation}: {x.reason}" for x in faults))

    def tuning(self) -> None:
        self.plan, self.trials = _tuned(self.runner)

    def training(self) -> None:
        """Make the reference run, which every other plan must agree with."""
        run = self.runs["unrestricted"] = self.runner.launched(self.plan, self.model_folder)
        run["trials"] = [trial.model_dump() for trial in self.trials]
        speed = run["tokens_per_second"]
        ceiling = self.runner.probe.matmul_ceiling(self.plan.device, self.plan.precision, 1)
        self.results["comparison"] |= {
            "largest_loss_gap": None,
            "tokens_per_second": speed,
            "baseline_tokens_per_second": None,
            "times_baseline": None,
            "matmul_ceiling_flops": ceiling,
            "share_of_ceiling": speed * self.workload.shape.flops_per_token / ceiling,
        }
        require_learning(run)

    def resume(self) -> None:
        reference, step = self._reference(), self.workload.steps // 2
        run = self.runner.direct(self.plan, stopping_half_way)
        self._compare("resumed", run, reference)
        found = run["resumed_from_step"]
        require(found == step, f"it stopped after step {step}, and resumed from step {found}")

    def graphs(self) -> None:
        """Train with plain steps, which must follow the reference run's replayed ones."""
        replayed = self._reference()
        require(replayed["plan"]["graphs"], "the reference run gave up its graphs")
        self._compare("plain steps", self.runner.direct(self.plan.but(graphs=False)), replayed)

    def speedrun(self) -> None:
        """Train `speedrun3`, with its masks, shifts and tables, verified against the CPU."""
        runner = self._speedrunner()
        plan, trials = _tuned(runner)
        run = self.runs["speedrun"] = runner.direct(plan)
        run["trials"] = [trial.model_dump() for trial in trials]
        require_learning(run)

    def evaluation(self) -> None:
        """Evaluate as a long evaluation would: compiled, in half precision, on every GPU."""
        machine, long = self.runner.probe.machine, 10**12
        plan = evaluation_plan(machine, self.workload.shape, long, long)
        if self.plan.device == "cpu":
            plan = Plan(processes=2)
        shards, val_loss = self.runner.root / paths.VAL_SHARDS, self._reference()["val_loss"]
        work = partial(check_evaluation, self.model_folder, shards, val_loss, plan)
        self.results["evaluation"] = isolated(work, self.plan)

    def generation(self) -> None:
        self._reference()
        work = partial(check_generation, self.model_folder)
        self.results["generation"] = isolated(work, self.plan)

    def memory_bound(self, share: float) -> None:
        """Train under a bound `share` of the way from the leanest plan up to the measured peak.

        It runs in plain PyTorch: that checks the eager path, and avoids compiling a new shape.
        """
        reference = self._reference()
        peaks = [trial.memory_bytes or 0 for trial in self.trials if trial.plan == self.plan]
        if not peaks:
            raise NotRun("it needs the peak memory that tuning measures")
        if self.plan.with_less_memory() is None:
            raise NotRun("only the leanest plan fits this device")
        leanest = self.plan.but(micro_batch=1, recompute=True, compile=False, block="torch")
        floor = min(peaks[0], predict_memory(self.workload, leanest))
        gigabytes = (floor + share * (peaks[0] - floor)) / 2**30
        plan = self.runner.plan(**_kernels(leanest), compile=False, memory_gb=gigabytes)
        run = self.runner.direct(plan, within_limit)
        self._compare(f"within {gigabytes:.3g} GB", run, reference)
        used, bound = run["peak_tensor_bytes"], gigabytes * 2**30
        require(
            any(run["plan"][key] != reference["plan"][key] for key in ("micro_batch", "recompute")),
            f"a bound of {show_bytes(bound)} changed nothing in the plan",
        )
        require(used <= bound, f"it took {show_bytes(used)}, with a bound of {show_bytes(bound)}")

    def on_two(self, name: str, **layout: object) -> None:
        """Train with the reference's kernels and compiled shapes, on two GPUs or CPU processes."""
        if self.plan.device != "cpu" and len(self.runner.probe.machine.accelerators) < 2:
            raise NotRun("it needs two GPUs, and this machine has one")
        pins = _kernels(self.plan, "compile", "micro_batch")
        pins |= {"shard": False, "tensor_parallel": 1, "pipeline_parallel": 1} | layout
        if "tensor_parallel" in layout:
            pins |= {"loss": "torch", "block": "torch"}
        plan = self.runner.plan(**pins, processes=2, graphs=self.plan.graphs and not layout)
        reference, train = self._reference(), self.runner.direct if layout else self.runner.launched
        self._compare(name, train(plan), reference)

    def baseline(self) -> None:
        if find_spec("transformers") is None:
            raise NotRun("it needs transformers: pip install transformers")
        ours = self._reference()["tokens_per_second"]
        plan, speed = measure_baseline(self.workload, self.plan)
        self.results["comparison"] |= {
            "baseline_tokens_per_second": round(speed),
            "times_baseline": ours / speed,
            "baseline_micro_batch": plan.micro_batch,
        }

    def fp8(self) -> None:
        """Train in FP8, and record its loss and speed beside bf16's."""
        device = self.runner.probe.machine.devices(self.plan.device)[0]
        if not (device.has_fp8 or device.type == "cpu"):  # a CPU emulates it
            raise NotRun("it needs an NVIDIA GPU of compute capability 8.9 or later")
        bf16 = self._reference()
        if self.plan.precision != "bf16":
            bf16 = self.runs["bf16"] = self.runner.direct(self.plan.but(precision="bf16"))
        run = self.runs["fp8"] = self.runner.direct(self.plan.but(precision="fp8", block="torch"))
        self.results["comparison"] |= {
            "fp8_val_loss_over_bf16": run["val_loss"] - bf16["val_loss"],
            "fp8_times_bf16_speed": run["tokens_per_second"] / bf16["tokens_per_second"],
        }
        require_agreement(run, bf16)

    def profile(self) -> None:
        times = isolated(partial(profile_step, self.workload, self.plan), self.plan)
        self.results["profile"] = top_kernels(times, self.plan)

    def _reference(self) -> Run:
        run = self.runs.get("unrestricted")
        if run is None or run["skipped_steps"]:
            raise NotRun("it needs the training that failed")
        return run

    def _compare(self, name: str, run: Run, reference: Run) -> None:
        self.runs[name] = run
        try:
            require_agreement(run, reference)
        finally:
            alike = (each for key, each in self.runs.items() if key != "fp8")
            gaps = (each["loss_gap"] for each in alike if "loss_gap" in each)
            self.results["comparison"]["largest_loss_gap"] = max(gaps, default=None)

    def _speedrunner(self) -> Runner:
        return replace(self.runner, size=self.runner.size.speedrun)


def kernel_cases(causal: Runner, masked: Runner) -> tuple[list[Case], list[Case]]:
    """List the kernels that are offered for each model, and those that are not.

    This is decided before anything runs, so that a failure is never reported as not offered. The
    kernels that are slow to compile are checked only on the model with masks.
    """
    cases, absent = [], []
    for runner in (causal, masked):
        guess, options = _likeliest(runner).but(compile=False), runner.options()
        for operation, table in KERNELS.items():
            for name in table:
                plan = guess.but(**{operation: name})
                case = Case(operation, runner.size.workload.shape, plan)
                if name not in getattr(options, operation) or not options.allows(plan):
                    absent.append(case)
                elif runner is masked or not kernel_of(operation, plan).compiles(plan):
                    cases.append(case)
    return cases, absent


def _kernels(plan: Plan, *others: str) -> dict[str, Any]:
    return plan.model_dump(include={"precision", *KERNELS, *others})


def _likeliest(runner: Runner) -> Plan:
    """Return the tuner's first guess for a run that is long enough to repay any compiling."""
    options = runner.options()
    guess = next(first_guesses(runner.size.workload, options, math.inf))
    return guess.but(compile=True in options.compile)


def _tuned(runner: Runner) -> tuple[Plan, list[Trial]]:
    """Verify and measure the likeliest plan. It is pinned, so that no fallback hides a fault."""
    pinned = _kernels(_likeliest(runner), "matmul", "compile", "graphs")
    pins = runner.size.pins.model_copy(update=pinned | {"tune_seconds": 0.0})
    tuning = tune(runner.size.workload, pins, runner.probe)
    return tuning.require_plan(), tuning.trials


def check_evaluation(
    folder: Path, shards: Path, val_loss: float, plan: Plan, _: Rank
) -> dict[str, Any]:
    """Evaluate the model. It must give the `val_loss` of its training, and the CPU's on a text."""
    out, tolerance = folder.with_name("evaluation.json"), CURVE_TOLERANCE[plan.precision]
    with redirect_stdout(io.StringIO()) as said:
        evaluate(folder, shards, {"text": Task(texts=[TEXT])}, out, plan)
    # Evaluation falls back from a wrong fast path, so only its warning shows the fault.
    warnings = [line for line in said.getvalue().splitlines() if line.startswith("warning:")]
    require(not warnings, " ".join(warnings))
    metrics: dict[str, Any] = json.loads(out.read_bytes())
    require(
        abs(metrics["val_loss"] - val_loss) <= tolerance,
        f"the validation loss is {metrics['val_loss']:.4f}, and training gave {val_loss:.4f}",
    )
    tokenizer = load_tokenizer(folder)
    ids = [tokenizer.end_of_text, *tokenizer.encode(TEXT)]
    loss = float(torch.nn.functional.cross_entropy(_cpu_logits(folder, ids), torch.tensor(ids[1:])))
    require(
        abs(metrics["text"]["loss"] - loss) <= tolerance,
        f"the loss on a task is {metrics['text']['loss']:.4f}, and the CPU gives {loss:.4f}",
    )
    return metrics


def check_generation(folder: Path, rank: Rank) -> list[int]:
    """Generate greedily through the cache. Each token must be the CPU's likeliest, or tie it."""
    tokenizer = load_tokenizer(folder)
    model, prompt = load_model(folder, tokenizer.hash, rank.device), tokenizer.encode(TEXT)
    decoder = Decoder(model, tokenizer, "fp32")
    (drawn,) = decoder.run([Generation(prompt, NEW_TOKENS, Sampling(top_k=1))])
    for token, logits in zip(drawn, _cpu_logits(folder, prompt + drawn)[-NEW_TOKENS:], strict=True):
        require(
            bool(logits.max() - logits.median() > LOGIT_TOLERANCE),
            "the model finds every token as likely as another, so no draw could be wrong",
        )
        require(
            bool(logits[token] >= logits.max() - LOGIT_TOLERANCE),
            f"it drew id {token}, where the CPU's likeliest is {logits.argmax()}",
        )
    return drawn


@torch.no_grad()
def _cpu_logits(folder: Path, ids: list[int]) -> Tensor:
    """Compute logits [len(ids) - 1, vocab_size] on the CPU, in one forward pass."""
    model = load_model(folder, load_tokenizer(folder).hash, torch.device("cpu"))
    return model.logits(model(torch.tensor([ids[:-1]]))[0])
