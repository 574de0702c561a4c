"""Which outputs each recipe gave: a finished stage's dvc.lock entry, filed by its inputs.

With these, another machine knows that a stage is done without fetching anything. They lie in
`.lmkiln/results/` and `<remote>/results/`, as STAGE/KEY/NUMBER-HASH.json. None is ever changed:
the highest number is the current result, and the others stay retrievable.
"""

import json
import tempfile
from pathlib import Path
from urllib.parse import quote

from lmkiln.console import warn
from lmkiln.files import digest, read_versioned, write_versioned
from lmkiln.storage.remote import Remote
from lmkiln.workspace import paths
from lmkiln.workspace.lockfile import Entry, hashes
from lmkiln.workspace.paths import home

VERSION = 1
PREFIX = "results"


def key_of(command: str, inputs: dict[str, str]) -> str:
    """Hash a command and its inputs into a result's key.

    The workload is left out: it follows from the others, and only tuning would tell its hash.
    """
    return _digest([command, {x: md5 for x, md5 in inputs.items() if Path(x) != paths.WORKLOAD}])


def entry_key(entry: Entry) -> str:
    return key_of(entry["cmd"], hashes(entry, "deps"))


def _digest(value: object) -> str:
    return digest(value)[:16]


def _place(stage: str, key: str) -> str:
    return f"{quote(stage, safe='@')}/{key}"  # an item of a `foreach` may be a path


def _folder(root: Path, stage: str, key: str) -> Path:
    return home(root) / paths.RESULTS / _place(stage, key)


def results_of(root: Path, stage: str, key: str, remote: Remote | None = None) -> list[Entry]:
    """List the results under a key, from the oldest to the current one."""
    if remote:
        remote.fetch_new(f"{PREFIX}/{_place(stage, key)}", _folder(root, stage, key))
    entries = []
    for path in sorted(_folder(root, stage, key).glob("*.json")):
        if entry := _read(path):
            entries.append(entry)
        else:
            warn(f"The record {path.name} of {stage} is damaged, and is not used.")
            path.unlink()
    return entries


def every_result(root: Path, stage: str) -> list[Entry]:
    """List a stage's results on this machine, for all inputs, the latest first."""
    records = _folder(root, stage, "").glob("*/*.json")
    return list(filter(None, map(_read, sorted(records, key=lambda p: -p.stat().st_mtime))))


def _read(path: Path) -> Entry | None:
    try:
        entry: Entry = json.loads(path.read_bytes())["entry"]
    except (ValueError, KeyError, TypeError):
        return None
    read_versioned(path, VERSION)  # refuses a newer format
    return entry if path.stem.endswith(f"-{_digest(entry)}") else None


def record(root: Path, stage: str, entry: Entry) -> None:
    """Make the entry the current result for its inputs."""
    folder = _folder(root, stage, entry_key(entry))
    known = results_of(root, stage, folder.name)
    if known[-1:] != [entry]:
        number = 1 + max((int(path.name[:4]) for path in folder.glob("*.json")), default=0)
        write_versioned(folder / f"{number:04d}-{_digest(entry)}.json", VERSION, {"entry": entry})


def unpublished(root: Path, remote: Remote, stage: str, key: str) -> dict[Path, Entry]:
    """Return the records that only this machine has, the oldest first."""
    there = {name.name for name in remote.files(f"{PREFIX}/{_place(stage, key)}")}
    here = sorted(_folder(root, stage, key).glob("*.json"))
    return {path: entry for path in here if path.name not in there and (entry := _read(path))}


def publish(remote: Remote, path: Path) -> None:
    remote.put(path, "/".join((PREFIX, *path.parts[-3:])))


def published_outputs(remote: Remote) -> set[str]:
    """Return the outputs of every result on the remote, whichever project made it."""
    with tempfile.TemporaryDirectory(prefix="lmkiln-") as folder:
        entries = (_read(Path(folder, name)) for name in remote.fetch_new(PREFIX, Path(folder)))
        return {name for entry in entries for name in hashes(entry or {}, "outs").values()}
