"""DPO and GRPO in lmkiln, beside TRL's trainers, each in a process of its own.

Both take the same batch size, steps, rate and precision, and nothing is compiled or recomputed.
Speed counts no padding, and includes DPO's reference and GRPO's decoding. A pair's rejected reply
is the answer to the next question. GRPO's reward is for a reply of about 100 characters.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from lmkiln.console import say, size, table
from lmkiln.data.chat.reading import file_conversations
from lmkiln.data.chat.splits import prepare_records
from lmkiln.data.chat.stored import Record, read_split
from lmkiln.data.corpus.tally import Tally
from lmkiln.data.task_items import Task
from lmkiln.data.tokenizer.template import ChatTemplate
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.distributed.ranks import Rank
from lmkiln.evaluation.tasks import score_task
from lmkiln.hardware.isolation import run_isolated
from lmkiln.hardware.plan import HardwareConfig
from lmkiln.hardware.probe import probe
from lmkiln.hardware.process import process_peak_bytes
from lmkiln.inference.completion import Settings, reply, texts_of
from lmkiln.inference.decoding import Decoder
from lmkiln.inference.sampling import Sampling
from lmkiln.interop.loading import open_model
from lmkiln.model.store import save_config, save_model, starting_model
from lmkiln.pipeline.post_training import Choice, post_job
from lmkiln.plugins.plugin import Plugin
from lmkiln.training.job import Job
from lmkiln.training.objectives.objective import objective_of
from lmkiln.training.post_config import DpoConfig, GrpoConfig
from lmkiln.training.step import Trainer
from lmkiln.tuning.tune import tune
from lmkiln.tuning.workload import Workload

MODEL, CONTEXT, HELD_OUT = "HuggingFaceTB/SmolLM2-135M-Instruct", 512, 24
REWARD = "def reward(reply, record):\n    return -abs(len(reply) - 100) / 100\n"
Config = DpoConfig | GrpoConfig


class Result(NamedTuple):
    seconds: float
    tokens: int  # of the prompts and the replies
    memory: int  # the process's peak


def ours(job: Job, out: Path, rank: Rank) -> Result:
    objective = objective_of(job, tokenizer := load_tokenizer(Path(job.tokenizer)))
    model, weights = starting_model(objective.shape, 0, Path(job.base), tokenizer.hash)
    trainer = Trainer(
        model, job.train, job.plan, rank, weights=weights, criterion=objective.criterion
    )
    started, notes = time.perf_counter(), []
    objective.start(trainer)
    for number, step in enumerate(objective.batches(range(job.train.steps), trainer)):
        _, norm = trainer.backward(step.inputs, step.targets, scored=step.scored)
        trainer.update(norm, job.train.lr_factor(number))
        notes.append(step.notes)
    seconds, memory = time.perf_counter() - started, process_peak_bytes(rank.device)
    save_model(model, tokenizer.hash, out)
    tokenizer.save(out)
    return Result(seconds, sum(x["tokens"] for x in notes), memory)


def theirs(job: Job, config: Config, records: list[Record], out: Path, **keys: Any) -> Result:
    import trl
    from datasets import Dataset

    keys |= {
        "output_dir": str(out),
        "max_steps": job.train.steps,
        "learning_rate": job.train.lr,
        "warmup_steps": round(job.train.warmup * job.train.steps),
        "adam_beta2": job.train.beta2,
        "bf16": job.plan.precision == "bf16",
        "gradient_checkpointing": False,
        "use_cpu": job.plan.device == "cpu",
        "model_init_kwargs": {"dtype": torch.float32},
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    turns = [{k: x[k] for k in ("prompt", "chosen", "rejected") if k in x} for x in records]
    if isinstance(config, DpoConfig):
        keys |= {"per_device_train_batch_size": config.pairs, "max_length": CONTEXT}
        trainer = trl.DPOTrainer(MODEL, None, trl.DPOConfig(**keys), None, Dataset.from_list(turns))
    else:
        keys |= {"num_generations": config.group, "max_completion_length": config.max_tokens}
        keys["per_device_train_batch_size"] = config.prompts * config.group
        own = job.plugins[config.reward].load()

        def reward(completions: list[Any], **_: Any) -> list[float]:
            return [own(turns[0]["content"], {}) for turns in completions]

        trainer = trl.GRPOTrainer(MODEL, reward, trl.GRPOConfig(**keys), Dataset.from_list(turns))
    started = time.perf_counter()
    trainer.train()
    seconds, device = time.perf_counter() - started, trainer.model.device
    memory, log = process_peak_bytes(device), trainer.state.log_history
    trainer.save_model(str(out))
    tokens = max(x.get("num_tokens", 0) for x in log)
    return Result(seconds, int(tokens), memory)


def held_out_score(job: Job, config: Config, records: list[Record], folder: Path) -> float:
    """Return a model's DPO loss or mean reward. Both trainers' models are scored by this."""
    if isinstance(config, DpoConfig):
        before, after = (reply_losses(x, records) for x in (Path(job.base), folder))
        return -float(F.logsigmoid(-config.beta * (before - after).diff()).mean())
    (model, tokenizer), reward = open_model(str(folder)), job.plugins[config.reward].load()
    template, decoder = ChatTemplate(tokenizer), Decoder(model, tokenizer)
    prompts = [template.prompt(x["prompt"]) for x in records] * 4
    settings = (Settings(config.max_tokens, Sampling(seed=n)) for n in range(len(prompts)))
    made = [reply(decoder, template, *x) for x in zip(prompts, settings, strict=True)]
    return statistics.fmean(reward(text, {}) for text in texts_of(made))


def reply_losses(folder: Path, pairs: list[Record]) -> torch.Tensor:
    opened, found = open_model(str(folder)), []
    for talk in (x["prompt"] + x[key] for x in pairs for key in ("chosen", "rejected")):
        score = score_task(*opened, "pair", Task(conversations=[talk]))
        found.append(score["loss"] * score["count"])
    return torch.tensor(found).view(-1, 2)


def prepared(config: Config, file: Path, precision: str, root: Path) -> Job:
    talks = list(islice(file_conversations(file, file.name, Tally()), 1 + int(config.limit)))
    made = ({"prompt": a[:-1], "chosen": a[-1:], "rejected": b[-1:]} for a, b in pairwise(talks))
    (root / config.source).write_text("\n".join(map(json.dumps, made)))
    prepare_records(config, root, root, root / "records")
    model, tokenizer = open_model(f"hf:{MODEL}")
    save_model(model, tokenizer.hash, start := root / "start")
    save_config(model.shape.model_copy(update={"context": CONTEXT}), tokenizer.hash, start)
    tokenizer.save(start)
    pins = HardwareConfig.model_validate({"precision": precision, "compile": False, "processes": 1})

    def choose(workload: Workload) -> Choice:
        return Choice(tune(workload, pins, probe()).require_plan())

    job = post_job(config, root / "records", start, root / "in", root, choose, published=True)
    reward = Plugin(entry="r.py:reward", files={"r.py": REWARD.encode()})
    return job.model_copy(update={"plugins": {reward.entry: reward}})


def in_process(work: Callable[[], Result]) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=["dpo", "grpo"])
    parser.add_argument("file", type=Path, help="conversations of one round, in any layout")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=8, help="pairs in a step, or replies")
    parser.add_argument("--max-tokens", type=int, default=64, help="in a reply")
    parser.add_argument("--lr", type=float, default=1e-5)
    given = parser.parse_args()
    shared: dict[str, Any] = {"source": "a.jsonl", "held_out": HELD_OUT, "lr": given.lr}
    shared["limit"] = HELD_OUT + given.steps * given.batch
    config: Config = DpoConfig(pairs=given.batch, **shared)
    if given.method == "grpo":
        sizes = {"steps": given.steps, "prompts": given.batch // 8, "max_tokens": given.max_tokens}
        config = GrpoConfig(reward="r.py:reward", **sizes, **shared)

    with tempfile.TemporaryDirectory(prefix="lmkiln-") as name:
        job = prepared(config, given.file, given.precision, root := Path(name))
        train, held_out = (list(read_split(root / "records", x)) for x in ("train", "val"))
        results = {
            "lmkiln": run_isolated(partial(ours, job, root / "lmkiln"), job.plan, 3600)[0],
            "TRL": in_process(partial(theirs, job, config, train, root / "TRL")),
        }
        score = partial(held_out_score, job, config, held_out)
        rows = [[f"{job.train.steps} steps", "seconds", "tokens/s", "memory", "held-out score"]]
        rows.append(["before", "", "", "", f"{score(root / 'start'):.3f}"])
        for label, x in results.items():
            speed = f"{x.seconds:.0f}", f"{x.tokens / x.seconds:.0f}"
            rows.append([label, *speed, size(x.memory), f"{score(root / label):.3f}"])
    say(f"Plan: {job.plan}.")
    table(rows)


if __name__ == "__main__":
    main()
