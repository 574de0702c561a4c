"""`python -m lmkiln.selfcheck`. Exits with 0 if every part that applies ran and was right."""

import argparse
import sys
import time
from pathlib import Path

from lmkiln.errors import EXIT_REFUSED, EXIT_STOPPED, LmkilnError
from lmkiln.hardware.probe import probe, show
from lmkiln.selfcheck.report import FULL, SMALL, check_machine
from lmkiln.signals import unwind_on_signals


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m lmkiln.selfcheck")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"), help="the report")
    parser.add_argument("--small", action="store_true", help="a tiny model, on the CPU")
    parser.add_argument("--seconds", type=float, default=540, help="the time limit; default: 540")
    arguments, started = parser.parse_args(), time.monotonic()
    if not 0 <= arguments.seconds <= 86_400:
        parser.error("--seconds should be from 0 to 86400")
    unwind_on_signals()
    show(here := probe())
    if not arguments.small and not here.machine.accelerators:
        raise LmkilnError("There is no GPU to check. --small runs the same checks on the CPU.")
    left = arguments.seconds - (time.monotonic() - started)
    return check_machine(SMALL if arguments.small else FULL, here, left, arguments.out)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (LmkilnError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(EXIT_REFUSED)
    except KeyboardInterrupt:
        sys.exit(EXIT_STOPPED)
