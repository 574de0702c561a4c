import subprocess

import pytest

from lmkiln.recipe.imports import LIBRARY

RELEASE = "308cee8"


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The first release's checkout."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=LIBRARY.parent, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs a clone with the history of {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    return folder
