"""`lmkiln.load`."""

import io
import json
import subprocess
import sys

import pytest
import torch

import lmkiln
from lmkiln.cli.main import main
from lmkiln.data.tokenizer.chatml import with_chatml
from lmkiln.errors import LmkilnError
from tests.helpers import assistant, random_model, stored, user, write_lines


@pytest.fixture
def folder(tmp_path, tokenizer):
    chatml = with_chatml(tokenizer)
    return stored(random_model("llama", chatml.vocab_size, context=128), chatml, tmp_path / "m")


def test_importing_lmkiln_imports_nothing_else():
    code = "import sys; before = {*sys.modules}; import lmkiln; print(*{*sys.modules} - before)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name.split(".")[0] for name in loaded} - sys.stdlib_module_names == {"lmkiln"}
    assert {"Workspace", "load"} <= set(dir(lmkiln))


def test_generating_follows_the_module_and_streams_the_same_text(folder):
    model = lmkiln.load(folder)
    ids = torch.tensor([model.tokenizer.encode("We must")], device=model.module.embedding.device)
    likeliest = int(model.module.logits(model.module(ids))[0, -1].argmax())
    assert model.generate("We must", max_tokens=1, temperature=0) == model.tokenizer.decode(
        [likeliest]
    )
    text = model.generate("We must", max_tokens=12, seed=3)
    assert "".join(model.generate("We must", max_tokens=12, seed=3, stream=True)) == text
    assert (
        model.generate("We must", max_tokens=12, seed=3, stop=text[4:8]) == text.split(text[4:8])[0]
    )


def test_a_conversation_gets_the_replies_that_the_command_gives(folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"One\nTwo\n")))
    main(["chat", str(folder), "--max-tokens", "5"])
    model = lmkiln.load(folder)
    first = model.chat("One", max_tokens=5)
    second = model.chat([user("One"), assistant(first), user("Two")], max_tokens=5)
    assert capsys.readouterr().out == f"{first}\n{second}\n" and first != second


def test_scores_and_exports_are_of_the_weights_as_they_now_are(folder, tmp_path, capsys):
    task = f"own={write_lines(tmp_path / 't.jsonl', [{'text': 'We must go on, and we will.'}])}"
    main(["evaluate", str(folder), "--task", task, "--json"])
    scores, model = json.loads(capsys.readouterr().out), lmkiln.load(folder)
    assert model.evaluate(task) == scores
    with torch.no_grad():
        model.module.head_weight.zero_()
    assert model.evaluate([task])["own"]["perplexity"] == pytest.approx(model.tokenizer.vocab_size)
    assert not lmkiln.load(model.export("hf", tmp_path / "hf")).module.head_weight.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate("A", top_p=2), "top_p is 2, and should be from 0 to 1"),
        (lambda model: model.generate("A", max_tokens="9"), "should be a whole number"),
        (lambda model: model.generate(["A", [1]]), "Prompt 2 should be text"),
        (lambda model: model.generate("A", temprature=0), "Did you mean temperature?"),
        (lambda model: model.chat([assistant("A")]), "should be the user's"),
        (lambda model: model.chat([["A"]]), "Message 1 should have a content"),
        (lambda model: model.evaluate("helaswag"), "hellaswag"),
        (lambda model: model.export("onnx", "out"), "Choose from hf, gguf"),
    ],
)
def test_bad_arguments_are_named(folder, call, message):
    with pytest.raises((LmkilnError, TypeError), match=message):
        call(lmkiln.load(folder))
