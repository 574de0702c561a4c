"""The check as a whole, and its report, which is written anew after each part."""

import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn

from lmkiln.console import say, table
from lmkiln.errors import LmkilnError, Stopped
from lmkiln.files import write_versioned
from lmkiln.hardware.isolation import Failure
from lmkiln.hardware.machine import Probe
from lmkiln.hardware.plan import HardwareConfig
from lmkiln.model.config import ModelConfig
from lmkiln.selfcheck.checks import Checks
from lmkiln.selfcheck.runs import NotRun, Runner, Size, write_synthetic_data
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


Verdict = Literal["unfinished", "passed", "failed", "no time", "not run"]


class _OutOfTime(BaseException):
    """Like Ctrl-C, it passes every `except Exception`, and child processes are killed."""


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    reason: str = ""
    seconds: float = 0.0


def attempt(part: Callable[[], object], left: float, patience: float) -> Outcome:
    """Run a part, for the time that the check has `left`. After `patience` it counts as hung."""
    if left <= 0:
        return Outcome("no time", "no time was left")
    started = time.monotonic()

    def ended(verdict: Verdict, reason: object = "") -> Outcome:
        return Outcome(verdict, str(reason), round(time.monotonic() - started, 1))

    try:
        with _time_limit(min(left, patience)):
            part()
    except _OutOfTime:
        if patience < left:
            return ended("failed", f"no answer within {patience:.0f} s")
        return ended("no time", "the time ran out")
    except Stopped:  # the launcher caught a signal that was meant for the whole check
        raise KeyboardInterrupt from None
    except NotRun as reason:
        return ended("not run", reason)
    except Failure as failure:
        return ended("failed", failure.reason)
    except LmkilnError as error:
        return ended("failed", error)
    except Exception as error:
        return ended("failed", f"{type(error).__name__}: {error}")
    return ended("passed")


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def interrupt(*_: object) -> NoReturn:
        raise _OutOfTime

    before = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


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
    table([(n, f"{x['seconds']:3.0f} s", x["verdict"]) for n, x in report["parts"].items()])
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
