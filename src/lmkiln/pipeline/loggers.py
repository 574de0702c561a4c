"""Live curves in TensorBoard and Weights & Biases.

Each logger is a process that follows the run's log, so no fault or delay of its can reach training.
"""

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from lmkiln.config import Config
from lmkiln.console import warn
from lmkiln.processes import kill_tree, start_child
from lmkiln.workspace import paths

FLUSH_SECONDS = 60

Log = Callable[[int, dict[str, float]], None]


@contextmanager
def logged(config: Config, root: Path, run: Path, settings: Mapping[str, Any]) -> Iterator[None]:
    with ExitStack() as loggers:
        for name in (name for name, wanted in config if wanted):
            arguments = [name, str(run), str(root / paths.LOGS / name), json.dumps(settings)]
            command = [sys.executable, "-m", __name__, *arguments]
            logger = start_child(
                command,
                {},
                ignoring=(signal.SIGHUP, signal.SIGUSR1),
                stdin=subprocess.PIPE,
                start_new_session=True,
            )
            loggers.callback(_finish, name, logger)
        yield


def _finish(name: str, logger: subprocess.Popen[bytes]) -> None:
    try:
        logger.communicate(timeout=FLUSH_SECONDS)  # this closes its input, which tells it to end
    except subprocess.TimeoutExpired:
        warn(f"Logging to {name} is taking too long, and is given up.")
    finally:
        kill_tree(logger)


@contextmanager
def _tensorboard(run: str, folder: Path, settings: Any) -> Iterator[Log]:
    from tensorboard.summary import Writer

    writer = Writer(str(folder / run))

    def log(step: int, values: dict[str, float]) -> None:
        for key, value in values.items():
            writer.add_scalar(key, value, step)

    yield log
    writer.close()


@contextmanager
def _wandb(run: str, folder: Path, settings: Any) -> Iterator[Log]:
    import wandb

    project, quiet = os.environ.get("WANDB_PROJECT", "lmkiln"), wandb.Settings(silent=True)
    with wandb.init(
        project=project, id=run, resume="allow", dir=folder, config=settings, settings=quiet
    ) as session:
        yield lambda step, values: session.log(values, step=step)


def follow(path: Path, log: Log, ended: Callable[[], bool]) -> None:
    """Pass each step of the log to `log` once, even when a restart rewrites the file."""
    offset, last, finished = 0, 0, False
    while not finished:
        finished = ended()
        with suppress(FileNotFoundError), path.open("rb") as file:
            offset = offset if offset <= path.stat().st_size else 0
            file.seek(offset)
            lines = [line for line in file.readlines() if line.endswith(b"\n")]
            offset += sum(map(len, lines))
            for row in (json.loads(line) for line in lines if line.startswith(b"{")):
                if (step := row.pop("step")) > last:
                    log(last := step, {k: v for k, v in row.items() if isinstance(v, float)})


def main(name: str, run: Path, folder: Path, settings: Any) -> None:
    def ended() -> bool:
        return bool(select.select([sys.stdin], [], [], 1)[0])

    try:
        folder.mkdir(parents=True, exist_ok=True)
        with {"tensorboard": _tensorboard, "wandb": _wandb}[name](
            run.name, folder, settings
        ) as log:
            follow(run / "log.jsonl", log, ended)
    except ImportError:
        warn(f"logging.{name} needs `pip install {name}`. Training goes on without it.")
    except Exception as error:
        warn(f"Logging to {name} failed ({type(error).__name__}: {error}). Training goes on.")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), json.loads(sys.argv[4]))
