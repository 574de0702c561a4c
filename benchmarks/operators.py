"""Where a step of the race spends its time on the CPU, by torch's profiler."""

from collections import Counter

from torch.profiler import ProfilerActivity, profile

from benchmarks.workspaces import race_job, race_parser, race_workspace, run_stage, stepper
from lmkiln.console import table
from lmkiln.hardware.process import keep_freed_memory

STEPS = 30  # to warm up, and as many to measure


def kind_of(operator: str) -> str:
    if operator in ("aten::mm", "aten::addmm", "aten::addmm_"):
        return "matmuls of the blocks and the head"
    if operator in ("aten::bmm", "aten::baddbmm"):
        return "matmuls of attention and Muon"
    if "CompiledFxGraph" in operator:
        return "the blocks' fused kernels"
    return "other operators" if operator.startswith("aten::") else "Python and autograd"


def main() -> None:
    options = race_parser(__doc__).parse_args()
    keep_freed_memory()
    with race_workspace(options) as root:
        run_stage(root, "tokenize")
        step = stepper(race_job(root))
        for _ in range(STEPS):
            step()
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            for _ in range(STEPS):
                step()
    microseconds: Counter[str] = Counter()
    for event in profiler.key_averages():
        microseconds[kind_of(event.key)] += event.self_cpu_time_total
    rows = [
        [kind, f"{spent / STEPS / 1000:.1f}", f"{spent / microseconds.total():.0%}"]
        for kind, spent in microseconds.most_common()
    ]
    table([["", "ms a step", "share"], *rows])


if __name__ == "__main__":
    main()
