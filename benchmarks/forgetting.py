"""What each remedy for forgetting keeps and costs, through the whole pipeline.

SmolLM2-135M is tuned on made-up records of projects, as text or as a chat. `general` is the text
to replay, such as a sample of FineWeb. Forgetting is measured on other text than that.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from lmkiln import Workspace
from lmkiln.console import table
from lmkiln.evaluation.config import COMPARED

RECIPE = {
    **{"data.tokens": "all", "data.val_tokens": 1000, "model.context": 128, "chat.limit": "all"},
    **{"train.batch_tokens": 512, "chat.batch_tokens": 512, "train.optimizer": "adamw"},
    **{"export.formats": [], "export.quantize": "none", "checkpoint.final_state": False},
    **{"hardware.compile": False, "hardware.tune_seconds": 0},
}


def write_projects(path: Path) -> Path:
    draw = random.Random(0)
    with path.open("w") as file:
        for project in draw.sample(range(1000, 10_000), 400):
            question, budget = f"What is the budget of project {project}?", draw.randrange(10, 99)
            answer = f"The budget of project {project} is {budget} thousand euros."
            file.write(json.dumps({"question": question, "answer": answer}) + "\n")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=("train", "chat"))
    parser.add_argument("general", type=Path)
    given = parser.parse_args()
    rate, rank = f"{given.stage}.lr", f"{'chat' if given.stage == 'chat' else 'model'}.lora_rank"
    remedies: dict[str, dict[str, object]] = {
        "none": {},
        "replay": {"data.replay": 0.25},
        "lower rate": {rate: 1e-4},
        "adapters": {rank: 16},
        "adapters at their own rate": {rank: 16, rate: "auto"},
    }
    with tempfile.TemporaryDirectory(prefix="lmkiln-") as name:
        projects = write_projects(Path(name, "projects.jsonl"))
        workspace = Workspace(Path(name, "w")).init("smollm2-chat", projects)
        text = {
            "data.text_column": ["question", "answer"],
            "data.replay_source": given.general.resolve(),
        }
        on_text = {"train.tokens": "20K", "chat.source": "none"}
        workspace.set(
            RECIPE, text, on_text if given.stage == "train" else {"chat.source": projects}
        )
        for remedy, changes in remedies.items():
            workspace.set({"data.replay": 0.0, rate: 3e-4, rank: 0}, changes)
            workspace.run("evaluate")
            rows = workspace.metrics()[COMPARED].items()
            table([[remedy, label, *(f"{x:.2f}" for x in row.values())] for label, row in rows])


if __name__ == "__main__":
    main()
