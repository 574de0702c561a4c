"""The optimizers of a run: lmkiln's, which assigns each weight by its role, or a user's own."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lmkiln.config import is_plugin
from lmkiln.distributed.ranks import Axis
from lmkiln.errors import LmkilnError
from lmkiln.hardware.graphs import Run, call
from lmkiln.hardware.process import DTYPES
from lmkiln.model.custom import seeded
from lmkiln.model.protocol import Model
from lmkiln.optim.adamw import AdamW, WhitenedAdam
from lmkiln.optim.muon import Muon
from lmkiln.optim.row_adam import RowAdam
from lmkiln.plugins.plugin import Plugin, require_plugin
from lmkiln.training.config import TrainSettings
from lmkiln.training.state import Tensors

TABLE_RATE = 2  # times adam_lr, in a Muon run: for the head, and for normalised embeddings


class Optimizer:
    """Matrices go to `train.optimizer` at `lr`, and all other weights to AdamW at `adam_lr`.

    With Muon, the head's steps are whitened, and only matrices decay. With AdamW alone, embeddings
    and heads decay too, as in GPT-2's recipe. Scalars never decay.

    `ranks` are the ranks that hold these layers, and share Muon's work.
    """

    def __init__(self, model: Model, settings: TrainSettings, precision: str, ranks: Axis) -> None:
        self.names: dict[Tensor, str] = {w: name for name, w in model.trained_weights().items()}
        self.lr, betas = settings.lr, (settings.beta1, settings.beta2)
        self.adamw: list[AdamW | RowAdam] = []
        with_muon, roles = settings.optimizer == "muon", model.roles()
        matrices: dict[Tensor, tuple[int, ...]] = {}  # Muon's, and the rows of their parts
        groups: dict[tuple[float, float], list[Tensor]] = defaultdict(list)  # by rate and decay
        for weight, name in self.names.items():
            role = roles[name]
            lr = settings.lr if role.kind == "matrix" else role.rate * settings.adam_lr
            if role.row_wise:
                self.adamw.append(RowAdam(weight, lr))
            elif not with_muon:
                groups[lr, 0.0 if role.kind == "scalar" else settings.weight_decay].append(weight)
            elif role.kind == "matrix":
                matrices[weight] = role.parts
            elif role.kind == "head":
                self.adamw.append(WhitenedAdam(weight, TABLE_RATE * lr, betas, precision != "fp32"))
            else:
                groups[TABLE_RATE * lr if role.normalised else lr, 0.0].append(weight)
        self.adamw += [AdamW(weights, lr, betas, decay) for (lr, decay), weights in groups.items()]
        # Muon's iteration is stable in bf16, and overflows in fp16.
        dtype = torch.bfloat16 if DTYPES[precision] == torch.bfloat16 else torch.float32
        self.muon = Muon(matrices, settings.momentum, settings.weight_decay, dtype, ranks)
        self._heads = [group for group in self.adamw if isinstance(group, WhitenedAdam)]
        self._lr_factor = torch.zeros((), device=model.device)  # a graph would freeze a number

    def step(self, lr_factor: float, run: Run = call) -> None:
        if self.muon.state and self.muon.ranks.size > 1:  # no graph can hold its all-gather
            run = call
        self._lr_factor.fill_(lr_factor)
        if sum(head.count_step() for head in self._heads):
            run(self._renew)
        run(self._move)

    def _renew(self) -> None:
        for head in self._heads:
            head.renew()

    def _move(self) -> None:
        for group in self.adamw:
            group.step(self._lr_factor)
        if self.muon.state:
            self.muon.step(self.lr * self._lr_factor)

    def state(self) -> dict[str, Tensor]:
        """Return the optimizer's tensors, each named after the weight that it belongs to."""
        groups = [("adamw", group.state) for group in self.adamw]
        groups.append(("muon", self.muon.state))
        return {
            f"{optimizer}.{self.names[weight]}.{key}": tensor
            for optimizer, state in groups
            for weight, tensors in state.items()
            for key, tensor in tensors.items()
        }

    def outline(self) -> None:
        """All of its state is in its tensors."""

    def load(self, outline: None, fill: Callable[[Tensors], object]) -> None:
        fill(self.state())


class CustomOptimizer:
    """A user's own torch optimizer, with lmkiln's schedule and checkpoints.

    Checkpoints hold no pickle, so its state_dict is split into named tensors and a JSON outline.
    """

    def __init__(self, model: Model, settings: TrainSettings, plugin: Plugin | None) -> None:
        self.name = settings.optimizer
        plugin = require_plugin("train.optimizer", self.name, plugin)
        module, declared = model.network, model.roles()
        kinds = {weight: declared[name].kind for name, weight in model.trained_weights().items()}
        roles = {
            name: kinds[weight] for name, weight in module.named_parameters() if weight in kinds
        }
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
        """Step without `run`: a CUDA graph would freeze its rates, which are Python numbers."""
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

    def load(self, outline: Any, fill: Callable[[Tensors], object]) -> None:
        """Rebuild the state from its outline, since torch makes it only at the first step."""
        tensors: Tensors = {}
        states = list(zip(self.optimizers, _join(outline, tensors), strict=True))
        names = {tensor: name for name, tensor in tensors.items()}
        for each, state in states:
            weights = [weight for group in each.param_groups for weight in group["params"]]
            for index, own in state["state"].items():
                for key, x in own.items():  # laid out as its weight is, on its device or sharded
                    if (
                        isinstance(x, Tensor)
                        and x.ndim
                        and x.shape == (like := weights[index]).shape
                    ):
                        own[key] = tensors[names[x]] = torch.empty_like(like, dtype=x.dtype)
        fill(tensors)
        for each, state in states:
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


def build_optimizer(
    model: Model, settings: TrainSettings, plugin: Plugin | None, precision: str, ranks: Axis
) -> Optimizer | CustomOptimizer:
    """Build the optimizer that the settings name. `plugin` is its code, if it is the user's."""
    if is_plugin(settings.optimizer):
        return CustomOptimizer(model, settings, plugin)
    return Optimizer(model, settings, precision, ranks)
