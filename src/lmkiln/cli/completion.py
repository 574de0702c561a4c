"""`lmkiln completion`."""

import shtab

from lmkiln.cli.parser import build_parser, subcommands
from lmkiln.hardware.gpus import GPUS
from lmkiln.recipe.params import KEYS
from lmkiln.recipe.params_file import preset_files
from lmkiln.workspace import paths
from lmkiln.workspace.template import template_folder
from lmkiln.workspace.yaml_files import read_yaml

PATHS = ("DIR", "FILE", "MODEL", "PATH")  # metavars


def completion(shell: str) -> None:
    """Print a script that completes commands, flags, paths, presets, stages and keys."""
    parser, template = build_parser(), template_folder()
    presets, keys = list(preset_files(template)), [f"{key}=" for key in KEYS]
    stages = list(read_yaml(template / paths.GRAPH)["stages"])
    words = {"STAGE": stages, "KEY=VALUE": keys, "KEY=A,B": keys, "GPU": list(GPUS)}
    for name, command in subcommands(parser).items():
        for action in command._actions:
            if action.metavar in PATHS:
                vars(action)["complete"] = shtab.FILE
            elif action.dest == "preset" or (name, action.dest) == ("preset", "name"):
                action.choices = presets
            else:
                action.choices = words.get(str(action.metavar), action.choices)
    print(shtab.complete(parser, shell))
