"""Finding a workspace, and making one from the template."""

from pathlib import Path

from lmkiln.errors import LmkilnError
from lmkiln.files import write_text
from lmkiln.pipeline import dvc, paths
from lmkiln.pipeline.params_file import load_params, make_utf8, preset_values, set_params
from lmkiln.pipeline.template import ITEMS, STAMP, copy_template, refresh, template_folder

GITIGNORE = f"/{paths.ARTIFACTS}/\n/{paths.STATE}/\n/dvc_plots/\n/models/\n/.venv/\n__pycache__/\n"


def find_workspace() -> Path:
    here = Path.cwd()
    for folder in (here, *here.parents):
        if (folder / paths.GRAPH).is_file() and (folder / "stages/recipe.py").is_file():
            make_utf8(folder)
            refresh(folder)
            return folder
    raise LmkilnError(f"{here} is not in a workspace. Make one with `lmkiln init DIR`.")


def ready_workspace(stage: str | None = None) -> Path:
    """The workspace, once all that can be refused without starting DVC has been."""
    root = find_workspace()
    load_params(root)
    if stage:
        dvc.require_stage(dvc.read_graph(root), stage)
    dvc.allow_missing_git(root)
    return root


def create_workspace(root: Path, preset: str) -> None:
    """Copy the template and commit it, since `dvc exp run` needs a commit to start from."""
    from dulwich import porcelain  # git in Python, so that none need be installed

    template = template_folder()
    values = preset_values(preset, root, template)
    if root.exists() and not root.is_dir():
        raise LmkilnError(f"{root} is a file. Name a new folder.")
    names = {item.split("/")[0] for item in ITEMS} | {".git", ".gitignore"}
    if taken := sorted(name for name in names if (root / name).exists()):
        raise LmkilnError(f"{root} already has {', '.join(taken)}. Name a new folder.")

    write_text(root / ".gitignore", GITIGNORE)
    files = [".gitignore", STAMP, *copy_template(root)]
    set_params(root, values)
    with porcelain.init(root) as repository:
        porcelain.add(repository, [str(root.resolve() / file) for file in files])
        porcelain.commit(repository, f"Start a workspace from the {preset} preset".encode())
