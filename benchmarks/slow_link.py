"""The tuner's layout for two CPU processes as their link slows, and the speed of each layout.

The memory bound is just too small for a whole model. Each rate runs in a network namespace of its
own, whose loopback `tc` slows, so nothing else on the machine is affected. It needs Linux, iproute2
and the right to make a namespace.
"""

import argparse
import subprocess
import sys
from functools import partial

from benchmarks.layouts import warm_step
from lmkiln.console import say, table
from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.discovery import discover, measure
from lmkiln.hardware.isolation import run_isolated
from lmkiln.hardware.plan import HardwareConfig, Plan
from lmkiln.hardware.process import seconds_each
from lmkiln.model.config import ModelConfig
from lmkiln.training.config import TrainConfig
from lmkiln.tuning.estimate import predict_memory
from lmkiln.tuning.tune import tune
from lmkiln.tuning.workload import Workload, workload_of

MODEL = ModelConfig(layers=12, heads=3, width=384, context=512)
TRAIN = TrainConfig(tokens=2**24, batch_tokens=2 * 512, optimizer="adamw")
KERNELS = {"precision": "fp32", "attention": "flash", "matmul": "default", "compile": False}


def step_seconds(workload: Workload, plan: Plan, rank: Rank) -> float:
    return seconds_each(warm_step(workload, plan, rank)[1], rank, budget=10)


def compare() -> None:
    workload, probe = workload_of(MODEL, TRAIN, 4096), measure(discover())
    whole = predict_memory(workload, Plan(processes=2, recompute=True).but(**KERNELS))
    bound = {"device": "cpu", "processes": 2, "memory_gb": 0.95 * whole / 2**30}
    tuning = tune(workload, HardwareConfig.model_validate(KERNELS | bound), probe)
    chosen = tuning.require_plan()
    say(f"The probe finds {probe.links['cpu']}. The tuner chooses {chosen.layout}.")
    rows = [("layout", "predicted", "trial", "whole steps", "")]
    for each in tuning.layouts:
        if each.plan and each.seconds and each.fits:
            plan = chosen if each.layout == chosen.layout else each.plan
            trial = next((x.tokens_per_second for x in tuning.trials if x.plan == plan), None)
            seconds = max(run_isolated(partial(step_seconds, workload, plan), plan, 900))
            speeds = (workload.batch_tokens / each.seconds, trial, workload.batch_tokens / seconds)
            cells = [f"{speed:,.0f}" if speed else "-" for speed in speeds]
            rows.append((each.layout, cells[0], cells[1], cells[2], "tokens/s"))
    table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rates", nargs="*", default=["full", "1gbit"], help="as tc takes them")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    for rate in given.rates:
        if not given.inside:
            again = [sys.executable, "-m", "benchmarks.slow_link", "--inside", rate]
            subprocess.run(["unshare", "--net", "--map-root-user", *again], check=True)
            continue
        say(f"\nLoopback at {rate} speed")
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        if rate != "full":
            limit = ["tbf", "rate", rate, "burst", "256kb", "latency", "1s"]
            subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", *limit], check=True)
        compare()


if __name__ == "__main__":
    main()
