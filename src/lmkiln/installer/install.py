"""Install the checkout into a virtual environment with uv. The Makefile runs this.

It runs before anything is installed, and perhaps on a Python that lmkiln itself cannot use, so it
needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import subprocess
import sys
from pathlib import Path

from lmkiln.installer.wheels import (
    OLDEST_PYTHON,
    Choice,
    SetupError,
    choose,
    dotted,
    major_minor,
    this_host,
)

STAMP = "lmkiln-installed.json"  # in the environment: its pins, their hash, and its extras


def install(choice: Choice, venv: Path, uv: str, own_python: tuple[int, int]) -> None:
    """Bring the environment up to the choice. Extras that it already has are kept."""
    stamp, digest = venv / STAMP, _digest(choice.pins)
    had = json.loads(stamp.read_text()) if stamp.exists() else {}
    extras = sorted({*choice.extras, *had.get("extras", ())})
    wanted = {"pins": choice.pins, "digest": digest, "extras": extras}
    if had == wanted:
        return

    for note in choice.notes:
        print(note, flush=True)
    if not (venv / "bin/python").exists():
        _create(choice, venv, uv, own_python)
    _check_python(choice, venv)
    project = f".[{','.join(extras)}]" if extras else "."
    print(f"Installing {project} into {venv}, with {choice.pins}.", flush=True)
    command = [uv, "pip", "install", "--quiet", "--python", str(venv), "--compile-bytecode"]
    if had.get("pins", choice.pins) != choice.pins:
        command.append("--reinstall")  # CUDA 12's packages and CUDA 13's overwrite each other
    _run([*command, "-c", choice.pins, "-e", project], venv / "install.log")
    stamp.write_text(json.dumps(wanted))


def _digest(pins: str) -> str:
    if not Path(pins).is_file():
        raise SetupError(f"CONSTRAINTS is {pins}, and there is no such file.")
    return hashlib.sha256(Path(pins).read_bytes() + Path("pyproject.toml").read_bytes()).hexdigest()


def _create(choice: Choice, venv: Path, uv: str, own: tuple[int, int]) -> None:
    """Use this Python if it has wheels, or else one that uv finds or downloads."""
    python = sys.executable
    if not choice.allows(own):
        major, minor = choice.newest_python
        python = f">={dotted(OLDEST_PYTHON)},<{major}.{minor + 1}"
        print(f"{_needed(choice)}, not {dotted(own)}. uv will find or download one.", flush=True)
    command = [uv, "venv", "--quiet", "--no-project", "--python", python, str(venv)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SetupError(
            f"uv could not make {venv} ({_gist(done.stderr)}). {_needed(choice)}: name one, as in "
            f"`make PYTHON=python{dotted(choice.newest_python)}`."
        )


def _check_python(choice: Choice, venv: Path) -> None:
    said = subprocess.check_output([venv / "bin/python", "--version"], text=True)
    if not choice.allows(found := major_minor(said)):
        raise SetupError(
            f"{_needed(choice)}, and {venv} has {dotted(found)}. Delete {venv}, and run make again."
        )


def _needed(choice: Choice) -> str:
    return f"lmkiln needs Python {dotted(OLDEST_PYTHON)} to {dotted(choice.newest_python)} here"


def _run(command: list[str], log: Path) -> None:
    """Run uv. If it fails, its explanation goes to the log and its gist into the error."""
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        log.write_text(done.stdout + done.stderr)
        raise SetupError(f"Installing failed ({_gist(done.stderr)}). {log} has the details.")


def _gist(output: str) -> str:
    """Return the first line of uv's error."""
    lines = output.strip().splitlines() or ["no reason given"]
    first = next((line for line in lines if line.startswith("error: ")), lines[0])
    return first.replace("error: ", "", 1)


def main() -> int:
    parser = argparse.ArgumentParser(description="Install the checkout that is the current folder.")
    parser.add_argument("extras", nargs="*", help="those with no wheels here are left out")
    parser.add_argument("--uv", default="uv", help="the uv program")
    parser.add_argument("--venv", type=Path, default=Path(".venv"))
    parser.add_argument("--constraints", default="", help="by default, chosen for this machine")
    arguments = parser.parse_args()
    try:
        choice = choose(this_host(), arguments.extras, arguments.constraints)
        install(choice, arguments.venv, arguments.uv, sys.version_info[:2])
    except (SetupError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
