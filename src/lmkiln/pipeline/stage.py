"""What every module in stages/ shares: reading its recipe, and ending without a traceback."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from lmkiln.console import say, warn
from lmkiln.errors import (
    EXIT_REFUSED,
    EXIT_STOPPED,
    EXIT_TRANSIENT,
    EXIT_VARIABLE,
    LmkilnError,
    Stopped,
    Transient,
)
from lmkiln.pipeline.recipe.imports import unfollowed_imports
from lmkiln.pipeline.workspace.paths import recipe_path
from lmkiln.plugins.plugin import explaining_errors
from lmkiln.processes import NO_TELEMETRY, die_with_parent, end_quickly, unwind_on_signals


def run_stage(main: Callable[[], None]) -> None:
    os.environ.update(NO_TELEMETRY)
    die_with_parent(signal.SIGTERM)
    unwind_on_signals()
    try:
        with explaining_errors():
            main()
        _warn_of_unfollowed_imports(Path(sys.argv[0]).stem)
    except (LmkilnError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        _exit(EXIT_TRANSIENT if isinstance(error, Transient) else EXIT_REFUSED, str(error))
    except (Stopped, KeyboardInterrupt) as stopped:
        say(said := str(stopped) or "Stopped.")
        _exit(EXIT_STOPPED, said)
    finally:
        end_quickly()


def _warn_of_unfollowed_imports(stage: str) -> None:
    with suppress(LmkilnError):  # a file that is being edited just now must not fail the stage
        if recipe_path(stage).exists() and (files := unfollowed_imports(stage, Path())):
            warn(
                f"An edit to {', '.join(files)} will not make {stage} stale, since lmkiln cannot "
                "follow how it is imported. Use a plain import, from the top of the workspace."
            )


def _exit(code: int, cause: str) -> None:
    if path := os.environ.get(EXIT_VARIABLE):
        with suppress(OSError):
            Path(path).write_text(f"{code}\n{cause}", "utf-8", "backslashreplace")
    sys.exit(code)
