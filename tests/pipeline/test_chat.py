"""The chat stage in the graph."""

import json
import os
import signal

import pytest

from lmkiln.api.exporting import origin_of
from lmkiln.model.bases import with_bases
from lmkiln.runner.editing import change_params
from tests.data.hub import WRITE_TOKEN, Hub
from tests.helpers import (
    Workspace,
    conversations,
    live_steps,
    random_model,
    stages_run,
    stale_stages,
    stored,
    wait_until,
    write_lines,
)

AFTER_CHAT = {"chat", "evaluate", "sample", "export", "report", "summary"}


def chatting(root, *assignments):
    workspace = Workspace.create(root, "model.context=96", "train.batch_tokens=384", *assignments)
    write_lines(root / "talk.jsonl", ({"messages": turns} for turns in conversations(120)))
    workspace.set("chat.source=talk.jsonl")
    return workspace


@pytest.mark.slow
def test_from_raw_text_to_a_published_chat_model(tmp_path):
    workspace = chatting(
        tmp_path / "w", "tokenizer.chat_tokens=true", "eval.tasks=[talk=talk.jsonl]"
    )
    workspace.set("export.formats=[hf, gguf]", "export.quantize=q8_0", "model.layers=2")
    workspace.lmkiln("run")
    metrics, scores = workspace.read("chat/metrics.json"), workspace.read("eval/metrics.json")
    assert metrics["val_loss"] < metrics["val_loss_before"] - 1 and metrics["cut"] == 0
    assert scores["chat"]["talk"]["loss"] < scores["talk"]["loss"] - 0.7
    assert workspace.read("chat/model/config.json")["shape"]["vocab_size"] == 300
    assert [x.get("model") for x in workspace.read("samples.json")] == [None] * 2 + ["chat"] * 3
    assert "<|im_start|>" in workspace.read("export/hf/tokenizer_config.json")["chat_template"]
    assert "The chat model" in (workspace.root / "artifacts/report.html").read_text()
    assert not list((workspace.root / ".lmkiln/checkpoints").iterdir())

    with Hub() as hub:
        workspace.variables = {
            "HF_ENDPOINT": hub.url,
            "HF_TOKEN": WRITE_TOKEN,
            "HF_HUB_DISABLE_XET": "1",
        }
        workspace.lmkiln("publish", "artifacts/chat/model", "org/mine")
    card = hub.models["org/mine"]["README.md"].decode()
    assert f"| talk | loss | {scores['chat']['talk']['loss']:.4f} |" in card
    assert "conversations: inputs/chat.jsonl" in card and "chat.epochs=2" in card
    shared = [
        *(workspace.root / "artifacts/export").rglob("*.*"),
        workspace.root / "artifacts/report.html",
    ]
    for content in (*hub.models["org/mine"].values(), *(path.read_bytes() for path in shared)):
        assert (
            b"talk.jsonl" not in content.replace(b"task-talk", b"")
            and os.fsencode(tmp_path) not in content
        )
    assert "chat" not in origin_of(workspace.root / "artifacts/model")[0]

    workspace.set("chat.lora_rank=2")
    assert stale_stages(workspace).keys() == AFTER_CHAT | {"dpo", "grpo"}


@pytest.mark.slow
@pytest.mark.long
def test_a_published_model_is_tuned_directly_and_another_machine_takes_over(tmp_path, tokenizer):
    init = stored(random_model("llama", 600, context=96), tokenizer, tmp_path / "theirs")
    first, second = (
        chatting(tmp_path / name, "chat.lora_rank=4", "chat.epochs=150") for name in "ab"
    )
    for workspace in (first, second):
        change_params(workspace.root, {"model.init": str(init), "train.tokens": 0})
        workspace.lmkiln("remote", str(tmp_path / "storage"))
    with first.start("lmkiln", "run") as process:
        wait_until(lambda: live_steps(first.root) > 5 or process.poll() is not None, "steps")
        process.send_signal(signal.SIGTERM)
        process.communicate()
    assert process.returncode == 130
    second.set("hardware.processes=2")
    assert stages_run(second.lmkiln("run")) == AFTER_CHAT
    assert second.read("chat/metrics.json")["resumed_from_step"] > 0
    assert with_bases(second.root / "artifacts/chat/model")[0] == second.root / "artifacts/base"
    assert not list((tmp_path / "storage/resume").rglob("*.json"))
    (run,) = json.loads(second.lmkiln("runs", "--json"))
    assert run["metrics"]["chat_loss"] == second.read("chat/metrics.json")["val_loss"]
    second.lmkiln("runs", "--get", run["name"], "--out", "mine")
    assert "im_end" in (second.root / "mine/tokenizer_info.json").read_text()

    second.set("chat.source=none")
    assert "chat" not in stages_run(second.lmkiln("run"))
    assert not (second.root / "artifacts/chat/model").exists()


@pytest.mark.slow
@pytest.mark.long
def test_a_model_of_ones_own_is_tuned_too(tmp_path):
    workspace = chatting(tmp_path / "w", "tokenizer.chat_tokens=true")
    workspace.lmkiln("eject", "model")
    workspace.lmkiln("run", "chat")
    metrics = workspace.read("chat/metrics.json")
    assert metrics["val_loss"] < metrics["val_loss_before"] - 1
    workspace.set("chat.lr=1e9")
    assert "chat.lr" in workspace.lmkiln("run", "chat", code=2).splitlines()[-2]
