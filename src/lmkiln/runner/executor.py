"""The executor, which commands, flows and sweeps share. It takes the pipeline a stage at a time:
it finds the result, or else fetches the inputs and has DVC run the stage; then it pushes.

`dvc repro --pull` would download every stage's outputs, raw text too, and dies on an outage.
"""

import math
import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from lmkiln.console import EVENTS_VARIABLE, detail, duration, say, warn
from lmkiln.distributed.nodes import REMIND_SECONDS, node_count
from lmkiln.errors import LmkilnError, StageFailed, Transient
from lmkiln.files import text_md5
from lmkiln.hardware import probe
from lmkiln.migrations.results import find_results, written_recipes
from lmkiln.migrations.workspace import rekey_lock
from lmkiln.pipeline import recipes
from lmkiln.processes import Relay, run_child
from lmkiln.recipe.params import Params
from lmkiln.recipe.params_file import load_params
from lmkiln.runner.display import Display
from lmkiln.runner.sharing import fetch_recipes, publish_stage
from lmkiln.storage import objects, results, runs
from lmkiln.storage.remote import TRIES, Remote, open_remote, retry, without_secrets
from lmkiln.workspace import dvc, dvc_internals, lockfile, paths, strays
from lmkiln.workspace.dvc import has_remote
from lmkiln.workspace.graph import (
    Graph,
    leading_to,
    machine_stages,
    maker_of,
    named_stages,
    needed_outputs,
    read_graph,
    training_stages,
    upstream,
)

