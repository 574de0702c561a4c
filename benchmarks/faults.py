"""Kill runs at random moments, and see whether each still ends with the undisturbed weights.

Each run is killed several times as it trains, and twice as its result is recorded. A folder is its
shared storage. It saves five times a second, so that kills land in saves and uploads too. After
half of the kills the whole workspace is lost, and a new one goes on.
"""

import argparse
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from lmkiln.console import say, table
from lmkiln.processes import is_alive
from lmkiln.recipe.params_file import set_params
from lmkiln.runner.workspaces import create_workspace
from lmkiln.storage import results, runs
from lmkiln.storage.remote import set_remote
from lmkiln.workspace import dvc, paths

STEPS, BATCH_TOKENS, INTERVAL = 1000, 256, 0.2
RECIPE = {
    "data.tokens": 300_000,
    "data.val_tokens": 1000,
    "tokenizer.vocab_size": 512,
    "model.layers": 2,
    "model.width": 64,
    "model.context": 64,
    "train.batch_tokens": BATCH_TOKENS,
    "train.tokens": BATCH_TOKENS * STEPS,
    "hardware.tune_seconds": 0,
    "hardware.matmul": "default",
    "checkpoint.every_seconds": INTERVAL,
}
BRIEF = ("save", "upload")  # over before the processes could be listed, so that is done in advance
TRAINING_KILLS, RECORD_KILLS = 8, 2  # of one run
STAGE = [sys.executable, "-m", "stages.train"]  # starts in half the time of COMMAND
RUN = [sys.executable, "-m", "lmkiln", "run"]
COMMAND = [*RUN, "train", "--verbose"]

Sign = Callable[[], object]  # true once the moment for a kill has come


@dataclass
class Kill:
    signal: str
    during: str
    workspace_lost: bool
    step_seconds: list[float]  # of each step that was done by then
    resumed: int = 0

    @property
    def lost(self) -> list[float]:
        return self.step_seconds[self.resumed :]


class Run:
    """One run, in a copy of a folder that has a prepared `workspace` and its `storage`."""

    def __init__(self, prepared: Path, folder: Path, chance: random.Random) -> None:
        self.prepared, self.chance = prepared, chance
        self.root, self.storage = folder / "workspace", folder / "storage"
        self.kills: list[Kill] = []
        self.output = folder / "output"
        shutil.rmtree(folder)
        shutil.copytree(prepared, folder)

    def kill_in_training(self) -> bool:
        """Kill the stage in a step, a save or an upload. Returns whether steps remain for more."""
        past = len(self.kills[-1].step_seconds) if self.kills else 0
        step, aim = past + self.chance.randrange(5, 30), self.chance.choice(("save", "upload", ""))
        signs: dict[str, Sign] = {
            "save": lambda: any((self.root / paths.CHECKPOINTS).glob("*/.partial-*")),
            "upload": lambda: any(self.storage.glob("resume/*/*/*.tmp")),
        }
        with self._start(STAGE) as stage:
            while stage.poll() is None and len(self._log()) < step:
                time.sleep(0.01)
            time.sleep(self.chance.uniform(0, 0.02))
            aimed = {aim: signs[aim]} if aim else {}
            # A save or an upload is brief, and can be missed.
            limit = min(step + 200, STEPS - 30) if aim else 0
            self._kill(stage, aimed | {"step": lambda: len(self._log()) >= limit})
        return len(self.kills[-1].step_seconds) < STEPS - 100

    def kill_in_recording(self) -> None:
        """Kill `lmkiln run` as one of the writes that record a result appears, if any remain."""
        stored = set(self.storage.glob("files/md5/*/*"))
        signs: dict[str, Sign] = {
            "outputs": lambda: any((self.root / paths.CHECKPOINTS).glob(f"*/{runs.FINISHED}")),
            "dvc.lock": lambda: "  train:" in (self.root / paths.LOCK).read_text(),
            "local record": lambda: any((self.root / paths.RESULTS).glob("train/*/*")),
            "objects": lambda: set(self.storage.glob("files/md5/*/*")) - stored,
            "shared record": lambda: any(self.storage.glob(f"{results.PREFIX}/train/*/*")),
        }
        if signs["shared record"]():
            return
        aim = self.chance.choice([name for name, sign in signs.items() if not sign()])
        with self._start(COMMAND) as command:
            self._kill(command, {f"record: {aim}": signs[aim]})

    def finish(self) -> bytes | None:
        """Finish the run. Returns the weights that a new workspace then gets without training."""
        for _ in range(2):
            with self._start(COMMAND) as command:
                command.wait()
            said = self._note_resume()
            if command.returncode:
                raise RuntimeError(said)
            weights = (self.root / paths.MODEL / "model.safetensors").read_bytes()
            self._lose_workspace()
        return None if "Running stage 'train'" in said else weights

    def _start(self, command: list[str]) -> subprocess.Popen[bytes]:
        with self.output.open("wb") as file:
            return subprocess.Popen(command, cwd=self.root, stdout=file, stderr=file)

    def _kill(self, command: subprocess.Popen[bytes], signs: dict[str, Sign]) -> None:
        """Signal all of a command's processes at the first sign, as a preemption does."""
        during, everyone, listed = None, [], 0.0
        while not during:
            if command.poll() is not None:
                if command.returncode:
                    raise RuntimeError(self.output.read_text())
                self._note_resume()
                return  # the moment was missed, so this is no kill
            if time.monotonic() - listed > 0.2:
                everyone, listed = _family(command), time.monotonic()
            with suppress(FileNotFoundError):
                during = next((name for name, sign in signs.items() if sign()), None)
            time.sleep(0.0005)
        number = self.chance.choice((signal.SIGKILL, signal.SIGTERM))
        everyone = everyone if during in BRIEF else _family(command)
        for process in reversed(everyone):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        command.wait()
        while any(map(is_alive, everyone)):
            time.sleep(0.01)
        self._note_resume()
        seconds = [BATCH_TOKENS / json.loads(line)["tokens_per_second"] for line in self._log()]
        self.kills.append(Kill(number.name, during, self.chance.random() < 0.5, seconds))
        if self.kills[-1].workspace_lost:
            self._lose_workspace()

    def _note_resume(self) -> str:
        """Enter the step from which the last command went on after the last kill."""
        said = self.output.read_text()
        if self.kills and not self.kills[-1].resumed:
            found = re.search(r"Resuming from step ([\d,]+)", said)
            done = STEPS if "Stage 'train' is already done" in said else 0
            self.kills[-1].resumed = int(found[1].replace(",", "")) if found else done
        return said

    def _lose_workspace(self) -> None:
        shutil.rmtree(self.root)
        shutil.copytree(self.prepared / "workspace", self.root)

    def _log(self) -> list[str]:
        logs = (self.root / paths.CHECKPOINTS).glob("*/log.jsonl")
        return [line for log in logs for line in log.read_text().split("\n")[:-1]]


