import json
import sys

import pytest

from lmkiln.console import EVENT_MARK, EVENTS_VARIABLE
from lmkiln.processes import run_child
from lmkiln.runner import display as module
from lmkiln.runner.display import Display

STAGE = """
from lmkiln.console import detail, warn
detail("routine\\nlines")
warn("look")
print("half a line", end="")
detail("more")
print("\\x1enot an event")
print("no end", end="")
"""


def test_details_reach_only_the_log_and_all_else_is_shown(tmp_path, capsys):
    display = Display(tmp_path)
    run_child([sys.executable, "-c", STAGE], {EVENTS_VARIABLE: "1"}, tmp_path, display.relay)
    assert capsys.readouterr().out == "warning: look\nhalf a line\n\x1enot an event\nno end\n"
    assert "routine\nlines\nwarning: look\nhalf a line\nmore\n" in display.log.read_text()


@pytest.mark.parametrize(("seconds", "lines"), [(5, 0), (100, 4), (3600, 11)])
def test_plain_progress_is_occasional(tmp_path, capsys, monkeypatch, seconds, lines):
    display = Display(tmp_path)
    for step in range(1001):
        monkeypatch.setattr(module.time, "monotonic", lambda step=step: step * seconds / 1000)
        display.relay(
            EVENT_MARK + json.dumps({"progress": "train", "share": step / 1000, "note": ""})
        )
    monkeypatch.undo()
    shown = capsys.readouterr().out.splitlines()
    assert len(shown) == lines
    assert seconds != 100 or shown[0].split() == ["train", "20%", "80", "s", "left"]


def test_a_grandchild_that_holds_the_pipe_is_not_waited_for(tmp_path):
    heard, release = [], tmp_path / "release"
    script = f"(until [ -e {release} ]; do sleep 0.1; done) & echo done"
    assert run_child(["sh", "-c", script], {}, tmp_path, heard.append) == 0 and heard == ["done"]
    release.touch()
