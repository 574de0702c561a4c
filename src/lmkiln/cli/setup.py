"""`lmkiln init`, `preset` and `set`."""

import shlex
from pathlib import Path

from lmkiln.console import say
from lmkiln.pipeline.inputs import require_known
from lmkiln.pipeline.params import Params
from lmkiln.pipeline.params_file import parse_assignments, preset_values, set_params
from lmkiln.pipeline.remote import has_remote
from lmkiln.pipeline.workspace import create_workspace, find_workspace, template_folder


def init(folder: Path, preset: str) -> None:
    create_workspace(folder, preset)
    say(f"Made a workspace with the {preset} preset.")
    say(f"Next: cd {shlex.quote(str(folder))} && lmkiln run")


def apply_preset(name: str) -> None:
    root = find_workspace()
    set_params(root, preset_values(name, root, template_folder()))
    say(f"params.yaml now holds the {name} recipe.")


def set_values(assignments: list[str]) -> None:
    root, values = find_workspace(), parse_assignments(assignments)

    def paths_exist(params: Params) -> None:
        """With shared storage they need not: results made from them elsewhere will do."""
        if values.keys() & {"data.source", "tokenizer.source"} and not has_remote(root):
            require_known(params, root)

    set_params(root, values, paths_exist)
    say(f"params.yaml now has {', '.join(assignments)}.")
