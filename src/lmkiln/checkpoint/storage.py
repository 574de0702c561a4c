"""A checkpoint's content: tensors as safetensors, and the rest as JSON.

There is no pickle: a checkpoint fetched from shared storage must never be able to run code.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from safetensors.torch import save as serialize
from torch import Tensor

from lmkiln.checkpoint.folder import prune, seal, staging
from lmkiln.console import warn
from lmkiln.errors import LmkilnError

RECORD = "record.json"
FILE_BYTES = 2**24


@dataclass(frozen=True)
class Snapshot:
    """Whole tensors on the CPU under plain names, so that any number of processes can load them."""

    step: int
    tensors: dict[str, Tensor]
    record: dict[str, Any]


def save(snapshot: Snapshot, run: Path, keep: int) -> None:
    with staging(run) as folder:
        for number, group in enumerate(_groups(snapshot.tensors), start=1):
            (folder / f"model-{number:05}.safetensors").write_bytes(serialize(group))
        (folder / RECORD).write_text(json.dumps(snapshot.record), encoding="utf-8")
        seal(folder, snapshot.step)
    prune(run, keep)


def _groups(tensors: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Divide tensors between small files: each is built in memory, holding the GIL."""
    group, filled = dict[str, Tensor](), 0
    for name, tensor in tensors.items():
        if filled and filled + tensor.nbytes > FILE_BYTES:
            yield group
            group, filled = {}, 0
        group[name], filled = tensor.contiguous(), filled + tensor.nbytes
    yield group


def load(folder: Path, tensors: dict[str, Tensor]) -> None:
    """Copy the stored values into `tensors`. All of them must be stored."""
    stored = mapped(folder, {name: tensor.shape for name, tensor in tensors.items()})
    for name, tensor in tensors.items():
        tensor.detach().copy_(stored[name])


def mapped(folder: Path, shapes: Mapping[str, Sequence[int]]) -> dict[str, Tensor]:
    """Memory-map the stored tensors of those names. All must be stored, in those shapes."""

    def misfit(why: object) -> LmkilnError:
        return LmkilnError(
            f"The checkpoint {folder} does not fit this model: {why} "
            f"Remove the run with `lmkiln clean {folder.parent.name}`."
        )

    stored: dict[str, Tensor] = {}
    try:
        for path in folder.glob("*.safetensors"):
            stored |= load_file(path)
    except SafetensorError as error:
        raise misfit(f"{error}.") from None
    for name, shape in shapes.items():
        if name not in stored:
            raise misfit(f"it lacks {name}.")
        if (found := list(stored[name].shape)) != list(shape):
            raise misfit(f"its {name} is {found}, not {list(shape)}.")
    return {name: stored[name] for name in shapes}


def read_record(folder: Path) -> dict[str, Any]:
    record: dict[str, Any] = json.loads((folder / RECORD).read_bytes())
    return record


class Saver:
    """Writes one snapshot at a time in the background. A failure warns, and training goes on."""

    def __init__(self, run: Path, keep: int, saved_step: int) -> None:
        self.run, self.keep, self.saved_step = run, keep, saved_step
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    @property
    def busy(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def start(self, snapshot: Snapshot) -> None:
        self._writing = self._thread.submit(self._write, snapshot)

    def wait(self) -> None:
        if self._writing is not None:
            self._writing.result()

    def _write(self, snapshot: Snapshot) -> None:
        try:
            save(snapshot, self.run, self.keep)
            self.saved_step = snapshot.step
        except Exception as error:  # a full disk comes as OSError, or as safetensors' own error
            warn(
                f"Could not save step {snapshot.step:,} in {self.run} ({error}). "
                f"The run is saved up to step {self.saved_step:,}."
            )
