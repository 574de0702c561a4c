"""The id that a workspace shares with its clones, and with no other project on its remote."""

import uuid
from pathlib import Path

from lmkiln.errors import LmkilnError
from lmkiln.files import write_text
from lmkiln.workspace import paths


def project_of(root: Path) -> str:
    """Return the id. A workspace that has none gets one."""
    if not (file := paths.home(root) / paths.PROJECT).exists():
        write_text(file, f"{uuid.uuid4()}\n")
    try:
        return uuid.UUID(file.read_text(encoding="utf-8").strip()).hex[:12]
    except ValueError:
        raise LmkilnError(f"{file} should hold one UUID. Restore it, or remove it.") from None
