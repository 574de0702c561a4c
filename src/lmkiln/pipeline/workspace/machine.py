"""Tell, without importing torch, that a workspace's probe.json is still of this machine."""

import os
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

from lmkiln.files import digest, md5, write_text
from lmkiln.hardware import host
from lmkiln.pipeline.workspace import paths

NOTE = paths.STATE / "probed"


def _circumstances(root: Path) -> str:
    """Hash the probe with all that can change it, short of a restart, which is among them too."""
    visible = {name: value for name, value in os.environ.items() if "VISIBLE_DEVICES" in name}
    system = [psutil.boot_time(), host.cores(), host.memory_bytes(), host.compiler(), visible]
    return digest([md5(root / paths.PROBE), system, sys.prefix, metadata.version("torch")])


def note_probe(root: Path) -> None:
    write_text(root / NOTE, _circumstances(root))


def is_as_probed(root: Path) -> bool:
    with suppress(FileNotFoundError):
        return (root / NOTE).read_text() == _circumstances(root)
    return False
