"""Teachers, dpo, grpo and adapters in the graph."""

import json
import shutil
import signal

import pytest

import lmkiln
from lmkiln.api.exporting import origin_of
from lmkiln.runner.editing import change_params
from tests.helpers import (
    free_port,
    live_steps,
    random_model,
    stages_run,
    stale_stages,
    stored,
    wait_until,
    write_lines,
)
from tests.pipeline.test_chat import chatting
from tests.scheduling.profiles import prefect_home
from tests.scheduling.served import Served
from tests.training.post_jobs import REWARD, pairs, prompts
from tests.training.test_own_losses import SMOOTH

pytestmark = pytest.mark.slow
LAST = {"evaluate", "sample", "export", "report", "summary"}
GRPO = (
    "grpo.source=asks.jsonl grpo.reward=r.py:reward grpo.steps=4 grpo.prompts=2 grpo.max_tokens=6"
)


def add_stages(workspace):
    write_lines(workspace.root / "liked.jsonl", pairs(60))
    write_lines(workspace.root / "asks.jsonl", prompts(30))
    (workspace.root / "r.py").write_text(REWARD)
    workspace.set("dpo.source=liked.jsonl", *GRPO.split(), "grpo.keep=last")


def test_each_stage_starts_from_the_one_before_and_all_follow_the_last(tmp_path, tokenizer):
    init = stored(random_model("llama", 600, width=128, context=96), tokenizer, tmp_path / "theirs")
    first, second = (chatting(tmp_path / name) for name in "ab")
    for workspace in (first, second):
        add_stages(workspace)
        change_params(workspace.root, {"model.init": str(init), "train.tokens": 0})
        workspace.set("chat.lora_rank=2", "dpo.lora_rank=2", "grpo.lora_rank=1")
        workspace.set("export.formats=[peft]", "eval.tasks=[talk=talk.jsonl]")
        workspace.lmkiln("remote", str(tmp_path / "storage"))
    said = first.lmkiln("run")
    assert "DPO: " in said and "GRPO: " in said and "lmkiln chat artifacts/grpo/model" in said
    scores, artifacts = first.read("eval/metrics.json"), first.root / "artifacts"
    assert (
        scores["dpo"]["held-out replies"]["margin"] == first.read("dpo/metrics.json")["margin"] > 0
    )
    assert len({scores[stage]["talk"]["loss"] for stage in ("chat", "dpo", "grpo")}) == 3
    assert {x.get("model") for x in first.read("samples.json")} == {None, "grpo"}
    assert first.read("export/peft/adapter_config.json")["r"] == 5
    assert "The grpo model" in (page := (artifacts / "report.html").read_text())
    assert "liked.jsonl" not in page and "--needs=r.py=" in page
    assert {"chat", "dpo", "grpo"} & {*origin_of(artifacts / "dpo/model")[0]} == {"chat", "dpo"}
    own = [artifacts / x / "model/model.safetensors" for x in ("", "dpo", "grpo")]
    assert sum(x.stat().st_size for x in own) < (init / "model.safetensors").stat().st_size / 20

    assert stages_run(second.lmkiln("run", "grpo")) == set()  # which fetches the bases too
    (run,) = [x for x in json.loads(first.lmkiln("runs", "--json")) if "grpo" in x["metrics"]]
    assert run["metrics"]["grpo_reward"] == first.read("grpo/metrics.json")["reward"]
    first.lmkiln("runs", "--get", run["name"], "--out", str(tmp_path / "copy"))
    models = tmp_path / "copy", artifacts / "export/peft", second.root / "artifacts/grpo/model"
    assert len({lmkiln.load(x).chat("the of?", temperature=0, max_tokens=9) for x in models}) == 1

    (first.root / "r.py").write_text("def reward(reply, record):\n    return 1 / 0\n")
    assert stale_stages(first).keys() == {"grpo", *LAST}
    assert "r.py, line 2: ZeroDivisionError" in first.lmkiln("run", code=2)
    first.set("dpo.beta=0.2", "grpo.source=none")
    assert stale_stages(first).keys() == {"dpo", "prompts", "grpo", *LAST}


@pytest.mark.long
def test_teachers_and_a_loss_of_ones_own(tmp_path):
    workspace = chatting(tmp_path / "w", "tokenizer.chat_tokens=true")
    workspace.lmkiln("run", "chat")
    plain = workspace.weights()
    shutil.copytree(workspace.root / "artifacts/chat/model", workspace.root / "wise")
    workspace.set("chat.teacher=wise")
    assert "train" not in stale_stages(workspace)
    (workspace.root / "loss.py").write_text(SMOOTH)
    workspace.set("train.teacher=wise", "train.loss=loss.py:loss", "custom.z=0.001")
    assert {"base", "train", "conversations", "chat"} <= stages_run(workspace.lmkiln("run", "chat"))
    assert workspace.weights() != plain
    assert workspace.read("chat/metrics.json")["verdict"].startswith("improved")
    shutil.rmtree(workspace.root / "wise")
    assert not {"train", "chat"} & stale_stages(workspace).keys()
    workspace.set("tokenizer.vocab_size=310")
    assert "train.teacher has another tokenizer" in workspace.lmkiln("run", "train", code=2)


@pytest.mark.long
def test_a_model_of_ones_own_goes_through_both(tmp_path):
    add_stages(workspace := chatting(tmp_path / "w", "tokenizer.chat_tokens=true"))
    workspace.lmkiln("eject", "model")
    workspace.lmkiln("run")
    assert workspace.read("dpo/metrics.json")["margin"] > 0
    assert workspace.read("grpo/metrics.json")["tokens"] > 0


@pytest.mark.long
def test_a_run_whose_reward_reads_a_file_resumes(tmp_path):
    add_stages(workspace := chatting(tmp_path / "w", "tokenizer.chat_tokens=true"))
    (workspace.root / "letter.txt").write_text("e")
    source = "def reward(reply, record):\n    return reply.count(open('letter.txt').read())\n"
    (workspace.root / "r.py").write_text(source)
    workspace.set("grpo.steps=400")
    workspace.lmkiln("run", "dpo")
    with workspace.start("lmkiln", "run", "grpo") as process:
        wait_until(lambda: live_steps(workspace.root) > 5 or process.poll() is not None, "steps")
        process.send_signal(signal.SIGTERM)
        process.communicate()
    assert process.returncode == 130
    workspace.lmkiln("run", "grpo")
    assert workspace.read("grpo/metrics.json")["resumed_from_step"] > 0
    (workspace.root / "letter.txt").write_text("t")
    assert "letter.txt" in stale_stages(workspace)["grpo"]


@pytest.mark.long
def test_the_flow_shows_both_stages_and_is_named_after_the_last(tmp_path):
    add_stages(workspace := chatting(tmp_path / "w", "tokenizer.chat_tokens=true"))
    workspace.variables["PREFECT_HOME"] = prefect_home(tmp_path / "prefect")
    (served := Served(workspace, free_port())).launch()
    try:
        state = served.end_of(run := served.start())
        shown = {x["key"]: x["data"] for x in served.post("/artifacts/filter")}
        name = served.call("GET", f"/flow_runs/{run}").json()["name"]
    finally:
        served.stop()
    assert state["name"] == "Completed" and " reward " in name
    assert {"dpo-loss", "grpo-reward"} < shown.keys() and "grpo: held-out" in shown["metrics"]
    workspace.lmkiln("compare")
    assert "Held-out reward" in (workspace.root / "compare.html").read_text()
