"""The code in a stage's recipe: the revision of lmkiln's mathematics, and the user's modules."""

from collections.abc import Iterable
from pathlib import Path

from lmkiln.recipe import first_release
from lmkiln.recipe.hashing import Hashes
from lmkiln.recipe.shipped import edited_modules
from lmkiln.recipe.stamp import early_edits
from lmkiln.workspace import paths


def code_hashes(stage: str, root: Path, revision: int = 1, plugins: Iterable[str] = ()) -> Hashes:
    """Return the `code` of a stage's recipe."""
    own, library = edited_modules(stage, root, plugins)
    edit = early_edits(paths.home(root)).get(stage)
    if revision > 1:
        code = {"revision": str(revision)} | own
    elif edit and edit["modules"] == own:
        code = edit["spelling"]
    else:
        code = first_release.spelling(stage) | own
    return dict(sorted((code | library).items()))


def has_users_modules(stage: str, code: Hashes) -> bool:
    """Return whether a recipe's `code` has any module of the workspace that lmkiln did not ship."""
    others = code.items() - first_release.spelling(stage).items()
    return any(name != "revision" and not name.startswith("lmkiln/") for name, _ in others)


def changed_modules(stage: str, root: Path, old: Hashes, new: Hashes) -> list[str]:
    """Name the user's modules that differ between two recipes' `code`."""
    unedited = first_release.spelling(stage).items()
    edit = early_edits(paths.home(root)).get(stage)

    def users(code: Hashes) -> set[tuple[str, str]]:
        items = code.items() - unedited
        if edit and (spelt := edit["spelling"].items() - unedited) and spelt <= items:
            return items - spelt | edit["modules"].items()
        return items

    return sorted({name for name, _ in users(old) ^ users(new)} - {"revision"})
