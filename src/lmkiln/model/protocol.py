"""What the trainer, the tuner and the decoder need of any model, and how one is computed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from lmkiln.kernels.attention import AttentionKernel, inference_kernel
from lmkiln.kernels.block import PLAIN_BLOCK, BlockKernels
from lmkiln.kernels.loss import Head, PlainHead, RowKernel, torch_rows
from lmkiln.model.block import Block, RunBlock
from lmkiln.model.layers import Role
from lmkiln.model.scorer import Pass, Scorer
from lmkiln.model.shape import Shape

MicroBatch = tuple[Tensor, Tensor, Tensor | None]  # inputs, targets and dropout keys
Criterion = Callable[["Model", Pass, "Execution"], Tensor]  # gives a micro-batch's summed loss


@dataclass(frozen=True)
class Execution:
    """How the model is computed. No choice here changes anything but rounding."""

    dtype: torch.dtype = torch.float32
    attention: AttentionKernel = inference_kernel
    loss_rows: RowKernel = torch_rows
    block: BlockKernels = PLAIN_BLOCK
    run_block: RunBlock = Block.compute
    # Compiles the small functions around the blocks, or leaves them as they are.
    fuse: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function
    head_matmuls: Callable[[Tensor], Head] = PlainHead
    # For a user's own model: compiles its whole forward pass; and whether its blocks recompute.
    compile_model: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function
    recompute: bool = False
    fixed_shapes: bool = False  # each new one would be compiled or captured anew


class Prompt(NamedTuple):
    """Tokens for one row of a decoding cache, which already has the first `known` of them."""

    row: int
    tokens: list[int]
    known: int


def stream_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the residual stream's precision for such matmuls. In fp16 it would overflow."""
    return torch.float32 if dtype == torch.float16 else dtype


PLAIN = Execution()


def cross_entropy(model: "Model", passed: Pass, execution: Execution) -> Tensor:
    return model.scorer(execution).cross_entropy(passed)


@torch.no_grad()
def token_losses(
    model: "Model", inputs: Tensor, targets: Tensor, execution: Execution = PLAIN
) -> Tensor:
    """Return the loss of each target, flattened."""
    passed = Pass(inputs, targets, model(inputs, execution))
    return model.scorer(execution).target_losses(passed).flatten()


class Model(Protocol):
    """An `nn.Module` whose trained weights are fp32. `shape.traits` says what else it can do."""

    shape: Shape
    windows: list[int | None]  # how far back each layer's attention sees at present

    @property
    def device(self) -> torch.device: ...

    @property
    def network(self) -> nn.Module:
        """The module whose weights are stored, and that a user's optimizer is given."""

    @property
    def softcap(self) -> float: ...

    def head_vectors(self, tokens: Tensor) -> Tensor:
        """Return those tokens' rows of the head, if `shape.traits.chunks_loss`."""

    def __call__(self, tokens: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        """Map tokens [batch, time], an execution and dropout keys to what `logits` takes."""

    def logits(self, hidden: Tensor) -> Tensor: ...

    def loss(
        self,
        inputs: Tensor,
        targets: Tensor,
        execution: Execution = PLAIN,
        dropout_keys: Tensor | None = None,
        rows: int | None = None,
        criterion: Criterion = cross_entropy,
    ) -> Tensor:
        """Return the summed loss, so that the parts of a batch add up however it is split."""

    def head_rows(self, targets: Tensor, execution: Execution) -> int | None:
        """Count the rows that need logits, or return None if all do. It waits for the device."""

    def scorer(self, execution: Execution) -> Scorer: ...

    def set_step(self, step: int, steps: int) -> None:
        """Tell the model which step comes next, counted from 1."""

    def trained_weights(self) -> dict[str, nn.Parameter]: ...

    def roles(self) -> dict[str, Role]:
        """Return the role of each trained weight, by name."""

    def matmul_weights(self) -> list[Tensor]:
        """Return the weights that a step should cast to the plan's precision."""

    def python_state(self) -> object:
        """Return whatever may change in it that a CUDA graph would freeze."""

    def to(self, device: torch.device, /) -> Self: ...
    def cpu(self) -> Self: ...
    def state_dict(self) -> dict[str, Any]: ...
    def parameters(self) -> Iterator[nn.Parameter]: ...
    def named_parameters(self, *, remove_duplicate: bool = True) -> Iterator[tuple[str, Any]]: ...
    def named_buffers(self) -> Iterator[tuple[str, Tensor]]: ...
