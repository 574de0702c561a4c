"""The journal of runs, kept as DVC experiments: `dvc exp show` and `dvc exp push` work on it.

An experiment is a commit of params.yaml and dvc.lock. Metrics and models stay in DVC's cache.
"""

import json
import os
import stat
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dulwich.errors import NotGitRepository
from dulwich.index import commit_tree
from dulwich.object_store import iter_tree_contents
from dulwich.objects import Blob, Commit
from dulwich.refs import Ref
from dulwich.repo import Repo, get_user_identity

from lmkiln.console import warn
from lmkiln.errors import LmkilnError, suggest
from lmkiln.evaluation.config import HELD_OUT
from lmkiln.files import replacing
from lmkiln.pipeline.recipe.params import validate
from lmkiln.pipeline.recipe.params_file import recipe_values
from lmkiln.pipeline.storage.remote import without_secrets
from lmkiln.pipeline.workspace import dvc, lockfile, paths
from lmkiln.pipeline.workspace.dvc_internals import copy_output
from lmkiln.pipeline.workspace.paths import home

NOTE = "Note: "  # begins the message of an experiment that has one
NO_REPOSITORY = "the workspace is not the top of a git repository with a commit"


@dataclass(frozen=True)
class Run:
    name: str
    commit: str
    finished: str
    note: str
    params: dict[str, Any]  # the recipe, by dotted key
    metrics: dict[str, Any]


def record(root: Path, params_text: bytes, stages: Sequence[str], note: str | None) -> str | None:
    """Add those stages' result to the journal, once. A failure to do so never fails the run."""
    lock = {name: entry for name, entry in lockfile.read_lock(root).items() if name in stages}
    if not (name := lockfile.run_name(lock)):
        return None
    try:
        with _repository(home(root)) as repository:
            known = _refs_named(repository, name)
            if note or not known:
                saved = _save(repository, root, params_text, lock, name, note)
                for ref in set(known) - {saved}:
                    del repository.refs[ref]
    except (LmkilnError, OSError) as error:
        warn(f"This run is not in `lmkiln runs`: {error}.")
        return None
    return name


def _repository(root: Path) -> Repo:
    try:
        repository = Repo(root)
        repository.head()
    except (NotGitRepository, KeyError):
        raise LmkilnError(NO_REPOSITORY) from None
    return repository


def _refs_named(repository: Repo, name: str) -> list[Ref]:
    start, end = b"refs/exps/", f"/{name}".encode()
    return [ref for ref in repository.refs.allkeys() if ref.startswith(start) and ref.endswith(end)]


def _save(
    repository: Repo, root: Path, params: bytes, lock: dict[str, Any], name: str, note: str | None
) -> Ref:
    """Commit the run on top of HEAD, under the ref that DVC gives an experiment.

    `dvc exp save` would file edits made meanwhile as this run's, and fail on outputs that were
    never fetched.
    """
    store, head = repository.object_store, repository[repository.head()]
    assert isinstance(head, Commit)
    entries = {
        Path(os.fsdecode(path)): (sha, mode)
        for path, mode, sha in iter_tree_contents(store, head.tree)
        if not path.startswith(f"{paths.SUMMARY}/".encode())  # that of the last commit
    }
    stages = [x for x in entries if x.parts[0] == "stages" and stat.S_ISREG(entries[x][1])]
    summary = [x for x in map(Path, lockfile.output_hashes(lock)) if x.parent == paths.SUMMARY]
    code = root / paths.MODEL / "code"  # as it was trained, for `dvc exp apply`
    files = {
        **{x: (root / x).read_bytes() for x in stages if (root / x).exists()},
        **{x: (root / x).read_bytes() for x in (paths.GRAPH, *summary)},
        **{x.relative_to(code): x.read_bytes() for x in code.rglob("*.py")},
        paths.PARAMS: params,
        paths.LOCK: lockfile.lock_text(root, lock).encode(),
    }
    for path, content in files.items():
        store.add_object(blob := Blob.from_string(content))
        entries[path] = blob.id, stat.S_IFREG | 0o644

    commit = Commit()
    commit.tree = commit_tree(store, [(os.fsencode(x), *entry) for x, entry in entries.items()])
    commit.parents = [head.id]
    commit.author = commit.committer = get_user_identity(repository.get_config_stack())
    commit.author_time = commit.commit_time = int(time.time())
    commit.author_timezone = commit.commit_timezone = time.localtime().tm_gmtoff
    commit.message = (f"{NOTE}{note}\n" if note else f"Train {name}\n").encode(errors="replace")
    store.add_object(commit)
    ref = Ref(b"refs/exps/%s/%s/%s" % (head.id[:2], head.id[2:], name.encode()))
    repository.refs[ref] = commit.id
    return ref


def list_runs(root: Path) -> list[Run]:
    """List the journal's runs, the oldest first. Those of `dvc exp run` are among them."""
    try:
        repository = _repository(root)
    except LmkilnError:
        raise LmkilnError(f"There is no journal: {NO_REPOSITORY}.") from None
    with repository:
        shown = json.loads(dvc.ask(root, "exp", "show", "--all-commits", "--json", "--force"))
        found = [run for baseline in shown for run in _runs_of(baseline, repository)]
    return sorted(found, key=lambda run: run.finished)


def _runs_of(baseline: dict[str, Any], repository: Repo) -> Iterator[Run]:
    for experiment in baseline.get("experiments") or []:
        state = experiment["revs"][0]
        data = state.get("data") or {}
        files = {name: file.get("data") or {} for name, file in data.get("metrics", {}).items()}
        if not (training := files.get(f"{paths.TRAIN}/metrics.json")):
            warn(f"{state['name']} is left out: its metrics are not to be had here.")
            continue
        params = validate(data["params"][str(paths.PARAMS)]["data"], state["name"])
        commit = repository[state["rev"].encode()]
        assert isinstance(commit, Commit)
        message = commit.message.decode().strip()
        metrics = training | files.get(str(paths.EVAL_METRICS), {})
        if params.chat.is_on and HELD_OUT in metrics.get("chat", {}):
            metrics["chat_loss"] = metrics["chat"][HELD_OUT]["loss"]
        yield Run(
            name=state["name"],
            commit=state["rev"],
            finished=data["timestamp"],
            note=message.removeprefix(NOTE) if message.startswith(NOTE) else "",
            params=recipe_values(params),
            metrics={key: value for key, value in metrics.items() if key != "version"},
        )


def named_runs(root: Path, names: Sequence[str]) -> list[Run]:
    known = {run.name: run for run in list_runs(root)}
    for name in names:
        if name not in known:
            raise LmkilnError(f"There is no run {name}.{suggest(name, known)} See `lmkiln runs`.")
    return [known[name] for name in dict.fromkeys(names)]


def fetch_model(root: Path, name: str, out: Path) -> None:
    """Copy a run's model, or its chat model if it has one, from the cache or shared storage."""
    (run,) = named_runs(root, [name])
    if out.exists():
        raise LmkilnError(f"{out} exists. Name a new folder with --out.")
    with replacing(out.absolute()) as new:
        fetch_output(
            root, run, paths.CHAT_MODEL if "chat_loss" in run.metrics else paths.MODEL, new
        )


def fetch_output(root: Path, run: Run, output: Path, target: Path) -> None:
    try:
        copy_output(root, run.commit, output, target)
    except Exception as error:  # each kind of storage has exceptions of its own
        reason = without_secrets(f"{type(error).__name__}: {error}")
        raise LmkilnError(
            f"The {output.name} of {run.name} is not to be had here ({reason})."
        ) from None
