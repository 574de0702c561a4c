"""The device for evaluation and sampling, which need no tuning and ignore `hardware` pins."""

import torch

from lmkiln.console import warn
from lmkiln.hardware.discovery import discover
from lmkiln.hardware.ranks import Rank, keep_freed_memory


def inference_rank() -> Rank:
    machine = discover()
    for problem in machine.problems:
        warn(problem)
    torch.set_num_threads(machine.cores)
    keep_freed_memory()
    return Rank(torch.device(machine.best_device))
