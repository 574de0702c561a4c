"""Which changes of code and settings change a recipe, and which must not."""

import json
import shutil
import site

import pytest

from lmkiln.errors import LmkilnError
from lmkiln.files import read_versioned, text_md5, write_versioned
from lmkiln.pipeline import sample
from lmkiln.pipeline.recipes import SETTINGS, recipe_texts
from lmkiln.plugins.syntax import read_source
from lmkiln.recipe import code
from lmkiln.recipe.code import LIBRARY, changed_modules, code_hashes
from lmkiln.recipe.params import KEYS
from lmkiln.recipe.params_file import load_params
from lmkiln.runner.status import stale_reasons
from lmkiln.workspace import lockfile
from tests.helpers import Workspace, write_recipes

# What the parsers of Python 3.11 to 3.14 disagree on.
AWKWARD = b"""
class A(B, metaclass=C):
    async def f(self, a=None, /, *b, c: int = 1, d, **e) -> None:
        return {**e, None: [f"{a!r:>{c}}x" "y" f"{b:.2f}{c:}{d=}", u"\\U0001fae8", b"z", 1e-4, ...]}
"""


@pytest.fixture
def root(tmp_path):
    return Workspace.create(tmp_path / "w").root


def append(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(f"{text}\n")


def test_the_list_of_shipped_code_is_up_to_date():
    assert code.SHIPPED.read_text() == code.shipped_listing(LIBRARY.parent), (
        "lmkiln's code has changed. If its results have not, run `make hashes`. If this is an "
        "experiment of yours, do not: the difference is what keeps its results apart."
    )


def test_a_hash_ignores_comments_docstrings_and_layout_and_nothing_else():
    def hashed(text):
        return read_source(text.encode("latin-1"), "x.py").hash

    plain = hashed("def f(x): return g(x, 1000, 'a\\xe9')")
    dressed = '# coding: latin-1\r\n"""Doc."""\r\ndef f(x):\r\n\t"Doc"\r\n\treturn g(\r\n'
    assert hashed(dressed + '  x,  # why\r\n  1_000, "a" "\xe9",\r\n)') == plain
    others = ["x, 1000.0, 'a\\xe9'", "x, '1000', 'a\\xe9'", "x, 1000, 'a'", "1000, x, 'a\\xe9'"]
    assert len({plain, *(hashed(f"def f(x): return g({other})") for other in others)}) == 5
    assert hashed("if a:\n b()\n c()") != hashed("if a:\n b()\nc()")
    assert hashed("if a: pass\nelse: b()") != hashed("if a: b()")
    assert hashed("x[a:]") != hashed("x[:a]")


def test_a_hash_is_the_same_on_every_python():
    assert read_source(AWKWARD, "x.py").hash == "0d6d68d009820cc5"


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("import helper", ["helper.py"]),
        ("from . import helper", ["stages/helper.py"]),
        ("from .helper import scale", ["stages/helper.py"]),
        ("import lab.deep.rates as r", ["lab/__init__.py", "lab/deep/rates.py"]),
        ("def later():\n    from lab import Rates, rates", ["lab/rates.py"]),
        ("importlib.import_module('helper')", ["helper.py"]),
        ("import installed", ["src/installed/__init__.py"]),
        ("", ["stages/__init__.py"]),
    ],
)
def test_all_that_a_stage_imports_from_the_workspace_counts(line, files, root, monkeypatch):
    monkeypatch.setattr(site, "getsitepackages", lambda: [root / ".venv"])
    append(root / ".venv/installed.pth", f"import os\n{root / 'src'}")
    append(root / "stages/train.py", line)
    for name in (*files, "unused.py"):
        append(root / name, "")
    for name in files:
        before = code_hashes("train", root)
        append(root / name, "# a comment")
        append(root / "unused.py", "X = 1")
        assert code_hashes("train", root) == before
        append(root / name, "X = 1")
        assert changed_modules(before, code_hashes("train", root)) == [name]


