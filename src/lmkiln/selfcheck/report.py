"""The check as a whole, and its report, which is written anew after each part."""

import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lmkiln.console import say, table
from lmkiln.files import write_versioned
from lmkiln.hardware.config import HardwareConfig
from lmkiln.hardware.machine import Probe
from lmkiln.model.config import ModelConfig
from lmkiln.selfcheck.checks import Checks
from lmkiln.selfcheck.parts import Outcome, attempt
from lmkiln.selfcheck.runs import Runner, Size
from lmkiln.selfcheck.synthetic import write_synthetic_data
from lmkiln.training.config import TrainConfig

VERSION = 1
PART_SHARE = 0.5  # of the time limit: a part that takes longer has hung

FULL = Size(
    ModelConfig(arch="lfm2", layers=12, heads=6, width=768, context=1024),
    TrainConfig(tokens=10 * 2**16, batch_tokens=2**16),  # a GPU's share of a step on 8 H100s
    vocab_size=50_257,
    pins=HardwareConfig(processes=1),
)
SMALL = Size(
    ModelConfig(arch="lfm2", layers=2, heads=2, width=64, context=64),
    TrainConfig(tokens=16 * 1024, batch_tokens=1024),
    vocab_size=500,
    pins=HardwareConfig(device="cpu", processes=1, precision="fp32", compile=False),
)


def check_machine(size: Size, probe: Probe, seconds: float, out: Path) -> int:
    """Run the check, show its results, and return the exit code."""
    report = run_checks(size, probe, seconds, out)
    _show(report)
    say(f"The report is {out}.")
    return 1 if report["failures"] else 0


def run_checks(size: Size, probe: Probe, seconds: float, out: Path | None = None) -> dict[str, Any]:
    """Run every part and return the report. What failed or found no time is in `failures`."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="lmkiln-") as folder:
        checks = Checks(prepared_runner(size, probe, Path(folder)))
        outcomes = dict.fromkeys(checks.parts(), Outcome("unfinished"))

        def record() -> dict[str, Any]:
            report = _report(outcomes, checks.results, probe, time.monotonic() - started)
            if out:
                write_versioned(out, VERSION, report)
            return report

        record()
        for name, part in checks.parts().items():
            say(f"\nChecking: {name}")
            try:
                left = seconds - (time.monotonic() - started)
                outcome = outcomes[name] = attempt(part, left, PART_SHARE * seconds)
            finally:
                report = record()
            say(": ".join(filter(None, (outcome.verdict, outcome.reason))))
    return report


def prepared_runner(size: Size, probe: Probe, root: Path) -> Runner:
    """Write the check's data under `root`, in documents shorter than the context."""
    tokens, val_tokens = size.workload.tokens + 1, size.workload.batch_tokens
    document = size.model.context // 2
    write_synthetic_data(root, size.vocab_size, tokens, val_tokens, document_tokens=document)
    return Runner(size, probe, root)


def _report(
    outcomes: dict[str, Outcome], results: dict[str, Any], probe: Probe, seconds: float
) -> dict[str, Any]:
    failures = [
        f"{name}: {outcome.reason}"
        for name, outcome in outcomes.items()
        if outcome.verdict in ("failed", "no time")
    ]
    unfinished = [name for name, outcome in outcomes.items() if outcome.verdict == "unfinished"]
    if unfinished:  # so that a reader of `failures` alone never takes a killed check for a pass
        failures.append(f"the check is unfinished: it got as far as {unfinished[0]}")
    return {
        "finished": not unfinished,
        "failures": [*probe.machine.problems, *failures],
        "seconds": round(seconds),
        "parts": {name: asdict(outcome) for name, outcome in outcomes.items()},
        **results,
        "probe": probe.model_dump(),
    }


def _show(report: dict[str, Any]) -> None:
    if profile := report.get("profile"):
        say(f"\nThe costliest of a step's {profile['calls']:,} calls, by {profile['clock']} time:")
        table([(f"{row['share']:4.0%}", row["name"][:90]) for row in profile["top"][:5]])
    say()
    figures = {key: value for key, value in report["comparison"].items() if value is not None}
    table([(key, f"{n:,}" if isinstance(n, int) else f"{n:.3g}") for key, n in figures.items()])
    say()
    table(
        [
            (name, f"{part['seconds']:3.0f} s", part["verdict"])
            for name, part in report["parts"].items()
        ]
    )
    say()
    left_out = {n: part for n, part in report["parts"].items() if part["verdict"] == "not run"}
    for name, part in left_out.items():
        say(f"Not run: {name}: {part['reason']}")
    for failure in report["failures"]:
        say(f"FAILED {failure}")
    if any(part["verdict"] == "no time" for part in report["parts"].values()):
        say("For more time, run python -m lmkiln.selfcheck --seconds N.")
    if not report["failures"]:
        say("Every check that ran passed." if left_out else "Every check passed.")
