"""Train, resume, evaluate and generate on the CPU and on the twin, and print what each gave.

`python -m tests.devices.scenarios` prints JSON: for each scenario, its numbers or its traceback.
"""

import json
import sys
import tempfile
import traceback
from contextlib import redirect_stdout, suppress
from functools import partial
from itertools import count
from pathlib import Path

import torch
from torch.utils.checkpoint import set_checkpoint_early_stop

from lmkiln.data.shards.format import TokenStream, open_stream
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.distributed.ranks import Rank
from lmkiln.errors import Stopped
from lmkiln.evaluation.likelihood import Requests
from lmkiln.evaluation.scoring import score_share
from lmkiln.evaluation.validation import ValidationText
from lmkiln.hardware.plan import Plan
from lmkiln.inference.sampling import Sampling
from lmkiln.model.cache import decoded_logits
from lmkiln.model.config import ModelConfig
from lmkiln.model.store import load_model
from lmkiln.selfcheck.runs import write_synthetic_data
from lmkiln.training.config import TrainConfig
from lmkiln.training.job import Job
from lmkiln.training.loop import train
from lmkiln.workspace import paths
from tests.devices import twin
from tests.helpers import ARCHS, generated, random_model, read_log

STEPS, STOP_AFTER, CONTEXT = 4, 2, 16
RUNS = {  # the architecture, the optimizer, and the plan
    **{arch: (arch, "muon", Plan(micro_batch=2)) for arch in ARCHS},
    "adamw, bf16": ("gpt2", "adamw", Plan(micro_batch=4, precision="bf16")),
    "recomputing, fp16": (
        "speedrun",
        "muon",
        Plan(micro_batch=4, precision="fp16", recompute=True),
    ),
}


def new_job(root, arch, optimizer, plan):
    write_synthetic_data(root, 300, 2000, 41)
    model = ModelConfig(arch=arch, layers=2, heads=2, width=32, context=CONTEXT)
    tokens = {"batch_tokens": 4 * CONTEXT, "tokens": STEPS * 4 * CONTEXT}
    folders = {
        "run_folder": paths.CHECKPOINTS / "run",
        "base": paths.BASE,
        "tokenizer": paths.TOKENIZER,
        "train_shards": paths.TRAIN_SHARDS,
        "val_shards": paths.VAL_SHARDS,
        "model_out": paths.MODEL,
        "train_out": paths.TRAIN,
    }
    return Job(
        model=model,
        train=TrainConfig(optimizer=optimizer, **tokens).resolved(model),
        plan=plan,
        machine="test",
        matmul_ceiling=0,
        **{key: str(root / folder) for key, folder in folders.items()},
    )


def life_of_a_model(name, device):
    """Only the run on the twin is interrupted, so agreement also shows that resuming is exact."""
    with tempfile.TemporaryDirectory() as folder:
        root, rank = Path(folder), Rank(device)
        job = new_job(root, *RUNS[name])
        if device.type != "cpu":
            asked = count()
            with suppress(Stopped):
                train(job, rank, lambda: next(asked) == STOP_AFTER)
        train(job, rank)
        log, metrics = read_log(root), json.loads((root / paths.TRAIN / "metrics.json").read_text())
        tokenizer = load_tokenizer(root / paths.MODEL)
        model = load_model(root / paths.MODEL, tokenizer.hash, device)
        stream = TokenStream(open_stream(root / paths.VAL_SHARDS, tokenizer.hash).shards, 1)
        prompt = [5, tokenizer.end_of_text, 6, 7]
        return {
            "device": model.device.type,
            "resumed_from_step": metrics["resumed_from_step"],
            "training": [row[key] for row in log for key in ("loss", "grad_norm")],
            "evaluation": [log[-1]["val_loss"], *evaluation(model, stream, job.plan, rank)],
            "generation": generated(model, tokenizer, prompt, CONTEXT, Sampling(top_k=20)),
        }


def evaluation(model, stream, plan, rank):
    requests = [([1, 2, 3], [[4], [5, 6, 7]]), ([8], [list(range(2 * CONTEXT))])]
    parts = [ValidationText(stream), Requests("task", requests)]
    scores, warnings = score_share(model, parts, plan, rank, lambda *_: None)
    assert not warnings, warnings
    return [score.total for part in scores for request in part for score in request]


def stray_buffer(device):
    """What a forgotten `device=` does: the rotary table stays on the CPU."""
    model = random_model("llama").to(device)
    model.rotary = model.rotary.cpu()
    return decoded_logits(model, [1, 2], 1).tolist()


def stray_total(device):
    """A CPU scalar may be read beside a device's tensors, and may not be written."""
    total, loss = torch.zeros(()), torch.ones((), device=device) * torch.tensor(2.0)
    total += loss
    return total.item()


def stray_in_backward(device):
    weight = torch.ones(3, device=device, requires_grad=True)
    weight.register_hook(lambda grad: grad / torch.ones(3))
    weight.sum().backward()
    return weight.grad.sum().item()


def outcome(scenario, device):
    try:
        return scenario(device)
    except Exception:
        return traceback.format_exc()


def main():
    torch.set_num_threads(1)
    scenarios = {name: partial(life_of_a_model, name) for name in RUNS}
    scenarios |= {stray.__name__: stray for stray in (stray_buffer, stray_total, stray_in_backward)}
    device = twin.register()
    with redirect_stdout(sys.stderr):
        on_cpu = {name: outcome(scenario, twin.CPU) for name, scenario in scenarios.items()}
        with twin.Twin(), set_checkpoint_early_stop(False):  # it stops by an exception
            on_twin = {name: outcome(scenario, device) for name, scenario in scenarios.items()}
    print(json.dumps({name: [on_cpu[name], on_twin[name]] for name in scenarios}))


if __name__ == "__main__":
    main()
