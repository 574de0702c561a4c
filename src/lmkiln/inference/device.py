"""The device for evaluation and sampling, which need no tuning and ignore `hardware` pins."""

import torch

from lmkiln.console import warn
from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.discovery import discover
from lmkiln.hardware.machine import Machine
from lmkiln.hardware.process import keep_freed_memory


def inference_machine() -> Machine:
    """Describe the machine, and let this process use all its cores."""
    machine = discover()
    for problem in machine.problems:
        warn(problem)
    torch.set_num_threads(machine.cores)
    keep_freed_memory()
    return machine


def inference_rank() -> Rank:
    return Rank(torch.device(inference_machine().best_device))
