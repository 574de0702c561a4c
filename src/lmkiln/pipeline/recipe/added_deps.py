"""The dependencies that the user has added to dvc.yaml.

The recipe stage lists them in a file, since the stages that train must run without DVC.
"""

from itertools import chain
from pathlib import Path

from lmkiln.files import to_json
from lmkiln.pipeline.workspace import paths
from lmkiln.pipeline.workspace.dvc_internals import read_stages
from lmkiln.pipeline.workspace.template import template_folder
from lmkiln.pipeline.workspace.yaml_files import read_yaml


def added_deps_text(root: Path) -> str:
    """Return the content of `paths.ADDED_DEPS`: each stage's paths, if it has any."""
    template = template_folder() / paths.GRAPH
    added: dict[str, list[str]] = {}
    if (root / paths.GRAPH).read_bytes() != template.read_bytes():
        given = {name: own.get("deps", []) for name, own in read_yaml(template)["stages"].items()}
        for name, stage in read_stages(root).items():
            usual = {*given.get(name, chain(*given.values())), str(paths.recipe_path(name))}
            for path in sorted({*stage.deps, *stage.params_files} - usual - {str(paths.PARAMS)}):
                added.setdefault(name, []).append(path)
    return to_json(added)
