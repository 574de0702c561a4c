"""`lmkiln init`, `preset`, `set` and `eject`."""

import shlex
from pathlib import Path

from lmkiln.api.workspace import Workspace
from lmkiln.console import printable, say, table
from lmkiln.pipeline.eject import eject_model
from lmkiln.recipe import sized
from lmkiln.recipe.params_file import preset_files, preset_values, set_params
from lmkiln.recipe.sharing import require_needs
from lmkiln.runner.workspaces import find_workspace
from lmkiln.workspace.paths import enclosing_workspace
from lmkiln.workspace.template import template_folder


def init(folder: Path, preset: str, data: str | None, needs: list[str]) -> None:
    require_needs(folder, needs)
    Workspace(folder).init(preset, data)
    say(f"Made a workspace with the {preset} preset{f', to train on {data}' * bool(data)}.")
    say(f"Next: cd {shlex.quote(str(folder))} && lmkiln run")
    if data:
        say("Before that, `lmkiln size --time 10m` fits the model to the text and your time.")


def apply_preset(name: str | None) -> None:
    if name is None:
        own = filter(None, [enclosing_workspace(Path.cwd())])
        table(
            [(name, _about(file)) for name, file in preset_files(template_folder(), *own).items()]
        )
        return
    root = find_workspace()
    set_params(root, preset_values(name, root, template_folder()))
    sized.forget(root)
    say(f"params.yaml now holds the {name} recipe.")


def _about(preset: Path) -> str:
    """Return the comment that a preset begins with."""
    first = preset.read_text(encoding="utf-8-sig", errors="replace").partition("\n")[0]
    return printable(first.lstrip("# ")) if first.startswith("#") else ""


def set_values(assignments: list[str]) -> None:
    changed = Workspace(find_workspace()).set(*assignments)
    given = {assignment.partition("=")[0] for assignment in assignments}
    implied = [f"{key}={value}" for key, value in changed.items() if key not in given]
    said = [*assignments, *implied]
    say(f"params.yaml now has {', '.join(said) if len(said) <= 20 else f'{len(said)} values'}.")


def eject(part: str, out: str) -> None:
    root = find_workspace()
    changed = eject_model(root, out)
    say(f"Wrote {out}. params.yaml now has {', '.join(f'{k}={v}' for k, v in changed.items())}.")
    say("Edit it, and `lmkiln run` trains it. The manual's page on extending lists its hooks.")
