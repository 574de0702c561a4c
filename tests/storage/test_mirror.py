"""Checkpoints and records in shared storage, without the cost of training."""

import json

import pytest

from lmkiln.checkpoint import folder
from lmkiln.cli.main import main
from lmkiln.storage import mirror, results
from lmkiln.storage.remote import Remote, without_secrets
from tests.helpers import Workspace

RUN = "aaaaaaaaaaaa-bbbbbbbb"


@pytest.fixture
def root(storage, tmp_path, monkeypatch):
    monkeypatch.chdir(Workspace.create(tmp_path / "w").root)
    assert main(["remote", *storage.arguments]) == 0
    return tmp_path / "w"


def save(run, step, content="weights"):
    with folder.staging(run) as new:
        (new / "tensors").write_text(content)
        return folder.seal(new, step)


def steps(remote):
    return [folder.step_of(name) for name in mirror.stored_checkpoints(remote)[RUN]]


def test_the_mirror_outlasts_faults_and_rivals(root, storage, tmp_path, capsys):
    remote, (a, b, c) = Remote(root), (tmp_path / machine / RUN for machine in "abc")
    ours, theirs = mirror.Uploader(root, a, keep=2), mirror.Uploader(root, b, keep=2)
    rival = save(b, 2, "other rounding")
    assert theirs.sync()
    for step in (1, 2, 3):
        save(a, step)
        assert ours.sync()
    assert steps(remote) == [3, 2, 2]

    newest = save(a, 4)
    with storage.outage():
        assert not ours.sync()
    assert ours.sync()
    asked = [f"resume/{RUN}/{newest.name}/tensors", f"resume/{RUN}", "files/md5/00/none"]
    assert remote.sizes(asked) == [len("weights"), None, None]  # it has listed resume/ before
    assert steps(remote) == [4, 3, 2] and rival.name in mirror.stored_checkpoints(remote)[RUN]
    assert capsys.readouterr().out.count("warning:") == 1

    (tmp_path / "junk").write_text("weighty")
    remote.put(tmp_path / "junk", f"resume/{RUN}/{newest.name}/tensors")
    remote.put(tmp_path / "junk", f"resume/{RUN}/0000000009-000000000000/tensors")  # cut short
    mirror.fetch(remote, c, adopt=False)
    assert [folder.step_of(path.name) for path in folder.checkpoints(c)] == [3]
    assert "step 4" in capsys.readouterr().out

    edited = c.with_name("aaaaaaaaaaaa-cccccccc")
    mirror.fetch(remote, edited, adopt=False)
    assert not folder.checkpoints(edited) and "--adopt" in capsys.readouterr().out
    mirror.fetch(remote, edited, adopt=True)
    assert folder.checkpoints(edited)

    assert main(["clean", RUN, "--shared"]) == 0
    assert remote.files("resume") == []


def test_a_manifest_may_not_point_out_of_its_folder(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"version": 1, "files": {"../x": ""}}))
    with pytest.raises(folder.Damaged, match="outside"):
        folder.listed_files(
            tmp_path, f"0000000001-{folder.sha256(tmp_path / 'manifest.json')[:12]}"
        )


def test_a_damaged_record_is_not_used(tmp_path, capsys):
    entries = [
        {"cmd": "train", "deps": [], "outs": [{"path": "m", "md5": x}]} for x in ("old", "new")
    ]
    for entry in entries:
        results.record(tmp_path, "train", entry)
    (path,) = tmp_path.rglob("0002-*.json")
    path.write_text(path.read_text().replace("new", "now"))
    assert results.results_of(tmp_path, "train", results.entry_key(entries[0])) == entries[:1]
    assert "damaged" in capsys.readouterr().out


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hunter/2@bucket/x",
        "https://host.example/x?sig=hunter2",
        "https://hunter2@host.example/x",
        "ssh://ec2-user:hunter2@127.0.0.1/x",
        "ssh://first.last:hunter@2/@127.0.0.1/x",
        "ssh://ec2-user@127.0.0.1/x?password=hunter2",
    ],
)
def test_credentials_reach_neither_git_nor_the_screen(url, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(Workspace.create(tmp_path / "w").root)
    assert main(["remote", url]) == 2
    said = capsys.readouterr().err
    assert "holds credentials" in said
    assert "hunter" not in said + (tmp_path / "w/.dvc/config").read_text() + without_secrets(url)
