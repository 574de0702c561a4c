"""A cleaned mixture through real DVC and torchrun."""

import json
import re
import shutil
from itertools import islice

import pytest

from lmkiln.data.corpus.demo import demo_documents
from tests.helpers import Workspace, stages_run, stale_stages

CODE = """
def sums(config):
    for n in range(2000):
        yield f"<b>{n} + {n % 7} = {n + n % 7}</b>"

def keep(text):
    return "SPAM" not in text
"""
SOURCES = [
    {"name": "prose", "source": "prose.jsonl", "weight": 3, "final_weight": 1},
    {"name": "sums", "source": "mine.py:sums", "val_tokens": 300},
]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    keys = "data.sampling=spread", "data.dedup=near", "data.filter=mine.py:keep", "train.decay=0.5"
    workspace = Workspace.create(tmp_path_factory.mktemp("mixed") / "w", *keys)
    text = "".join(islice(demo_documents(), 5))
    pages = [text[start : start + 500] for start in range(0, 50_000, 500)]
    pages += [*pages[:30], *(f"SPAM {n}" for n in range(30))]
    (workspace.root / "prose.jsonl").write_text("\n".join(map(json.dumps, pages)))
    (workspace.root / "mine.py").write_text(CODE)
    workspace.lmkiln("set", f"data.mix={json.dumps(SOURCES)}")
    return workspace, workspace.lmkiln("run")


@pytest.mark.slow
def test_a_mixture_is_trained_scored_and_described_by_source(mixed):
    workspace, output = mixed
    scores, described = workspace.read("eval/metrics.json"), workspace.read("description.json")
    prose, sums = scores["sources"]["prose"], scores["sources"]["sums"]
    assert sums["val_loss"] < scores["val_loss"] < prose["val_loss"] and sums["val_bpb"] > 0
    assert scores["val_loss"] == pytest.approx(workspace.read("train/metrics.json")["val_loss"])
    assert [prose["val_tokens"], sums["val_tokens"]] == pytest.approx([1000, 300], rel=0.2)

    epochs = 0.625 * 5120 / described["sources"]["prose"]["train"]["tokens"]
    assert f"{epochs:.2f} epochs of prose" in output
    assert f"{epochs:.2f} of prose, which is 62.5% of the run" in workspace.lmkiln("plan")
    shown, page = workspace.lmkiln("data"), (workspace.root / "artifacts/report.html").read_text()
    for fact in (r"30 \(\d+ bytes\) by the filter", "as duplicates", "bytes a token", "median"):
        assert re.search(fact, shown) and re.search(fact, page)
    assert stages_run(shown) == set() and "<b|>" in shown.replace("<|b", "<b")
    assert "<span>&lt;" in page and f"{sums['val_bpb']:.4f}" in page


@pytest.mark.slow
def test_a_weight_or_a_task_prepares_nothing_again(mixed, tmp_path):
    workspace = Workspace(shutil.copytree(mixed[0].root, tmp_path / "w"))
    workspace.set("data.mix.sums.weight=5", "eval.tasks=piqa")
    stale = stale_stages(workspace)
    assert not stale.keys() & {"download", "clean", "tokenizer", "tokenize", "describe"}
    assert "mix.sums" in stale["train"]


@pytest.mark.slow
@pytest.mark.long
def test_a_new_source_is_all_that_is_prepared_even_where_the_others_are_absent(mixed, tmp_path):
    first = Workspace(shutil.copytree(mixed[0].root, tmp_path / "w"))
    shutil.copy(first.root / "artifacts/tokenizer/tokenizer.tiktoken", first.root)
    first.set("tokenizer.source=tokenizer.tiktoken")
    first.lmkiln("remote", str(tmp_path / "storage"))
    first.lmkiln("run", "tokenize")
    first.call("git", "add", "--all", "--", ":!prose.jsonl")
    first.call("git", "commit", "-qm", "Mix")
    first.call("git", "clone", "-q", ".", str(tmp_path / "clone"))

    clone = Workspace(tmp_path / "clone")
    (clone.root / "held.txt").write_text("We the people of the United States")
    added = [{"name": "speeches", "source": "demo", "tokens": 5000}, *SOURCES]
    clone.set(f"data.mix={json.dumps(added)}", "data.val_source=held.txt")
    said = clone.lmkiln("run", "evaluate", "--verbose")
    assert [said.count(f"{x}: unchanged") for x in ("prose", "sums", "speeches")] == [4, 4, 0]
    assert re.findall(r"(\w+) train: ", said) == ["speeches"]
    scores = clone.read("eval/metrics.json")
    assert scores["val_bytes"] == 34 and list(scores["sources"]) == ["speeches", "prose", "sums"]
