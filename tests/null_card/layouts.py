"""Each rank's peak memory in each layout: `python -m tests.null_card.layouts NAME` prints JSON.

One process plays a rank of each stage in turn, over torch's fake process group. A pipeline's
stages would otherwise wait for answers from each other, and a null card answers only zeros.
"""

import gc
import json
import sys
from contextlib import redirect_stdout

import torch
import torch._inductor.config
import torch.distributed as dist
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore

from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.discovery import discover
from lmkiln.hardware.plan import HardwareConfig
from lmkiln.model.config import ModelConfig
from lmkiln.model.transformer import Transformer
from lmkiln.recipe.params import validate
from lmkiln.training.config import TrainConfig
from lmkiln.training.step import Trainer
from lmkiln.tuning.estimate import rounds_in_step, stage_memory
from lmkiln.tuning.layouts import predict_layouts
from lmkiln.tuning.options import options_for
from lmkiln.tuning.workload import workload_of
from lmkiln.workspace.template import template_folder
from lmkiln.workspace.yaml_files import read_yaml


class Played(Rank):
    def gather(self, value):
        return [value] * self.world_size


def peak(workload, plan, index):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    dist.init_process_group("fake", rank=index, world_size=plan.processes, store=FakeStore())
    rank = Played(torch.device("cuda", 0), index, plan.processes)
    trainer = Trainer(Transformer(workload.shape, allocated=False), workload.settings(), plan, rank)
    count = rounds_in_step(workload, plan)[1] if trainer.pipeline else 2
    size = (count * plan.micro_batch, workload.shape.context)
    tokens = torch.zeros(size, dtype=torch.long, device=rank.device)
    trainer.update(trainer.backward(tokens, tokens)[1], 1.0)
    dist.destroy_process_group()
    _clear_sharding_prop_cache()  # it and the compiled graphs hold groups that have gone
    torch.compiler.reset()
    return torch.cuda.max_memory_allocated()


def peaks(workload, cards, layouts, compile=False):
    """For each layout as the tuner would fit it: each stage's peak, and its prediction."""
    options = options_for(workload, HardwareConfig(), discover())
    kernels = {"precision": "bf16", "attention": "flash", "loss": "triton", "compile": compile}
    kernels["block"] = "torch" if compile else options.block[0]
    predictions = predict_layouts(options.base.but(processes=cards, **kernels), workload, options)
    found = {}
    for plan in (x.plan for x in predictions if x.fits and (not layouts or x.layout in layouts)):
        ranks = range(0, cards, cards // plan.pipeline_parallel)
        measured = [peak(workload, plan, index) for index in ranks]
        found[plan.layout] = {"peaks": measured, "predicted": stage_memory(workload, plan)}
    return found


def billion(layouts, compile=False):
    params = validate(read_yaml(template_folder() / "presets/fineweb-1b.yaml"), "the preset")
    return peaks(workload_of(params.model, params.train, 50_257), 4, layouts, compile)


def seven_billion(layouts):
    model = ModelConfig(arch="llama", layers=32, heads=32, width=4096, context=2048)
    train = TrainConfig(tokens=2**30, batch_tokens=2**20)
    return peaks(workload_of(model, train, 32_000), 8, layouts)


if __name__ == "__main__":
    torch._inductor.config.triton.autotune_pointwise = False
    torch._inductor.config.compile_threads = 1
    name, *layouts = sys.argv[1:]
    with redirect_stdout(sys.stderr):
        result = seven_billion(layouts) if name == "7b" else billion(layouts, name == "compiled")
    print(json.dumps(result))
