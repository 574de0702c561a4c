import os
import tempfile

import pytest

# Before torch is imported. Tests run side by side, and spinning threads would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.update(
    CUDA_VISIBLE_DEVICES="",
    DVC_NO_ANALYTICS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy-secret",
    GIT_AUTHOR_NAME="test",
    GIT_AUTHOR_EMAIL="test@example.com",
    GIT_COMMITTER_NAME="test",
    GIT_COMMITTER_EMAIL="test@example.com",
)
_scratch = tempfile.TemporaryDirectory(prefix="lmkiln-tests-")
os.environ.update(LMKILN_CACHE=_scratch.name, DVC_SITE_CACHE_DIR=f"{_scratch.name}/dvc")


@pytest.fixture(autouse=True)
def _seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture(scope="session")
def here():
    from lmkiln.hardware.probe import probe

    return probe()
