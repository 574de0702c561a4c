"""What is made from the parser: the shells' completions, and docs/commands.md (`make docs`)."""

import argparse

import shtab

from lmkiln.cli.parser import build_parser, subcommands
from lmkiln.hardware.gpus import GPUS
from lmkiln.recipe.params import KEYS
from lmkiln.recipe.params_file import preset_files
from lmkiln.workspace import paths
from lmkiln.workspace.template import template_folder
from lmkiln.workspace.yaml_files import read_yaml

INTRODUCTION = """# Commands

Each command exits with 2 when it refuses its input, and with 130 when it was stopped.
`lmkiln --version` prints the version. `make docs` writes this page from the parser.
"""
PATHS = ("DIR", "FILE", "MODEL", "PATH")  # metavars


def reference() -> str:
    commands = subcommands(build_parser())
    index = "".join(
        f"| [{name}](#{name}) | {_cell(x.description)} |\n" for name, x in commands.items()
    )
    sections = "".join(_section(name, command) for name, command in commands.items())
    return f"{INTRODUCTION}\n| Command | Does |\n|---|---|\n{index}{sections}"


def _section(name: str, command: argparse.ArgumentParser) -> str:
    actions = [action for action in command._actions if action.dest != "help"]
    required = [_spelling(x) for x in actions if x.required or not x.option_strings]
    usage = " ".join(["lmkiln", name, *required, *["[OPTIONS]"] * (len(required) < len(actions))])
    rows = "".join(f"| `{_cell(_spelling(x))}` | {_cell(x.help)} |\n" for x in actions if x.help)
    return f"\n## {name}\n\n`{usage}`\n" + f"\n| Argument | Meaning |\n|---|---|\n{rows}" * bool(
        rows
    )


def _spelling(action: argparse.Action) -> str:
    value = "|".join(action.choices) if action.choices else action.metavar or ""
    if action.option_strings:
        return f"{', '.join(action.option_strings)} {value}".strip()
    return {"?": "[{}]", "*": "[{}...]", "+": "{}..."}.get(str(action.nargs), "{}").format(value)


def _cell(text: str | None) -> str:
    return (text or "").replace("|", "\\|")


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


if __name__ == "__main__":
    print(reference(), end="")
