"""The report and the comparison of real runs, in a real browser; and the report's commands."""

import base64
import json
import os
import re
import shutil
import subprocess

import pytest

from lmkiln.workspace.dvc import environment
from tests.helpers import Workspace, write_texts

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A run on the user's own text, and a sweep whose one new point learns nothing."""
    workspace = Workspace.create(tmp_path_factory.mktemp("pages") / "w")
    write_texts(workspace.root / "mytext")
    workspace.set("data.source=mytext", "train.tokens=51200")
    workspace.lmkiln("run", "--note", MARKUP)
    rates = "train.lr=1e-9", "train.adam_lr=1e-9", f'sample.prompts=["{MARKUP}"]'
    workspace.lmkiln("sweep", *rates)
    assert (workspace.root / "compare.html").exists()
    return workspace


def fits_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 800})
    drawn = "[...document.images].every(image => image.naturalWidth > 0)"
    whole = "[...document.querySelectorAll('table')].every(x => x.scrollWidth <= x.clientWidth)"
    whole = whole if page.locator("details").count() else "true"  # a comparison's may scroll
    return page.evaluate(f"document.documentElement.scrollWidth <= 390 && {drawn} && {whole}")


def test_the_report_leads_with_the_name_the_date_and_the_verdict(workspace, page):
    runs = json.loads(workspace.lmkiln("runs", "--json"))
    for run, folder in zip(runs, ("", ".lmkiln/scratch"), strict=True):
        page.goto((workspace.root / folder / "artifacts/report.html").as_uri())
        name, date, verdict = page.locator("h1, p").all_inner_texts()[:3]
        assert name == run["name"] and " UTC." in date
        assert verdict == f"Verdict: {run['metrics']['verdict'].replace('`', '')}"
        assert fits_a_phone(page) and not page.locator(".trials").is_visible()
        page.get_by_text(re.compile(r"^\d+ trials?$")).click()
        assert page.locator(".trials .chosen").is_visible() and fits_a_phone(page)
        assert "`" not in page.inner_text("body") and page.get_by_alt_text("norms").count() == 3
        assert page.locator(".verdict.sound").count() == (not folder)
    plot = page.get_by_alt_text("Loss").get_attribute("src").partition(",")[2]
    labels = re.findall("<!-- (.*?) -->", base64.b64decode(plot).decode())
    assert {"training", "validation", "untrained"} <= set(labels)
    ticks = [float(label) for label in labels if "." in label]
    assert max(ticks) - min(ticks) >= 0.6  # so that a loss which never moved looks flat


def test_a_comparison_shows_what_differs_and_samples_side_by_side(workspace, page):
    names = [run["name"] for run in json.loads(workspace.lmkiln("runs", "--json"))]
    assert "run-0" in workspace.lmkiln("compare", "run-0", code=2)
    workspace.lmkiln("compare", *names, "--out", "both.html")
    page.goto((workspace.root / "both.html").as_uri())
    assert page.locator("th").all_inner_texts()[1:4] == [
        "train.lr",
        "train.adam_lr",
        "sample.prompts",
    ]
    assert names[0] in page.locator("p").first.inner_text()
    left, right = (box.bounding_box() for box in page.locator(".sample").all()[:2])
    assert left["y"] == right["y"] and left["x"] < right["x"]
    assert page.locator("img").count() == 2 and page.inner_text("body").count(MARKUP) == 3
    assert fits_a_phone(page)


def test_the_reports_commands_ask_for_files_by_hash_and_give_the_same_weights(
    workspace, page, tmp_path
):
    page.goto((workspace.root / "artifacts/report.html").as_uri())
    command = ["bash", "-c", page.inner_text("pre") + " train"]
    options = {"cwd": tmp_path, "env": os.environ | environment(), "capture_output": True}
    refused = subprocess.run(command, text=True, **options)
    assert refused.returncode == 2 and not list(tmp_path.iterdir())
    assert "  again/inputs/data" in refused.stderr and "mytext" not in page.content()
    shutil.copytree(workspace.root / "mytext", tmp_path / "again/inputs/data")
    (extra := tmp_path / "again/inputs/data/more.txt").write_text("One more.")
    assert b"again/inputs/data (what is there differs)" in subprocess.run(command, **options).stderr
    extra.unlink()
    subprocess.run(command, check=True, **options)
    assert Workspace(tmp_path / "again").weights() == workspace.weights()


def test_a_fresh_clone_has_the_scores_and_the_curve(workspace, tmp_path):
    workspace.call("git", "add", "-A")
    workspace.call("git", "commit", "-m", "A run")
    workspace.call("git", "clone", ".", str(tmp_path / "clone"))
    clone = Workspace(tmp_path / "clone")
    assert str(round(workspace.read("eval/metrics.json")["val_bpb"], 4)) in clone.dvc(
        "metrics", "show"
    )
    clone.dvc("plots", "show")
    last = (workspace.root / "artifacts/train/loss.csv").read_text().split(",")[-1].strip()
    assert last in (clone.root / "dvc_plots/index.html").read_text()
    shown = workspace.dvc("exp", "show", "-A", "--only-changed", "--drop", "artifacts/.*", "--csv")
    assert "train.lr" in shown and shown.splitlines()[0].count(",") < 40
