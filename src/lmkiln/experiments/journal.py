"""The journal of runs, kept as DVC experiments: `dvc exp show` and `dvc exp push` work on it.

An experiment is a commit of params.yaml and dvc.lock. Metrics and models stay in DVC's cache.
"""

import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dulwich import porcelain
from dulwich.errors import NotGitRepository
from dulwich.objects import Commit
from dulwich.refs import Ref
from dulwich.repo import Repo, get_user_identity

from lmkiln.console import warn
from lmkiln.errors import LmkilnError, suggest
from lmkiln.evaluation.config import HELD_OUT
from lmkiln.files import replacing, write_bytes
from lmkiln.pipeline.recipe.params import validate
from lmkiln.pipeline.recipe.params_file import recipe_values
from lmkiln.pipeline.storage.remote import without_secrets
from lmkiln.pipeline.workspace import dvc, lockfile, paths
from lmkiln.pipeline.workspace.dvc_internals import copy_output
from lmkiln.pipeline.workspace.graph import maker_of, read_graph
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
    """Save a DVC experiment from a temporary checkout.

    In the workspace, `dvc exp save` would file edits made meanwhile as this run's, and fail on
    outputs that were never fetched.
    """
    with tempfile.TemporaryDirectory(prefix="lmkiln-") as folder:
        copy = Path(folder)
        Repo.init(copy).close()
        shutil.rmtree(copy / ".git/objects")
        (copy / ".git/objects").symlink_to(Path(repository.object_store.path).resolve())
        with Repo(copy) as checkout:
            checkout.refs[Ref(b"HEAD")] = repository.head()
            porcelain.reset(checkout, "hard", repository.head())
            for item in (paths.RECIPES, Path("stages")):
                skipped = shutil.ignore_patterns("__pycache__")
                shutil.copytree(root / item, copy / item, ignore=skipped, dirs_exist_ok=True)
            (copy / ".dvc").mkdir(exist_ok=True)
            shutil.copyfile(root / paths.GRAPH, copy / paths.GRAPH)
            (copy / paths.PARAMS).write_bytes(params)
            lockfile.write_lock(copy, lock)
            code = root / paths.MODEL / "code"  # as it was trained, for `dvc exp apply`
            own = [path.relative_to(code) for path in code.rglob("*.py")]
            for path in own:
                write_bytes(copy / path, (code / path).read_bytes())
            shutil.rmtree(copy / paths.SUMMARY, ignore_errors=True)  # that of the last commit
            summary = [x for x in lockfile.output_hashes(lock) if Path(x).parent == paths.SUMMARY]
            for output in summary:
                write_bytes(copy / output, (root / output).read_bytes())
            untracked = [f"--include-untracked={path}" for path in (paths.LOCK, *own, *summary)]
            message = f"{NOTE}{note}" if note else f"Train {name}"
            arguments = ("--name", name, "--message", message, *untracked)
            first = maker_of(read_graph(root), paths.RECIPES)
            dvc.ask(copy, "exp", "save", first, *arguments, variables=_identity(repository))
            (ref,) = _refs_named(checkout, name)
            repository.refs[ref] = checkout.refs[ref]
    return ref


def _identity(repository: Repo) -> dict[str, str]:
    """Return git's author variables: DVC refuses to commit where git has no user set."""
    name, _, email = get_user_identity(repository.get_config_stack()).decode().partition(" <")
    return {
        f"GIT_{role}_{key}": value
        for role in ("AUTHOR", "COMMITTER")
        for key, value in (("NAME", name), ("EMAIL", email.rstrip(">")))
    }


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
