import pytest
import torch

from lmkiln.hardware.plan import Plan
from lmkiln.model.config import ModelConfig
from lmkiln.pipeline.plans import training_job
from lmkiln.selfcheck.runs import write_synthetic_data
from lmkiln.training.config import TrainConfig
from tests.helpers import attention_on

CPU = torch.device("cpu")


@pytest.fixture(scope="session")
def new_job(tmp_path_factory, here):
    """Makes a job of eight sequences a step in a new folder, and returns both."""

    def make(steps=100, val_tokens=41, train=None, on=CPU, arch="modern", **plan):
        root = tmp_path_factory.mktemp("job")
        write_synthetic_data(root, 300, 20_000, val_tokens)
        model = ModelConfig(arch=arch, layers=2, width=32, context=32)  # modern is the steadiest
        keys = {"tokens": steps * 256, "batch_tokens": 256, "keep": "last"} | (train or {})
        settings = TrainConfig(**keys).resolved(model)
        plan = Plan(**{"attention": attention_on(on), "micro_batch": 8} | plan)
        job = training_job(model, settings, plan, here, root)
        return root, job.model_copy(update={"plan": plan.but(device=on.type)})

    return make
