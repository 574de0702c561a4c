import pytest
import torch

from lmkiln.hardware import host
from lmkiln.hardware.process import free_bytes, is_out_of_memory


@pytest.mark.parametrize(
    ("message", "wanted"),
    [
        ("MPS backend out of memory (MPS allocated: 17.6 GB, max allowed: 18.1 GB)", True),
        ("Invalid buffer size: 19.38 GiB", True),
        ("Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)", True),
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("ncclUnhandledCudaError: Cuda failure 2 'out of memory'", True),
        ("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED", False),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_running_out_of_memory_is_recognised_in_each_librarys_words(message, wanted):
    assert is_out_of_memory(RuntimeError(message)) == wanted
    (wrapped := RuntimeError("[Stage 1] failed to run forward")).__cause__ = RuntimeError(message)
    assert is_out_of_memory(wrapped) == wanted


def test_a_macs_budget_does_not_depend_on_what_happens_to_be_free(monkeypatch):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 12 * 2**30)
    monkeypatch.setattr(host, "free_memory_bytes", lambda: 2**30)
    assert free_bytes(torch.device("mps")) == 12 * 2**30
