"""Start an extended run from the result of an earlier run of its lineage, if one is stored.

The recipe says all that is computed, so such a result only saves the work of making it again. It
counts if its recipe and inputs are the ones that this recipe implies.
"""

import json
import tempfile
from functools import partial
from pathlib import Path

from lmkiln.console import say, warn
from lmkiln.data.shards.format import open_stream, read_cuts, starts_with
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.errors import LmkilnError, Transient
from lmkiln.files import md5, text_md5, to_json
from lmkiln.migrations.results import find_results, written_recipes
from lmkiln.recipe.opened import with_opened
from lmkiln.storage import results
from lmkiln.storage.objects import Store
from lmkiln.storage.remote import Unreachable, retry
from lmkiln.training.job import Job
from lmkiln.training.results import OPTIMIZER_FILE, checkpoint_from
from lmkiln.workspace import lockfile, paths
from lmkiln.workspace.graph import maker_of, read_graph

CUTS_VERSION = 3  # of shards, before which no passages were cut
NEEDED = (paths.MODEL, paths.TRAIN / "log.jsonl", paths.TRAIN / "plans.json")


def start_from_ancestor(job: Job) -> None:
    """Make the run's first checkpoint from the latest such result, or say that there is none."""
    ancestors = _Ancestors(job)
    try:
        for index in reversed(range(len(job.train.lineage))):
            if ancestors.start_from(index):
                return
    except Unreachable as error:
        raise Transient(
            f"Cannot get the run that this one extends from shared storage ({error}). Try later."
        ) from None
    warn(
        "No run of train.lineage is stored with these settings and this data, so training starts "
        "at step 1 and goes through each of them. With train.lineage=[] it has a single schedule."
    )


class _Ancestors:
    def __init__(self, job: Job) -> None:
        self.job, self.root = job, Path()
        self.store = Store(self.root)

    def start_from(self, index: int) -> bool:
        with_state = self.job.train.lineage[index].optimizer_state == "kept"
        if not (entry := self._result(index)):
            return False
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=self.job.run_folder) as folder:
            top, outs = Path(folder), lockfile.hashes(entry, "outs")
            if not all(self.store.copy(outs[str(path)], top / path) for path in NEEDED):
                return False
            if with_state and not (top / paths.MODEL / OPTIMIZER_FILE).exists():
                return False
            if shards := self._smaller_data(index):
                self._require_same_start(shards)
            steps = (top / NEEDED[1]).read_bytes().count(b"\n")
            checkpoint_from(self.job, top / paths.MODEL, top / paths.TRAIN, with_state=with_state)
        parts = "weights and optimizer state" if with_state else "weights alone"
        say(f"Going on from the {parts} of the finished run of {steps:,} steps.")
        return True

    def _smaller_data(self, index: int) -> str | None:
        """Return the hash of the shards that this ancestor had, if they were enlarged since."""
        return next((run.shards for run in self.job.train.lineage[index:] if run.shards), None)

    def _result(self, index: int) -> lockfile.Entry | None:
        stage = maker_of(graph := read_graph(self.root), paths.MODEL)
        spec, lock, texts = graph[stage], lockfile.read_lock(self.root), written_recipes(self.root)
        recipe = {key: x for key, x in json.loads(texts[stage]).items() if key != "opened"}
        recipe["settings"]["train"] = self.job.train.ancestor(index).model_dump()
        texts[stage] = with_opened(stage, to_json(recipe), self.root)
        made = {path: md5(Path(path)) for path in spec.deps if Path(path).is_file()}
        made |= lockfile.output_hashes(lock)
        made[str(paths.recipe_path(stage))] = text_md5(texts[stage])
        if shards := self._smaller_data(index):
            made[str(paths.TRAIN_SHARDS)] = shards
        inputs = {path: made.get(path, "") for path in spec.deps}
        if stage in lock and results.entry_key(lock[stage]) == results.key_of(spec.command, inputs):
            return lock[stage]
        find = partial(find_results, self.root, stage=stage, command=spec.command, inputs=inputs)
        known = find(None, texts=texts) or retry(lambda: find(self.store.remote, texts=texts))
        return known[-1] if known else None

    def _require_same_start(self, shards: str) -> None:
        """Check that the enlarged data begins with the ancestor's, so that the rest is unseen."""
        manifest = paths.TRAIN_SHARDS / "manifest.json"
        if not (earlier := self.store.read({str(manifest.parent): shards}, manifest)):
            warn("The earlier run's shards are gone, so the new ones cannot be compared with them.")
            return
        if read_cuts(paths.TRAIN_SHARDS) and json.loads(earlier)["version"] < CUTS_VERSION:
            warn("Passages were cut out of the new shards alone, so the two cannot be compared.")
            return
        stream = open_stream(paths.TRAIN_SHARDS, load_tokenizer(paths.TOKENIZER).hash)
        if not starts_with(stream, json.loads(earlier)):
            raise LmkilnError(
                "The data does not begin with that of the run which it extends. Put the data "
                "section back as it was, or start anew with `lmkiln set train.lineage=[]`."
            )
