"""The manual's commands, links and notebook."""

import os
import re
import shlex
import subprocess
import tempfile
import zipfile
from pathlib import Path

import pytest

from lmkiln.cli.parser import build_parser
from lmkiln.cli.reference import reference
from lmkiln.workspace.dvc import environment
from tests.helpers import conversations, stages_run, write_lines, write_texts
from tests.interop.export.runtimes import needs_ollama, ollama_server

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def test_the_command_reference_is_the_parsers():
    assert (ROOT / "docs/commands.md").read_text() == reference(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", x).replace(" ", "-").lower() for x in headings]
            assert anchor.lower() in slugs, (name, anchor)
    for line in "".join(blocks(page, "sh")).splitlines():
        if command := re.match(r"lmkiln (.*?)( && .*| +#.*)?$", line):
            build_parser().parse_args(shlex.split(command[1]))


@pytest.mark.slow
@needs_ollama
def test_the_tutorial_ends_in_a_chat_in_ollama(tmp_path):
    write_texts(tmp_path / "texts")
    write_lines(tmp_path / "talks.jsonl", ({"messages": turns} for turns in conversations(100)))
    script = "".join(blocks(ROOT / "docs/tutorial.md", "sh"))
    assert "--time 10m" in script
    # One trial, and a context that keeps a reply short. So little text keeps the run short.
    quicker = (
        "set hardware.tune_seconds=0 model.context=64 train.max_epochs=1; lmkiln size --time 10m"
    )
    env, server = ollama_server(tmp_path)
    with server as api:
        done = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", script.replace("size --time 10m", quicker)],
            env=env | environment(),
            cwd=tmp_path,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        assert [model["name"] for model in api.get("/api/tags").json()["models"]] == ["mine:latest"]
    first, second, _ = done.stdout.split("Next: lmkiln chat artifacts/chat/model")
    assert "train" in stages_run(first) and "Chat: runs on" in first  # after so few steps
    assert "chat" in stages_run(second) and "train" not in stages_run(second)
    assert "<th>chat.epochs" in (tmp_path / "mine/compare.html").read_text()


@pytest.mark.slow
def test_the_notebook_trains_and_goes_on_from_a_wiped_disk(tmp_path):
    import nbformat
    from nbclient import NotebookClient

    small = {"chat.source": "demo", "chat.limit": 100, "hardware.tune_seconds": 0}
    small |= {"tokenizer.vocab_size": 400, "data.val_tokens": "2K", "model.context": 64}
    small["train.max_epochs"] = 1  # of a short text, which keeps the run short

    def run_on(disk):
        book = nbformat.read(ROOT / "notebooks/train_and_chat.ipynb", 4)
        tagged = {tag: cell for cell in book.cells for tag in cell.metadata.get("tags", [])}
        tagged["parameters"].source += f"\nTEXT, SETTINGS = 'texts', {small}"
        variables = os.environ | environment() | {"TMPDIR": disk}
        variables |= {"IPYTHONDIR": str(tmp_path / "ipython")}
        client = NotebookClient(book, timeout=900, resources={"metadata": {"path": tmp_path}})
        client.execute(env=variables)
        shown, *printed = tagged["train"].outputs
        assert {output.get("name") for output in printed} == {"stdout"}, printed
        with zipfile.ZipFile(archive := tmp_path / "lmkiln-runs/mine/mine.zip") as packed:
            gguf = packed.read("model.gguf")
        archive.unlink()
        return shown.data, "".join(output.text for output in printed), gguf

    write_texts(tmp_path / "texts")
    with tempfile.TemporaryDirectory() as disk:
        shown, verdict, gguf = run_on(disk)
    assert {"train", "chat"} <= stages_run(shown["text/plain"]) and gguf.startswith(b"GGUF")
    assert '<img alt="Loss" src="data:image/svg' in shown["text/html"]
    with tempfile.TemporaryDirectory() as disk:
        shown, *results = run_on(disk)
    assert stages_run(shown["text/plain"]) <= {"summary"} and results == [verdict, gguf]
