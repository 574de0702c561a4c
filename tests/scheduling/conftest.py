import pytest

from tests.helpers import Workspace, free_port
from tests.scheduling.served import serving


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flows")
    return Workspace.create(folder / "w", HOME=str(folder))  # a home with no Prefect profile


@pytest.fixture(scope="module")
def served(workspace):
    """`lmkiln schedule` with a server of its own. Each file that uses it starts one."""
    with serving(workspace, free_port()) as made:
        yield made
