"""`lmkiln publish`, to the stand-in hub."""

import pytest
from huggingface_hub import constants

from lmkiln.cli.main import main
from lmkiln.interop.loading import open_model
from tests.data.hub import WRITE_TOKEN, Hub, point_at
from tests.helpers import random_model, stored


@pytest.fixture
def hub(tokenizer, tmp_path, monkeypatch):
    stored(random_model("llama", 600), tokenizer, tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    with Hub() as hub:
        point_at(hub.url, monkeypatch)
        yield hub


def test_the_export_arrives_whole_and_is_private_unless_asked(hub, tmp_path, capsys):
    assert main(["publish", "model", "org/mine", "--format", "hf", "--format", "gguf"]) == 0
    assert "warning" in capsys.readouterr().out
    assert {"model.gguf", "Modelfile", "README.md"} < hub.models["org/mine"].keys()
    for name, content in hub.models["org/mine"].items():
        (tmp_path / name).write_bytes(content)
    assert open_model(".")[0].head[:600].equal(open_model("model")[0].head[:600])
    assert main(["publish", "model", "org/open", "--public"]) == 0
    assert hub.private == {"org/mine": True, "org/open": False}


def test_nothing_goes_to_a_public_repository_unasked(hub, capsys):
    hub.models["org/open"], hub.private["org/open"] = {}, False
    assert main(["publish", "model", "org/open"]) == 2
    assert "--public" in capsys.readouterr().err and not hub.models["org/open"]


def test_a_wrong_name_or_token_is_explained(hub, capsys, monkeypatch):
    assert main(["publish", "model", "mine"]) == 2 and "ORG/NAME" in capsys.readouterr().err
    monkeypatch.setenv("HF_TOKEN", "hf_reader")
    assert main(["publish", "model", "org/mine"]) == 2
    assert "HF_TOKEN" in capsys.readouterr().err
