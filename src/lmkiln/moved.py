"""Keep the names of earlier releases working, for programs and edited stages that import them.

lmkiln's own code never uses an old name. tests/upgrade checks them against the first release.
"""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from operator import attrgetter
from types import ModuleType
from typing import Any

# An old module, and the modules that now have its names. All are within lmkiln.
MODULES = {
    "cli.machine": "cli.plan",
    "cli.run": "cli.status",
    "data.batches": "data.shards.batches",
    "data.corpus": "data.corpus.splits",
    "data.corpus.hub.listing": "data.corpus.hub.failures",
    "data.demo": "data.corpus.demo",
    "data.encoding": "data.shards.encoding",
    "data.fast_encoder": "data.tokenizer.fast_encoder",
    "data.formats": "data.corpus.formats",
    "data.formats.columns": "data.corpus.formats.columns",
    "data.formats.documents": "data.corpus.formats.documents",
    "data.formats.plain": "data.corpus.formats.plain",
    "data.formats.records": "data.corpus.formats.records",
    "data.formats.streams": "data.corpus.formats.streams",
    "data.formats.tables": "data.corpus.formats.tables",
    "data.hub": "data.corpus.hub",
    "data.hub.listing": "data.corpus.hub.listing data.corpus.hub.failures",
    "data.hub.reading": "data.corpus.hub.reading",
    "data.hub.transfer": "data.corpus.hub.transfer data.corpus.hub.failures",
    "data.local": "data.corpus.local",
    "data.order": "data.shards.order",
    "data.ready": "data.shards.ready",
    "data.shards": "data.shards.format",
    "data.sources": "data.download",
    "data.tally": "data.corpus.tally",
    "data.tokenizer": "data.tokenizer.tokenizers",
    "data.vocabulary": "data.tokenizer.sources",
    "evaluation.report": "report.writing",
    "evaluation.report_page": "report.page",
    "hardware.cards": "hardware.gpus",
    "hardware.probe": "hardware.measuring",
    "hardware.ranks": "hardware.process distributed.ranks",
    "model.config": "model.shape model.architectures",
    "model.hf_config": "pretrained.hf_config",
    "model.hf_weights": "pretrained.hf_weights",
    "optim.gradients": "distributed.gradients",
    "optim.sharded": "distributed.dtensor distributed.gradients",
    "pipeline.base": "pretrained.base",
    "pipeline.code": "pipeline.recipe.code pipeline.recipe.imports",
    "pipeline.dvc": "pipeline.workspace.dvc pipeline.workspace.graph "
    "pipeline.workspace.dvc_internals",
    "pipeline.editing": "pipeline.recipe.editing",
    "pipeline.forecast": "experiments.forecast",
    "pipeline.inputs": "pipeline.recipe.inputs pipeline.storage.shared_recipes",
    "pipeline.journal": "experiments.journal",
    "pipeline.locks": "pipeline.workspace.locks",
    "pipeline.mirror": "pipeline.storage.mirror",
    "pipeline.params": "pipeline.recipe.params model.config model.shape",
    "pipeline.params_file": "pipeline.recipe.params_file pipeline.workspace.yaml_files",
    "pipeline.passage": "experiments.experiment",
    "pipeline.paths": "pipeline.workspace.paths",
    "pipeline.pretrained": "pretrained.loading",
    "pipeline.recipes": "pipeline.recipe.recipes",
    "pipeline.remote": "pipeline.storage.remote pipeline.workspace.dvc",
    "pipeline.results": "pipeline.storage.results pipeline.workspace.lockfile",
    "pipeline.runner": "pipeline.executor",
    "pipeline.runs": "pipeline.storage.runs pipeline.workspace.paths",
    "pipeline.scratch": "experiments.scratch",
    "pipeline.stage": "pipeline.workspace.paths errors pipeline.recipe.reading",
    "pipeline.sweep": "experiments.sweep",
    "pipeline.template": "pipeline.workspace.template pipeline.setup pipeline.recipe.stamp",
    "pipeline.workspace": "pipeline.setup",
    "scheduling.pool": "scheduling.submissions",
    "scheduling.serve": "scheduling.worker",
    "selfcheck.kernels": "selfcheck.kernel_errors",
    "selfcheck.report": "selfcheck.runs",
    "training.execution": "hardware.execution",
    "training.nodes": "distributed.nodes",
    "training.sharding": "distributed.fsdp model.build",
    "experiments.forecast": "experiments.data_size hardware.gpus",
    "training.loop": "training.validation",
    "tuning.search": "tuning.layouts",
}
# By present module: an old name, and the new one. A method is CLASS.NAME.
NAMES: dict[str, dict[str, str]] = {
    "experiments.experiment": {"Passage": "Experiment"},
    "hardware.gpus": {"Card": "Gpu", "CARDS": "GPUS", "find_card": "find_gpu"},
    "hardware.nvidia": {"Card": "Gpu", "cards": "gpus"},
    "hardware.plan": {"Plan.leaner": "Plan.with_less_memory"},
    "pipeline.executor": {"Runner": "Executor"},
    "training.config": {"TrainSettings.reach": "TrainSettings.window_scale"},
}
# By present module: a function, and the old and new names of its arguments.
ARGUMENTS: dict[str, dict[str, dict[str, str]]] = {
    "cli.plan": {"plan": {"card": "gpu", "cards": "gpus"}},
    "experiments.forecast": {"predicted_trial": {"card": "gpu"}},
    "hardware.nvidia": {"remedy": {"card": "gpu"}},
    "model.shape": {"Shape.windows": {"reach": "scale"}},
    "scheduling.tasks": {"stage_task": {"passage": "experiment"}},
}


def homes(module: str) -> list[str]:
    """Return the full names of the modules that now hold what an old one did."""
    return [f"lmkiln.{home}" for home in MODULES.get(module.removeprefix("lmkiln."), "").split()]


class _Forwarding(ModuleType):
    """A module that looks in its new homes for the names that it lacks."""

    def __getattr__(self, name: str) -> Any:
        is_submodule = PathFinder.find_spec(name, vars(self).get("__path__", []))
        # Pickle names the first module that has `torch`, and compiled code is cached by that name.
        is_withheld = name == "torch" or (name.startswith("__") and name != "__all__")
        if not is_submodule and not is_withheld:
            found = map(import_module, homes(self.__name__))
            if name == "__all__":
                return [each for home in (self, *found) for each in vars(home) if each[0] != "_"]
            for home in found:
                if hasattr(home, name):
                    return getattr(home, name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


class _Loader(SourceFileLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return _Forwarding(spec.name) if homes(spec.name) else None

    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        key = module.__name__.removeprefix("lmkiln.")
        for name, renamed in ARGUMENTS.get(key, {}).items():
            _assign(module, name, _accepting(attrgetter(name)(module), renamed))
        for old, new in NAMES.get(key, {}).items():
            _assign(module, old, attrgetter(new)(module))


def _assign(module: ModuleType, name: str, value: object) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(getattr(module, owner) if owner else module, attribute, value)


def _accepting(function: Callable[..., Any], renamed: dict[str, str]) -> Callable[..., Any]:
    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **{renamed.get(key, key): x for key, x in keywords.items()})

    return call


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, key = name.partition(".")
        if package != "lmkiln" or not (key in MODULES or key in NAMES or key in ARGUMENTS):
            return None
        if (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _Loader(name, spec.origin)
            return spec
        is_package = any(other.startswith(f"{key}.") for other in MODULES)
        return ModuleSpec(name, _Loader(name, ""), is_package=is_package)


def install() -> None:
    sys.meta_path.insert(0, _Finder())
