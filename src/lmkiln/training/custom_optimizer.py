"""A user's own torch optimizer, with lmkiln's schedule and checkpoints.

Checkpoints hold no pickle, so its state_dict is split into named tensors and a JSON outline.
"""

from typing import Any

import torch
from torch import Tensor

from lmkiln.errors import LmkilnError
from lmkiln.hardware.graphs import Run, call
from lmkiln.model.build import Model
from lmkiln.model.custom import CustomModel, seeded
from lmkiln.plugins.plugin import Plugin, require_plugin
from lmkiln.training.config import TrainSettings

Tensors = dict[str, Tensor]


class CustomOptimizer:
    def __init__(self, model: Model, settings: TrainSettings, plugin: Plugin | None) -> None:
        self.name = settings.optimizer
        plugin = require_plugin("train.optimizer", self.name, plugin)
        module, prefix = (
            (model.module, "module.") if isinstance(model, CustomModel) else (model, "")
        )
        roles = {name.removeprefix(prefix): role.kind for name, role in model.roles().items()}
        config = plugin.config(settings.model_dump() | {"steps": settings.steps, "roles": roles})
        with seeded(settings.seed):
            made = plugin.load()(module, config)
        self.optimizers = list(made) if isinstance(made, list | tuple) else [made]
        if not all(isinstance(each, torch.optim.Optimizer) for each in self.optimizers):
            raise LmkilnError(f"{self.name} should return a torch optimizer, or a list of them.")
        self.weights = [weight for group in self._groups() for weight in group["params"]]
        held = set(self.weights)
        if missed := [n for n, w in module.named_parameters() if w.requires_grad and w not in held]:
            raise LmkilnError(
                f"{self.name} leaves out {', '.join(missed[:5])}. Give it every trained weight, or "
                "freeze those with requires_grad_(False) in the model."
            )
        self.peaks = [float(group["lr"]) for group in self._groups()]

    def _groups(self) -> list[dict[str, Any]]:
        return [group for each in self.optimizers for group in each.param_groups]

    def step(self, lr_factor: float, run: Run = call) -> None:
        """It is never replayed: a graph would freeze its rates, which are Python's numbers."""
        for group, peak in zip(self._groups(), self.peaks, strict=True):
            group["lr"] = peak * lr_factor
        gradients = [weight.grad for weight in self.weights]
        for each in self.optimizers:
            each.step()
        for weight, gradient in zip(self.weights, gradients, strict=True):
            weight.grad = gradient  # a view of the trainer's buffer, which a step may have dropped

    def state(self) -> Tensors:
        """Return every tensor that it keeps."""
        for each in self.optimizers:
            for weight, state in each.state.items():
                shapes = {x.shape for x in state.values() if isinstance(x, Tensor) and x.ndim}
                if hasattr(weight, "placements") and shapes - {weight.shape}:
                    raise LmkilnError(f"{self.name} keeps state that cannot be sharded by rows.")
        tensors: Tensors = {}
        self._split([each.state_dict() for each in self.optimizers], tensors)
        return tensors

    def outline(self) -> Any:
        """Return the rest of its state, as JSON."""
        return self._split([each.state_dict() for each in self.optimizers], {})

    def _split(self, node: Any, tensors: Tensors) -> Any:
        if isinstance(node, Tensor):
            tensors[name := f"optimizer.{len(tensors)}"] = node
            return {"tensor": [name, list(node.shape), str(node.dtype).removeprefix("torch.")]}
        if isinstance(node, torch.dtype):
            return {"dtype": str(node).removeprefix("torch.")}
        if isinstance(node, dict):
            return {"dict": [[self._split(x, tensors) for x in item] for item in node.items()]}
        if isinstance(node, list | tuple):
            items = [self._split(item, tensors) for item in node]
            return items if isinstance(node, list) else {"tuple": items}
        if node is None or isinstance(node, bool | int | float | str):
            return node
        raise LmkilnError(
            f"{self.name} has a {type(node).__name__} in its state_dict. A checkpoint can hold "
            "tensors, numbers, strings, lists, tuples and dicts."
        )

    def blank_state(self, outline: Any) -> tuple[list[Any], Tensors]:
        """Return state_dicts for `load`, and their tensors, which are yet to be filled."""
        tensors: Tensors = {}
        states: list[Any] = _join(outline, tensors)
        names = {tensor: name for name, tensor in tensors.items()}
        for each, state in zip(self.optimizers, states, strict=True):
            weights = [weight for group in each.param_groups for weight in group["params"]]
            for index, own in state["state"].items():
                for key, x in own.items():  # laid out as its weight is, on its device or sharded
                    if isinstance(x, Tensor) and x.ndim and x.shape == weights[index].shape:
                        own[key] = tensors[names[x]] = torch.empty_like(
                            weights[index], dtype=x.dtype
                        )
        return states, tensors

    def load(self, states: list[Any]) -> None:
        for each, state in zip(self.optimizers, states, strict=True):
            each.load_state_dict(state)


def _join(node: Any, tensors: Tensors) -> Any:
    match node:
        case {"tensor": [name, shape, dtype]}:
            tensors[name] = torch.empty(shape, dtype=getattr(torch, dtype))
            return tensors[name]
        case {"dtype": dtype}:
            return getattr(torch, dtype)
        case {"dict": items}:
            return dict(_join(items, tensors))
        case {"tuple": items}:
            return tuple(_join(items, tensors))
        case list():
            return [_join(item, tensors) for item in node]
    return node