def test_relative_imports_are_followed_through_a_package_and_only_for_its_stage(root):
    before = recipe_texts(load_params(root), root)
    append(root / "stages/train.py", "import lab")
    append(root / "lab/__init__.py", "from .deep.a import *")
    append(root / "lab/deep/a.py", "from ..b import c\nfrom .... import nothing")
    append(root / "lab/b.py", "import lab")
    after = recipe_texts(load_params(root), root)
    assert [stage for stage in before if before[stage] != after[stage]] == ["train"]
    assert {"lab/b.py", "lab/deep/a.py"} < set(json.loads(after["train"])["code"])
    append(root / "lab/b.py", "def broken(:")
    with pytest.raises(LmkilnError, match=r"lab/b\.py, line 2: invalid syntax"):
        code_hashes("train", root)


@pytest.mark.parametrize(
    ("name", "stale", "fresh"),
    [
        ("model/block.py", "train tune evaluate", "download tokenize"),
        ("kernels/loss_triton.py", "train", "tokenize"),
        ("interop/loading.py", "base", "train"),
        ("data/tokenizer/sources.py", "base tokenizer", "train"),
        ("interop/hf_weights.py", "base export", "train"),
        ("tuning/search.py", "tune", "train evaluate"),
        ("runner/executor.py", "", "base tune train"),
    ],
)
def test_an_edited_library_file_counts_where_it_is_used(name, stale, fresh, root, monkeypatch):
    before = {stage: code_hashes(stage, root) for stage in f"{stale} {fresh}".split()}
    library = shutil.copytree(LIBRARY / "lmkiln", root.parent / "library/lmkiln")
    monkeypatch.setattr(code, "LIBRARY", library.parent)
    append(library / name, "# a comment")
    assert all(code_hashes(stage, root) == hashes for stage, hashes in before.items())
    append(library / name, "X = 1")
    assert [s for s, hashes in before.items() if code_hashes(s, root) != hashes] == stale.split()


def test_a_correction_makes_one_stage_stale_and_says_why(root, monkeypatch):
    params = load_params(root)
    before = recipe_texts(params, root)
    write_recipes(root)
    recipe = {"path": "artifacts/recipe/sample.json", "md5": text_md5(before["sample"])}
    lockfile.install(root, "sample", {"cmd": "exec python -m stages.sample", "deps": [recipe]})
    corrections = (*sample.Settings.corrections, "top_p kept one token too few")
    monkeypatch.setattr(sample.Settings, "corrections", corrections)
    after = recipe_texts(params, root)
    assert [stage for stage in before if before[stage] != after[stage]] == ["sample"]
    assert "top_p kept one" in " ".join(stale_reasons(params, root, "any machine")["sample"])


def test_every_key_is_written_out_for_a_stage_other_than_the_report(root):
    Workspace(root).set("chat.source=demo", "dpo.source=demo-sums", "grpo.source=demo-sums")
    texts = recipe_texts(load_params(root), root)
    settings = [json.loads(texts[stage])["settings"] for stage in SETTINGS.keys() - {"report"}]
    assert {f"{name}.{key}" for own in settings for name in own for key in own[name]} == {
        *KEYS.keys() - {"data.replay", "data.replay_source"},  # which are written as data.mix
        "reward.is_exact",
    }


def test_an_older_format_is_migrated_step_by_step_and_a_newer_refused(tmp_path):
    migrations = {1: lambda c: {"ms": c["s"] * 1000}, 3: lambda c: {"us": c["ms"] * 1000}}
    for version, content in ((1, {"s": 2}), (2, {"ms": 2000}), (4, {"us": 2_000_000})):
        write_versioned(tmp_path / "f", version, content)
        assert read_versioned(tmp_path / "f", 4, migrations) == {"us": 2_000_000}
    for version, said in ((5, "Upgrade lmkiln"), (0, "no lmkiln"), ("1", "no lmkiln")):
        write_versioned(tmp_path / "f", version, {})
        with pytest.raises(LmkilnError, match=said):
            read_versioned(tmp_path / "f", 4, migrations)
