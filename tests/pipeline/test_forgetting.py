"""From a folder of documents and questions to a verdict, through the whole pipeline."""

import json
import math
import random
import shutil

import pytest
import torch

from lmkiln.data.shards.format import open_stream
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.evaluation.validation import score
from lmkiln.model.store import load_model, model_from_state
from lmkiln.runner.editing import change_params
from tests.data.documents import SCAN, docx, paragraph, pdf, web_page
from tests.helpers import Workspace, write_lines
from tests.report.test_pages import fits_a_phone

pytestmark = pytest.mark.slow
GENERAL = "general text: perplexity"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A model of speeches, tuned on a company's stock lists and on facts that it cannot know."""
    keys = "model.context=128", "train.batch_tokens=512", "train.tokens=100K", "export.formats=[]"
    workspace, draw = (
        Workspace.create(tmp_path_factory.mktemp("tuned") / "w", *keys),
        random.Random(0),
    )
    workspace.lmkiln("run", "train")
    shutil.copytree(workspace.root / "artifacts/model", workspace.root / "models/first")
    (folder := workspace.root / "docs").mkdir()
    for n in range(20):
        text = " ".join(f"BOX{draw.randrange(99)}={draw.randrange(9)}kg;" for _ in range(150))
        (folder / f"{n}.docx").write_bytes(docx(paragraph(text)))
        (folder / f"{n}.html").write_text(web_page(f"<p>{text[::-1]}</p>"))
    (folder / "scan.pdf").write_bytes(pdf(SCAN))
    facts = (
        {"question": f"Box {n}?", "answer": f"It has {draw.randrange(99)} kg."} for n in range(200)
    )
    write_lines(workspace.root / "facts.jsonl", facts)
    change_params(workspace.root, {"model.init": "models/first", "model.context": 64})
    workspace.set("data.source=docs", "train.tokens=40K", "train.lr=0.02", "train.adam_lr=0.01")
    workspace.set("chat.source=facts.jsonl", "chat.lr=0.01", "chat.epochs=6", "chat.keep=last")
    return workspace, workspace.lmkiln("run")


def test_the_summary_the_metrics_and_the_report_tell_the_same_bad_news(tuned, page):
    workspace, said = tuned
    table = workspace.read("eval/metrics.json")["before and after"]
    own, general = table["held-out text: perplexity"], table[GENERAL]
    assert own["train"] < own["start"] / 2 and general["train"] > 2 * general["start"]
    assert table["held-out answers: ends its turn"]["chat"] > 0.9
    assert (
        table["held-out answers: exact match"]["chat"]
        < 0.2
        < table["held-out answers: token F1"]["chat"]
    )
    assert "scan.pdf" in said and "has forgotten" in said and "Raise train.tokens" not in said
    assert "answers differ" in said and "Reference: It has" in said
    figures = [f"{value:,.2f}" for value in general.values()]
    assert next(x for x in said.splitlines() if x.startswith(GENERAL)).split()[3:] == figures
    summary = json.loads((workspace.root / "summary/metrics.json").read_text())
    assert summary["before and after"][GENERAL] == pytest.approx(general, abs=1e-3)
    assert "has forgotten" in workspace.lmkiln("runs")

    page.goto((workspace.root / "artifacts/report.html").as_uri())
    assert "has forgotten" in page.inner_text(".verdict:not(.sound)")
    assert page.locator("#before-and-after th").all_inner_texts() == [
        "start",
        "after train",
        "after chat",
    ]
    assert (
        page.locator("#before-and-after tr", has_text=GENERAL).inner_text().split()[3:] == figures
    )
    assert page.locator(".reply b").all_inner_texts() == ["Reference", "Before", "After"] * 3
    assert fits_a_phone(page) and "scan.pdf" not in page.content()


def test_the_start_is_scored_as_it_would_be_alone_at_the_same_context(tuned):
    workspace = tuned[0]
    before = workspace.read("eval/metrics.json")["before and after"]["held-out text: perplexity"]
    stored = workspace.root / "models/first"
    stream = open_stream(
        workspace.root / "artifacts/shards/val", hash := load_tokenizer(stored).hash
    )
    whole = load_model(stored, hash, torch.device("cpu"))
    short = model_from_state(whole.shape.model_copy(update={"context": 64}), whole.state_dict())
    assert math.log(before["start"]) == pytest.approx(score(short, stream)["val_loss"], abs=1e-5)
    assert math.log(before["start"]) != pytest.approx(score(whole, stream)["val_loss"], abs=1e-4)


def test_replay_keeps_what_was_forgotten_and_the_held_out_text(tuned):
    workspace = tuned[0]
    before = workspace.read("eval/metrics.json")
    workspace.lmkiln("set", "data.replay=0.25", "data.replay_source=demo")
    workspace.lmkiln("run", "evaluate")
    after = workspace.read("eval/metrics.json")
    assert after["val_tokens"] == before["val_tokens"]
    old, new = (scores["before and after"][GENERAL] for scores in (before, after))
    assert new["start"] == old["start"]
    for stage in ("train", "chat"):
        assert new[stage] < math.sqrt(old[stage] * old["start"]), "over half of the harm is undone"
    assert workspace.read("chat/metrics.json")["epochs"] == pytest.approx(6, abs=0.2)
    said = workspace.lmkiln("data", "--step", "5")
    assert said.count("source general text, document") >= 2 and "source own, document" in said
    assert "steps are 1 to 78" in workspace.lmkiln("data", "--step", "79", code=2)
