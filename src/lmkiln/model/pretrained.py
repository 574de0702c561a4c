"""Any of transformers' causal models, run by that library's code as a user's own model is.

Its projections are replaced with ones that take adapters, and weights in half precision.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from lmkiln.errors import LmkilnError
from lmkiln.kernels.loss import count_head_rows
from lmkiln.kernels.weights import linear
from lmkiln.model.custom import CustomModel, block_list, seeded
from lmkiln.model.layers import ADAPTER, LORA_SCALE, Matmul
from lmkiln.model.protocol import Execution
from lmkiln.model.shape import Counts, Shape
from lmkiln.model.transformer import unpack
from lmkiln.pretrained import OWN_CODE, using_transformers

CACHE_NAMES = ("past_key_values", "cache", "cache_params", "state")
PREFIX = "module.network."  # of the weights' names in training. Stored, they have transformers'


class Projection(nn.Linear):
    """It runs in autocast's precision. Its weight is [outputs, inputs], even for GPT-2's Conv1D."""

    def __init__(self, source: Any, rank: int) -> None:
        nn.Module.__init__(self)
        self.was_transposed = not isinstance(source, nn.Linear)
        self.weight, self.bias = source.weight, source.bias
        if self.was_transposed:
            self.weight = nn.Parameter(source.weight.T.contiguous(), source.weight.requires_grad)
        self.out_features, self.in_features = self.weight.shape
        self.rank = rank
        self.matmul: Matmul = linear
        if rank:  # an adapter starts by changing nothing
            inner = torch.randn(rank, self.in_features) * (3 * self.in_features) ** -0.5
            self.lora_in = nn.Parameter(inner)
            self.lora_out = nn.Parameter(torch.zeros(self.out_features, rank))
            self.weight_roles = {"lora_in": ADAPTER, "lora_out": ADAPTER}

    def forward(self, input: Tensor) -> Tensor:
        kind = input.device.type
        x = input.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else input
        y = self.matmul(x, self.weight)
        if self.bias is not None:
            y = y + self.bias.to(y.dtype)
        return y + linear(LORA_SCALE * linear(x, self.lora_in), self.lora_out) if self.rank else y


class Hooks(nn.Module):
    """Gives transformers' model the hooks of a user's own. It always runs without dropout."""

    def __init__(self, network: Any, *, packed: bool) -> None:
        super().__init__()
        self.network, self.packed = network.eval(), packed
        text, takes = network.config.get_text_config(), signature(network.forward).parameters
        self.logit_softcap = getattr(text, "final_logit_softcapping", None)
        self.scale = (getattr(text, "logit_scale", 1) or 1) / getattr(text, "logits_scaling", 1)
        self.last_only = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        self.cache_name = next((name for name in CACHE_NAMES if name in takes), CACHE_NAMES[0])

    def train(self, mode: bool = True) -> "Hooks":
        self.training = mode
        return self

    def forward(self, tokens: Tensor) -> Any:
        return self.network(**self._inputs(tokens)).logits

    def hidden_states(self, tokens: Tensor) -> Any:
        hidden = self.network.base_model(**self._inputs(tokens))[0]
        return hidden if self.scale == 1 else hidden * self.scale

    @property
    def head_weight(self) -> Any:
        return self.network.get_output_embeddings().weight

    def cached_forward(self, tokens: Tensor, cache: Any, **inputs: Any) -> tuple[Tensor, Any]:
        inputs |= {self.cache_name: cache, **self.last_only}
        output = self.network(input_ids=tokens, use_cache=True, **inputs)
        return output.logits, output[self.cache_name]

    def _inputs(self, tokens: Tensor) -> dict[str, Any]:
        if not self.packed:
            return {"input_ids": tokens, "use_cache": False}
        tokens, _, positions = unpack(tokens)  # attention stops where the positions start again
        return {"input_ids": tokens, "position_ids": positions, "use_cache": False}


class PretrainedModel(CustomModel):
    cache_kind: Any = None  # the fastest that is right, once `new_cache` has tried them

    def __init__(self, shape: Shape, seed: int = 0, network: Any = None) -> None:
        """Without a `network`, its weights are only fit to be overwritten, or to `initialise`."""
        network = empty_network(shape) if network is None else network
        with seeded(seed):
            _take_over(network, shape)
        self.wrap(Hooks(network, packed=bool(shape.packed)), shape, _text_model(network))
        self.projections = [x for x in network.modules() if isinstance(x, Projection)]

    @property
    def network(self) -> Any:
        return self.module.network

    def initialise(self, seed: int) -> None:
        with seeded(seed):
            self.network.init_weights()

    def hold_frozen_in(self, dtype: torch.dtype) -> None:
        """Keep the projections that are not trained in that precision alone."""
        for weight in self.matmul_weights():  # a table decides the precision of the residual stream
            if (
                not weight.requires_grad
                and weight is not self.network.get_input_embeddings().weight
            ):
                weight.data = weight.to(dtype)

    def matmul_weights(self) -> list[Tensor]:
        return list({x.weight: None for x in self.projections})

    def python_state(self) -> None:
        """It has none: only the values of its tensors change between steps."""

    def head_rows(self, targets: Tensor, execution: Execution) -> int | None:
        if not (self.shape.packed and self.chunked):
            return None
        return count_head_rows(targets, self.shape.vocab_size, whole_chunks=execution.fixed_shapes)

    @contextmanager
    def decoding(self, execution: Execution) -> Iterator[None]:
        """Run in the decoder's precision, with its matmul."""
        dtype = execution.dtype
        try:
            for projection in self.projections:
                vars(projection)["matmul"] = execution.block.linear
            with torch.autocast(self.device.type, dtype, dtype != torch.float32):
                yield
        finally:
            for projection in self.projections:
                vars(projection)["matmul"] = linear

    def their_weights(self) -> dict[str, Tensor]:
        """Return the weights as transformers lays them out."""
        weights: dict[str, Tensor] = self.network.state_dict()
        for name, module in self.network.named_modules():
            if isinstance(module, Projection) and module.was_transposed:
                weights[f"{name}.weight"] = weights[f"{name}.weight"].T
        return weights

    def count(self) -> Counts:
        """Its counts are those without adapters, and `Shape` allows for any."""
        return self.shape.counts or super().count()


