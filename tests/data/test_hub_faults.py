"""Each kind of call to the hub, against a stand-in that stalls or has taken a repository down."""

import time
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants

from lmkiln import console
from lmkiln.data.config import DataConfig, SourceConfig
from lmkiln.data.download import download
from lmkiln.data.hub import client, models
from lmkiln.data.hub.transfer import fetch_records
from lmkiln.data.tokenizer.sources import _fetch
from lmkiln.errors import LmkilnError, Transient
from lmkiln.interop.export.upload import upload
from lmkiln.interop.loading import locate, open_model
from tests.data.hub import WRITE_TOKEN, Hub, point_at
from tests.interop import published

pytestmark = pytest.mark.timeout(60)

NAME = "org/name"
ROWS = b"".join(b'{"text": "This is document number %d."}\n' % n for n in range(200))
FILES = {"train.jsonl": ROWS, "config.json": b"{}", "model.safetensors": bytes(2**21)}
DISABLED = (403, {"X_Error_Message": "Access to this resource is disabled."})


def publish():
    Path("export").mkdir()
    Path("export/config.json").write_text("{}")
    return upload(Path("export"), "org/mine", public=False)


CALLS = {
    "text": lambda: download(
        DataConfig(source=f"hf:{NAME}", val_tokens=100), Path("text"), downloads=Path("downloads")
    ),
    "records": lambda: dict(
        fetch_records(SourceConfig(source=f"hf:{NAME}"), Path("downloads"), "Name a file.")
    ),
    "model": lambda: locate(f"hf:{NAME}", Path(), ("config.json", "*.safetensors")),
    "tokenizer": lambda: _fetch(NAME, "config.json"),
    "upload": publish,
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    with Hub() as server, chdir(tmp_path):
        point_at(server.url, monkeypatch)
        server.repositories[NAME] = FILES
        yield server


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT", 0.2)
    monkeypatch.setattr(client, "WRITE_FACTOR", 1)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)


@pytest.mark.parametrize(
    ("call", "where"),
    [
        *(("text", where) for where in ("/revision/", "/tree/", "cursor", "/cdn/")),
        *(("model", where) for where in ("/revision/", "/tree/", "/resolve/")),
        ("tokenizer", "/resolve/"),
        *(("upload", where) for where in ("/create", "/api/models/", "/commit/")),
    ],
)
def test_a_stall_is_announced_and_tried_again(call, where, hub, impatient, capsys):
    stalls = ["stall"]
    hub.refuse = lambda path: stalls.pop() if where in path and stalls else None
    CALLS[call]()  # which raises unless it tries again
    assert not stalls and "has not answered" in capsys.readouterr().out


def test_a_models_broken_download_is_resumed_aloud(hub, capsys):
    cuts = ["cut"]
    hub.fault = lambda path, *_: cuts.pop() if path.startswith("model") and cuts else None
    assert (CALLS["model"]() / "model.safetensors").read_bytes() == FILES["model.safetensors"]
    assert "Resuming" in capsys.readouterr().out


def test_a_lasting_stall_ends_in_an_error_or_in_the_cached_model(hub, impatient, capsys):
    hub.refuse = lambda path: "stall"
    with pytest.raises(Transient, match="ReadTimeout"):
        CALLS["model"]()
    hub.refuse = lambda path: None
    folder = CALLS["model"]()
    capsys.readouterr()
    hub.refuse = lambda path: "stall"
    assert CALLS["model"]() == folder and "has not answered" in capsys.readouterr().out


@pytest.mark.parametrize(("refusal", "cause"), [(DISABLED, "is disabled"), ((451, {}), "legal")])
@pytest.mark.parametrize(
    ("call", "where", "remedy"),
    [
        *(("text", where, "path as data.source") for where in ("/api/", "/tree/", "/resolve/")),
        ("records", "/api/", "Name a file"),
        *(("model", where, "folder on this machine") for where in ("/api/", "/resolve/")),
        ("tokenizer", "/resolve/", "tokenizer.source can also be a file"),
        ("upload", "/commit/", "another name"),
    ],
)
def test_a_repository_that_is_taken_down_is_named_so(
    call, where, remedy, refusal, cause, hub, capsys
):
    hub.refuse = lambda path: refusal if where in path else None
    with pytest.raises(LmkilnError, match=f"{cause}.*{remedy}") as error:
        CALLS[call]()
    assert not isinstance(error.value, Transient) and "HF_TOKEN" not in str(error.value)
    assert "Trying again" not in capsys.readouterr().out


def test_a_models_progress_goes_to_the_display_and_a_cached_one_has_none(hub, monkeypatch, capfd):
    monkeypatch.setattr(models, "QUIET_SECONDS", 0)
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 2**19)
    lines = []
    with console.showing_on(SimpleNamespace(line=lines.append)):
        assert (CALLS["model"]() / "model.safetensors").stat().st_size == 2**21
        assert lines[-1] == f"fetch {NAME} 100%  2.0 MB of 2.0 MB"
        lines.clear()
        CALLS["model"]()
    assert not lines and capfd.readouterr() == ("", "")


def test_only_the_shards_that_the_index_names_are_fetched(hub, pieces, tmp_path):
    peer, _ = published.publish(folder := tmp_path / "theirs", pieces, "olmo2")
    peer.save_pretrained(folder, max_shard_size="300KB")
    (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    hub.repositories[NAME] = {file.name: file.read_bytes() for file in folder.iterdir()}
    model, ids = open_model(f"hf:{NAME}")[0], torch.arange(20)[None]
    torch.testing.assert_close(model.logits(model(ids)), peer(ids).logits, rtol=0, atol=1e-4)
    fetched = {file.name for file in (tmp_path / "cache").rglob("*.safetensors")}
    assert len(fetched) > 1 and "model-00001-of-00001.safetensors" not in fetched
