"""Print docs/commands.md from the parser: `make docs`."""

import argparse

from lmkiln.cli.parser import build_parser, subcommands

INTRODUCTION = """# Commands

Each command exits with 2 when it refuses its input, and with 130 when it was stopped.
`lmkiln --version` prints the version. `make docs` writes this page from the parser.
"""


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


if __name__ == "__main__":
    print(reference(), end="")
