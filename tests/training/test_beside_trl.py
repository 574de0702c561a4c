"""The loss and the gradient of one batch, against TRL's trainers."""

import pytest
import torch

from lmkiln.data.chat.stored import read_split
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.interop.export.folders import write_hf
from lmkiln.interop.hf_weights import hf_weights
from lmkiln.model.store import starting_model
from lmkiln.training.objectives.grpo import Rollout
from lmkiln.training.objectives.objective import objective_of
from lmkiln.training.post_config import DpoConfig, GrpoConfig
from lmkiln.training.step import Trainer
from tests.helpers import random_model, stored, with_template
from tests.training.post_jobs import job_on, pairs, prompts
from tests.training.test_resume import CPU

pytestmark = pytest.mark.slow
PLAIN = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}


@pytest.fixture
def start(tmp_path, tokenizer):
    """One model, in lmkiln's folder and in transformers'. Its template ends a turn with a token."""
    model, chatml = with_template(random_model("llama", 600, context=96), tokenizer)
    source = chatml.special.chat_template.replace("<|im_end|>\\n", "<|im_end|>")
    chatml = chatml.with_special(chatml.special.model_copy(update={"chat_template": source}))
    write_hf(model, chatml, "", tmp_path / "hf")
    return stored(model, chatml, tmp_path / "start")


def started(job, inputs):
    objective = objective_of(job, tokenizer := load_tokenizer(inputs))
    model, weights = starting_model(objective.shape, 0, inputs, tokenizer.hash)
    trainer = Trainer(
        model, job.train, job.plan, CPU, weights=weights, criterion=objective.criterion
    )
    objective.start(trainer)
    return objective, trainer


def assert_same(step, trainer, loss, peer):
    loss.backward()
    assert trainer.backward(*step[:2], None, step.scored)[0] == pytest.approx(loss.item(), abs=1e-5)
    for weight in trainer.model.parameters():
        weight.data = weight.grad
    for name, gradient in hf_weights(trainer.model).items():
        wanted = peer.get_parameter(name).grad
        assert (gradient - wanted).norm() < 1e-4 * wanted.norm(), name


def test_dpo(start, tmp_path):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    job = job_on(tmp_path / "a", start, DpoConfig, pairs(12), held_out=1, pairs=11, beta=0.3)
    objective, trainer = started(job, tmp_path / "a/inputs")

    def plain(turns):
        return [{key: x[key] for key in ("role", "content")} for x in turns]

    records = read_split(tmp_path / "a/records", "train")
    rows = Dataset.from_list(
        [{k: plain(x[k]) for k in ("prompt", "chosen", "rejected")} for x in records]
    )
    config = DPOConfig(output_dir=str(tmp_path / "out"), beta=0.3, **PLAIN)
    peer = DPOTrainer(str(tmp_path / "hf"), args=config, train_dataset=rows)
    with torch.no_grad():  # away from the reference
        for weight in trainer.model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.01)
        peer.model.load_state_dict(hf_weights(trainer.model))
    loss = peer.compute_loss(peer.model.train(), peer.data_collator(list(peer.train_dataset)))
    assert len(rows) == 11 and abs(loss.item() - 0.693) > 0.005
    assert_same(next(objective.batches(range(1), trainer)), trainer, loss, peer.model)


def test_grpo(start, tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    objective, trainer = started(
        job_on(tmp_path / "a", start, GrpoConfig, prompts(9)), tmp_path / "a/inputs"
    )
    rewards = [0.0, 1.0, 0.5, 1.0, 0.3, 0.3, 0.3, 0.3, 2.0, 0.0, 0.0, 0.0]
    sizes = {"num_generations": 4, "per_device_train_batch_size": 12, "max_completion_length": 9}
    config = GRPOConfig(output_dir=str(tmp_path / "out"), **sizes, **PLAIN)
    rows = [{"prompt": x["prompt"]} for x in prompts(3) for _ in range(4)]
    peer = GRPOTrainer(str(tmp_path / "hf"), lambda **_: rewards, config, Dataset.from_list(rows))
    peer.model.train()
    peer.current_gradient_accumulation_steps = 1
    batch = peer._generate_and_score_completions(rows)
    for row, length in enumerate(
        [9, 3, 5, 1, 9, 9, 2, 9, 4, 9, 7, 9]
    ):  # a random model never stops
        batch["completion_mask"][row, length:] = 0
    batch["num_items_in_batch"] = batch["completion_mask"].sum()

    def ids(part, row):
        return batch[f"{part}_ids"][row][batch[f"{part}_mask"][row] == 1].tolist()

    drawn = [Rollout(ids("prompt", n), ids("completion", n), "", x) for n, x in enumerate(rewards)]
    step = objective.step_on([drawn[:4], drawn[4:8], drawn[8:]], trainer)
    assert_same(step, trainer, peer.compute_loss(peer.model, batch), peer.model)
