import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest

# Before torch is imported. Tests run side by side, and spinning threads would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
for name in ("PYTHONDONTWRITEBYTECODE", "PREFECT_API_URL", "PREFECT_HOME"):
    os.environ.pop(name, None)
os.environ.update(
    CUBLAS_WORKSPACE_CONFIG=":4096:8",  # which deterministic algorithms need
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
# Every test's folder has an accent in its path, as /home/josé does.
_accented = Path(tempfile.gettempdir(), f"lmkiln-é{os.getuid()}")
_accented.mkdir(exist_ok=True)
os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", str(_accented))
os.environ.update(LMKILN_CACHE=_scratch.name, DVC_SITE_CACHE_DIR=f"{_scratch.name}/dvc")

VISIBLE_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")


def pytest_collection():
    """This process keeps its GPU, for the tests that take `device`. Its children see none.

    Whole pipelines are compared bit for bit, killed and run side by side, which suits a CPU.
    xdist's controller does not collect, so it hides nothing from its workers.
    """
    import torch

    if torch.cuda.is_available():
        torch.cuda.init()
        torch.cuda.device_count()  # torch reads the variable until it has counted once after that
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(items):
    """Tests of whole runs go first, so that neither worker is left alone with one at the end."""
    folders = ("null_card", "scheduling", "migrations", "pipeline", "storage", "selfcheck")
    whole_runs = tuple(
        f"tests/{name}" for name in (*folders, "test_install", "test_commands", "test_manual")
    )
    items.sort(key=lambda item: not item.nodeid.startswith(whole_runs))


def pytest_sessionfinish(session):
    """Fail on a skip whose reason LMKILN_EXPECTED_SKIPS does not match, if that is set."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if reporter and (expected := os.environ.get("LMKILN_EXPECTED_SKIPS")):
        for report in reporter.stats.get("skipped", []):
            if not re.search(expected, reason := report.longrepr[2]):
                reporter.write_line(f"\nNot expected here: {report.nodeid}: {reason}", red=True)
                session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


@pytest.fixture
def page():
    """A page in a real browser."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.set_default_timeout(60_000)
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1[:/])"), lambda route: route.abort())
        yield page


@pytest.fixture
def hosts(tmp_path_factory):
    from tests.distributed.hosts import two_hosts

    with two_hosts(tmp_path_factory.mktemp("hosts")) as both:
        yield both


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    """On tensors this small, threads only wait for each other, and long on a busy machine."""
    import torch

    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture
def device(monkeypatch):
    """The GPU, where there is one. The test's children, such as the compiler's, see it too."""
    import torch

    if torch.cuda.is_initialized():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", VISIBLE_GPUS or "0")
        torch.use_deterministic_algorithms(True)
        yield torch.device("cuda", 0)
        torch.use_deterministic_algorithms(False)
    else:
        yield torch.device("mps" if torch.backends.mps.is_available() else "cpu")


@pytest.fixture(scope="session")
def here():
    from lmkiln.hardware.probe import probe

    return probe()


@pytest.fixture(scope="session")
def real_data():
    if not (folder := os.environ.get("LMKILN_TEST_DATA")):
        pytest.skip("LMKILN_TEST_DATA does not name a folder of real data")
    return Path(folder)


@pytest.fixture(scope="session")
def tokenizer():
    """A small one, trained on the demo's text."""
    from itertools import islice

    from lmkiln.data.corpus.demo import demo_documents
    from lmkiln.data.tokenizer.sources import train_tokenizer

    return train_tokenizer(islice(demo_documents(), 8), 600)


@pytest.fixture(scope="session")
def pieces():
    """A small SentencePiece tokenizer, as lmkiln trains one."""
    from itertools import islice

    from lmkiln.data.corpus.demo import demo_documents
    from lmkiln.data.tokenizer.sources import train_sentencepiece

    return train_sentencepiece(islice(demo_documents(), 2), 600)


@pytest.fixture(scope="session")
def gpt2():
    from lmkiln.interop.loading import open_model

    return open_model("hf:openai-community/gpt2")
