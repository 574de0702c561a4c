"""The dependencies that the user has added to dvc.yaml.

The recipe stage lists them in a file, since the stages that train must run without DVC.
"""

from pathlib import Path

from lmkiln.files import to_json
from lmkiln.workspace import paths
from lmkiln.workspace.dvc_internals import read_stages
from lmkiln.workspace.template import template_folder
from lmkiln.workspace.yaml_files import read_yaml


def added_deps_text(root: Path) -> str:
    """Return the content of `paths.ADDED_DEPS`: each stage's paths, if it has any."""
    template, added = template_folder() / paths.GRAPH, dict[str, list[str]]()
    if template.exists() and (root / paths.GRAPH).read_bytes() == template.read_bytes():
        return to_json(added)
    stages = read_yaml(template)["stages"] if template.exists() else {}
    given = {name: own.get("deps", []) for name, own in stages.items()}
    for name, stage in read_stages(root).items():
        outputs = (dep for dep in stage.deps if Path(dep).is_relative_to(paths.ARTIFACTS))
        usual = {*given.get(name, outputs), str(paths.PARAMS)}
        if own := sorted({*stage.deps, *stage.params_files} - usual):
            added[name] = own
    return to_json(added)
