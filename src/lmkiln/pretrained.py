"""The door to transformers, whose own code settles what another model's folder means."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lmkiln.errors import LmkilnError

# For building a model. Its folder may bring no code, nor name a kernel that the hub would supply.
OWN_CODE = {"trust_remote_code": False, "attn_implementation": None, "experts_implementation": None}


@contextmanager
def using_transformers(failure: str) -> Iterator[Any]:
    """Yield the library with its log and progress bars off. `failure` leads any error's message."""
    import transformers  # it takes seconds, and a run from scratch seldom needs it

    log = transformers.utils.logging
    with ExitStack() as restore, warnings.catch_warnings(action="ignore"):
        restore.callback(log.set_verbosity, log.get_verbosity())
        log.set_verbosity(logging.CRITICAL)
        restore.callback(log.set_tqdm_hook, log.set_tqdm_hook(_without_bar))
        try:
            yield transformers
        except (LmkilnError, MemoryError):
            raise
        except Exception as error:  # its errors have no base class in common
            reason = " ".join(str(error).partition("\n\n")[0].split())[:300]
            raise LmkilnError(f"{failure}: {type(error).__name__}: {reason}") from None


@contextmanager
def as_utf8(folder: Path) -> Iterator[Path]:
    """Yield the folder, or a view of it if an editor has saved JSON with a byte order mark."""
    contents = {x: x.read_bytes() for x in folder.glob("*.json") if x.is_file()}
    forms = {file: json.detect_encoding(content) for file, content in contents.items()}
    if set(forms.values()) <= {"utf-8"}:  # all that transformers reads
        yield folder
        return
    with TemporaryDirectory(prefix="lmkiln-") as view:
        for file in folder.iterdir():
            if file in forms:
                Path(view, file.name).write_bytes(contents[file].decode(forms[file]).encode())
            else:
                Path(view, file.name).symlink_to(file.absolute())
        yield Path(view)


def _without_bar(make: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return make(*arguments, **keywords | {"disable": True})
