"""The built-in transformer: tables, blocks and a head. `Model` describes its methods."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkiln.distributed.tensors import allocate, is_unallocated, unallocated
from lmkiln.kernels.attention import Attend, Mask
from lmkiln.kernels.block import Previous, Shift
from lmkiln.kernels.loss import (
    capped_logits,
    count_head_rows,
)
from lmkiln.kernels.weights import lookup
from lmkiln.model.architectures import TAPS, window_scale
from lmkiln.model.block import BLOCKS, Surroundings
from lmkiln.model.copy_start import start_copying
from lmkiln.model.layers import (
    ADAPTER,
    HEAD,
    MIXING,
    Linear,
    Norm,
    Role,
    declared_roles,
    derive,
    dropout,
)
from lmkiln.model.protocol import PLAIN, Criterion, Execution, cross_entropy, stream_dtype
from lmkiln.model.scorer import Pass, Scorer
from lmkiln.model.shape import Shape

INIT_STD = 0.02
FAN_IN_GAIN = 0.4  # small initial weights let training dominate sooner
BIGRAMS = Role(kind="embedding", rate=2)
NGRAMS = Role(kind="embedding", row_wise=True, rate=4)


class Transformer(nn.Module):
    rotary: Tensor
    window_sizes: Tensor

    def __init__(self, shape: Shape, *, allocated: bool = True) -> None:
        """Unless it is `allocated`, its matrices are zeros that take no memory."""
        super().__init__()
        self.shape = shape
        self.architecture = architecture = shape.architecture
        self.windows = shape.windows()  # training starts with shorter ones
        sizes = torch.tensor(
            [window or 0 for window in self.windows]
        )  # for CUDA graphs, as a tensor
        self.register_buffer("window_sizes", sizes, persistent=False)

        def table(rows: int, columns: int = shape.width) -> nn.Parameter:
            return nn.Parameter(unallocated(rows, columns))

        self.embedding = table(shape.padded_vocab)
        self.positions = None if architecture.rotation else table(shape.context)
        values = range(shape.tables.value_tables)
        rows = (table(shape.padded_vocab, shape.qkv_rows[2]) for _ in values)
        self.value_embeddings = nn.ParameterList(rows)
        self.bigram_rows = shape.bigram_rows
        self.bigrams = table(self.bigram_rows) if architecture.bigrams else None
        self.ngrams = table(shape.ngram_rows) if shape.ngram_rows else None
        self.embedding_norm: nn.Module = nn.Identity()
        if architecture.embedding_norm:
            self.embedding_norm = nn.RMSNorm(shape.width, architecture.norm_eps, False)
        if architecture.skips:
            self.embedding_mix = nn.Parameter(torch.zeros(shape.layers))
            self.unet_mix = nn.Parameter(torch.zeros(shape.layers))
        if architecture.bigrams:
            self.bigram_mix = nn.Parameter(torch.ones(shape.layers))
        self.blocks = nn.ModuleList(BLOCKS[type(x.mixer)](shape, x) for x in shape.blocks)
        self.layers = range(shape.layers)  # those that this rank computes
        self.final_norm = Norm(shape)
        self.head = None if architecture.tied_head else table(shape.padded_vocab)
        embedding = Role(kind="embedding", normalised=architecture.embedding_norm)
        own = {"head": HEAD, "bigrams": BIGRAMS, "ngrams": NGRAMS}
        own |= dict.fromkeys(("embedding_mix", "unet_mix", "bigram_mix"), MIXING)
        self.weight_roles = {
            name: own.get(name, embedding) for name, _ in self.named_parameters(recurse=False)
        }
        self.weight_roles |= {f"value_embeddings.{n}": embedding for n in values}
        declared = declared_roles(self)
        self._roles = {name: declared[weight] for name, weight in self.named_parameters()}
        if shape.lora_rank:
            for weight, role in declared.items():
                is_table = role.kind in ("embedding", "head")
                weight.requires_grad_(role == ADAPTER or (is_table and shape.trains_tables))
        if allocated:
            allocate(self)

        self.register_buffer("rotary", _rotary_table(shape, shape.context), persistent=False)

    @torch.inference_mode(False)  # the model may be trained later
    def lengthen(self, context: int) -> None:
        """Give the rotary table that many positions, if it has fewer."""
        if context > self.rotary.size(1):
            self.rotary = _rotary_table(self.shape, context).to(self.device)

    def hold_frozen_in(self, dtype: torch.dtype) -> None:
        """Keep the matrices and tables that are not trained in that precision alone."""
        for name, weight in self.named_parameters():
            if not weight.requires_grad and self._roles[name].kind != "scalar":
                is_empty = is_unallocated(weight)
                weight.data = (
                    unallocated(*weight.shape, dtype=dtype) if is_empty else weight.to(dtype)
                )

    def trained_weights(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def roles(self) -> dict[str, Role]:
        return {name: self._roles[name] for name in self.trained_weights()}

    def python_state(self) -> None:
        """It has none: only the values of its tensors change between steps."""

    def set_step(self, step: int, steps: int) -> None:
        if (windows := self.shape.windows(window_scale(step, steps))) != self.windows:
            self.windows = windows
            self.window_sizes.copy_(torch.tensor(windows))

    def ngram_rows(self, inputs: Tensor) -> Tensor:
        """Return the rows of the n-gram table that training on these inputs looks up."""
        tokens, starts, _ = self._locate(inputs)
        return self._hash_ngrams(tokens, Previous(None if starts is None else ~starts))

    def matmul_weights(self) -> list[Tensor]:
        projections = (module for module in self.modules() if isinstance(module, Linear))
        matrices = [w for module in projections for w in module.parameters() if w.ndim == 2]
        return [*matrices, self.head_weight]

    @torch.no_grad()
    def initialise(self, seed: int) -> None:
        for name, values in self.starting_weights(seed):
            self.get_parameter(name).copy_(values)

    def starting_weights(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        """Yield the weights one at a time, drawn on the CPU so that every device has the same."""
        if not self.shape.copy_start:
            yield from self._random_weights(seed)
            return
        n = 0 if self.shape.is_convolution(0) else 1
        convolution = [f"blocks.{n}.{x}" for x in ("conv_in.weight", "taps", "conv_out.weight")]
        attention = [f"blocks.{n + 1}.{x}.weight" for x in ("qkv", "query_norm", "out")]
        names = ("embedding", "head", *convolution, *attention)
        held = {name: torch.zeros(self.get_parameter(name).shape) for name in names}
        for name, values in self._random_weights(seed):
            if name in held:
                held[name] = values
            else:
                yield name, values
        start_copying(*held.values())
        yield from held.items()

    def _random_weights(self, seed: int) -> Iterator[tuple[str, Tensor]]:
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
        return self.window_sizes.device  # a pipeline's later stages have no embedding

    @property
    def network(self) -> nn.Module:
        return self

    @property
    def head_weight(self) -> Tensor:
        return self.embedding if self.head is None else self.head

    @property
    def softcap(self) -> float:
        return self.architecture.softcap

    def head_vectors(self, tokens: Tensor) -> Tensor:
        return self._look_up(tokens, self.head_weight)

    def forward(
        self,
        tokens: Tensor,
        execution: Execution = PLAIN,
        dropout_keys: Tensor | None = None,
        *,
        positions: Tensor | slice | None = None,
        attends: Sequence[Attend] | None = None,
        shifts: Sequence[Shift] | None = None,
        stream: Tensor | None = None,
    ) -> Tensor:
        """Map tokens [batch, time] to hidden states [batch, time, width].

        Training gives a dropout key for each sequence; without them nothing is dropped. Decoding
        and scoring give the positions, each layer's attention, and a shift for the embedding and
        then each layer. A pipeline's later stages give the residual `stream` so far.
        """
        features, fuse, dtype = self.architecture, execution.fuse, execution.dtype
        tokens, starts, positions = self._locate(tokens, positions)
        attends = attends or self._attends(tokens, starts, execution)
        if shifts is None:
            follows = ~starts if starts is not None and features.shifts else None
            shifts = [Previous(follows)] * (1 + len(self.blocks))
        rotary = self.rotary[:, positions].to(dtype) if features.rotation else None
        first_keys, keys = self._dropout_keys(dropout_keys)
        if stream is None:
            x, values, addends = fuse(Transformer._embed)(self, tokens, positions, dtype, shifts[0])
            if first_keys is not None:
                x = fuse(dropout)(x, self.shape.dropout, first_keys)
        else:
            x, values, addends = stream, [], [None] * len(self.layers)
        unet_mix = self.unet_mix.unbind() if features.skips else ()
        earlier: list[Tensor] = []  # the outputs of the first half's layers
        for n in self.layers:
            addend = addends.pop(0)  # so that it is freed once it is added
            if unet_mix and (mirror := len(self.blocks) - n) < n:
                x = fuse(_add_skips)(x, addend, unet_mix[n], earlier[mirror - 1])
            elif addend is not None:
                x = x + addend
            given = Surroundings(
                rotary, values[n % len(values)] if values else None, attends[n], shifts[n + 1]
            )
            x = self.blocks[n](execution.run_block, x, given, execution.block, dtype, keys[n])
            if unet_mix and 2 * n < len(self.blocks):
                earlier.append(x)
        hidden: Tensor = x if self.final_norm is None else fuse(Transformer._finish)(self, x, dtype)
        return hidden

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
        """Return the embedded tokens, the value embeddings, and what to add before each layer.

        Those addends are made together, so that one pass sums the tables' gradients.
        """
        x = self.embedding_norm(self._look_up(tokens, self.embedding))
        if self.positions is not None:
            x = x + self.positions[positions]
        if self.ngrams is not None:
            x = x + self._look_up(self._hash_ngrams(tokens, shift), self.ngrams).sum(-2)
        x = x.to(stream_dtype(dtype))
        values = [self._values(tokens, table, dtype) for table in self.value_embeddings]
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

    def _hash_ngrams(self, tokens: Tensor, shift: Shift) -> Tensor:
        pairs = _hash_pairs(shift(tokens), tokens)
        triples = _hash_pairs(shift(pairs), tokens + 1)
        return torch.stack((pairs, triples), -1) % (self.shape.ngram_rows or 1)

    def _look_up(self, tokens: Tensor, table: Tensor) -> Tensor:
        return lookup(tokens, table)

    def _values(self, tokens: Tensor, table: Tensor, dtype: torch.dtype) -> Tensor:
        return F.rms_norm(self._look_up(tokens, table), table.shape[1:], eps=1e-6).to(dtype)

    def _finish(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        hidden: Tensor = self.final_norm(x).to(dtype)
        return hidden

    def _attends(self, tokens: Tensor, starts: Tensor | None, execution: Execution) -> list[Attend]:
        documents = None if starts is None else starts.cumsum(1)
        is_within = tokens.size(1) <= (self.shape.window or 0)  # then any kernel can compute it
        sizes = {
            window: self.window_sizes[n] if window and not is_within else None
            for n, window in enumerate(self.windows)
        }
        kernels = {
            window: execution.attention(Mask(tokens.size(1), size, documents), tokens.device)
            for window, size in sizes.items()
        }
        return [kernels[window] for window in self.windows]

    def logits(self, hidden: Tensor) -> Tensor:
        return capped_logits(hidden, self.head_weight, self.shape.vocab_size, self.softcap)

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
        hidden = self.forward(inputs, execution, dropout_keys)
        return criterion(self, Pass(inputs, targets, hidden, rows), execution)

    def head_rows(self, targets: Tensor, execution: Execution) -> int | None:
        if not self.shape.packed:
            return None
        vocab = self.shape.padded_vocab
        return count_head_rows(targets, vocab, whole_chunks=execution.fixed_shapes)

    def scorer(self, execution: Execution) -> Scorer:
        kernels = execution.loss_rows, execution.head_matmuls
        return Scorer(self.head_weight, self.shape.vocab_size, self.softcap, *kernels)


def _rotary_table(shape: Shape, context: int) -> Tensor:
    """Return the cosines and sines, as [2, context, 1, head_size / 2]."""
    frequencies = torch.zeros(-(-shape.head_size // 2))
    channels = torch.arange(shape.rotary_pairs) / shape.rotary_pairs
    frequencies[: shape.rotary_pairs] = 1 / shape.architecture.rotary_base**channels
    frequencies[: shape.rotary_pairs] /= torch.tensor(shape.rotary_slowdown)
    angles = shape.architecture.rotation * torch.arange(context)[:, None, None] * frequencies
    return torch.stack((angles.cos(), angles.sin()))


def _add_skips(x: Tensor, addend: Tensor, gain: Tensor, earlier: Tensor) -> Tensor:
    return (x + addend).addcmul(gain, earlier)


def _hash_pairs(first: Tensor, second: Tensor) -> Tensor:
    """Hash pairs of ids. The factors are arbitrary, and part of every stored model's meaning."""
    return (first * 1_540_483_477 + second * 668_265_263) % (2**31 - 1)


def unpack(inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return a packed row's tokens, whether each starts a conversation, and its position in it.

    The first token of each conversation is given as its complement, ~id, which is negative. So a
    batch stays one tensor, which micro-batching, padding and tuning treat like any other.
    """
    starts = inputs < 0
    places = torch.arange(inputs.size(1), device=inputs.device)
    # A running maximum, by the conversations' numbers: Apple's GPUs lack cummax.
    numbers = starts.cumsum(1)
    return inputs.where(~starts, ~inputs), starts, places - torch.searchsorted(numbers, numbers)
