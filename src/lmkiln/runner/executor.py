"""The executor, which commands, flows and sweeps share. It takes the pipeline a stage at a time:
it finds the result, or else fetches the inputs and has DVC run the stage; then it pushes.

`dvc repro --pull` would download every stage's outputs, raw text too, and dies on an outage.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lmkiln.console import EVENTS_VARIABLE, detail, say, warn
from lmkiln.distributed.nodes import node_count
from lmkiln.errors import LmkilnError, Transient
from lmkiln.files import text_md5
from lmkiln.hardware import probe
from lmkiln.migrations.results import find_results, written_recipes
from lmkiln.migrations.workspace import rekey_lock
from lmkiln.pipeline import recipes
from lmkiln.processes import Relay
from lmkiln.recipe.params import Params
from lmkiln.recipe.params_file import load_params
from lmkiln.runner.display import Display
from lmkiln.runner.link import Link
from lmkiln.runner.sharing import fetch_recipes
from lmkiln.storage import results, runs
from lmkiln.storage.remote import Remote, retry, without_secrets
from lmkiln.workspace import dvc, dvc_internals, lockfile, paths, strays
from lmkiln.workspace.graph import (
    Graph,
    leading_to,
    machine_stages,
    maker_of,
    needed_outputs,
    read_graph,
    training_stages,
    upstream,
)

METRICS = (paths.TRAIN_METRICS, paths.EVAL_METRICS)  # a run's record needs them


def _unused_stages(params: Params) -> set[str]:
    """Return the stages that have nothing to do for a recipe. They only write an empty output."""
    is_used = {
        "base": params.model.init != "scratch" or params.train.teacher != "none",
        "tasks": params.eval.tasks,
        "clean": params.data.cleans,
        **dict.fromkeys(("conversations", "chat"), params.chat.is_on),
        **dict.fromkeys(("preferences", "dpo"), params.dpo.is_on),
        **dict.fromkeys(("prompts", "grpo"), params.grpo.is_on),
    }
    return {stage for stage in is_used if not is_used[stage]}


class Executor:
    """Stages print to `display`, or line by line to `relay`, or else straight to the terminal."""

    def __init__(
        self,
        root: Path,
        *,
        may_run: bool = True,
        relay: Relay | None = None,
        display: Display | None = None,
        tick: Callable[[], object] = lambda: None,
        graph: Graph | None = None,
    ) -> None:
        self.root, self.graph, self.may_run = root, graph or read_graph(root), may_run
        self.link, self.relay = Link(root, self.graph), relay
        self._display, self._tick = display, tick
        self._session = dvc.Session(root, display.relay if display else relay, apart=not display)
        self.local, self.training = machine_stages(self.graph), maker_of(self.graph, paths.MODEL)
        self._costly = training_stages(self.graph)
        self._first = maker_of(self.graph, paths.RECIPES)
        self._settled: set[str] = set()  # stages whose lock entry is current
        self._present: set[str] = set()  # outputs known to be in the workspace
        self._intact: dict[str, lockfile.Entry] | None = None  # entries whose outputs were here
        self._status: tuple[dict[str, lockfile.Entry], dict[str, list[Any]]] | None = None
        params = load_params(root)
        idle = _unused_stages(params) | ({self.training} if params.keeps_init else set())
        self._trainers = self._costly - idle  # those that take steps
        self.link.attempt("look for results", partial(fetch_recipes, params, root))
        rekey_lock(root, texts := recipes.recipe_texts(params, root))
        if display:
            display.unused = _unused_stages(params)
        if paths.home(root) == root.resolve():
            self._protect_outputs()
        is_written = display and recipes.are_written(texts, root)  # which spares starting the stage
        if is_written and self._changes.get(self._first) == ["always changed"]:
            self._present.update(self.graph[self._first].outs)
        else:
            self._repro(self._first)

    def _protect_outputs(self) -> None:
        lock = lockfile.read_lock(self.root)
        for name, stage in self.graph.items():
            is_scratch = stage.always_runs or str(paths.PLAN) in stage.outs  # train rewrites that
            if is_scratch or not any((self.root / out).exists() for out in stage.outs):
                continue
            if name not in lock or any("changed outs" in x for x in self._changes.get(name, [])):
                strays.protect(self.root, self.link.cache, name, stage.cleared)

    def advance(self, stage: str, *, wanted: bool) -> None:
        """Bring a stage up to date, here or from storage. If it is `wanted`, fetch its outputs."""
        if stage not in self.local:
            self.settle(stage)
            outputs = self.graph[stage].outs
            self._bring(stage, [path for path in outputs if wanted or Path(path) in METRICS])
        elif stage != self._first and (wanted or not self.known_results(self.training)):
            self.prepare(stage)
            self._repro(stage)
        elif stage != self._first:
            self._list(stage, "not needed")
        self._list(stage, "cached")

    def _list(self, stage: str, how: str) -> None:
        if self._display:
            self._display.settled(stage, how)

    def rerun(self, stage: str) -> None:
        if stage in self.local:
            self.prepare(stage)
            self._repro(stage, "--force")
        else:
            # Numbered, so that it is a run of its own, which resumes if it is interrupted.
            number = len(self.known_results(stage))
            self._execute(stage, "--force", variables={runs.RERUN_VARIABLE: str(number)})
        self.finish()

    def restore(self, stage: str, number: int) -> None:
        """Make an earlier result the current one."""
        if not 1 <= number <= len(known := self.known_results(stage)):
            raise LmkilnError(f"{stage} has no result {number}. See `lmkiln results {stage}`.")
        lockfile.install(self.root, stage, known[number - 1])
        self._bring(stage, self.graph[stage].outs)
        self._record(stage)
        self.finish()

    def takes_all_nodes(self, stage: str) -> bool:
        """Return whether a stage trains, and every node can get what it starts from."""
        if stage not in self._trainers or stage == self.training:
            return stage in self._trainers
        models = self._costly.intersection(leading_to(self.graph, [stage]))
        return self.link.exists and all(map(self._is_keyed, models))

    def _offer_to_nodes(self, stage: str) -> dict[str, str]:
        """Give the other nodes the model to tune, or return variables that leave them out."""
        if stage not in self._trainers or stage == self.training or node_count() == 1:
            return {}
        if not self.takes_all_nodes(stage):
            why = "only DVC can tell whether its models are up to date, given the edits to dvc.yaml"
            if not self.link.exists:
                why = "the others fetch the model from a remote. `lmkiln remote URL` sets one"
            warn(f"Only node 0 runs {stage}: {why}.")
            return {"NNODES": "1"}
        what = "shared storage, from which the other nodes fetch the model"
        self.link.wait(what, self.link.push, self._tick)
        return {}

    def settle(self, stage: str) -> None:
        """Make the stage's lock entry current, running it only if no machine has."""
        if stage in self._settled:
            return
        if not (known := self.known_results(stage)):
            self._execute(stage)
            return
        if lockfile.read_lock(self.root).get(stage) != known[-1]:
            lockfile.install(self.root, stage, known[-1])
        detail(f"Stage '{stage}' is already done.")
        self._record(stage)

    def known_results(self, stage: str) -> list[lockfile.Entry]:
        """List the stage's results for its present inputs, the current one last."""
        for earlier in upstream(self.graph, stage):
            if earlier not in self.local:
                self.settle(earlier)
        if not self._is_keyed(stage):
            return []
        lock, spec = lockfile.read_lock(self.root), self.graph[stage]
        texts = written_recipes(self.root)
        written = {str(paths.recipe_path(name)): text_md5(text) for name, text in texts.items()}
        made = lockfile.output_hashes(lock) | written
        inputs = {path: made.get(path, "") for path in spec.deps}

        def find(remote: Remote | None) -> list[lockfile.Entry]:
            return find_results(self.root, remote, stage, spec.command, inputs, texts)

        if not self.link.is_offline:
            self.link.attempt("look for results", find)
        known, entry, key = find(None), lock.get(stage), results.key_of(spec.command, inputs)
        if entry and results.entry_key(entry) == key and entry not in known:  # by plain DVC
            results.record(self.root, stage, entry)
            known.append(entry)
        return known

    def _is_keyed(self, stage: str) -> bool:
        """Only DVC can judge a stage that is not: one that reads the user's files, for instance."""
        declared = {out for other in self.graph.values() for out in other.outs}
        declared |= {str(paths.recipe_path(name)) for name in written_recipes(self.root)}
        if (spec := self.graph[stage]).always_runs or spec.params_files:
            return False
        return bool(spec.restorable and spec.deps and set(spec.deps) <= declared)

    def _execute(self, stage: str, *flags: str, variables: dict[str, str] | None = None) -> None:
        if not self.may_run:
            raise LmkilnError(f"{stage} has no result for this recipe. `lmkiln run` makes one.")
        self.prepare(stage)
        self._repro(stage, *flags, variables=(variables or {}) | self._offer_to_nodes(stage))
        for later in self.graph:  # what was settled from its earlier outputs is no longer
            if later != stage and stage in leading_to(self.graph, [later]):
                self._settled.discard(later)
                self._present.difference_update(self.graph[later].outs)
        self._record(stage)

    def prepare(self, stage: str) -> None:
        """Put the stage's inputs in the workspace."""
        for earlier in upstream(self.graph, stage):
            needed = needed_outputs(self.graph, earlier, stage)
            if earlier not in self.local:
                self.settle(earlier)
                self._bring(earlier, needed)
            elif not set(needed) <= self._present:
                self.prepare(earlier)
                self._repro(earlier)

    def _repro(self, stage: str, *flags: str, variables: dict[str, str] | None = None) -> None:
        def repro(variables: dict[str, str] | None, tick: Callable[[], object]) -> None:
            with strays.writing_outputs(self.root, stage):
                self._session.repro("--single-item", *flags, stage, variables=variables, tick=tick)

        if not (display := self._display):
            repro(variables=variables, tick=self._tick)
        elif flags or not self._is_unchanged(stage):
            variables = (variables or {}) | {EVENTS_VARIABLE: "1", "PYTHONUNBUFFERED": "1"}
            with display.running(stage):
                repro(variables=variables, tick=display.tick)
            self._status = None
        self._present.update(self.graph[stage].outs)

    def _is_unchanged(self, stage: str) -> bool:
        """Return whether DVC would skip the stage, which spares starting DVC."""
        if stage not in lockfile.read_lock(self.root):
            return False
        if stage == maker_of(self.graph, paths.PROBE):  # DVC would always run it
            is_trained = bool(self.known_results(self.training))  # so none of its warnings matter
            return is_trained and probe.is_current(self.root / paths.PROBE)
        return not self.graph[stage].always_runs and stage not in self._changes

    @property
    def _changes(self) -> dict[str, list[Any]]:
        """DVC's status, which stands until dvc.lock changes."""
        lock = lockfile.read_lock(self.root)
        if not self._status or self._status[0] != lock:
            self._status = lock, dvc_internals.changes(self.root)
        return self._status[1]

    def _bring(self, stage: str, outputs: list[str]) -> None:
        """Put a settled stage's outputs in the workspace: from the cache, the remote, or a run."""
        if not (missing := [path for path in outputs if path not in self._present]):
            return
        is_here = self._in_place(stage) or self._checkout(stage, missing)
        if not is_here and (problem := self._pull(stage, missing)):
            warn(f"Cannot get {', '.join(missing)}: {problem}\nRunning {stage} here instead.")
            self._execute(stage, "--force")
        self._present.update(missing)

    def _in_place(self, stage: str) -> bool:
        """Return whether the stage's outputs are here unchanged.

        One status answers for every stage, where a checkout of each takes a second.
        """
        if not all((self.root / path).exists() for path in self.graph[stage].outs):
            return False
        lock = lockfile.read_lock(self.root)
        if self._intact is None:
            changes = self._changes
            self._intact = {
                name: entry
                for name, entry in lock.items()
                if not any("changed outs" in change for change in changes.get(name, []))
            }
        return self._intact.get(stage) == lock[stage]

    def _checkout(self, stage: str, outputs: list[str]) -> bool:
        if any((self.root / path).exists() for path in outputs):
            # Or else a checkout would delete the only copy.
            dvc_internals.refill_cache(self.root, stage)
        self._status = None
        try:
            dvc.ask(self.root, "checkout", "--force", *outputs)
        except LmkilnError:
            return False
        return True

    def _pull(self, stage: str, outputs: list[str]) -> str | None:
        """Fetch outputs, or say why the stage must run again. No outage repeats training."""
        if not self.link.exists:
            return "DVC's cache lacks them, and there is no remote."
        if self.link.has_lost(stage, lockfile.read_lock(self.root)[stage], outputs):
            return (
                "the result is on record, but shared storage lacks its files. They were never "
                "uploaded in full, or were removed, as by `dvc gc -c`."
            )
        say(f"Fetching {', '.join(outputs)}.")
        try:
            retry(lambda: dvc.ask(self.root, "pull", "--force", *outputs), self.link.tries)
        except LmkilnError as error:
            if stage not in self._costly:
                return without_secrets(str(error))
            raise Transient(
                f"Cannot get {', '.join(outputs)}: {without_secrets(str(error))}\nIf the storage "
                "is down, try later. If the model there is damaged, "
                f"`lmkiln rerun {stage}` trains it again."
            ) from None
        return None

    def _record(self, stage: str) -> None:
        self._settled.add(stage)
        if not (entry := lockfile.read_lock(self.root).get(stage)):  # frozen before it ever ran
            return
        results.record(self.root, stage, entry)
        self.link.queue(stage)
        # While the storage is down, it is tried again only when there is a model to lose.
        if not self.link.is_offline or stage in self._costly:
            self.link.push()

    def finish(self) -> None:
        self._session.close()
        if not self.link.push():
            stages = ", ".join(self.link.unpushed)
            warn(f"Not yet in shared storage: {stages}. `lmkiln run` pushes them.")
