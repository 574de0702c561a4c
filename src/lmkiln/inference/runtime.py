"""The ways in which a device can decode: precision, the weights' layout, replay and compilation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from lmkiln.console import warn
from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.discovery import discover
from lmkiln.hardware.machine import Machine
from lmkiln.hardware.plan import DeviceType
from lmkiln.hardware.process import DTYPES, free_bytes, keep_freed_memory, use_compiler_cache
from lmkiln.inference.config import Precision
from lmkiln.kernels.attention import SDPA_BACKENDS
from lmkiln.kernels.block import BlockKernels
from lmkiln.kernels.weights import prepared
from lmkiln.model.pretrained import PretrainedModel
from lmkiln.model.protocol import PLAIN, Execution, Model
from lmkiln.model.transformer import Transformer

# cuDNN is left out, since it makes a new plan for each length of prompt.
ATTENTION = [backend for name, backend in SDPA_BACKENDS.items() if name != "cudnn"]
FULL = 0.8  # of a GPU's free memory
LARGE_ON_CPU = 20e6  # parameters. A smaller model's time goes to Python, and not to its matmuls


@dataclass(frozen=True)
class Way:
    precision: str = "fp32"
    packed: bool = False  # a CPU's matrices are laid out once for oneDNN
    replayed: bool = False  # as CUDA graphs
    compiled: bool = False

    def __str__(self) -> str:
        return ", ".join([self.precision, *(name for name, on in vars(self).items() if on is True)])


def placed(model: Model, device: torch.device) -> Model:
    """Move a model to the device. One that would fill a GPU in fp32 has its matrices halved."""
    is_large = 4 * model.shape.parameters > FULL * free_bytes(device)
    can_halve = isinstance(model, Transformer | PretrainedModel)
    if can_halve and is_large and model.device.type == "cpu" != device.type:
        precision = discover().devices(cast(DeviceType, device.type))[0].precisions[0]
        precision = precision if precision == "bf16" else "fp16"
        warn(f"The model does not fit the GPU in fp32, so its weights are rounded to {precision}.")
        cast(Transformer, model).requires_grad_(False).hold_frozen_in(DTYPES[precision])
    return model.to(device)


def ways_to_try(model: Model, precision: Precision) -> list[Way]:
    """List the ways, the fastest first. The last is plain fp32."""
    kind, shape = model.device.type, model.shape
    is_small = kind == "cpu" and shape.parameters < LARGE_ON_CPU
    if not model.matmul_weights() or (is_small and precision in ("auto", "fp32")):
        return [Way()]
    names: list[str] = [precision]
    if precision == "auto":  # fp16 is the finer, and suits a model whose logits are large
        names = [x.precisions[0] for x in discover().devices(cast(DeviceType, kind))[:1]]
        names += ["fp16"] * (kind in ("cuda", "mps"))
    ways, replayed = [], kind == "cuda" and shape.is_built_in  # other caches grow at each step
    for name in (*names, "fp32"):
        has_room = 2 * shape.parameters * DTYPES[name].itemsize < free_bytes(model.device)
        packs = kind == "cpu" and torch.backends.mkldnn.is_available()
        is_held = model.matmul_weights()[0].dtype == DTYPES[name] != torch.float32
        if has_room or is_held or precision == name:  # for a copy of the weights, and the cache
            ways.append(Way(name, packed=packs and has_room, replayed=replayed))
    return list(dict.fromkeys([*ways, Way(replayed=replayed), Way()]))


def can_compile(way: Way) -> bool:
    return way.replayed and not way.compiled and bool((here := discover()).compiler and here.triton)


@dataclass(frozen=True)
class Runtime:
    """A model that is ready to decode in one way. The model itself is left as it is."""

    model: Model
    way: Way = Way()
    execution: Execution = PLAIN
    casts: dict[Tensor, Tensor] = field(default_factory=dict)

    @contextmanager
    def running(self) -> Iterator[None]:
        # Inference mode saves a CPU's time, but a user's model may keep a tensor to train with.
        is_fast = self.model.device.type == "cpu" and self.model.shape.is_built_in
        mode = torch.inference_mode() if is_fast and not self.way.replayed else torch.no_grad()
        with mode, prepared(list(self.casts), self.casts), sdpa_kernel(ATTENTION):
            yield

    def compiled(self) -> "Runtime":
        """Compile a block, which then serves every layer, any number of rows and any length."""
        use_compiler_cache()
        execution = replace(self.execution, fuse=_compiled, run_block=_compiled(PLAIN.run_block))
        return replace(self, way=replace(self.way, compiled=True), execution=execution)


@torch.no_grad()
def runtime_of(model: Model, way: Way) -> Runtime:
    dtype, weights = DTYPES[way.precision], model.matmul_weights()
    if not way.packed:
        casts = {weight: weight.to(dtype) for weight in weights if weight.itemsize > dtype.itemsize}
        return Runtime(model, way, Execution(dtype), casts)
    # torch's own matmul lays a matrix out anew at each call, which takes longer than the product.
    onednn = torch.ops.mkldnn
    packed = {id(weight): onednn._reorder_linear_weight(weight.to(dtype), 8) for weight in weights}

    def linear(x: Tensor, weight: Tensor) -> Tensor:
        y: Tensor = onednn._linear_pointwise.default(x, packed[id(weight)], None, "none", [], "")
        return y

    return Runtime(model, way, Execution(dtype, block=BlockKernels(linear=linear)))


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    from torch.fx.experimental import _config as shapes

    # By default, sizes that happen to be equal would have to stay so, and floats would be inputs.
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    settings = torch._dynamo.config.patch(specialize_float=True, recompile_limit=64)
    patched: Callable[..., Any] = shapes.patch(use_duck_shape=False)(settings(compiled))  # type: ignore[attr-defined]
    return patched


def inference_machine() -> Machine:
    """Describe the machine, and let this process use all its cores."""
    machine = discover()
    for problem in machine.problems:
        warn(problem)
    torch.set_num_threads(machine.cores)
    keep_freed_memory()
    return machine


def inference_rank() -> Rank:
    return Rank(torch.device(inference_machine().best_device))
