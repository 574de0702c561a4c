"""Post-training on two hosts gives what one host gives."""

import json
import shutil
from contextlib import contextmanager

import pytest

from lmkiln.runner.editing import change_params
from tests.distributed.hosts import NAMES
from tests.helpers import Workspace, random_model, require_success, stages_run, stored, wait_until
from tests.pipeline.test_chat import chatting
from tests.pipeline.test_post_training import add_stages

pytestmark = [pytest.mark.slow, pytest.mark.long]


def nodes_like(workspace, hosts):
    meeting = {"NNODES": "2", "MASTER_ADDR": NAMES[0]}
    copies = (shutil.copytree(workspace.root, workspace.root.with_name(x)) for x in NAMES)
    return [Workspace(x, hosts[n], NODE_RANK=str(n), **meeting) for n, x in enumerate(copies)]


@contextmanager
def running(nodes, *arguments):
    """Run a command on each node. Yields the files that take their output."""
    logs, processes = [node.root.with_suffix(".log") for node in nodes], []
    for node, log in zip(nodes, logs, strict=True):
        with log.open("w") as file:
            processes.append(node.start("lmkiln", *arguments, stdout=file))
    try:
        yield logs
    finally:
        require_success(processes, 900)


def on_all(nodes, *arguments):
    with running(nodes, *arguments) as logs:
        pass
    return [log.read_text() for log in logs]


def log_of(workspace, stage):
    lines = (workspace.root / "artifacts" / stage / "log.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def require_same_steps(ours, theirs, stage):
    for key in ("loss", "val_loss", "reward", "grad_norm"):
        found, wanted = ([row.get(key) for row in log_of(x, stage)] for x in (ours, theirs))
        assert found == pytest.approx(wanted, abs=1e-3), (stage, key)


def plan_of(workspace, stage):
    return workspace.read(f"{stage}/plans.json")["plans"][-1]


def test_every_stage_that_trains_takes_both_nodes(hosts, tmp_path):
    add_stages(alone := chatting(tmp_path / "alone", "tokenizer.chat_tokens=true"))
    alone.set("model.layers=2", "dpo.lora_rank=2")
    first, second = nodes = nodes_like(alone, hosts)
    for node in nodes:
        node.lmkiln("remote", str(tmp_path / "storage"))
        node.set("hardware.pipeline_parallel=2", "hardware.processes=1")
    alone.lmkiln("run", "grpo")
    on_all(nodes, "run")
    for stage in ("train", "chat", "dpo", "grpo"):
        plan = plan_of(first, stage)
        assert (plan["nodes"], plan["pipeline_parallel"]) == (2, 1 if stage == "grpo" else 2)
        require_same_steps(first, alone, stage)
    assert not (second.root / "artifacts/grpo/model").exists()

    assert not stages_run(second.lmkiln("run")), "with nothing to train, it waits for nobody"
    before = first.read("dpo/plans.json")["finished"]
    on_all(nodes, "rerun", "dpo")
    assert first.read("dpo/plans.json")["finished"] != before
    assert plan_of(first, "dpo")["nodes"] == 2


def test_a_published_model_with_no_remote_too_few_rows_and_an_outage(hosts, tokenizer, tmp_path):
    init = stored(random_model("llama", 600, context=96), tokenizer, tmp_path / "theirs")
    workspace = chatting(tmp_path / "w", "chat.epochs=0.3")
    change_params(workspace.root, {"model.init": str(init), "train.tokens": 0})
    first, _ = nodes = nodes_like(workspace, hosts)
    assert "Only node 0 runs chat" in on_all(nodes, "run", "chat")[0]
    assert plan_of(first, "chat")["nodes"] == 1

    for node in nodes:
        node.lmkiln("remote", str(storage := tmp_path / "storage"))
        node.set("chat.batch_tokens=96")
    assert "so 1 of the 2 nodes take them" in on_all(nodes, "run", "chat")[1]
    assert plan_of(first, "chat")["nodes"] == 1

    for node in nodes:
        node.set("chat.batch_tokens=auto", "chat.lora_rank=2")
    away = storage.rename(tmp_path / "away")
    storage.touch()  # so that nothing can be written there
    with running(nodes, "run", "chat") as logs:
        try:
            wait_until(lambda: "Waiting for shared storage" in logs[0].read_text(), "node 0")
        finally:
            storage.unlink()
            away.rename(storage)
    assert plan_of(first, "chat")["nodes"] == 2
