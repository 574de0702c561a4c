"""`python -m lmkiln.selfcheck`. Exits with 0 if every part ran and was right."""

import argparse
import sys
import time
from pathlib import Path

from lmkiln.console import say
from lmkiln.errors import EXIT_REFUSED, LmkilnError
from lmkiln.files import write_versioned
from lmkiln.hardware.probe import probe, show
from lmkiln.selfcheck.report import FULL, SMALL, VERSION, run_checks


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m lmkiln.selfcheck")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), help="the report")
    parser.add_argument("--small", action="store_true", help="a tiny model, for a CPU")
    parser.add_argument("--seconds", type=float, default=470, help="the time limit")
    arguments, started = parser.parse_args(), time.monotonic()
    show(here := probe())
    if not arguments.small and not here.machine.accelerators:
        raise LmkilnError("There is no GPU to check. --small runs the same checks on the CPU.")
    left = arguments.seconds - (time.monotonic() - started)
    report = run_checks(SMALL if arguments.small else FULL, here, left)
    write_versioned(arguments.out, VERSION, report)
    say("\n" + "\n".join(f"{key}: {value}" for key, value in report["comparison"].items()))
    say("\n".join(f"FAILED {failure}" for failure in report["failures"]) or "Every check passed.")
    say(f"The report is {arguments.out}.")
    return 1 if report["failures"] else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except LmkilnError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_REFUSED)
