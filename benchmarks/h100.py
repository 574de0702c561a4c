"""A model of the time that an H100's kernels take, from the work that the null card is given.

A matmul takes its FLOPs at the card's measured rate, and any other kernel takes its bytes, each
tensor read or written once. For 124M steps that took 270, 361 and 244 ms on a real H100, it gives
281, 375 and 253. It leaves out the gaps between kernels. It also assumes that Triton's kernels
reach that bandwidth, and that the loss kernel's second read of a row comes from the cache.
"""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

BYTES_PER_SECOND = 2.4e12
MATMUL_FLOPS = {1: 1180e12, 2: 690e12, 4: 50e12}  # by the bytes of a factor's element
TF32_FLOPS = 345e12
TRITON_FLOPS = 600e12  # assumed: a matmul written in Triton is slower than cuBLAS's
# Of the causal half of the scores. Each is fitted to that kernel's measured time in the 124M step.
ATTENTION_FLOPS = {"flash": 180e12, "cudnn": 290e12, "flex": 410e12}
LAUNCH_SECONDS = 1.5e-6  # the least that a kernel takes
RESIDENT_WARPS, CACHE_BYTES = 132 * 64, 50 * 2**20
MATMULS = ("mm", "addmm", "bmm", "baddbmm", "_scaled_mm")
OVERWRITING = ("copy_", "zero_", "fill_", "_foreach_copy_")  # they do not read what they write


def launches() -> ctypes.c_long:
    return ctypes.c_long.in_dll(ctypes.CDLL(None), "null_launches")


def n_bytes(values: Any) -> int:
    """Count the bytes of the GPU's tensors among the values. A broadcast one is read once."""
    tensors = (x for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_cuda)
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)


class Clock(TorchDispatchMode):
    """Adds up modelled seconds, by the kind and the name of each kernel that `time` sees."""

    supports_higher_order_operators = True

    def __init__(self, attention: str, context: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.attention, self.context = attention, context
        self.seconds: dict[tuple[str, str], float] = defaultdict(float)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def time(self, work: Callable[[], object]) -> None:
        with (
            patch.object(CachingAutotuner, "run", _also(CachingAutotuner.run, self._compiled)),
            patch.object(JITFunction, "run", _also(JITFunction.run, self._triton)),
            self,
        ):
            work()

    def milliseconds(self) -> dict[str, float]:
        """Return the time of each kind of kernel."""
        kinds: dict[str, float] = {}
        for (kind, _), seconds in self.seconds.items():
            kinds[kind] = kinds.get(kind, 0) + 1e3 * seconds
        return kinds

    def _add(
        self, kind: str, name: str, moved: float, computing: float = 0, count: int = 1
    ) -> None:
        self.seconds[kind, name] += max(moved / BYTES_PER_SECOND, computing, count * LAUNCH_SECONDS)

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords, before = keywords or {}, launches().value
        if operator.namespace == "lmkiln":  # its parts are what count
            with self:
                inside = torch._C.DispatchKey.CompositeExplicitAutograd
                return operator._op_dk(inside, *arguments, **keywords)
        result = operator(*arguments, **keywords)
        if count := launches().value - before:
            self._operator(operator, arguments, result, count)
        return result

    def _operator(self, operator: Any, arguments: Any, result: Any, count: int) -> None:
        name = operator.overloadpacket.__name__
        if name.removesuffix("_") in MATMULS:
            a, b = arguments[1:3] if "add" in name else arguments[:2]
            tf32 = a.dtype == torch.float32 and torch.backends.cuda.matmul.allow_tf32
            seconds = (
                2 * a.numel() * b.size(-1) / (TF32_FLOPS if tf32 else MATMUL_FLOPS[a.itemsize])
            )
            self._add("matmul", name, n_bytes((arguments, result)), seconds)
            if count > 1:  # it copied what it adds to
                self._add("other", f"{name}'s copy", n_bytes((arguments[0], result)))
        elif "attention" in name:
            self._attention(name, arguments[0].numel(), "backward" in name)
        else:
            self._add("other", name, _operator_bytes(operator, arguments, result), count=count)

    def _attention(self, name: str, query_values: int, backward: bool) -> None:
        flops = (5 if backward else 2) * query_values * self.context
        self._add("attention", name, 0, flops / ATTENTION_FLOPS[self.attention])

    def _compiled(self, kernel: Any, *arguments: Any, **_: Any) -> None:
        name = kernel.inductor_meta["kernel_name"]
        if name.startswith("triton_tem"):  # a template, which is FlexAttention's
            self._attention(name, arguments[0].numel(), "backward" in name)
            return
        names = kernel.triton_meta["signature"]
        both_ways = [x for key, x in zip(names, arguments, strict=False) if "in_out" in key]
        whole = n_bytes((arguments, both_ways))  # Inductor counts a shifted read as another
        stated = 1e9 * kernel.inductor_meta.get("kernel_num_gb", whole)
        self._add("elementwise", name, min(whole, stated))

    def _triton(self, kernel: Any, *arguments: Any, **keywords: Any) -> None:
        if kernel.__name__ == "mlp_matmul":  # what it moves beyond a matmul overlaps nothing
            x, weight, inputs, out, backward = arguments[:5]
            self._add("matmul", kernel.__name__, 0, 2 * len(x) * weight.numel() / TRITON_FLOPS)
            self._add("elementwise", kernel.__name__, n_bytes((inputs, out) if backward else out))
            return
        if kernel.__name__ != "cross_entropy_rows":
            self._add("elementwise", kernel.__name__, n_bytes(arguments))
            return
        # It reads each row twice, and the second time from the cache only if all rows at work fit.
        logits = arguments[0]
        at_work = RESIDENT_WARPS // keywords["num_warps"] * logits[0].nbytes
        self._add("loss", kernel.__name__, logits.nbytes * (2 if at_work <= CACHE_BYTES else 3))


def _operator_bytes(operator: Any, arguments: Any, result: Any) -> int:
    name = operator.overloadpacket.__name__
    if name in ("embedding", "index", "index_select", "gather"):  # they touch only some rows
        return 2 * n_bytes(result)
    if name == "index_add_":
        return 3 * n_bytes(arguments[3])
    if name == "scatter_":  # each element that it writes costs a sector of 32 bytes
        return n_bytes(arguments[2]) + 32 * int(arguments[2].numel())
    if name == "_fused_adamw_":  # it declares that it writes the gradients, and does not
        return 7 * n_bytes(arguments[0])
    if name.endswith("_like") or name.startswith("new_"):
        return n_bytes(result)
    written = list(_written(operator, arguments))
    if name in OVERWRITING:
        return n_bytes(arguments)
    return n_bytes((arguments, written or result))


def _written(operator: Any, arguments: Any) -> Iterable[Any]:
    for declared, value in zip(operator._schema.arguments, arguments, strict=False):
        if declared.alias_info and declared.alias_info.is_write:
            yield value


def _also(method: Callable[..., Any], note: Callable[..., None]) -> Callable[..., Any]:
    def noted(*arguments: Any, **keywords: Any) -> Any:
        note(*arguments, **keywords)
        return method(*arguments, **keywords)

    return noted
