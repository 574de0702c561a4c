"""What each stage computes from one small recipe. reference_results.json has the stored values.

`python -m tests.pipeline.reference` prints today's. A stored value is
replaced only together with a new revision of its stage, in its `Settings.corrections`.
"""

import hashlib
import json
import shutil
import sys
import tempfile
from contextlib import chdir, redirect_stdout
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file

from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.probe import probe
from lmkiln.model.transformer import Transformer
from lmkiln.pipeline.plans import training_job
from lmkiln.pipeline.recipes import SETTINGS
from lmkiln.recipe.params_file import load_params
from lmkiln.training.loop import train
from lmkiln.workspace import paths
from tests.helpers import Workspace, corpus_documents, read_log, stored

QUIZ = [
    {"query": f"We the {word}", "choices": ["people of", "x y", "Union"], "gold": n % 3}
    for n, word in enumerate(["free", "state", "many", "few", "law", "old", "new"])
]


def digest(content):
    content = content if isinstance(content, bytes) else json.dumps(content).encode()
    return hashlib.sha256(content).hexdigest()[:16]


def tensors_digest(folder):
    tensors = sorted(load_file(folder / "model.safetensors").items())
    return digest([(name, tensor.shape, digest(tensor.tobytes())) for name, tensor in tensors])


def revision_of(stage):
    return 1 + len(SETTINGS[stage].corrections)


def run(*stages):
    for stage in stages:
        import_module(f"stages.{stage}").main()


def fixed_model(config, tokenizer):
    """Weights from a frozen stream of numbers, so that later stages do not hang on training."""
    model, numbers = Transformer(config.shape(tokenizer.vocab_size)), np.random.RandomState(0)
    for _, weight in sorted(model.named_parameters()):
        weight.data = torch.from_numpy(numbers.randint(-99, 100, weight.shape) / 256).float()
    return model


def stage_results(root):
    keys = "model.arch=modern", "eval.tasks=[quiz=quiz.jsonl]", "sample.temperature=0.5"
    workspace = Workspace.create(root, *keys, "model.rotary_base=32")
    (root / "quiz.jsonl").write_text("".join(json.dumps(item) + "\n" for item in QUIZ))
    with chdir(root):
        run("recipe", "base", "tasks", "download", "tokenizer", "tokenize")
        params, tokenizer = load_params(root), load_tokenizer(paths.TOKENIZER)
        settings, plan = params.train.resolved(params.model), Plan(device="cpu", micro_batch=8)
        train(training_job(params.model, settings, plan, probe()), Rank(torch.device("cpu")))
        stored(fixed_model(params.model, tokenizer), tokenizer, paths.MODEL)
        run("evaluate", "sample", "export")
        scores = workspace.read("eval/metrics.json")
        tasks, kinds = workspace.read("tasks.json")["tasks"], ("choices", "passages", "texts")
        found = {
            "tasks": digest({name: {kind: x[kind] for kind in kinds} for name, x in tasks.items()}),
            "download": [digest(corpus_documents(paths.TEXT, part)) for part in ("train", "val")],
            "tokenizer": tokenizer.hash,
            "tokenize": [digest(p.read_bytes()) for p in sorted(root.glob("*/shards/*/*.bin"))],
            "train": [round(row["loss"], 5) for row in read_log(root)],
            "evaluate": [scores["val_loss"], scores["val_bpb"], *scores["quiz"].values()],
            "sample": digest(workspace.read("samples.json")),
            "export": tensors_digest(paths.EXPORT / "hf"),
        }
        shutil.copytree(paths.EXPORT / "hf", "published")
        workspace.set("model.init=published", "tokenizer.source=init")
        run("recipe", "base")
        return found | {"base": [tensors_digest(paths.BASE), load_tokenizer(paths.BASE).hash]}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        results = stage_results(Path(folder, "w"))
    entries = {stage: {"revision": revision_of(stage), "result": r} for stage, r in results.items()}
    rows = (f'  "{stage}": {json.dumps(entry)}' for stage, entry in entries.items())
    print("{\n" + ",\n".join(rows) + "\n}")
