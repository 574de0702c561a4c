"""A user's own module, wrapped as a `Model`.

The module maps token ids [batch, time] to logits [batch, time, vocab_size]. docs/extending.md lists
its optional hooks.
"""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lmkiln.errors import LmkilnError
from lmkiln.kernels.loss import IGNORE, capped_logits
from lmkiln.kernels.weights import lookup
from lmkiln.model.config import model_keys
from lmkiln.model.layers import EMBEDDING, HEAD, MATRIX, SCALAR, Role, declared_roles
from lmkiln.model.protocol import PLAIN, Criterion, Execution, cross_entropy
from lmkiln.model.scorer import Pass, Scorer, summed_cross_entropy
from lmkiln.model.shape import Counts, Shape
from lmkiln.plugins.plugin import require_plugin
from lmkiln.plugins.state import python_state


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the generators that a user's code may draw from on the CPU, and restore them after."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def with_auxiliary(output: Any) -> tuple[Any, Any]:
    """Split what a module returns. It may add a loss of its own, as a mixture of experts does."""
    return output if type(output) is tuple and len(output) == 2 else (output, None)


def agree(found: Tensor, wanted: Tensor, tolerance: float = 1e-3) -> bool:
    """Compare logits. The tolerance is a share of their spread."""
    if found.shape != wanted.shape:
        return False
    return bool((found - wanted).abs().max() <= tolerance * wanted.std() + 1e-7)


