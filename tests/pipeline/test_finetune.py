"""Going on from a trained model, through the whole pipeline."""

import json

import pytest
import torch

from lmkiln.errors import LmkilnError
from lmkiln.interop.loading import check_claims, open_model
from lmkiln.pipeline.recipes import recipe_texts
from lmkiln.recipe.params import claims_of
from lmkiln.recipe.params_file import load_params
from lmkiln.runner.editing import change_params
from tests.helpers import (
    Workspace,
    conversations,
    live_steps,
    random_model,
    read_log,
    stored,
    wait_until,
    write_lines,
)
from tests.interop.published import publish


@pytest.fixture
def workspace(tmp_path, tokenizer):
    made = Workspace.create(tmp_path / "w")
    stored(random_model("llama", 600, kv_heads=2), tokenizer, made.root / "models/first")
    change_params(made.root, {"model.init": "models/first"})
    return made


def test_naming_a_model_takes_its_shape_and_contradictions_are_refused(workspace):
    root = workspace.root
    params = load_params(root)
    assert (params.model.arch, params.model.kv_heads, params.model.width) == ("llama", 2, 64)
    for values, said in (
        ({"model.layers": 3}, "model.layers"),
        ({"model.context": 64}, "model.context"),
        ({"tokenizer.source": "train"}, "tokenizer.source"),
        ({"model.init": "nowhere"}, "nowhere"),
    ):
        with pytest.raises(LmkilnError, match=said):
            change_params(root, {"model.init": "models/first"} | values)
    assert load_params(root) == params
    (root / "params.yaml").write_text("model: {init: models/first, context: 32}")
    bare = load_params(root)
    assert check_claims(claims_of(bare), bare.tokenizer, root).arch == "llama"
    workspace.set("model.init=artifacts/model")
    with pytest.raises(LmkilnError, match=r"model\.init"):
        recipe_texts(load_params(root), root)


def test_the_starting_weights_are_part_of_the_recipe(workspace, tokenizer):
    params = load_params(workspace.root)
    before = recipe_texts(params, workspace.root)["base"]
    stored(random_model("llama", 600, kv_heads=2), tokenizer, workspace.root / "models/first")
    assert recipe_texts(params, workspace.root)["base"] != before


@pytest.mark.slow
def test_a_family_that_is_not_built_in_goes_through_every_stage(tmp_path, pieces):
    from transformers import AutoModelForCausalLM

    root = (workspace := Workspace.create(tmp_path / "w")).root
    publish(root / "gemma", pieces, "gemma3", chats=False)
    write_lines(root / "chats.jsonl", conversations(40))
    change_params(root, {"model.init": "gemma", "model.context": 64, "model.lora_rank": 2})
    for values, said in (
        ({"export.formats": ["gguf"]}, "gguf, which model.arch transformers"),
        ({"model.init": "scratch"}, "runs the model that model.init names"),
    ):
        with pytest.raises(LmkilnError, match=said):
            change_params(root, values)
    workspace.set("chat.source=chats.jsonl", "chat.held_out=2", "sample.prompts=[We]")
    workspace.lmkiln("run")
    scores, trained = (workspace.read(f"{x}/metrics.json") for x in ("eval", "train"))
    assert scores["val_loss"] == pytest.approx(trained["val_loss"], abs=1e-4)
    assert read_log(root)[-1]["loss"] < read_log(root)[0]["loss"]
    model, ids = open_model("artifacts/chat/model", root)[0], torch.arange(570, 602)[None]
    peer = AutoModelForCausalLM.from_pretrained(root / "artifacts/export/hf")
    assert type(peer).__name__ == "Gemma3ForCausalLM"
    torch.testing.assert_close(peer(ids).logits, model.logits(model(ids)), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.long
def test_adapters_train_on_two_processes_resume_and_are_merged(workspace):
    item = {"query": "We the", "choices": ["people", "x"], "gold": 0}
    (workspace.root / "quiz.jsonl").write_text(json.dumps(item))
    workspace.set("model.layers=3")
    said = workspace.lmkiln("run", code=2)
    assert "model.layers is 3" in said
    assert "Running stage 'download'" not in said
    workspace.set(
        "model.layers=2", "model.lora_rank=4", "hardware.processes=2", "train.tokens=76800"
    )
    workspace.set("eval.tasks=[quiz=quiz.jsonl]", "export.formats=[hf, gguf]")
    workspace.set("logging.tensorboard=true", "logging.wandb=true", 'sample.prompts=["<script>"]')
    workspace.variables |= {"WANDB_MODE": "offline", "HOME": str(workspace.root.parent)}
    with workspace.start("lmkiln", "run") as process:
        wait_until(lambda: process.poll() is not None or live_steps(workspace.root) > 20, "steps")
        process.terminate()
        said = process.communicate()[0]
    assert process.returncode == 130, said
    said += workspace.lmkiln("run")
    assert "warning" not in said.lower().replace("warning: verdict", "")  # the base is random

    log, scores = read_log(workspace.root), workspace.read("eval/metrics.json")
    assert workspace.read("train/metrics.json")["resumed_from_step"] > 20
    assert log[-1]["loss"] < log[0]["loss"] - 0.2 and scores["quiz"]["count"] == 1
    unmerged = workspace.read("train/metrics.json")["val_loss"]
    assert scores["val_loss"] == pytest.approx(unmerged, abs=1e-4)
    old, new = (
        open_model(name, workspace.root)[0].state_dict()
        for name in ("models/first", "artifacts/model")
    )
    assert old.keys() == new.keys()
    for name in old:
        rank = torch.linalg.matrix_rank(torch.atleast_2d(new[name] - old[name]), atol=1e-4)
        assert rank == (4 if "blocks" in name and "norm" not in name else 0), name
    assert (workspace.root / "artifacts/export/gguf/model.gguf").exists()
    report = (workspace.root / "artifacts/report.html").read_text()
    assert (
        "&lt;script&gt;" in report
        and "<script" not in report
        and "http" not in report.replace("http-equiv", "")
    )
    assert report.count("<h3>Steps") == 2 and "<td>quiz<td>acc_norm" in report

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (folder,) = (workspace.root / ".lmkiln/logs/tensorboard").iterdir()
    events = EventAccumulator(str(folder), {"tensors": 0}).Reload().Tensors("loss")
    assert {event.step for event in events} == set(range(1, 301))
    offline = b"".join(path.read_bytes() for path in workspace.root.glob(".lmkiln/logs/**/*.wandb"))
    assert repr(log[-1]["val_loss"]).encode() in offline
