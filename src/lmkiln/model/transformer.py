"""The one transformer: tables, blocks and a head.

Weights are always fp32. `Execution.dtype` is the precision of the matmuls.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkiln.kernels.attention import Attend
from lmkiln.kernels.block import PLAIN_BLOCK, BlockKernels
from lmkiln.kernels.loss import (
    Head,
    PlainHead,
    RowKernel,
    capped_logits,
    chunked_loss,
    token_losses,
    torch_rows,
)
from lmkiln.kernels.masks import Attention, Mask, inference_kernel
from lmkiln.kernels.shifts import Previous, Shift
from lmkiln.kernels.weights import lookup
from lmkiln.model.architectures import TAPS, window_scale
from lmkiln.model.block import Block, RunBlock
from lmkiln.model.dropout import derive, dropout
from lmkiln.model.layers import Linear, Norm
from lmkiln.model.packing import count_head_rows, scored_first, unpack
from lmkiln.model.roles import ADAPTER, HEAD, MIXING, Role, declared_roles
from lmkiln.model.shape import Shape

INIT_STD = 0.02
FAN_IN_GAIN = 0.4  # a small start is soon outweighed by what is learnt
BIGRAMS = Role(kind="embedding", rate=2)


@dataclass(frozen=True)
class Execution:
    """How the model is computed. No choice here changes anything but rounding."""

    dtype: torch.dtype = torch.float32
    attention: Attention = inference_kernel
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


def stream_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the residual stream's precision beside such matmuls. It would overflow fp16."""
    return torch.float32 if dtype == torch.float16 else dtype


PLAIN = Execution()