class CustomModel(nn.Module):
    def __init__(self, shape: Shape, seed: int = 0) -> None:
        plugin = require_plugin("model.arch", shape.arch, shape.plugin)
        tokens = {"vocab_size": shape.vocab_size, "end_of_text": shape.end_of_text}
        with seeded(seed):
            self.wrap(plugin.load()(plugin.config(model_keys(shape) | tokens)), shape)
        self.settings = model_keys(shape) | tokens | {"custom": plugin.custom}  # of its `config`

    def wrap(self, module: Any, shape: Shape, with_layers: nn.Module | None = None) -> None:
        super().__init__()
        self.module = module
        if not isinstance(self.module, nn.Module) or not self.trained_weights():
            raise LmkilnError(f"{shape.arch} should return an nn.Module that has weights to train.")
        for name, weight in self.module.named_parameters():
            if weight.dtype != torch.float32 or weight.device.type != "cpu":
                raise LmkilnError(
                    f"{shape.arch} makes {name} as {weight.dtype} on {weight.device}. Leave it as "
                    "float32 on the CPU: lmkiln chooses the device and the precision."
                )
        self.chunked = hasattr(self.module, "hidden_states")
        self.chunked &= not shape.pretrained or shape.pretrained.has_plain_head
        if self.chunked and not hasattr(self.module, "head_weight"):
            raise LmkilnError(f"{shape.arch} has hidden_states, which needs head_weight too.")
        # The units of sharding and recomputation. A plain list, or they would be registered twice.
        layers = block_list(with_layers or self.module).children()
        self.blocks = [layer for layer in layers if type(layer).forward != nn.Module.forward]
        self.shape, self.windows, self._recomputing = shape, shape.windows(), False
        self.adds_auxiliary = not shape.ragged  # such a loss is a mean over tokens
        self._roles = self._find_roles()
        self.shape = shape.model_copy(update={"counts": self.count()})

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as shape and weights: another process cannot import the user's classes by name."""
        return _rebuild, (type(self), self.shape, self.state_dict())

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def network(self) -> nn.Module:
        return cast(nn.Module, self.module)

    @property
    def softcap(self) -> float:
        return float(getattr(self.module, "logit_softcap", None) or 0)

    def head_vectors(self, tokens: Tensor) -> Tensor:
        return lookup(tokens, self.module.head_weight)

    def trained_weights(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def roles(self) -> dict[str, Role]:
        return self._roles

    def matmul_weights(self) -> list[Tensor]:
        return []  # autocast makes the casts

    def python_state(self) -> object:
        return python_state(self.module, self.device)

    def set_step(self, step: int, steps: int) -> None:
        if hasattr(self.module, "set_step"):
            self.module.set_step(step, steps)

    def forward(
        self, tokens: Tensor, execution: Execution = PLAIN, dropout_keys: object = None
    ) -> Tensor:
        """Return what `logits` takes: the hidden states if the module has that hook, or logits."""
        return self._forward(tokens, execution)[0]

    def _forward(self, tokens: Tensor, execution: Execution) -> tuple[Tensor, Tensor | None]:
        """The module is in training mode only while gradients are recorded."""
        if self.module.training != (training := self.training and torch.is_grad_enabled()):
            self.module.train(training)
        if self._recomputing != execution.recompute:
            self._set_recomputing(execution.recompute)
        with torch.autocast(tokens.device.type, execution.dtype, execution.dtype != torch.float32):
            run = execution.compile_model(_hidden_states if self.chunked else _logits)
            output, auxiliary = with_auxiliary(run(self.module, tokens))
        return output.to(execution.dtype) if self.chunked else output, auxiliary

    def logits(self, hidden: Tensor) -> Tensor:
        if not self.chunked:
            return hidden.float()
        return capped_logits(hidden, self.module.head_weight, self.shape.vocab_size, self.softcap)

    def loss(
        self,
        inputs: Tensor,
        targets: Tensor,
        execution: Execution = PLAIN,
        dropout_keys: Tensor | None = None,
        rows: int | None = None,
        criterion: Criterion = cross_entropy,
    ) -> Tensor:
        rows = rows or self.head_rows(targets, execution)  # first, so as not to wait in mid-pass
        hidden, auxiliary = self._forward(inputs, execution)
        loss = criterion(self, Pass(inputs, targets, hidden, rows), execution)
        if auxiliary is None or not (self.adds_auxiliary and torch.is_grad_enabled()):
            return loss
        by_token = auxiliary.float().view(*auxiliary.shape, *[1] * (2 - auxiliary.ndim))
        return loss + (by_token * (targets != IGNORE)).sum()

    def head_rows(self, targets: Tensor, execution: Execution) -> int | None:
        return None  # every row gets logits, since its rows are never packed

    def scorer(self, execution: Execution) -> Scorer:
        if not self.chunked:
            return Scorer(
                None, self.shape.vocab_size, of_logits=execution.fuse(summed_cross_entropy)
            )
        kernels = execution.loss_rows, execution.head_matmuls
        return Scorer(self.module.head_weight, self.shape.vocab_size, self.softcap, *kernels)

    def _set_recomputing(self, on: bool) -> None:
        self._recomputing = on
        for block in self.blocks:
            forward: Callable[..., Any] = MethodType(type(block).forward, block)
            block.forward = partial(checkpoint, forward, use_reentrant=False) if on else forward

    def _find_roles(self) -> dict[str, Role]:
        """Take the declared roles, and infer the rest from each weight's layer and shape."""
        weights, vocab_size = self.trained_weights(), self.shape.vocab_size
        in_blocks = {weight for block in self.blocks for weight in block.parameters()}
        roles: dict[Tensor, Role] = {w: MATRIX if w.ndim == 2 else SCALAR for w in weights.values()}
        for module in self.module.modules():
            for weight in module.parameters(recurse=False):
                if weight.ndim == 2 and weight not in in_blocks:
                    if not isinstance(module, nn.Linear):
                        roles[weight] = EMBEDDING
                    elif vocab_size <= len(weight) < vocab_size + 128:
                        roles[weight] = HEAD
        roles |= {m.weight: EMBEDDING for m in self.module.modules() if isinstance(m, nn.Embedding)}
        roles |= declared_roles(self.module).items()
        return {name: roles[weight] for name, weight in weights.items()}

    def count(self) -> Counts:
        sizes = {name: weight.numel() for name, weight in self.trained_weights().items()}
        matrices = sum(n for name, n in sizes.items() if self._roles[name].kind == "matrix")
        attention = self.shape.layers * self.shape.attention.mixing_flops
        flops = 6 * matrices + self.shape.head.flops + attention  # as a transformer of its size
        flops = getattr(self.module, "flops_per_token", flops)
        return Counts(
            parameters=sum(weight.numel() for weight in self.parameters()),
            trained_parameters=sum(sizes.values()),
            matrix_parameters=matrices,
            flops_per_token=max(1, int(flops() if callable(flops) else flops)),
            chunked_loss=self.chunked,
        )


def block_list(module: nn.Module) -> Any:
    """Return the ModuleList or Sequential of layers that has most weights.

    If the model is itself a Sequential, its embedding, final norm and head are not among them.
    """

    def nested(layers: Iterable[nn.Module]) -> list[nn.Module]:
        return [layer for layer in layers if [*layer.children()]]

    def size(layers: Any) -> tuple[int, int]:
        return sum(w.numel() for layer in layers for w in layer.parameters()), len(layers)

    lists = [m for m in module.modules() if isinstance(m, nn.ModuleList | nn.Sequential)]
    if isinstance(module, nn.Sequential):
        lists[0] = nn.ModuleList(nested([*module.children()][1:-1]))
    return max(filter(nested, lists), key=size, default=nn.ModuleList())


def _rebuild(kind: type[CustomModel], shape: Shape, weights: dict[str, Tensor]) -> CustomModel:
    (model := kind(shape)).load_state_dict(weights)
    return model


def _logits(module: Any, tokens: Tensor) -> Any:
    return module(tokens)


def _hidden_states(module: Any, tokens: Tensor) -> Any:
    return module.hidden_states(tokens)
