"""A CPU's fp32 matmuls through oneDNN, where torch would call MKL, which is slow on AMD's CPUs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def onednn_matmuls(enabled: bool) -> Iterator[None]:
    """Switch them on or off, for all threads.

    torch hands fp32 matmuls to oneDNN only along with permission to round their factors to bf16.
    oneDNN uses that permission only on AMX, so `is_usable` must vouch for a CPU.
    """
    settings: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = settings.fp32_precision
    settings.fp32_precision = "bf16" if enabled else before
    try:
        yield
    finally:
        settings.fp32_precision = before


def is_usable() -> bool:
    """Return whether this CPU's matmuls reach oneDNN under `onednn_matmuls`, and keep all of fp32.

    On x86 they need AVX-512. Without it, MKL is as fast.
    """
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    a, b = torch.randn(2, 512, 512, generator=torch.Generator().manual_seed(0))
    with onednn_matmuls(True):
        product = a @ b
    return bool(product.double().dist(a.double() @ b.double()) < 1e-5 * product.norm())
