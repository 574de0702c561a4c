"""A run in progress, asked about from its own workspace and from another machine."""

import re

import pytest

from tests.helpers import Workspace, live_steps, wait_until

pytestmark = pytest.mark.slow
STANDING = r"step [\d,]+ of 1,000,000, loss \d\.\d+, .*left"


def test_status_and_generate_work_during_training(tmp_path):
    here, there = (Workspace.create(tmp_path / name, "train.tokens=256M") for name in "ab")
    for workspace in (here, there):
        workspace.lmkiln("remote", str(tmp_path / "storage"))
    with here.start("lmkiln", "run") as process:
        try:
            wait_until(lambda: list(tmp_path.glob("storage/progress/*/*.json")), "a bulletin")
            status, reached = here.lmkiln("status"), live_steps(here.root)
            assert re.search(r"train +running", status) and "Unfinished" not in status
            assert re.search(f"Training here: {STANDING}", status)
            assert re.search(rf"Training on \S+: {STANDING}, as of", there.lmkiln("status"))
            assert "give latest" in here.lmkiln("generate", "artifacts/model", "We", code=2)
            used = re.match(r"Using step ([\d,]+) of", here.lmkiln("generate", "latest", "We"))
            assert int(used[1].replace(",", "")) >= reached
        finally:
            process.terminate()
            said = process.communicate()[0]
    assert process.returncode == 130 and re.search(r"train +stopped after", said)
    assert f"saved up to step {live_steps(here.root):,}" in said
    status = there.lmkiln("status")
    assert "Training on" not in status and "in shared storage" in status
    there.lmkiln("clean", "--all", "--shared")
    assert not list(tmp_path.glob("storage/progress/*/*"))
