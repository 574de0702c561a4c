"""What each remedy for forgetting keeps and costs, through the whole pipeline.

SmolLM2-135M is tuned on a folder of documents, and then on made-up questions. `general` is the
text to replay, such as a sample of FineWeb. Forgetting is measured on other text than that.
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
    **{"data.tokens": "all", "model.context": 256, "chat.limit": "all", "chat.batch_tokens": 512},
    **{"train.tokens": "50K", "train.batch_tokens": 1024, "train.optimizer": "adamw"},
    **{"export.formats": [], "export.quantize": "none", "hardware.compile": False},
}
PLAIN = {
    "data.replay": 0.0,
    "train.lr": 3e-4,
    "chat.lr": 3e-4,
    "model.lora_rank": 0,
    "chat.lora_rank": 0,
}
REMEDIES: dict[str, dict[str, object]] = {
    "none": {},
    "replay": {"data.replay": 0.25},
    "lower rates": {"train.lr": 1e-4, "chat.lr": 1e-4},
    "adapters": {
        "model.lora_rank": 16,
        "chat.lora_rank": 16,
        "train.lr": "auto",
        "chat.lr": "auto",
    },
}


def write_questions(path: Path) -> None:
    draw = random.Random(0)
    with path.open("w") as file:
        for project in draw.sample(range(1000, 10_000), 400):
            question, budget = f"What is the budget of project {project}?", draw.randrange(10, 99)
            answer = f"The budget of project {project} is {budget} thousand euros."
            file.write(json.dumps({"question": question, "answer": answer}) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("documents", type=Path)
    parser.add_argument("general", type=Path)
    given, rows = parser.parse_args(), list[list[str]]()
    with tempfile.TemporaryDirectory(prefix="lmkiln-") as name:
        workspace = Workspace(Path(name, "w")).init("smollm2-chat", given.documents.resolve())
        write_questions(questions := Path(name, "questions.jsonl"))
        workspace.set(
            RECIPE, {"chat.source": questions, "data.replay_source": given.general.resolve()}
        )
        for remedy, changes in REMEDIES.items():
            workspace.set(PLAIN, changes)
            workspace.run("evaluate")
            for label, row in workspace.metrics()[COMPARED].items():
                rows.append([remedy, label, *(f"{value:.2f}" for value in row.values())])
    table([["remedy", "", "start", "after train", "after chat"], *rows])


if __name__ == "__main__":
    main()
