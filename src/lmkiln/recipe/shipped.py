"""Tell the user's code from lmkiln's, by the hash of each module as lmkiln ships it.

`make hashes` runs this module to rewrite shipped.json after a change to lmkiln itself.
"""

import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from lmkiln.files import write_text
from lmkiln.plugins.syntax import read_source
from lmkiln.recipe.hashing import Hashes
from lmkiln.recipe.imports import LIBRARY, is_plumbing, stage_modules

FILE = Path(__file__).with_name("shipped.json")


@cache
def shipped_hashes() -> dict[str, list[str]]:
    hashes: dict[str, list[str]] = json.loads(FILE.read_bytes())
    return hashes


def edited_modules(stage: str, root: Path, plugins: Iterable[str] = ()) -> tuple[Hashes, Hashes]:
    """Hash the modules of a stage that lmkiln did not ship: the workspace's, and the library's."""
    edited = {
        module.name: module.hash
        for module in stage_modules(stage, root, plugins)
        if module.hash not in shipped_hashes().get(module.name, ())
    }
    library = {name: edited.pop(name) for name in list(edited) if name.startswith("lmkiln/")}
    return edited, library


def listing(checkout: Path) -> str:
    """Return shipped.json as it should be for a checkout of lmkiln.

    A stage module keeps its earlier hashes, since workspaces may hold those versions.
    """
    hashes = {name: known for name, known in shipped_hashes().items() if name.startswith("stages/")}
    for top, package in ((LIBRARY, "lmkiln"), (checkout, "stages")):
        for path in (top / package).rglob("*.py"):
            name = path.relative_to(top).as_posix()
            if not is_plumbing(name.removesuffix(".py").replace("/", ".")):
                now = read_source(path.read_bytes(), name).hash
                hashes[name] = sorted({*hashes.get(name, ()), now})
    lines = (f'  "{name}": {json.dumps(hashes[name])}' for name in sorted(hashes))
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    write_text(FILE, listing(LIBRARY.parent))
