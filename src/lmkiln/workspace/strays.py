"""Keep DVC from deleting what the user has put among a stage's outputs.

DVC clears an output before it runs the stage or restores it. A file there is lmkiln's if the stage
was running when it was written, or if DVC's cache or dvc.lock has its content.
"""

import math
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from lmkiln.console import warn
from lmkiln.errors import LmkilnError
from lmkiln.files import md5, write_text
from lmkiln.workspace import lockfile, paths
from lmkiln.workspace.dvc_internals import (
    folder_listing,
    listed_objects,
    listing_name,
    object_path,
)

LITTER = (".DS_Store", "._*", "__pycache__/*", ".*.tmp", ".*.tmp/*")  # nobody's work
SHOWN = 5


def _marks(root: Path, stage: str) -> tuple[Path, Path]:
    """Return two empty files whose times are the start and the end of the stage's last run."""
    name = quote(stage, safe="@")
    return root / paths.RAN / f"{name}.start", root / paths.RAN / f"{name}.end"


@contextmanager
def writing_outputs(root: Path, stage: str) -> Iterator[None]:
    """Note when a stage runs, so that what it leaves unfinished is known to be its own."""
    start, end = _marks(root, stage)
    end.unlink(missing_ok=True)
    write_text(start, "")
    try:
        yield
    finally:
        with suppress(OSError):  # the disk may be full
            write_text(end, "")


def protect(root: Path, cache: Path, stage: str, outputs: list[str]) -> None:
    """Refuse files that were added to a stage's outputs, and set aside those that were edited."""
    made = lockfile.hashes(lockfile.read_lock(root).get(stage, {}), "outs")
    start, end = (x.stat().st_mtime if x.exists() else math.inf for x in _marks(root, stage))
    for output in outputs:
        top, name = root / output, made.get(output, "")
        files = [x for x in (top, *top.rglob("*")) if x.is_file() and not any(map(x.match, LITTER))]
        if all(start <= file.stat().st_mtime <= end for file in files):
            continue
        found = {file.relative_to(top).as_posix(): md5(file) for file in files}
        if name in (found.get("."), listing_name(folder_listing(found))):
            continue
        listed = {".": name}
        if top.is_dir() and (listing := cache / object_path(name)).is_file():
            listed = listed_objects(listing.read_bytes())
        unknown = [
            path
            for path, content in found.items()
            if content != listed.get(path)
            and not (cache / object_path(content)).exists()
            and not start <= (top / path).stat().st_mtime <= end
        ]
        if added := sorted(os.path.relpath(top / x) for x in unknown if x not in listed):
            more = f" and {len(added) - SHOWN:,} more" if added[SHOWN:] else ""
            raise LmkilnError(
                f"lmkiln did not write {', '.join(added[:SHOWN])}{more}, and {output} is replaced "
                f"whole by the stage {stage}. Move what you want to keep out of it, and run again."
            )
        for path in unknown:
            _set_aside(root, top / path)


def _set_aside(root: Path, file: Path) -> None:
    place = file.relative_to(root)
    kept = paths.EDITED / time.strftime("%Y%m%d-%H%M%S") / place
    (root / kept).parent.mkdir(parents=True, exist_ok=True)
    shutil.move(file, root / kept)
    warn(f"{place} is not as lmkiln wrote it, and will be replaced. It is now {kept}.")
