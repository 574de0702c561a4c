"""Runs as DVC experiments: commits of params.yaml and dvc.lock, which `dvc exp show` lists.

Each run is saved as one, where there is a git repository. Those of `dvc exp run`, and of a release
that kept no other record, are read back.
"""

import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from dulwich.errors import NotGitRepository
from dulwich.index import commit_tree
from dulwich.object_store import iter_tree_contents, tree_lookup_path
from dulwich.objects import Blob, Commit
from dulwich.refs import Ref
from dulwich.repo import Repo, get_user_identity

from lmkiln.errors import LmkilnError
from lmkiln.migrations.workspace import is_released, with_old_defaults
from lmkiln.workspace import lockfile, paths
from lmkiln.workspace.yaml_files import parse_yaml

NOTE = "Note: "  # begins the message of an experiment that has one
REF = re.compile(rb"refs/exps/\w{2}/\w{38}/([^/]+)")
LOCAL = (str(paths.PROBE), str(paths.WORKLOAD))  # a machine that fetches a result does not tune
CONFIG = Path(".dvc/config")  # names the remote, from which DVC reads an experiment's metrics


@dataclass(frozen=True)
class Saved:
    name: str
    commit: str
    finished: str
    note: str
    params_text: bytes
    lock_text: bytes

    @property
    def lock(self) -> dict[str, lockfile.Entry]:
        """The entries that follow from each other. One that was left from another run does not."""
        lock = (parse_yaml(self.lock_text, str(paths.LOCK)) or {}).get("stages", {})
        made, stale = lockfile.output_hashes(lock), set[str]()
        for _ in lock:
            for entry in lock.values():
                read = lockfile.hashes(entry, "deps").items()
                if any(x in stale or made.get(x, md5) != md5 for x, md5 in read if x not in LOCAL):
                    stale.update(lockfile.hashes(entry, "outs"))
        return {k: x for k, x in lock.items() if stale.isdisjoint(lockfile.hashes(x, "outs"))}


def _repository(root: Path) -> Repo | None:
    """Return the repository that has the workspace at its top, if it has a commit."""
    try:
        repository = Repo(paths.home(root))
        repository.head()
    except (NotGitRepository, KeyError):
        return None
    return repository


def _experiments(repository: Repo) -> dict[Ref, str]:
    found = (REF.fullmatch(ref) for ref in sorted(repository.refs.allkeys()))
    return {Ref(match[0]): match[1].decode(errors="replace") for match in found if match}


def read_experiments(root: Path) -> Iterator[Saved]:
    if not (repository := _repository(root)):
        return
    with repository:
        for ref, name in _experiments(repository).items():
            commit = repository[ref]
            assert isinstance(commit, Commit)
            params, lock = (_file(repository, commit, x) for x in (paths.PARAMS, paths.LOCK))
            if is_released(_file(repository, commit, paths.STAMP)):
                with suppress(LmkilnError):  # making its record will say what is wrong
                    params = with_old_defaults(params, name)
            finished = datetime.fromtimestamp(commit.commit_time).astimezone().isoformat()
            message = commit.message.decode(errors="replace").strip()
            note = message.removeprefix(NOTE) if message.startswith(NOTE) else ""
            yield Saved(name, commit.id.decode(), finished, note, params, lock)


def _file(repository: Repo, commit: Commit, path: Path) -> bytes:
    try:
        _, blob = tree_lookup_path(repository.__getitem__, commit.tree, os.fsencode(path))
    except KeyError:
        return b""
    return repository[blob].as_raw_string()


def save_experiment(root: Path, name: str, params: bytes, lock: dict[str, Any], note: str) -> str:
    """Save a run, in place of any of that name. Returns the commit, or "" without a repository."""
    if not (repository := _repository(root)):
        return ""
    with repository:
        earlier = [ref for ref, known in _experiments(repository).items() if known == name]
        saved = _save(repository, root, params, lock, name, note)
        for ref in set(earlier) - {saved}:
            del repository.refs[ref]
        return repository.refs[saved].decode()


def _save(
    repository: Repo, root: Path, params: bytes, lock: dict[str, Any], name: str, note: str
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
    home = paths.home(root)
    files = {
        **{x: (root / x).read_bytes() for x in stages if (root / x).exists()},
        **{x: (root / x).read_bytes() for x in (paths.GRAPH, *summary)},
        **{x: (home / x).read_bytes() for x in (CONFIG, paths.STAMP) if (home / x).exists()},
        **{x.relative_to(code): x.read_bytes() for x in code.rglob("*.py")},
        paths.PARAMS: params,
        paths.LOCK: lockfile.lock_text(lock).encode(),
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
