"""Find a workspace, make one from the template, and keep it up with the installed lmkiln.

A stamp in the workspace has the hashes of the files as they were given, which tells the user's
edits apart.
"""

import os
import sys
import tempfile
from pathlib import Path

from lmkiln.data.config import NAMED_SOURCES
from lmkiln.data.corpus.local import find_files
from lmkiln.errors import LmkilnError, suggest
from lmkiln.files import digest, write_bytes, write_text
from lmkiln.recipe.params import Params
from lmkiln.recipe.params_file import load_params, preset_values, set_params
from lmkiln.recipe.recipes import workspace_plugins, write_recipes
from lmkiln.recipe.stamp import STAMP as STAMP
from lmkiln.recipe.stamp import read_stamp, write_stamp
from lmkiln.storage.runs import remove_finished
from lmkiln.workspace import dvc, paths
from lmkiln.workspace.graph import (
    read_graph,
    require_stage,
)
from lmkiln.workspace.lockfile import remove_if_empty, upgrade_lock
from lmkiln.workspace.project import project_of
from lmkiln.workspace.template import (
    FOLLOWED,
    ITEMS,
    file_hash,
    template_files,
    template_folder,
    template_hashes,
)
from lmkiln.workspace.yaml_files import make_utf8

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
    make_utf8(root)
    refresh(root)
    remove_if_empty(root)
    upgrade_lock(root)
    return root


def ready_workspace(stage: str | None = None, start: Path | None = None) -> Path:
    """Find and validate the workspace, refusing all that can be refused before DVC runs."""
    root = find_workspace(start)
    load_params(root)
    if stage:
        require_stage(read_graph(root), stage)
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
    names = {item.split("/")[0] for item in ITEMS} | {".git", ".gitignore", STAMP}
    names |= {str(paths.LOCK), str(paths.PROJECT)}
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
    files = [".gitignore", STAMP, str(paths.PROJECT), *copy_template(root)]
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


def copy_template(root: Path) -> list[str]:
    contents = template_files(ITEMS)
    for name, content in contents.items():
        write_bytes(root / name, content)
    write_stamp(root, template_hashes(), {})
    return list(contents)


def refresh(root: Path) -> bool:
    """Update the template files that the user has not edited. Returns whether any were out of date.

    Within a stage it returns False, or the first release's stages/recipe.py would stop the run.
    """
    stamp = read_stamp(root)
    if (given := stamp["files"]) is None:
        return False
    changed = {
        n: new for n, new in template_files(FOLLOWED).items() if given.get(n) != file_hash(new)
    }
    for name, content in changed.items():
        path = root / name
        if not path.exists() or file_hash(path.read_bytes()) in (
            given.get(name),
            file_hash(content),
        ):
            write_bytes(path, content)
            print(f"Updated {name} for this version of lmkiln.", file=sys.stderr)
        else:
            write_bytes(root / f"{name}.new", content)
            print(
                f"warning: {name} has your edits, and is kept. This version of lmkiln has changed "
                f"it too: merge {name}.new into it.",
                file=sys.stderr,
            )
    if changed:
        write_stamp(root, template_hashes(), stamp["early_edits"])
    return bool(changed) and "DVC_STAGE" not in os.environ


def start_run(root: Path) -> None:
    """Update the workspace, write its recipes, and remove the checkpoints of cached runs."""
    if paths.home(root) == root.resolve():
        refresh(root)
    upgrade_lock(root)
    write_recipes(params := load_params(root), root)
    remove_finished(root)
    _check_plugins(params, root)


def _check_plugins(params: Params, root: Path) -> None:
    """Check a user's model and optimizer before anything is downloaded, once for each version."""
    plugins = workspace_plugins(params, root)
    versions = [[plugin.entry, plugin.digest, plugin.custom] for plugin in plugins.values()]
    passed = paths.home(root) / paths.CHECKED / digest([versions, params.model.model_dump()])[:16]
    if plugins.keys() & {params.model.arch, params.train.optimizer} and not passed.exists():
        from lmkiln.tuning.tune import check_plugins
        from lmkiln.tuning.workload import workload_of

        vocab_size = params.tokenizer.resolved().vocab_size  # a guess; tune checks the real one
        check_plugins(workload_of(params.model, params.train, vocab_size, None, plugins))
        write_text(passed, "")
