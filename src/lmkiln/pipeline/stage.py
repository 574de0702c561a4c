"""What every module in stages/ shares: keeping its inputs true, and ending without a traceback."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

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
from lmkiln.migrations.results import keep_released_files
from lmkiln.plugins.plugin import explaining_errors
from lmkiln.plugins.watch import stamp
from lmkiln.processes import NO_TELEMETRY, die_with_parent, end_quickly
from lmkiln.recipe import opened
from lmkiln.recipe.recipe import VERSION, Recipe
from lmkiln.recipe.sources import changed_error, checked_files
from lmkiln.signals import unwind_on_signals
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


def run_built_in(stage: str) -> None:
    """Do the work of one of lmkiln's own stages."""
    import_module(f"lmkiln.pipeline.{stage}").run(Recipe(stage))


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

    def stamps() -> set[tuple[str, str]]:
        files = (*opened.added_files(stage).values(), *checked_files(stage, settings, Path()))
        return {(str(path), str(stamp(path))) for path in files}

    before = stamps()
    yield
    if changed := before ^ stamps():
        raise changed_error(min(changed)[0])
    opened.enter_in_recipe(stage)
    keep_released_files(stage)


def _exit(code: int, cause: str) -> None:
    if path := os.environ.get(EXIT_VARIABLE):
        with suppress(OSError):
            Path(path).write_text(f"{code}\n{cause}", "utf-8", "backslashreplace")
    sys.exit(code)
