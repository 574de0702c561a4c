"""What every module in stages/ shares: keeping its inputs true, and ending without a traceback."""

import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lmkiln.console import say
from lmkiln.errors import (
    EXIT_REFUSED,
    EXIT_STOPPED,
    EXIT_TRANSIENT,
    EXIT_VARIABLE,
    LmkilnError,
    Stopped,
    Transient,
)
from lmkiln.files import read_versioned
from lmkiln.plugins.plugin import explaining_errors
from lmkiln.plugins.watch import Stamp, stamp
from lmkiln.processes import NO_TELEMETRY, die_with_parent, end_quickly, unwind_on_signals
from lmkiln.recipe import opened
from lmkiln.recipe.hashing import changed_error
from lmkiln.recipe.reading import VERSION
from lmkiln.workspace.paths import recipe_path
from lmkiln.workspace.strays import writing_outputs


def run_stage(main: Callable[[], None]) -> None:
    os.environ.update(NO_TELEMETRY)
    die_with_parent(signal.SIGTERM)
    unwind_on_signals()
    try:
        stage = Path(sys.argv[0]).stem
        item = os.environ.get("DVC_STAGE", stage).rpartition(":")[2]  # with any item of a `foreach`
        with explaining_errors(), writing_outputs(Path(), item), _unchanged_inputs(stage):
            main()
    except (LmkilnError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        _exit(EXIT_TRANSIENT if isinstance(error, Transient) else EXIT_REFUSED, str(error))
    except (Stopped, KeyboardInterrupt) as stopped:
        say(said := str(stopped) or "Stopped.")
        _exit(EXIT_STOPPED, said)
    finally:
        end_quickly()


@contextmanager
def _unchanged_inputs(stage: str) -> Iterator[None]:
    """Fail unless the user's files stay as the stage found them.

    DVC would file what was made from a file's new content under its old hash, or the reverse.
    """
    if stage == "recipe" or not recipe_path(stage).exists():
        yield
        return
    opened.watch_stage()
    settings = read_versioned(recipe_path(stage), VERSION)["settings"]
    before = _stamps(stage, settings)
    yield
    now = _stamps(stage, settings)
    for name in before.keys() | now.keys():
        if before.get(name) != now.get(name):
            raise changed_error(name)
    opened.enter_in_recipe(stage)


def _stamps(stage: str, settings: Mapping[str, Any]) -> dict[str, Stamp]:
    stamps = {name: stamp(path) for name, path in opened.added_files(stage).items()}
    if not settings.get("files"):
        return stamps
    from lmkiln.recipe.inputs import files_read  # only the stages that read data import it

    return stamps | files_read(stage, settings, Path())


def _exit(code: int, cause: str) -> None:
    if path := os.environ.get(EXIT_VARIABLE):
        with suppress(OSError):
            Path(path).write_text(f"{code}\n{cause}", "utf-8", "backslashreplace")
    sys.exit(code)
