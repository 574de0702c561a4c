"""Each layout's traffic and memory on four CPU processes, beside the formulas. It needs Linux.

Bytes are those that a rank's TCP sockets have sent, by the kernel's count.
"""

import argparse
import socket
import struct
from collections.abc import Callable
from functools import partial

import psutil
import torch

from lmkiln.console import size, table
from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.discovery import discover
from lmkiln.hardware.isolation import run_isolated
from lmkiln.hardware.plan import HardwareConfig, Plan
from lmkiln.hardware.process import peak_bytes
from lmkiln.model.config import ModelConfig
from lmkiln.training.config import TrainConfig
from lmkiln.training.step import Trainer
from lmkiln.tuning.estimate import predict_traffic, stage_memory
from lmkiln.tuning.layouts import predict_layouts
from lmkiln.tuning.options import options_for
from lmkiln.tuning.trial import tensors_held, trial_trainer
from lmkiln.tuning.workload import Workload, workload_of

BYTES_ACKED = struct.Struct("120xQ")  # in Linux's struct tcp_info


def bytes_sent(rank: Rank) -> int:
    rank.sum(0)  # so that all has arrived
    total = 0
    for connection in psutil.Process().net_connections("tcp"):
        with socket.fromfd(connection.fd, connection.family, socket.SOCK_STREAM) as copy:
            info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, BYTES_ACKED.size)
            total += BYTES_ACKED.unpack(info)[0]
    rank.sum(0)
    return total


def warm_step(workload: Workload, plan: Plan, rank: Rank) -> tuple[Trainer, Callable[[], None]]:
    """Return a trainer that has taken a step, and the function that takes another."""
    trainer, shape = trial_trainer(workload, plan, rank), workload.shape
    rows = (workload.busiest_rank(plan.data_parallel), shape.context)
    tokens = torch.randint(shape.vocab_size, rows, generator=torch.Generator().manual_seed(0))

    def step() -> None:
        trainer.update(trainer.backward(tokens, tokens)[1], 0.1)

    step()
    return trainer, step


def measure_step(workload: Workload, plan: Plan, rank: Rank) -> tuple[int, int]:
    """Return the bytes that this rank sends in a run's second step, and its peak in the third."""
    trainer, step = warm_step(workload, plan, rank)
    before = bytes_sent(rank)
    step()
    return bytes_sent(rank) - before, peak_bytes(rank.device, step, tensors_held(trainer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="modern")
    parser.add_argument("--optimizer", default="muon")
    parser.add_argument("--precision", default="fp32")
    given = parser.parse_args()
    model = ModelConfig(arch=given.arch, layers=8, heads=4, width=256, context=128)
    train = TrainConfig(tokens=2**20, batch_tokens=32 * 128, optimizer=given.optimizer)
    workload = workload_of(model, train, 4096)
    pins = HardwareConfig(device="cpu", micro_batch=2, recompute=False)
    options = options_for(workload, pins, discover())
    kernels = options.base.but(processes=4, precision=given.precision, attention="flash")
    rows = [("layout", "rank", "sent", "formula", "ratio", "memory", "formula", "ratio")]
    for plan in filter(None, (x.plan for x in predict_layouts(kernels, workload, options))):
        traffic, memory = predict_traffic(workload, plan), stage_memory(workload, plan)
        ranks = run_isolated(partial(measure_step, workload, plan), plan, 600)
        for index, (sent, peak) in enumerate(ranks):
            stage = index * plan.pipeline_parallel // plan.processes
            cells = (*_beside(sent, traffic[stage].total.n_bytes), *_beside(peak, memory[stage]))
            rows.append((plan.layout * (index == 0), str(index), *cells))
    table(rows)


def _beside(measured: float, predicted: float) -> tuple[str, str, str]:
    return size(measured), size(predicted), f"{predicted / measured:.2f}"


if __name__ == "__main__":
    main()
