"""The model that is made from a checkpoint is the one that is being trained."""

from pathlib import Path

import pytest
import torch

from lmkiln.checkpoint.folder import checkpoints, step_of
from lmkiln.checkpoint.progress import SAVE_NOW
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.model.config import ModelConfig
from lmkiln.model.store import load_model
from lmkiln.plugins.plugin import Plugin
from lmkiln.training.checkpoints import load_checkpoint
from lmkiln.training.loop import train
from tests.helpers import random_model, stored
from tests.training.test_resume import CPU

OWN = "own.py:Model"
SOURCE = b"""
from torch import nn
def Model(config):
    return nn.Sequential(nn.Embedding(config.vocab_size, 8), nn.Linear(8, config.vocab_size))
"""


@pytest.mark.parametrize(
    "keys",
    [{"arch": "speedrun2"}, {"arch": "llama", "init": "base", "lora_rank": 2}, {"arch": OWN}],
)
def test_the_last_checkpoint_gives_the_finished_model(keys, new_job):
    _, job = new_job(6)
    tokenizer = load_tokenizer(Path(job.tokenizer))
    if "init" in keys:
        stored(random_model("llama", tokenizer.vocab_size), tokenizer, Path(job.base))
    plugins = {OWN: Plugin(entry=OWN, files={"own.py": SOURCE}, custom={})}
    config = ModelConfig(layers=2, heads=4, width=64, context=32, **keys)
    job = job.model_copy(
        update={"model": config, "plugins": plugins if keys["arch"] == OWN else {}}
    )
    train(job, CPU)
    tried, _ = load_checkpoint(checkpoints(Path(job.run_folder))[0], 6, trust_code=True)
    final = load_model(Path(job.model_out), tokenizer.hash, CPU.device, trust_code=True)
    ids = torch.randint(tokenizer.vocab_size, (2, 32))
    with torch.no_grad():
        torch.testing.assert_close(tried.logits(tried(ids)), final.logits(final(ids)))


def test_a_checkpoint_is_taken_when_one_is_asked_for(new_job):
    _, job = new_job(6)
    run, calls = Path(job.run_folder), iter(range(6))

    def ask_before_step_3():
        if next(calls) == 2:
            (run / SAVE_NOW).touch()
        return False

    train(job, CPU, ask_before_step_3)
    assert [step_of(path.name) for path in checkpoints(run)] == [6, 2]
