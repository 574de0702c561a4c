"""An unfinished run as its folder describes it: what it is, and which process trains it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lmkiln.checkpoint.folder import checkpoints, step_of
from lmkiln.checkpoint.progress import Progress, read_progress
from lmkiln.files import read_versioned
from lmkiln.processes import identity

ABOUT, ABOUT_VERSION = "run.json", 1


@dataclass(frozen=True)
class Unfinished:
    folder: Path
    step: int  # of the newest checkpoint
    description: str
    steps: int = 0  # 0 if an earlier release began it
    batch_tokens: int = 0
    pid: int | None = None  # of the process that trains it, if one does
    needs: Sequence[str] = ()  # the outputs that it trains from

    @property
    def is_live(self) -> bool:
        return self.pid is not None

    @property
    def progress(self) -> Progress | None:
        return read_progress(self.folder, self.steps, self.batch_tokens) if self.steps else None


def read_run(folder: Path) -> Unfinished:
    about, newest = read_versioned(folder / ABOUT, ABOUT_VERSION), checkpoints(folder)[:1]
    process = about.get("process") or []
    return Unfinished(
        folder,
        step=step_of(newest[0].name) if newest else 0,
        description=about["description"],
        steps=about.get("steps", 0),
        batch_tokens=about.get("batch_tokens", 0),
        pid=process[0] if process and identity(process[0]) == process else None,
        needs=about.get("needs", ()),
    )


def runs_in(folder: Path) -> list[Unfinished]:
    return [read_run(about.parent) for about in sorted(folder.glob(f"*/{ABOUT}"))]
