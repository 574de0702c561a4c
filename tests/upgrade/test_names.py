"""The stages and flows of the first release still import."""

from lmkiln import moved
from lmkiln.pipeline.recipe.imports import LIBRARY
from lmkiln.plugins.syntax import read_source


def test_the_releases_stages_and_flows_import(release):
    for path in (*release.glob("stages/[a-z]*.py"), release / "flows/pipeline.py"):
        exec(compile(path.read_bytes(), path, "exec"), found := {"__name__": "released"})
        assert found.keys() & {"main", "pipeline"}


def test_an_old_name_is_the_new_thing():
    from lmkiln.experiments.experiment import Experiment
    from lmkiln.model.config import ModelConfig

    exec("from lmkiln.pipeline.passage import *", found := {})
    assert found["Passage"] is Experiment
    shape = ModelConfig(arch="speedrun").shape(300)
    assert shape.windows(reach=0.5) == shape.windows(scale=0.5) != shape.windows()


def test_lmkiln_itself_uses_no_module_that_has_gone():
    gone = {
        f"lmkiln.{name}"
        for name in moved.MODULES
        if not list((LIBRARY / "lmkiln").glob(name.replace(".", "/") + "*"))
    }
    for path in (LIBRARY / "lmkiln").rglob("*.py"):
        assert not gone & set(read_source(path.read_bytes(), path.name).imports), path