def empty_network(shape: Shape) -> Any:
    """Build transformers' model with the shape's vocabulary and layers, and no starting weights."""
    assert shape.pretrained
    with using_transformers("This version of transformers cannot build the model") as library:
        from transformers.initialization import no_init_weights

        config = library.AutoConfig.for_model(**json.loads(shape.pretrained.config))
        config.get_text_config().vocab_size = shape.vocab_size
        with no_init_weights():
            network = library.AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, **OWN_CODE
            )
        network.tie_weights()
    if shape.layers < getattr(config.get_text_config(), "num_hidden_layers", 0):
        del block_list(_text_model(network))[shape.layers :]  # for a quick check of a plan
    return network


def _text_model(network: Any) -> Any:
    """Return the part that reads text, if the model also reads images or sound."""
    return network if network.config.get_text_config() is network.config else network.get_decoder()


def _take_over(network: Any, shape: Shape) -> None:
    """Put in our projections, and freeze what is not to be trained."""
    assert shape.pretrained
    head, table = network.get_output_embeddings(), network.get_input_embeddings()
    in_blocks = set(block_list(_text_model(network)).modules())
    if shape.lora_rank or _text_model(network) is not network:
        network.requires_grad_(False)  # text never reaches a vision tower, and decay would erode it
        _text_model(network).requires_grad_(not shape.lora_rank)
        for module in (head, table):
            module.requires_grad_(shape.trains_tables)
    replaced: dict[nn.Module, Projection] = {}  # some models use one in several places
    for owner in list(network.modules()):
        for name, child in owner.named_children():
            is_plain = type(child).__name__ in ("Linear", "FalconLinear", "Conv1D")
            if is_plain and (child in in_blocks or child is head):
                rank = shape.lora_rank * (child is not head)
                setattr(owner, name, replaced.setdefault(child, Projection(child, rank)))
    if shape.lora_rank and not any(x.rank for x in replaced.values()):
        raise LmkilnError("The model has no plain projection to adapt. Set lora_rank to 0.")
