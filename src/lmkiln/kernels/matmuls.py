"""Switches for the library and the rounding of fp32 matmuls: TF32 on a GPU, oneDNN on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def tf32_matmuls(enabled: bool) -> Iterator[None]:
    """Round the factors of fp32 matmuls to 10 bits. It is global, so autograd's threads see it."""
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = enabled
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


@contextmanager
def onednn_matmuls(enabled: bool) -> Iterator[None]:
    """Use oneDNN in place of MKL, which is slow on AMD's CPUs. This is global too.

    torch sends fp32 matmuls to oneDNN only if it may also round their factors to bf16. oneDNN does
    that only on AMX, so check `onednn_is_usable` first.
    """
    settings: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = settings.fp32_precision
    settings.fp32_precision = "bf16" if enabled else before
    try:
        yield
    finally:
        settings.fp32_precision = before


def onednn_is_usable() -> bool:
    """Return whether this CPU's matmuls reach oneDNN under `onednn_matmuls`, and keep all of fp32.

    On x86 they need AVX-512. Without it, MKL is as fast.
    """
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    a, b = torch.randn(2, 512, 512, generator=torch.Generator().manual_seed(0))
    with onednn_matmuls(True):
        product = a @ b
    return bool(product.double().dist(a.double() @ b.double()) < 1e-5 * product.norm())
