"""What is left out of a folder: a workspace's own files, what git ignores, secrets and links."""

import shutil
import subprocess

import pytest

from lmkiln.data.config import DataConfig
from lmkiln.data.corpus.local import find_files
from lmkiln.data.corpus.tally import Tally
from lmkiln.data.corpus.walk import IGNORED, OUTSIDE, PRIVATE
from lmkiln.data.download import download
from lmkiln.errors import LmkilnError
from lmkiln.runner.workspaces import GITIGNORE, create_workspace
from lmkiln.storage.remote import MARKER
from lmkiln.workspace import paths
from tests.helpers import corpus_documents

KEY = "-----BEGIN " + "PRIVATE KEY-----\n" + "A" * 64


def write(folder, *names, **contents):
    for name, content in ({name: name for name in names} | contents).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


def ignore(folder, *lines):
    write(folder, **{".gitignore": "\n".join(lines)})


def listed(source, base, tally=None):
    return list(find_files(source, base, tally))


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        (".", ["a.txt", "texts/models/b.txt"]),
        ("**/*", ["a.txt", "texts/models/b.txt"]),
        ("**/*.txt", ["a.txt", "texts/models/b.txt"]),
        ("..", ["c.txt", "w/a.txt", "w/texts/models/b.txt"]),
        ("../*", ["c.txt", "w/a.txt", "w/texts/models/b.txt"]),
    ],
)
def test_a_workspace_gives_the_same_whatever_runs_leave_in_it(source, wanted, tmp_path):
    create_workspace(root := tmp_path / "w", "demo")
    assert find_files(source, root) is None, "as on a clone without the data"
    write(tmp_path, "c.txt", "w/a.txt", "w/texts/models/b.txt", f"storage/{MARKER}")
    (root / ".gitignore").unlink()  # which is not what keeps them out
    assert listed(source, root, before := Tally()) == wanted
    known = [x.parts[0] for x in vars(paths).values() if isinstance(x, type(root))]
    for name in (*known, *GITIGNORE.replace("/", "").split()):
        write(root, name if "." in name[1:] or (root / name).is_file() else f"{name}/made.txt")
    write(root, "out/model.safetensors", "out/merges.txt", "../storage/results/a.txt")
    assert listed(source, root, after := Tally()) == wanted and after == before
    write(root, "env/pyvenv.cfg", "env/lib/LICENSE.txt")
    assert listed(source, root) == wanted
    assert listed("artifacts", root) == listed("summary/*.txt", root) == ["made.txt"]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_gitignore_is_read_as_git_reads_it(tmp_path):
    names = ["a.txt", "b.log", "keep.log", "top.md", "#x", "build/c.txt", "cache", "old/keep.log"]
    write(tmp_path / "data", *names, *(f"sub/{name}" for name in names))
    ignore(tmp_path, "*.log", "data/sub/a.txt", "# top.md", "\\#x", "!", "old/")
    ignore(tmp_path / "data", "!keep.log", "/top.md", "cache/", "**/build/*.txt  ")
    ignore(tmp_path / "data/sub", "!b.log", "keep.log")
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    command = ["git", "-c", "core.excludesFile=", "ls-files", "-o", "--exclude-standard"]
    by_git = subprocess.check_output(command, cwd=tmp_path / "data", text=True).split()
    wanted = ["a.txt", "cache", "keep.log", "sub/b.log", "sub/cache", "sub/top.md"]
    assert listed("data", tmp_path) == [x for x in by_git if ".gitignore" not in x] == wanted
    assert listed("data/**", tmp_path) == wanted
    assert listed("data/b.log", tmp_path) == ["b.log"]


@pytest.mark.parametrize(
    ("folder", "pattern"),
    [
        *(("", pattern) for pattern in ("data", "/data/", "data/*", "data/**", "*", "*.jsonl")),
        *(("data", pattern) for pattern in ("*", "*.jsonl")),
    ],
)
def test_data_that_is_only_kept_out_of_git_is_read(folder, pattern, tmp_path):
    write(tmp_path, ".git/HEAD", "data/a.jsonl", "data/README.md", "data/diary.md")
    ignore(tmp_path / folder, pattern, "diary.md")
    assert listed("data", tmp_path, tally := Tally()) == ["README.md", "a.jsonl"]
    assert tally.items[IGNORED].first == "diary.md"


def test_what_dvc_tracks_is_read_and_a_folder_with_nothing_left_says_why(tmp_path):
    write(tmp_path, "data/a.txt", "data/b.txt")
    ignore(tmp_path / "data", "/a.txt", "/b.txt")
    with pytest.raises(LmkilnError, match=r"\.gitignore .* a\.txt"):
        listed("data", tmp_path)
    write(tmp_path, "data/a.txt.dvc")
    assert listed("data", tmp_path) == ["a.txt"]


@pytest.mark.parametrize("packed", [None, "zip", "gztar"])
def test_secrets_are_left_out_and_counted(packed, tmp_path, capsys):
    prose = {"a.txt": "held", "secrets of bees.txt": f"It starts {KEY[:27]} and goes on."}
    secrets = ["id_rsa", "prod.env", "x/credentials.json", "server.PEM", "secrets.yaml"]
    write(tmp_path / "t", *secrets, "diary.txt", **prose, deploy=KEY, **{"gcp.json": repr(KEY)})
    ignore(tmp_path / "t", "diary.txt")
    source = shutil.make_archive(tmp_path / "t", packed, tmp_path / "t") if packed else "t"
    download(DataConfig(source=source, val_tokens=2), text := tmp_path / "text", tmp_path)
    assert corpus_documents(text, "val") + corpus_documents(text, "train") == [*prose.values()]
    said = capsys.readouterr().out
    assert f"{PRIVATE}: 7, the first at deploy" in said and f"{IGNORED}: 1" in said
    assert listed("t/id_rsa", tmp_path) == ["id_rsa"]


def test_a_link_out_of_a_folder_is_followed_only_if_there_is_nothing_else(tmp_path):
    write(tmp_path, "far/b.txt", "far/id_rsa", "t/a.txt", "t/.env")
    links = {"b.txt": "../far/b.txt", "far": "../far", "key": "../far/id_rsa", "same": "a.txt"}
    for name, target in (links | {"env.txt": ".env"}).items():
        (tmp_path / "t" / name).symlink_to(target)
    assert listed("t", tmp_path, tally := Tally()) == listed("t/*", tmp_path) == ["a.txt", "same"]
    assert (tally.items[OUTSIDE].count, tally.items[PRIVATE].count) == (2, 2)
    assert listed("t/b.txt", tmp_path) == listed("t/far", tmp_path) == ["b.txt"]
    for name in ("a.txt", "same"):
        (tmp_path / "t" / name).unlink()
    assert listed("t", tmp_path) == ["b.txt", "far/b.txt"]


def test_a_snapshot_in_hugging_faces_cache_is_read(tmp_path):
    write(tmp_path, "blobs/0123", "snapshots/main/data/mine.txt")
    (tmp_path / "snapshots/main/data/a.jsonl").symlink_to("../../../blobs/0123")
    assert listed("snapshots/main", tmp_path) == ["data/a.jsonl", "data/mine.txt"]
