"""The files that a workspace gets from the package."""

import hashlib
from pathlib import Path

import lmkiln

FOLLOWED = ("dvc.yaml", "flows", "presets", "stages")  # the rest become the user's own
ITEMS = (".dvc/config", ".dvc/.gitignore", ".dvcignore", "params.yaml", *FOLLOWED)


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


def file_hash(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]


def template_hashes() -> dict[str, str]:
    return {name: file_hash(content) for name, content in template_files(FOLLOWED).items()}
