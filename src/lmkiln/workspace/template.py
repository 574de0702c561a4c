"""The files that a workspace gets from the package, and the stamp that tells edits to them.

The stamp has the workspace's format version, and the hash of each file as it was given.
"""

import hashlib
import sys
import uuid
from pathlib import Path

import lmkiln
from lmkiln.errors import LmkilnError
from lmkiln.files import read_versioned, write_bytes, write_text, write_versioned
from lmkiln.workspace import paths

VERSION = 3
UPDATED = ("dvc.yaml", "flows", "presets", "stages")  # by each upgrade; the rest are the user's
ITEMS = (".dvc/config", ".dvc/.gitignore", ".dvcignore", "params.yaml", *UPDATED)


def template_folder() -> Path:
    """Return the template's folder: inside the wheel, or the checkout if installed editable."""
    package = Path(lmkiln.__file__).parent
    return package / "template" if (package / "template").is_dir() else package.parent.parent


def template_files(items: tuple[str, ...]) -> dict[str, bytes]:
    template = template_folder()
    return {
        path.relative_to(template).as_posix(): path.read_bytes()
        for item in items
        for path in (template / item, *sorted((template / item).glob("*")))
        if path.is_file()
    }


def copy_template(root: Path) -> list[str]:
    """Write the template and the stamp. Returns the files' names."""
    for name, content in (files := template_files(ITEMS)).items():
        write_bytes(root / name, content)
    write_stamp(root)
    return [*files, str(paths.STAMP)]


def write_stamp(root: Path) -> None:
    hashes = {name: _hash(content) for name, content in template_files(UPDATED).items()}
    write_versioned(root / paths.STAMP, VERSION, {"files": hashes})


def given_hashes(root: Path) -> dict[str, str]:
    """Return the stamp's hashes. A checkout of lmkiln is its own template, and has none."""
    stamp = root / paths.STAMP
    return (read_versioned(stamp, VERSION)["files"] if stamp.exists() else None) or {}


def is_edited(root: Path, name: str) -> bool:
    """Return whether a file is neither as it was given, nor as the template has it now."""
    known = [given_hashes(root).get(name), *map(_hash, template_files((name,)).values())]
    return (root / name).exists() and _hash((root / name).read_bytes()) not in known


def update_files(root: Path) -> None:
    """Bring the template's files up to this version of lmkiln, except for those with edits."""
    given, files = given_hashes(root), template_files(UPDATED)
    changed = [name for name in files if given and given.get(name) != _hash(files[name])]
    for name in changed:
        write_bytes(root / (f"{name}.new" if is_edited(root, name) else name), files[name])
    for path in (root / paths.PRESETS).glob("*.yaml") if changed else ():
        if (name := path.relative_to(root).as_posix()) not in files and not is_edited(root, name):
            path.unlink()  # lmkiln no longer has this preset
    if changed:
        write_stamp(root)
        print(f"Updated {len(changed)} files for this version of lmkiln.", file=sys.stderr)
    for name in (name for name in files if (root / f"{name}.new").exists()):
        print(
            f"warning: You have edited {name}, and this version of lmkiln has changed it too. "
            f"Merge {name}.new into it, and delete that.",
            file=sys.stderr,
        )


def _hash(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def project_of(root: Path) -> str:
    """Return the id that a workspace shares with its clones. One that has none gets one."""
    if not (file := paths.home(root) / paths.PROJECT).exists():
        write_text(file, f"{uuid.uuid4()}\n")
    try:
        return uuid.UUID(file.read_text(encoding="utf-8").strip()).hex[:12]
    except ValueError:
        raise LmkilnError(f"{file} should hold one UUID. Restore it, or remove it.") from None