def _family(command: subprocess.Popen[bytes]) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        top = psutil.Process(command.pid)
        return [top, *top.children(recursive=True)]
    return []


def prepare(folder: Path, prepared: Path) -> bytes:
    """Leave in `prepared` all that precedes training. Returns an undisturbed run's weights."""
    create_workspace(root := folder / "workspace", "demo")
    set_params(root, RECIPE)
    set_remote(root, str(folder / "storage"), None)
    for stage in ("tokenize", "tune"):
        subprocess.run([*RUN, stage], cwd=root, check=True, stdout=subprocess.DEVNULL)
    shutil.copytree(folder, prepared)
    subprocess.run(STAGE, cwd=root, check=True, stdout=subprocess.DEVNULL)
    return (root / paths.MODEL / "model.safetensors").read_bytes()


def show_losses(kills: list[Kill]) -> None:
    rows = [("during", "signal", "kills", "most lost", "with the workspace lost too")]
    for during, name in sorted({(kill.during, kill.signal) for kill in kills}):
        alike = [kill for kill in kills if (kill.during, kill.signal) == (during, name)]
        worst = (
            max((k.lost for k in alike if k.workspace_lost == lost), key=sum, default=None)
            for lost in (False, True)
        )
        kept, moved = ("" if w is None else f"{len(w)} steps, {sum(w):.1f} s" for w in worst)
        rows.append((during, name, str(len(alike)), kept, moved))
    table(rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="the least number of kills")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance = random.Random(arguments.seed)
    os.environ.update(dvc.environment())
    kills: list[Kill] = []
    same: list[bool] = []
    with tempfile.TemporaryDirectory() as temporary:
        folder, prepared = Path(temporary, "run"), Path(temporary, "prepared")
        wanted = prepare(folder, prepared)
        while len(kills) < arguments.kills:
            run = Run(prepared, folder, chance)
            for _ in range(TRAINING_KILLS):
                if not run.kill_in_training():
                    break
            for _ in range(RECORD_KILLS):
                run.kill_in_recording()
            same.append(run.finish() == wanted)
            kills += run.kills
            say(
                f"{len(kills)} kills; {sum(same)} of {len(same)} runs have the undisturbed weights."
            )
    show_losses(kills)
    training = (kill for kill in kills if not kill.during.startswith("record"))
    return 0 if all(same) and not any(k.lost for k in training if k.signal == "SIGTERM") else 1


if __name__ == "__main__":
    sys.exit(main())
