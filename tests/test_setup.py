"""The Makefile's set-up, with a stand-in for uv that records what it is asked to do."""

import ast
import inspect
import os
import shutil
import subprocess
import sys

import pytest

from lmkiln.hardware import nvidia
from lmkiln.hardware.nvidia import CUDA_12_PINS, CUDA_13_PINS
from lmkiln.installer import install, wheels
from tests.installing import CHECKOUT

STAND_IN = """#!/bin/sh
echo "$@" >> {folder}/asked
if [ -e {folder}/refuse-$1 ]; then printf 'error: No luck\\n  cause: a trace\\n' >&2; exit 1; fi
if [ $1 = venv ]; then
  mkdir -p {folder}/venv/bin && cd {folder}/venv/bin
  printf '#!/bin/sh\\necho Python 3.13.1\\n' > python && cp python lmkiln && chmod +x *
fi
"""


@pytest.fixture
def uv(tmp_path):
    (tmp_path / "uv").write_text(STAND_IN.format(folder=tmp_path))
    (tmp_path / "uv").chmod(0o755)
    (tmp_path / "asked").touch()
    return tmp_path / "uv"


@pytest.fixture
def make(uv, tmp_path):
    """Returns make's result, and what uv was asked to install."""
    if not shutil.which("make"):
        pytest.skip("needs make")

    def make(*arguments):
        (tmp_path / "asked").write_text("")
        variables = (f"UV={uv}", f"VENV={tmp_path}/venv", f"PYTHON={sys.executable}")
        command = ["make", "--silent", *variables, *arguments]
        alone = {"PATH": os.environ["PATH"]}  # of a make that may be running these tests
        done = subprocess.run(command, cwd=CHECKOUT, env=alone, capture_output=True, text=True)
        asked = (tmp_path / "asked").read_text().splitlines()
        return done, "".join(line for line in asked if line.startswith("pip install"))

    return make


def test_each_target_installs_what_it_needs_and_only_once(make):
    assert make("run")[1].endswith("-e .[s3]")
    assert ".[dev,mlx,s3," in make("setup")[1]
    for target in ("run", "gpu-check", "setup"):
        done, installed = make(target)
        assert (done.returncode, installed) == (0, "")


def test_other_pins_replace_every_package(make):
    assert "--reinstall" not in make("run", f"CONSTRAINTS={CUDA_13_PINS}")[1]
    assert f"--reinstall -c {CUDA_12_PINS}" in make("run", f"CONSTRAINTS={CUDA_12_PINS}")[1]
    assert "no such file" in make("run", "CONSTRAINTS=nowhere.txt")[0].stderr


def test_a_failed_install_is_one_line_and_is_tried_again(make, tmp_path):
    (tmp_path / "refuse-pip").touch()
    done, _ = make("run")
    assert done.returncode and done.stderr.startswith("error: Installing failed (No luck).")
    assert "trace" not in done.stderr and "trace" in (tmp_path / "venv/install.log").read_text()
    (tmp_path / "refuse-pip").unlink()
    assert make("run")[1].endswith("-e .[s3]")


@pytest.mark.parametrize("python", [(3, 9), (3, 15)])
def test_a_python_without_wheels_gives_way_to_one_from_uv(python, uv, tmp_path, monkeypatch):
    monkeypatch.chdir(CHECKOUT)
    choice = wheels.choose(wheels.Host("Linux", "x86_64", (2, 34)), [])
    (tmp_path / "refuse-venv").touch()
    with pytest.raises(wheels.SetupError, match=r"Python 3.11 to 3.14 here: name one"):
        install.install(choice, tmp_path / "venv", str(uv), python)
    (tmp_path / "refuse-venv").unlink()
    install.install(choice, tmp_path / "venv", str(uv), python)
    assert "--python >=3.11,<3.15 " in (tmp_path / "asked").read_text()


def test_an_environment_with_the_wrong_python_is_left_for_the_user_to_delete(make, tmp_path):
    (tmp_path / "venv/bin").mkdir(parents=True)
    (tmp_path / "venv/bin/python").write_text("#!/bin/sh\necho Python 3.15.0\n")
    (tmp_path / "venv/bin/python").chmod(0o755)
    done, installed = make("run")
    assert f"has 3.15. Delete {tmp_path}/venv" in done.stderr and not installed


@pytest.mark.parametrize("module", [install, wheels, nvidia])
def test_the_set_up_is_written_for_the_python_of_ubuntu_20_04(module):
    source = inspect.getsource(module)
    imports = ast.parse(source, feature_version=(3, 8)).body[1]
    assert ast.unparse(imports) == "from __future__ import annotations"
