"""Make a run's record from its entries of dvc.lock, and the outputs that those name."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmkiln.checkpoint.progress import LOG
from lmkiln.errors import LmkilnError
from lmkiln.evaluation.config import HELD_OUT
from lmkiln.experiments.records import Curve, Run
from lmkiln.recipe.params import validate
from lmkiln.recipe.params_file import recipe_values
from lmkiln.storage.objects import Store
from lmkiln.storage.remote import Unreachable
from lmkiln.training.verdict import verdict_for_run
from lmkiln.workspace import idle, lockfile, paths
from lmkiln.workspace.project import project_of
from lmkiln.workspace.yaml_files import parse_yaml

CURVE_POINTS = 100
STAGES = {"train": paths.TRAIN, "chat": paths.CHAT}  # those that train, in order
# They are about the machine, or are copies for git.
UNRECORDED = (paths.RECIPES, paths.PROBE, paths.PLAN, paths.WORKLOAD, paths.SUMMARY)

Lock = dict[str, lockfile.Entry]


def outputs_of(lock: Lock) -> dict[str, str]:
    made = lockfile.output_hashes(lock).items() - idle.HASHES.items()
    return {path: md5 for path, md5 in sorted(made) if not _is_under(path, UNRECORDED)}


def _is_under(path: str, folders: tuple[Path, ...]) -> bool:
    return any(map(Path(path).is_relative_to, folders))


def make_record(store: Store, name: str, params_text: bytes, lock: Lock, finished: str) -> Run:
    """Raises if the run's metrics are in neither DVC's cache nor shared storage."""
    outputs = outputs_of(lock)

    def figures(path: Path) -> dict[str, Any]:
        if (content := store.read(outputs, path)) is None:
            raise LmkilnError(f"its {path} is in neither DVC's cache nor shared storage")
        return {key: value for key, value in json.loads(content).items() if key != "version"}

    stages = {"train": figures(paths.TRAIN / "metrics.json")}
    metrics = dict(stages["train"])
    if str(paths.EVAL_METRICS) in outputs:
        metrics |= figures(paths.EVAL_METRICS)
    if str(paths.CHAT) in outputs:
        chat = stages["chat"] = figures(paths.CHAT / "metrics.json")
        scored = metrics.get("chat", {}).get(HELD_OUT, {}).get("loss", chat["val_loss"])
        metrics |= {"chat_loss": scored, "chat_val_tokens": chat["val_tokens"]}
    verdicts = {k: verdict_for_run(x["verdict"], name) for k, x in stages.items() if "verdict" in x}
    metrics |= {"verdict": [*verdicts.values()][-1]} if verdicts else {}

    params = validate(parse_yaml(params_text, str(paths.PARAMS)) or {}, name)
    curves, samples = {}, []
    with suppress(Unreachable):  # the next run adds them
        for stage, own in stages.items():
            lines = (store.read(outputs, STAGES[stage] / LOG) or b"").splitlines()
            if log := [json.loads(line) for line in lines]:
                batch = own["tokens"] // len(log) if "tokens" in own else params.train.batch_tokens
                curves[stage] = _curves(log, batch)
        samples = json.loads(store.read(outputs, paths.SAMPLES) or "[]")
    return Run(
        name=name,
        project=project_of(store.root),
        finished=finished,
        note="",
        params=json.loads(json.dumps(recipe_values(params))),
        params_text=params_text.decode("utf-8-sig"),
        metrics=metrics,
        verdicts=verdicts,
        curves=curves,
        samples=samples,
        outputs=outputs,
    )


def _curves(log: list[dict[str, Any]], batch_tokens: int) -> dict[str, Curve]:
    from lmkiln.report.curves import averaged, validated  # a cached run need not wait for it

    by_step = {"loss": averaged(log, "loss", CURVE_POINTS), "val_loss": validated(log)}
    return {
        key: [(step * batch_tokens, round(loss, 5)) for step, loss in curve.items()]
        for key, curve in by_step.items()
    }