METRICS = (paths.TRAIN_METRICS, paths.EVAL_METRICS)  # a run's record needs them
POLL_SECONDS, OUTAGE_POLL_SECONDS = 1, 15  # of a node that waits for shared storage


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
        self.shared, self.relay = has_remote(root), relay
        self._display, self._tick = display, tick
        self._session = dvc.Session(root, display.relay if display else relay, apart=not display)
        self.local, self.training = machine_stages(self.graph), maker_of(self.graph, paths.MODEL)
        self._costly = training_stages(self.graph)
        self._first = maker_of(self.graph, paths.RECIPES)
        self._remote: Remote | None = None
        self._offline = False
        self._settled: set[str] = set()  # stages whose lock entry is current
        self._present: set[str] = set()  # outputs known to be in the workspace
        self._intact: dict[str, lockfile.Entry] | None = None  # entries whose outputs were here
        self._status: tuple[dict[str, lockfile.Entry], dict[str, list[Any]]] | None = None
        self._unpushed: list[str] = []
        params = load_params(root)
        idle = _unused_stages(params) | ({self.training} if params.keeps_init else set())
        self._trainers = self._costly - idle  # those that take steps
        self._try("look for results", partial(fetch_recipes, params, root))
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
                strays.protect(self.root, self._cache, name, stage.cleared)

    def advance(self, stage: str, *, wanted: bool) -> None:
        """Bring a stage up to date, here or from storage. If it is `wanted`, fetch its outputs."""
        if stage not in self.local:
            self.settle(stage)
            outputs = self.graph[stage].outs
            self._bring(stage, [path for path in outputs if wanted or Path(path) in METRICS])
        elif stage != self._first and (wanted or not self.known_results(self.training)):
            self._prepare(stage)
            self._repro(stage)
        elif stage != self._first:
            self._list(stage, "not needed")
        self._list(stage, "cached")

    def _list(self, stage: str, how: str) -> None:
        if self._display:
            self._display.settled(stage, how)

    def rerun(self, stage: str) -> None:
        if stage in self.local:
            self._prepare(stage)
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

    def assist(self, target: str | None, *, again: bool = False) -> None:
        """Help with all training up to `target`, as a node other than the first.

        It keeps no outputs, so it fetches each model that a later stage tunes from the remote.
        """
        targets = named_stages(self.graph, target) if target else list(self.graph)
        for stage in filter(self._takes_all_nodes, leading_to(self.graph, targets)):
            for earlier in leading_to(self.graph, upstream(self.graph, stage)):
                if earlier in self._costly:
                    self._wait(f"node 0 to push {earlier}", partial(self._has_result, earlier))
            is_rerun = again and stage in targets
            if is_rerun or not self._has_result(stage):
                self._prepare(stage)
                number = len(self.known_results(stage)) if is_rerun else 0
                variables = dvc.environment() | {runs.RERUN_VARIABLE: str(number)}
                if code := run_child(["sh", "-c", self.graph[stage].command], variables, self.root):
                    raise StageFailed(code)
        self.finish()

    def _takes_all_nodes(self, stage: str) -> bool:
        """Return whether a stage trains, and every node can get what it starts from."""
        if stage not in self._trainers or stage == self.training:
            return stage in self._trainers
        models = self._costly.intersection(leading_to(self.graph, [stage]))
        return self.shared and all(map(self._is_keyed, models))

    def _has_result(self, stage: str) -> bool:
        known = self.known_results(stage)
        return bool(known) and not self._is_lost(stage, known[-1], self.graph[stage].outs)

    def _offer_to_nodes(self, stage: str) -> dict[str, str]:
        """Give the other nodes the model to tune, or return variables that leave them out."""
        if stage not in self._trainers or stage == self.training or node_count() == 1:
            return {}
        if not self._takes_all_nodes(stage):
            why = "only DVC can tell whether its models are up to date, given the edits to dvc.yaml"
            if not self.shared:
                why = "the others fetch the model from a remote. `lmkiln remote URL` sets one"
            warn(f"Only node 0 runs {stage}: {why}.")
            return {"NNODES": "1"}

        def is_pushed() -> bool:
            self._try("push", self._push)
            return not self._unpushed

        self._wait("shared storage, from which the other nodes fetch the model", is_pushed)
        return {}

    def _wait(self, what: str, is_done: Callable[[], bool]) -> None:
        started, said_at = time.monotonic(), -math.inf
        while not is_done():
            if (now := time.monotonic()) - said_at >= REMIND_SECONDS:
                said_at = now
                say(f"Waiting for {what}; {duration(now - started)} so far.")
            self._tick()
            time.sleep(OUTAGE_POLL_SECONDS if self._offline else POLL_SECONDS)
            self._offline = False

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

        if not self._offline:
            self._try("look for results", find)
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
        self._prepare(stage)
        self._repro(stage, *flags, variables=(variables or {}) | self._offer_to_nodes(stage))
        for later in self.graph:  # what was settled from its earlier outputs is no longer
            if later != stage and stage in leading_to(self.graph, [later]):
                self._settled.discard(later)
                self._present.difference_update(self.graph[later].outs)
        self._record(stage)

    def _prepare(self, stage: str) -> None:
        for earlier in upstream(self.graph, stage):
            needed = needed_outputs(self.graph, earlier, stage)
            if earlier not in self.local:
                self.settle(earlier)
                self._bring(earlier, needed)
            elif not set(needed) <= self._present:
                self._prepare(earlier)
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
        if not self.shared:
            return "DVC's cache lacks them, and there is no remote."
        if self._is_lost(stage, lockfile.read_lock(self.root)[stage], outputs):
            return (
                "the result is on record, but shared storage lacks its files. They were never "
                "uploaded in full, or were removed, as by `dvc gc -c`."
            )
        say(f"Fetching {', '.join(outputs)}.")
        try:
            tries = 1 if self._offline else TRIES
            retry(lambda: dvc.ask(self.root, "pull", "--force", *outputs), tries)
        except LmkilnError as error:
            if stage not in self._costly:
                return without_secrets(str(error))
            raise Transient(
                f"Cannot get {', '.join(outputs)}: {without_secrets(str(error))}\nIf the storage "
                "is down, try later. If the model there is damaged, "
                f"`lmkiln rerun {stage}` trains it again."
            ) from None
        return None

    def _is_lost(self, stage: str, entry: lockfile.Entry, outputs: list[str]) -> bool:
        """Return whether the remote answers, and both it and the cache lack some output."""
        tops, missing = objects.named(entry, outputs), list[str]()
        self._try(
            f"look for the files of {stage}",
            lambda remote: missing.extend(objects.missing(remote, self._cache, tops)),
        )
        return bool(missing) and not objects.in_cache(self._cache, missing)

    @cached_property
    def _cache(self) -> Path:
        return dvc_internals.cache_folder(self.root)

    def _record(self, stage: str) -> None:
        self._settled.add(stage)
        if not (entry := lockfile.read_lock(self.root).get(stage)):  # frozen before it ever ran
            return
        results.record(self.root, stage, entry)
        if self.shared and stage not in self._unpushed:
            self._unpushed.append(stage)
        # While the storage is down, it is tried again only when there is a model to lose.
        if not self._offline or stage in self._costly:
            self._try("push", self._push)

    def _push(self, remote: Remote) -> None:
        while self._unpushed:
            stage = self._unpushed[0]
            publish_stage(self.root, remote, self._cache, self.graph, stage)
            self._unpushed.pop(0)

    @property
    def store(self) -> objects.Store:
        """The workspace's objects, without the remote if that has just failed."""
        store = objects.Store(self.root)
        store.cache, store.remote = self._cache, None if self._offline else self._remote
        return store

    def finish(self) -> None:
        self._session.close()
        if self._unpushed:
            self._try("push", self._push)
        if self._unpushed:
            warn(
                f"Not yet in shared storage: {', '.join(self._unpushed)}. `lmkiln run` pushes them."
            )

    def _try(self, purpose: str, work: Callable[[Remote], object]) -> None:
        """Work on the remote, if there is one. If it fails, say so and go on."""
        if not self.shared:
            return
        try:
            retry(lambda: work(self._open()), 1 if self._offline else TRIES)
            self._offline = False
        except LmkilnError as error:
            warn(f"Cannot {purpose} in shared storage ({without_secrets(str(error))}). Going on.")
            self._offline = True

    def _open(self) -> Remote:
        self._remote = self._remote or open_remote(self.root)
        return self._remote
