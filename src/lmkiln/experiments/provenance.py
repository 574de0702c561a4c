"""What params.yaml does not say of a run: each `auto`'s value, the code, and the held-out data.

All of it is read from the recipes that the run used and from its outputs. Today's defaults are
never consulted, since an earlier release may have had others.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lmkiln.checkpoint.progress import LOG
from lmkiln.experiments.records import STAGES, Run
from lmkiln.model.config import model_keys
from lmkiln.model.shape import Shape
from lmkiln.recipe.recipe import VERSION
from lmkiln.storage import results
from lmkiln.storage.objects import Store
from lmkiln.training.config import TrainSettings
from lmkiln.training.post_config import ChatConfig, DpoConfig
from lmkiln.workspace import lockfile, paths

SCORING = (*STAGES, "evaluate")  # the stages whose code has a say in a score
DATA = {  # each stage's output that has its held-out data, and the file within that
    "train": (paths.TEXT, "val.parquet"),
    "chat": (paths.CONVERSATIONS, "val.jsonl"),
    "dpo": (paths.PREFERENCES, "val.jsonl"),
    "grpo": (paths.PROMPTS, "val.jsonl"),
}

Recipes = dict[str, dict[str, Any]]  # by stage


def with_provenance(store: Store, run: Run, lock: dict[str, lockfile.Entry]) -> Run:
    """Add to a record whatever can be found out. `lock` has the entries that made the run."""
    stages, settings = ["train", *run.tuned], run.settings
    files = {x: _recipe_file(store.root, x, lock[x]) for x in (*stages, "evaluate") if x in lock}
    recipes = {x: json.loads(file.read_bytes()) for x, file in files.items() if file.is_file()}
    values = _stated(recipes) | dict(_observed(store, run, recipes))
    with suppress(ValidationError):  # a shape or a recipe that this release cannot read
        values |= dict(_from_shape(store, run, recipes))
    folders = {x: store.listing(run.outputs.get(str(DATA[x][0]), "")) for x in stages}
    return replace(
        run,
        auto={k: x for k, x in values.items() if settings.get(k) == "auto" and x != "auto"},
        code={
            name: version
            for recipe in recipes.values()
            if recipe["version"] == VERSION  # earlier ones also named lmkiln's own modules
            for name, version in (recipe["code"] | recipe.get("opened", {})).items()
        },
        held_out={x: own[DATA[x][1]] for x, own in folders.items() if DATA[x][1] in own},
    )


def completed(root: Path, runs: Sequence[Run]) -> list[Run]:
    """Complete the records that have no provenance, from what this machine still has."""
    if all(run.auto or run.held_out for run in runs):
        return list(runs)
    store = Store(root)
    store.remote = None  # a listing should not wait for downloads
    entries = [
        (stage, entry)
        for stage in SCORING
        for entry in reversed(results.every_result(root, stage))
        if _recipe_file(root, stage, entry).is_file()
    ]

    def complete(run: Run) -> Run:
        made = run.outputs.items()
        lock = {x: own for x, own in entries if lockfile.hashes(own, "outs").items() <= made}
        return with_provenance(store, run, lock)

    return [run if run.auto or run.held_out else complete(run) for run in runs]


def _recipe_file(root: Path, stage: str, entry: lockfile.Entry) -> Path:
    return paths.past_recipe(root, lockfile.recipe_hash({stage: entry}, stage) or "")


def _stated(recipes: Recipes) -> dict[str, Any]:
    """Return the values that pretraining's recipe spells out."""
    settings = recipes.get("train", {}).get("settings", {})
    own = {f"{x}.{key}": v for x in ("model", "train") for key, v in settings.get(x, {}).items()}
    return own | {f"data.mix.{x}.final_weight": w[1] for x, w in settings.get("mix", {}).items()}


def _observed(store: Store, run: Run, recipes: Recipes) -> Iterator[tuple[str, Any]]:
    """Yield the values that the logs and metrics show."""
    validated = [n for n, _ in run.curves.get("train", {}).get("val_loss", []) if n]
    if validated:
        yield "train.val_every", validated[0] // run.params["train.batch_tokens"]
    # A run with patience may stop before its rate peaks, and one with adapters logs their rate.
    has_patience = run.params.get("train.patience", "none") != "none"
    reads_log = not ("train" in recipes or has_patience or run.params.get("model.lora_rank"))
    for stage in ["train"] * reads_log + run.tuned:
        if not (log := (store.read(run.outputs, STAGES[stage] / LOG) or b"").splitlines()):
            continue
        peak = max(json.loads(row)["lr"] for row in log)
        yield f"{stage}.lr", float(f"{peak:.6g}")
        metrics = json.loads(store.read(run.outputs, STAGES[stage] / "metrics.json") or "{}")
        for key in metrics.keys() & {"val_conversations", "val_pairs", "val_prompts"}:
            yield f"{stage}.held_out", metrics[key]
        if stage == "chat" and "tokens" in metrics:
            yield "chat.batch_tokens", metrics["tokens"] // len(log)
        if stage == "dpo" and "dpo" in recipes and "pairs" in metrics:
            config = DpoConfig(**recipes["dpo"]["settings"]["dpo"])
            yield "dpo.pairs", config.pairs_in_step(metrics["pairs"])


def _from_shape(store: Store, run: Run, recipes: Recipes) -> Iterator[tuple[str, Any]]:
    """Yield the values that follow from the stored model.

    An `auto` that is left in a recipe means the same in every release that writes that recipe.
    """
    if not (config := store.read(run.outputs, paths.MODEL / "config.json")):
        return
    shape = Shape.model_validate(json.loads(config).get("shape"))
    if not shape.is_custom:
        yield from ((f"model.{key}", value) for key, value in model_keys(shape).items())
    current = {x: own["settings"] for x, own in recipes.items() if own["version"] == VERSION}
    if "train" in current and current["train"]["train"]["sampled_softmax"] == "auto":
        candidates = TrainSettings(**current["train"]["train"]).candidates(shape)
        yield "train.sampled_softmax", candidates or "none"
    if chat := current.get("chat"):
        published = chat["model"]["init"] != "scratch"
        settings = ChatConfig(**chat["chat"]).settings(shape, 1, published=published)
        yield "chat.optimizer", settings.optimizer
