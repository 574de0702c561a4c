"""The `lmkiln` command. Each subcommand is imported when it runs, so --help is instant."""

import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from lmkiln.cli.parser import build_parser
from lmkiln.errors import EXIT_REFUSED, EXIT_STOPPED, EXIT_TRANSIENT, LmkilnError, StageFailed
from lmkiln.processes import NO_TELEMETRY
from lmkiln.signals import unwind_on_signals


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(build_parser().parse_args(argv))
    module, name = arguments.pop("function").split(":")
    gc.set_threshold(100_000)  # a command is mostly imports, and collecting among them is slow
    os.environ.update(NO_TELEMETRY)
    unwind_on_signals()
    try:
        from lmkiln.plugins.plugin import explaining_errors

        with explaining_errors():
            return int(getattr(import_module(f"lmkiln.cli.{module}"), name)(**arguments) or 0)
    except (LmkilnError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return EXIT_REFUSED
    except StageFailed as failed:
        code = max(1, int(failed.args[0]))
        return EXIT_REFUSED if code == EXIT_TRANSIENT else code
    except KeyboardInterrupt:
        return EXIT_STOPPED
