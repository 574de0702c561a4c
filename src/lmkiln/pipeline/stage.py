"""What every module in stages/ shares: reading its recipe, and ending without a traceback."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from lmkiln.config import Config
from lmkiln.console import say
from lmkiln.errors import (
    EXIT_REFUSED,
    EXIT_STOPPED,
    EXIT_TRANSIENT,
    LmkilnError,
    Stopped,
    Transient,
)
from lmkiln.files import read_versioned
from lmkiln.pipeline import paths
from lmkiln.pipeline.code import code_hashes
from lmkiln.processes import NO_TELEMETRY, die_with_parent, end_quickly, unwind_on_signals

C = TypeVar("C", bound=Config)


VERSION = 1  # of recipe files
EXIT_VARIABLE = "LMKILN_EXIT_FILE"  # where to leave the exit code, which DVC does not pass on


def recipe_path(stage: str) -> Path:
    return paths.RECIPES / f"{stage}.json"


class Recipe:
    def __init__(self, stage: str) -> None:
        content = read_versioned(recipe_path(stage), VERSION)
        self.settings, self.code = content["settings"], content["code"]
        now = code_hashes(stage, Path())
        if changed := sorted({name for name, _ in now.items() ^ self.code.items()}):
            raise LmkilnError(
                f"{', '.join(changed)} changed after the recipe for {stage} was written, so the "
                "result would be filed under other code. Run again, with the recipe stage."
            )

    def section(self, name: str, kind: type[C]) -> C:
        return kind.model_validate(self.settings[name])


def run_stage(main: Callable[[], None]) -> None:
    os.environ.update(NO_TELEMETRY)
    die_with_parent(signal.SIGTERM)
    unwind_on_signals()
    try:
        main()
    except (LmkilnError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        _exit(EXIT_TRANSIENT if isinstance(error, Transient) else EXIT_REFUSED)
    except (Stopped, KeyboardInterrupt) as stopped:
        say(str(stopped) or "Stopped.")
        _exit(EXIT_STOPPED)
    finally:
        end_quickly()


def _exit(code: int) -> None:
    if path := os.environ.get(EXIT_VARIABLE):
        with suppress(OSError):
            Path(path).write_text(str(code))
    sys.exit(code)
