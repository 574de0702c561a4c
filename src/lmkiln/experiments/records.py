"""One small record of each run, in `.lmkiln/records/` and in `<remote>/records/`.

A record is PROJECT/NAME.TIME.json. None is ever changed: a new note adds a later file. So machines
exchange records by copying the files that the other side lacks.
"""

import shutil
import time
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

from lmkiln.console import warn
from lmkiln.data.config import WEIGHT_KEYS
from lmkiln.errors import LmkilnError
from lmkiln.files import digest, read_versioned, replacing, write_versioned
from lmkiln.storage.objects import Store
from lmkiln.storage.remote import Remote
from lmkiln.workspace import paths

VERSION = 1
PREFIX = "records"
STAGES = {"train": paths.TRAIN, **paths.TUNED}  # those that train, in order

Name = Annotated[str, Field(pattern=r"^[^./][^/]*$")]  # it names files and folders
Curve = list[tuple[int, float]]  # of tokens and loss


def _is_time(text: str) -> str:
    datetime.fromisoformat(text)
    return text


@dataclass(frozen=True)
class Run:
    name: Name
    project: Name
    finished: Annotated[str, AfterValidator(_is_time)]
    note: str
    params: dict[str, Any]  # the recipe, by dotted key
    params_text: str  # params.yaml as it was
    metrics: dict[str, Any]  # of training and evaluation. `verdict` is the last tuning stage's
    verdicts: dict[str, str]  # by stage, in order
    curves: dict[str, dict[str, Curve]]  # `loss` and `val_loss`, by stage
    samples: list[dict[str, str]]
    outputs: dict[str, str]  # DVC's hash of each, by path
    commit: str = ""  # of its DVC experiment
    aliases: list[str] = field(default_factory=list)  # names that it had, as when it was partly run
    auto: dict[str, Any] = field(default_factory=dict)  # what each `auto` stood for, if known
    code: dict[str, str] = field(default_factory=dict)  # hashes of the user's code, by file
    held_out: dict[str, str] = field(default_factory=dict)  # hashes of that data, by stage

    @property
    def settings(self) -> dict[str, Any]:
        """`params`, with each key of a mixture's sources named as `lmkiln set` takes it."""
        mix = self.params.get("data.mix", [])
        keys = ("source", *WEIGHT_KEYS)
        own = {f"data.mix.{x['name']}.{key}": x[key] for x in mix for key in keys}
        rest = [{key: x[key] for key in x.keys() - set(WEIGHT_KEYS)} for x in mix]
        return self.params | {"data.mix": digest(rest)[:6] if mix else "-"} | own

    @property
    def tuned(self) -> list[str]:
        """The post-training stages that it has been through."""
        return [stage for stage, folder in paths.TUNED.items() if str(folder) in self.outputs]

    @property
    def model_path(self) -> Path:
        return paths.TUNED[self.tuned[-1]] / "model" if self.tuned else paths.MODEL

    @property
    def model(self) -> tuple[str, str]:
        return self.place_of(self.model_path)

    def place_of(self, model: Path) -> tuple[str, str]:
        """Return the output that holds a model, and the model's folder within that."""
        if str(model) in self.outputs:
            return self.outputs[str(model)], ""
        return self.outputs.get(str(model.parent), ""), "model/"


_CHECKED = TypeAdapter(Run)


def read_runs(root: Path) -> list[Run]:
    """List the runs that this workspace has a record of, the oldest first."""
    runs = read_folder(paths.home(root) / paths.RECORDS)
    former = {(run.project, name) for run in runs for name in run.aliases}
    return [run for run in runs if (run.project, run.name) not in former]


def read_folder(folder: Path) -> list[Run]:
    runs: dict[tuple[str, str], Run] = {}
    for path in sorted(folder.glob("*/*.json"), key=lambda path: path.stem.rpartition(".")[2]):
        if run := _read(path):
            key = run.project, run.name
            runs[key] = merged(runs[key], run) if key in runs else run
    return sorted(runs.values(), key=lambda run: datetime.fromisoformat(run.finished).timestamp())


def _read(path: Path) -> Run | None:
    try:
        return _CHECKED.validate_python(read_versioned(path, VERSION))
    except (LmkilnError, ValidationError) as error:
        warn(f"The record {path.name} is left out: {str(error).splitlines()[0]}")
        return None


def merged(first: Run, later: Run) -> Run:
    """Join two records of one run. The first says what it was, and the later may add to that."""
    return replace(
        first,
        note=later.note or first.note,
        curves=later.curves | first.curves,
        samples=first.samples or later.samples,
        outputs=first.outputs | later.outputs,
        auto={
            k: x for k, x in (later.auto | first.auto).items() if first.settings.get(k) == "auto"
        },
        code=later.code | first.code,
        held_out=later.held_out | first.held_out,
        commit=later.commit or first.commit,
        aliases=sorted({*first.aliases, *later.aliases, later.name} - {first.name}),
    )


def save(store: Store, run: Run) -> None:
    place = Path(run.project, f"{quote(run.name)}.{time.time_ns():020d}.json")
    write_versioned(file := paths.home(store.root) / paths.RECORDS / place, VERSION, asdict(run))
    if store.is_cache_shared:  # so that another project's `lmkiln clean` knows what this one needs
        with replacing(store.cache / PREFIX / place) as new:
            shutil.copyfile(file, new)


def fetch(root: Path, remote: Remote, project: str = "") -> set[str]:
    """Copy a project's records from the remote, or all. Returns the files that are there."""
    local = paths.home(root) / paths.RECORDS / project
    return {str(Path(project, x)) for x in remote.fetch_new(str(Path(PREFIX, project)), local)}


def unpublished(root: Path, project: str, there: set[str]) -> dict[Path, Run]:
    """Return the project's records that are not among those files of the remote."""
    here = sorted((paths.home(root) / paths.RECORDS / project).glob("*.json"))
    new = (path for path in here if f"{project}/{path.name}" not in there)
    return {path: run for path in new if (run := _read(path))}


def publish(remote: Remote, path: Path) -> None:
    remote.put(path, "/".join((PREFIX, *path.parts[-2:])))
