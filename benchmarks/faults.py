"""Kill runs at random moments, and see whether each still ends with the undisturbed weights.

Each run is the real train stage, with a folder as shared storage. It saves five times a second,
so that kills land in saves and uploads as well as in steps.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from lmkiln.console import say
from lmkiln.pipeline import dvc, paths
from lmkiln.pipeline.params_file import set_params
from lmkiln.pipeline.remote import set_remote
from lmkiln.pipeline.workspace import create_workspace
from lmkiln.processes import is_alive

STEPS, INTERVAL = 120, 0.2
RECIPE = {
    "data.tokens": 100_000,
    "data.val_tokens": 1000,
    "tokenizer.vocab_size": 512,
    "model.layers": 2,
    "model.width": 64,
    "model.context": 64,
    "train.batch_tokens": 512,
    "train.tokens": 512 * STEPS,
    "hardware.tune_seconds": 0,
    "checkpoint.every_seconds": INTERVAL,
}
TRAIN = [sys.executable, "-m", "stages.train"]


@dataclass(frozen=True)
class Outcome:
    signal: str
    during: str
    lost_steps: int
    lost_seconds: float
    same_weights: bool


def weights_after_training(root: Path) -> bytes:
    subprocess.run(TRAIN, cwd=root, check=True, stdout=subprocess.DEVNULL)
    return (root / paths.MODEL / "model.safetensors").read_bytes()


def live_log(root: Path) -> list[str]:
    logs = (root / paths.CHECKPOINTS).glob("*/log.jsonl")
    return [line for log in logs for line in log.read_text().split("\n")[:-1]]


def kill_and_resume(root: Path, wanted: bytes, chance: random.Random) -> Outcome:
    storage = root / "storage"
    set_remote(root, str(storage), None)
    number = chance.choice((signal.SIGKILL, signal.SIGTERM))
    step, aim = chance.randrange(5, STEPS - 40), chance.choice(("step", "save", "upload"))
    signs = {
        "save": (root / paths.CHECKPOINTS, "*/.partial-*"),
        "upload": (storage, "resume/*/*/*.tmp"),
    }

    with subprocess.Popen(TRAIN, cwd=root, stdout=subprocess.DEVNULL) as stage:
        while len(live_log(root)) < step:
            if stage.poll() is not None:
                raise RuntimeError("the stage ended before it could be killed")
            time.sleep(0.01)
        everyone = [psutil.Process(stage.pid), *psutil.Process(stage.pid).children(recursive=True)]
        time.sleep(chance.uniform(0, 0.02))
        during = "step"
        while aim in signs and during == "step" and len(live_log(root)) < STEPS - 10:
            with suppress(FileNotFoundError):
                during = aim if any(signs[aim][0].glob(signs[aim][1])) else during
        for process in reversed(everyone):  # all at once, as a machine that is taken away does it
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    while any(map(is_alive, everyone)):
        time.sleep(0.01)

    log = live_log(root)
    if number == signal.SIGTERM or during == "upload":  # go on as another machine would
        shutil.rmtree(root / paths.CHECKPOINTS)
    same = weights_after_training(root) == wanted
    resumed = json.loads((root / paths.TRAIN / "metrics.json").read_bytes())["resumed_from_step"]
    lost = [512 / json.loads(line)["tokens_per_second"] for line in log[resumed:]]
    return Outcome(number.name, during, len(lost), sum(lost), same)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments, outcomes = parser.parse_args(), []
    os.environ.update(dvc.environment())
    with tempfile.TemporaryDirectory() as folder:
        prepared, root = Path(folder, "prepared"), Path(folder, "run")
        create_workspace(prepared, "demo")
        set_params(prepared, RECIPE)
        dvc.ask(prepared, "repro", "tokenize", "tune")
        wanted = weights_after_training(Path(shutil.copytree(prepared, Path(folder, "straight"))))
        for index in range(arguments.kills):
            shutil.copytree(prepared, root)
            outcomes.append(
                kill_and_resume(root, wanted, random.Random(f"{arguments.seed}/{index}"))
            )
            say(f"{index + 1}: {outcomes[-1]}")
            shutil.rmtree(root)
    for name, during in sorted({(outcome.signal, outcome.during) for outcome in outcomes}):
        alike = [o for o in outcomes if (o.signal, o.during) == (name, during)]
        say(
            f"{name}, {during}: {sum(o.same_weights for o in alike)} of {len(alike)} the same; "
            f"most lost: {max(o.lost_steps for o in alike)} steps, "
            f"{max(o.lost_seconds for o in alike):.2f} s"
        )
    sound = (o.same_weights and (o.signal == "SIGKILL" or not o.lost_steps) for o in outcomes)
    return 0 if all(sound) else 1


if __name__ == "__main__":
    sys.exit(main())
