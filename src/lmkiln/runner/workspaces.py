"""Find a workspace, or make one from the template."""

import os
import tempfile
from pathlib import Path

from lmkiln.data.config import NAMED_SOURCES
from lmkiln.data.corpus.local import find_files
from lmkiln.errors import LmkilnError, suggest
from lmkiln.files import write_text
from lmkiln.migrations.workspace import upgrade_files
from lmkiln.recipe.params_file import load_params, preset_values, set_params
from lmkiln.workspace import dvc, paths
from lmkiln.workspace.graph import (
    named_stages,
    read_graph,
)
from lmkiln.workspace.lockfile import remove_if_empty
from lmkiln.workspace.template import ITEMS, copy_template, project_of, template_folder

GITIGNORE = (
    f"/{paths.ARTIFACTS}/\n/{paths.STATE}/\n/{paths.COMPARISON}\n"
    "/dvc_plots/\n/models/\n/.venv/\n__pycache__/\n"
)
README = """# A language model, trained with lmkiln

params.yaml is the recipe. `summary/` has the scores and the curve, and `artifacts/` the rest.

```sh
lmkiln run                       # train, or go on; with a remote, fetch what is already done
lmkiln runs                      # every run, and what differs between them
dvc metrics show                 # the scores; `dvc metrics diff` sets them beside the last commit's
dvc plots show                   # the curves
dvc exp show -A --only-changed --drop 'artifacts/.*'
git add -A && git commit         # keeps the recipe, dvc.lock and the summary
```
"""


def find_workspace(start: Path | None = None) -> Path:
    """Return the workspace around a folder, by default the working directory."""
    if not (root := paths.enclosing_workspace(here := start or Path.cwd())):
        raise LmkilnError(f"{here} is not in a workspace. Make one with `lmkiln init DIR`.")
    upgrade_files(root)
    remove_if_empty(root)
    return root


def ready_workspace(stage: str | None = None, start: Path | None = None) -> Path:
    """Find and validate the workspace, refusing all that can be refused before DVC runs."""
    root = find_workspace(start)
    load_params(root)
    if stage:
        named_stages(read_graph(root), stage)
    dvc.allow_missing_git(root)
    return root


def create_workspace(root: Path, preset: str, data: str | None = None) -> None:
    """Copy the template and commit it, since `dvc exp run` needs a commit to start from."""
    from dulwich import porcelain  # git in Python, so that none need be installed

    template = template_folder()
    values = preset_values(preset, root, template)
    if root.exists() and not root.is_dir():
        raise LmkilnError(f"{root} is a file. Name a new folder.")
    if paths.is_workspace(root):
        raise LmkilnError(f"{root} is a workspace already. Work in it, or name a new folder.")
    names = {item.split("/")[0] for item in ITEMS} | {".git", ".gitignore"}
    names |= {str(paths.LOCK), str(paths.PROJECT), str(paths.STAMP)}
    taken = [name for name in names if os.path.lexists(root / name)]
    taken += [str(x) for x in (paths.ARTIFACTS, paths.SUMMARY, paths.STATE) if _is_used(root / x)]
    if taken:
        raise LmkilnError(
            f"{root} already has {', '.join(sorted(taken))}, which a workspace needs for itself. "
            "Name a new folder."
        )

    if data is not None:
        values |= {"data.source": _source_from(root, data), "sample.prompts": "auto"}
        with tempfile.TemporaryDirectory(prefix="lmkiln-") as trial:  # a refusal leaves nothing
            copy_template(Path(trial))
            set_params(Path(trial), values, origin="--data")

    write_text(root / ".gitignore", GITIGNORE)
    project_of(root)
    files = [".gitignore", str(paths.PROJECT), *copy_template(root)]
    if not (root / "README.md").exists():
        write_text(root / "README.md", README)
        files.append("README.md")
    set_params(root, values)
    with porcelain.init(root) as repository:
        porcelain.add(repository, [str(root.resolve() / file) for file in files])
        porcelain.commit(repository, f"Start a workspace from the {preset} preset".encode())


def _is_used(path: Path) -> bool:
    """Return whether something is there, other than an empty folder or a link to one."""
    return any(path.iterdir()) if path.is_dir() else os.path.lexists(path)


def _source_from(root: Path, data: str) -> str:
    """Return a source that was named from the working directory, as the workspace must name it."""
    if data.startswith("hf:") or (data in NAMED_SOURCES and not Path(data).exists()):
        return data
    if not data.strip() or find_files(data, Path.cwd()) is None:
        raise LmkilnError(
            f"--data is {data}, and there is no such path.{suggest(data, NAMED_SOURCES)} It should "
            f"be a file, folder or glob, hf:ORG/NAME, or one of {', '.join(NAMED_SOURCES)}."
        )
    path, root = Path(os.path.normpath(Path(data).expanduser().absolute())), root.resolve()
    within = str(path.relative_to(root)) if path.is_relative_to(root) else str(path)
    return f"./{within}" if within in NAMED_SOURCES else within
