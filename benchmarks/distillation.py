"""The demo's model with and without a teacher, on the same tokens, through the whole pipeline.

The teacher is a larger model that is first trained for longer on the same text.
"""

import argparse
import shutil
import statistics
import tempfile
from pathlib import Path

from lmkiln import Workspace
from lmkiln.console import table
from lmkiln.workspace import paths

TEACHER = ("model.layers=4", "model.width=192", "model.heads=3", "train.tokens=6M")
STUDENT = ("model.layers=2", "model.width=128", "model.heads=2", "train.tokens=640K")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--weights", type=float, nargs="+", default=[0.5, 1.0])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="lmkiln-") as name:
        workspace, teacher = Workspace(Path(name, "w")).init(), Path(name, "teacher")
        rows = [["", "validation loss", "range", "seconds in steps"]]

        def run(label: str, *changes: str, seeds: int = given.seeds) -> None:
            losses, seconds = [], []
            for seed in range(seeds):
                workspace.set(*changes, f"train.seed={seed}")
                workspace.run("train")
                metrics = workspace.metrics()
                losses.append(metrics["val_loss"])
                seconds.append(metrics["tokens"] / metrics["tokens_per_second"])
            loss = f"{statistics.fmean(losses):.3f}", f"{max(losses) - min(losses):.3f}"
            rows.append([label, *loss, f"{statistics.fmean(seconds):.1f}"])

        run("teacher", *TEACHER, seeds=1)
        shutil.copytree(workspace.path / paths.MODEL, teacher)
        run("no teacher", *STUDENT)
        for weight in given.weights:
            run(f"weight {weight}", f"train.teacher={teacher}", f"train.teacher_weight={weight}")
    table(rows)


if __name__ == "__main__":
    main()
