"""A checkpoint's content: tensors by `torch.distributed.checkpoint`, and the rest as JSON.

The tensors go through its safetensors back end. Its default one keeps metadata as a pickle, and
a checkpoint fetched from shared storage must never be able to run code.
"""

import json
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from lmkiln.checkpoint.folder import prune, seal, staging
from lmkiln.console import warn
from lmkiln.errors import LmkilnError

RECORD = "record.json"
FILE_BYTES = 2**24

warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # torch 2.10 warns of itself
# It says so whenever one process writes, which here is the intent.
warnings.filterwarnings("ignore", message="torch.distributed is (disabled|unavailable)")


@dataclass(frozen=True)
class Snapshot:
    """Whole tensors on the CPU under plain names, so any number of processes can take them up."""

    step: int
    tensors: dict[str, Tensor]
    record: dict[str, Any]


def save(snapshot: Snapshot, run: Path, keep: int) -> None:
    # Imported on first use, which is off the training thread: it takes over a second.
    from torch.distributed.checkpoint import state_dict_saver
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageWriter

    with staging(run) as folder:
        writer = HuggingFaceStorageWriter(str(folder), _file_numbers(snapshot.tensors))
        writer.per_thread_copy_ahead = 0  # or this thread would open a context on GPU 0, and wait
        try:
            state_dict_saver.save(snapshot.tensors, storage_writer=writer, no_dist=True)
        except CheckpointException as error:  # not an Exception; the cause is inside
            raise error.failures[0][0] from None
        (folder / RECORD).write_text(json.dumps(snapshot.record), encoding="utf-8")
        seal(folder, snapshot.step)
    prune(run, keep)


def _file_numbers(tensors: dict[str, Tensor]) -> dict[str, int]:
    """Assign tensors to small files: the writer builds each in memory, holding the GIL."""
    numbers, number, filled = {}, 1, 0
    for name, tensor in tensors.items():
        if filled and filled + tensor.nbytes > FILE_BYTES:
            number, filled = number + 1, 0
        numbers[name], filled = number, filled + tensor.nbytes
    return numbers


def load(folder: Path, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Fill in every one of `tensors`, or fail, and return the record."""
    stored = mapped(folder, {name: tensor.shape for name, tensor in tensors.items()})
    for name, tensor in tensors.items():
        tensor.detach().copy_(stored[name])
    return read_record(folder)


def mapped(folder: Path, shapes: Mapping[str, Sequence[int]]) -> dict[str, Tensor]:
    """Return every one of those tensors, or fail. Each is read from its file as it is used."""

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
    """Writes one snapshot at a time in the background. A failure is told, and training goes on."""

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