class Transformer(nn.Module):
    rotary: Tensor
    window_sizes: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.architecture = architecture = shape.architecture
        self.windows = shape.windows()  # training starts with shorter ones
        sizes = torch.tensor([window or 0 for window in self.windows])  # a graph would freeze those
        self.register_buffer("window_sizes", sizes, persistent=False)

        def table(rows: int, columns: int = shape.width) -> nn.Parameter:
            return nn.Parameter(torch.zeros(rows, columns))

        self.embedding = table(shape.padded_vocab)
        self.positions = None if architecture.rotation else table(shape.context)
        self.value_embeddings = nn.ParameterList(
            table(shape.padded_vocab, shape.kv_heads * shape.head_size)
            for _ in range(shape.value_tables)
        )
        self.bigram_rows = shape.bigram_rows
        self.bigrams = table(self.bigram_rows) if architecture.bigrams else None
        self.embedding_norm: nn.Module = nn.Identity()
        if architecture.embedding_norm:
            self.embedding_norm = nn.RMSNorm(shape.width, architecture.norm_eps, False)
        if architecture.skips:
            self.embedding_mix = nn.Parameter(torch.zeros(shape.layers))
            self.unet_mix = nn.Parameter(torch.zeros(shape.layers))
        if architecture.bigrams:
            self.bigram_mix = nn.Parameter(torch.ones(shape.layers))
        self.blocks = nn.ModuleList(Block(shape, layer) for layer in range(shape.layers))
        self.final_norm = Norm(shape)
        self.head = None if architecture.tied_head else table(shape.padded_vocab)
        embedding = Role(kind="embedding", normalised=architecture.embedding_norm)
        own = {"head": HEAD, "bigrams": BIGRAMS}
        own |= dict.fromkeys(("embedding_mix", "unet_mix", "bigram_mix"), MIXING)
        self.weight_roles = {
            name: own.get(name, embedding) for name, _ in self.named_parameters(recurse=False)
        }
        self.weight_roles |= {f"value_embeddings.{n}": embedding for n in range(shape.value_tables)}
        if shape.lora_rank:
            for weight, role in declared_roles(self).items():
                is_table = role.kind in ("embedding", "head")
                weight.requires_grad_(role == ADAPTER or (is_table and bool(shape.tuned_tables)))

        frequencies = torch.zeros(-(-shape.head_size // 2))
        channels = torch.arange(shape.rotary_pairs) / shape.rotary_pairs
        frequencies[: shape.rotary_pairs] = 1 / architecture.rotary_base**channels
        frequencies[: shape.rotary_pairs] /= torch.tensor(shape.rotary_slowdown)
        angles = architecture.rotation * torch.arange(shape.context)[:, None, None] * frequencies
        self.register_buffer("rotary", torch.stack((angles.cos(), angles.sin())), persistent=False)

    def trained_weights(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def roles(self) -> dict[str, Role]:
        """Return the role of each trained weight, by name."""
        declared = declared_roles(self)
        return {name: declared[weight] for name, weight in self.trained_weights().items()}

    def set_step(self, step: int, steps: int) -> None:
        """Tell the model which step comes next, counted from 1."""
        if (windows := self.shape.windows(window_scale(step, steps))) != self.windows:
            self.windows = windows
            self.window_sizes.copy_(torch.tensor(windows))

    def weights_in_order_of_use(self) -> list[nn.Parameter]:
        """List the trained weights in order of use. Their gradients are ready in reverse order."""
        return sorted(self.trained_weights().values(), key=lambda weight: weight is self.head)

    def matmul_weights(self) -> list[Tensor]:
        """Return the weights that are multiplied in the plan's precision."""
        projections = (module for module in self.modules() if isinstance(module, Linear))
        matrices = [w for module in projections for w in module.parameters() if w.ndim == 2]
        return [*matrices, self.head_weight]

    @torch.no_grad()
    def initialise(self, seed: int) -> None:
        for name, values in self.starting_weights(seed):
            self.get_parameter(name).copy_(values)

    def starting_weights(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        """Draw the random weights one at a time, on the CPU so that every device has the same."""
        generator, shape = torch.Generator().manual_seed(seed), self.shape
        for name, weight in self.trained_weights().items():
            if weight.ndim == 2 and (std := self._init_std(name, weight.size(1))):
                values = torch.randn(weight.shape, generator=generator).mul_(std)
                if self.architecture.keys_as_queries and name.endswith("qkv.weight"):
                    q, k, _ = values.split_with_sizes(shape.qkv_rows)
                    by_key = (shape.kv_heads, -1, shape.head_size, shape.width)
                    q.view(by_key).copy_(k.view(by_key))
                yield name, values

    def _init_std(self, name: str, inputs: int) -> float:
        into_residual = name.endswith(("out.weight", "down.weight"))
        if "lora" in name:  # an adapter starts by changing nothing
            return float((3 * inputs) ** -0.5) if name.endswith("lora_in") else 0.0
        if name.endswith(".taps"):
            return 1 / TAPS
        if not self.architecture.zero_init:
            return INIT_STD / float((2 * self.shape.layers) ** 0.5) if into_residual else INIT_STD
        if "embedding" in name:
            return INIT_STD
        reads_residual = name.endswith(".weight") and not into_residual
        return FAN_IN_GAIN * float(inputs**-0.5) if reads_residual else 0.0

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def head_weight(self) -> Tensor:
        return self.embedding if self.head is None else self.head

    def forward(
        self,
        tokens: Tensor,
        execution: Execution = PLAIN,
        *,
        positions: Tensor | slice | None = None,
        attends: Sequence[Attend] | None = None,
        shift: Shift | None = None,
        dropout_keys: Tensor | None = None,
    ) -> Tensor:
        """Map tokens [batch, time] to hidden states [batch, time, width].

        Decoding and scoring place the tokens themselves, and give the attention and the shift.
        Training gives a dropout key for each sequence; without them nothing is dropped.
        """
        tokens, starts, positions = self._locate(tokens, positions)
        attends = attends or self._attends(tokens, starts, execution)
        fuse, dtype, shift = execution.fuse, execution.dtype, shift or self._shift(starts)
        x, values, addends = fuse(Transformer._embed)(self, tokens, positions, dtype, shift)
        rotary, (first_keys, keys) = (
            self._rotary(positions, dtype),
            self._dropout_keys(dropout_keys),
        )
        if first_keys is not None:
            x = fuse(dropout)(x, self.shape.dropout, first_keys)
        unet_mix = self.unet_mix.unbind() if self.architecture.skips else ()
        earlier: list[Tensor] = []  # the outputs of the first half's layers
        for n, block in enumerate(self.blocks):
            addend = addends.pop(0)  # so that it is freed once it is added
            if unet_mix and (mirror := len(self.blocks) - n) < n:
                x = fuse(_add_skips)(x, addend, unet_mix[n], earlier[mirror - 1])
            elif addend is not None:
                x = x + addend
            value = values[n % len(values)] if values else None
            how = attends[n], execution.block, dtype, shift, keys[n]
            x = block(execution.run_block, x, rotary, value, *how)
            if unet_mix and 2 * n < len(self.blocks):
                earlier.append(x)
        hidden: Tensor = fuse(Transformer._finish)(self, x, dtype)
        return hidden

    def _rotary(self, positions: Tensor | slice, dtype: torch.dtype) -> Tensor | None:
        return self.rotary[:, positions].to(dtype) if self.architecture.rotation else None

    def _locate(
        self, tokens: Tensor, positions: Tensor | slice | None = None
    ) -> tuple[Tensor, Tensor | None, Tensor | slice]:
        """Return the ids, where documents and conversations start, and the positions."""
        starts = None
        if self.shape.packed and positions is None:
            tokens, starts, positions = unpack(tokens)
        if self.shape.end_of_text is not None:  # it opens the document that follows it
            opens = tokens == self.shape.end_of_text
            starts = opens if starts is None else opens | starts
        return tokens, starts, slice(tokens.size(1)) if positions is None else positions

    def _dropout_keys(self, keys: Tensor | None) -> tuple[Tensor | None, Sequence[Tensor | None]]:
        """Derive the embedding's keys and each block's from those of the sequences."""
        if keys is None or not self.shape.dropout:
            return None, [None] * len(self.blocks)
        keys = derive(derive(keys, 1 + len(self.blocks)).T, 2)  # [places, batch, 2]
        return keys[0, :, 0], keys[1:].unbind()

    def _embed(
        self, tokens: Tensor, positions: Tensor | slice, dtype: torch.dtype, shift: Shift
    ) -> tuple[Tensor, list[Tensor], list[Tensor | None]]:
        """Return the embedded tokens, the values' rows, and what the tables add before each layer.

        Those addends are made together, so that one pass sums the tables' gradients.
        """
        x = self.embedding_norm(self._look_up(tokens, self.embedding))
        if self.positions is not None:
            x = x + self.positions[positions]
        x = x.to(stream_dtype(dtype))
        values = [_unit(self._look_up(tokens, table)).to(dtype) for table in self.value_embeddings]
        addends: list[Tensor | None] = [None] * len(self.blocks)
        if self.architecture.skips:  # adding zero gives the first block a copy, to overwrite
            addends = [x.new_zeros(()), *(gain * x for gain in self.embedding_mix.unbind()[1:])]
        if self.bigrams is not None:
            rows = _hash_pairs(shift(tokens), tokens) % self.bigram_rows
            pairs = self._look_up(rows, self.bigrams).to(x.dtype)
            addends = [
                gain * pairs if addend is None else addend.addcmul(gain, pairs)
                for addend, gain in zip(addends, self.bigram_mix.unbind(), strict=True)
            ]
        return x, values, addends

    def _look_up(self, tokens: Tensor, table: Tensor) -> Tensor:
        return lookup(tokens, table)

    def _finish(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        hidden: Tensor = self.final_norm(x).to(dtype)
        return hidden

    def _attends(self, tokens: Tensor, starts: Tensor | None, execution: Execution) -> list[Attend]:
        documents = None if starts is None else starts.cumsum(1)
        sizes = {
            window: self.window_sizes[n] if window else None
            for n, window in enumerate(self.windows)
        }
        kernels = {
            window: execution.attention(Mask(tokens.size(1), size, documents), tokens.device)
            for window, size in sizes.items()
        }
        return [kernels[window] for window in self.windows]

    def _shift(self, starts: Tensor | None) -> Shift:
        return Previous(~starts if starts is not None and self.architecture.shifts else None)

    def logits(self, hidden: Tensor) -> Tensor:
        softcap = self.architecture.softcap
        return capped_logits(hidden, self.head_weight, self.shape.vocab_size, softcap)

    def loss(
        self,
        inputs: Tensor,
        targets: Tensor,
        execution: Execution = PLAIN,
        dropout_keys: Tensor | None = None,
        rows: int | None = None,
    ) -> Tensor:
        """Return the summed loss, so that parts of a batch add up however it is split.

        Given the `rows` that `head_rows` counts, it never waits for the device.
        """
        rows = rows or self.head_rows(targets, execution)  # first, so as not to wait in mid-pass
        hidden = self.forward(inputs, execution, dropout_keys=dropout_keys)
        return self._head_loss(hidden, targets, rows, execution)

    def head_rows(self, targets: Tensor, execution: Execution) -> int | None:
        """Count the rows that reach the head, unless all do."""
        if not self.shape.packed:
            return None
        vocab = self.shape.padded_vocab
        return count_head_rows(targets, vocab, whole_chunks=execution.fixed_shapes)

    def _head_loss(
        self, hidden: Tensor, targets: Tensor, rows: int | None, execution: Execution
    ) -> Tensor:
        hidden, targets = hidden.flatten(0, 1), targets.flatten()
        if rows is not None:
            chosen = scored_first(targets)[:rows]
            hidden, targets = hidden.index_select(0, chosen), targets[chosen]
        return chunked_loss(
            hidden,
            self.head_weight,
            targets,
            self.shape.vocab_size,
            self.architecture.softcap,
            execution.loss_rows,
            execution.head_matmuls,
        )

    @torch.no_grad()
    def token_losses(self, inputs: Tensor, targets: Tensor, execution: Execution = PLAIN) -> Tensor:
        """Return the loss of each target, flattened."""
        return token_losses(
            self.forward(inputs, execution).flatten(0, 1),
            self.head_weight,
            targets.flatten(),
            self.shape.vocab_size,
            self.architecture.softcap,
            execution.loss_rows,
        )


def _add_skips(x: Tensor, addend: Tensor, gain: Tensor, earlier: Tensor) -> Tensor:
    return (x + addend).addcmul(gain, earlier)


def _hash_pairs(first: Tensor, second: Tensor) -> Tensor:
    """Hash pairs of ids. The factors are arbitrary, and part of every stored model's meaning."""
    return (first * 1_540_483_477 + second * 668_265_263) % (2**31 - 1)


def _unit(x: Tensor) -> Tensor:
    return F.rms_norm(x, (x.size(-1),), eps=1e-6)
