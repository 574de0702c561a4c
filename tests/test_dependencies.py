"""pyproject.toml against the imports, the pins, and the oldest versions that it allows."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from lmkiln.hardware.nvidia import CUDA_12_PINS, CUDA_13_PINS
from tests.installing import CHECKOUT, UV, call, needs_uv

PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
REQUIRED = list(map(Requirement, PROJECT["dependencies"]))
EXTRAS = {
    extra: list(map(Requirement, lines))
    for extra, lines in PROJECT["optional-dependencies"].items()
}

IMPORT_EVERYTHING = """
import importlib, pkgutil, flows, lmkiln, stages
from importlib.util import find_spec

for package in (lmkiln, stages, flows):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if find_spec("triton") or "triton" not in module.name:
            print(importlib.import_module(module.name).__name__)
"""
# A version that imports may still fail to read a scalar back from a checkpoint.
RESUME = """
import pathlib, torch
from lmkiln.checkpoint.folder import newest_sound
from lmkiln.checkpoint.storage import Snapshot, load, save

save(Snapshot(1, {"step": torch.tensor(7.0)}, {}), pathlib.Path(), keep=1)
load(newest_sound(pathlib.Path()), found := {"step": torch.zeros(())})
assert found["step"] == 7
"""


def names(requirements):
    return {canonicalize_name(requirement.name) for requirement in requirements}


def imported_packages(*folders):
    packages = set()
    for path in (path for folder in folders for path in (CHECKOUT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                packages |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                packages.add(node.module.partition(".")[0])
    return packages - sys.stdlib_module_names - {"lmkiln", "stages", "flows"}


def test_every_import_is_declared():
    optional = [each for extra in EXTRAS.keys() - {"dev", "mlx"} for each in EXTRAS[extra]]
    declared = names(REQUIRED + optional) | {"triton"}  # torch pins its own, where it has one
    providers = packages_distributions()
    undeclared = [
        package
        for package in imported_packages("src", "stages", "flows")
        if declared.isdisjoint(map(canonicalize_name, providers.get(package, [package])))
    ]
    assert undeclared == []


@pytest.mark.parametrize("pins", [CUDA_13_PINS, CUDA_12_PINS])
def test_the_pins_cover_what_is_declared_and_name_no_registry(pins):
    text = (CHECKOUT / pins).read_text()
    assert "://" not in text
    pinned = list(map(Requirement, text.splitlines()))
    for wanted in REQUIRED + [each for extra in EXTRAS.values() for each in extra]:
        own = [pin for pin in pinned if names([pin]) == names([wanted])]
        versions = [clause.version for pin in own for clause in pin.specifier]
        assert versions and all(version in wanted.specifier for version in versions), wanted


def lower_bound(requirement):
    (version,) = (c.version for c in requirement.specifier if c.operator in (">=", "=="))
    return f"{requirement.name}=={version}"


@pytest.mark.slow
@needs_uv
def test_the_lowest_versions_install_together_and_work(tmp_path):
    """The bounds are also given as pins, or uv could pass over one that is too low."""
    venv, bounds = tmp_path / "venv", tmp_path / "bounds.txt"
    bounds.write_text("\n".join(map(lower_bound, REQUIRED)))
    call(UV, "venv", "--quiet", "--python", sys.executable, venv)
    install = (UV, "pip", "install", "--quiet", "--python", venv, "--resolution=lowest-direct")
    call(*install, "-c", bounds, "-r", "pyproject.toml", cwd=CHECKOUT)
    imported = call(venv / "bin/python", "-c", IMPORT_EVERYTHING, cwd=CHECKOUT, PYTHONPATH="src")
    assert {"lmkiln.serving.app", "lmkiln.data.hub.reading", "flows.pipeline"} <= {
        *imported.split()
    }
    (run := tmp_path / "run").mkdir()
    call(venv / "bin/python", "-c", RESUME, cwd=run, PYTHONPATH=str(CHECKOUT / "src"))
