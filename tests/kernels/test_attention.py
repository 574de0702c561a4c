import inspect
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch.nn.attention import varlen
from torch.nn.attention.flex_attention import create_block_mask

from lmkiln.hardware.kernels import KERNELS
from lmkiln.hardware.plan import Plan
from lmkiln.kernels.attention import Mask, block_tables, reference_attention
from tests.helpers import attention_on

CPU = torch.device("cpu")
LENGTH = 384  # three of flex's blocks, so that whole blocks are skipped
DOCUMENTS = torch.tensor([[0] * 100 + [1] * 170 + [2] * 114, [0] * 383 + [1]])
MASKS = {
    "causal": Mask(LENGTH),
    "window": Mask(LENGTH, window=50),
    "documents": Mask(LENGTH, documents=DOCUMENTS),
    "both": Mask(LENGTH, 50, DOCUMENTS),
}
HAS_WINDOWS = "window_size" in inspect.signature(varlen.varlen_attn).parameters


def attention_kernel(name, mask, device):
    return KERNELS["attention"][name].build(Plan())(mask, device, torch.float32)


def inputs(**options):
    return [torch.randn(2, heads, LENGTH, 16, **options) for heads in (4, 2, 2)]


def moved(mask, device):
    return mask if mask.documents is None else replace(mask, documents=mask.documents.to(device))


def test_a_mask_allows_earlier_keys_in_the_window_and_the_document():
    allowed = Mask(5, window=2, documents=torch.tensor([[0, 0, 0, 1, 1]])).dense(CPU)
    assert allowed[0, 0].int().tolist() == [
        [1, 0, 0, 0, 0],
        [1, 1, 0, 0, 0],
        [0, 1, 1, 0, 0],
        [0, 0, 0, 1, 0],
        [0, 0, 0, 1, 1],
    ]


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("name", ["fused", "strips", "math"])
def test_sdpa_agrees_with_the_reference(name, mask, device):
    qkv, mask = inputs(requires_grad=True, device=device), moved(mask, device)
    got = attention_kernel(attention_on(device) if name == "fused" else name, mask, device)
    assert_same_with_gradients(got(*qkv), reference_attention(*qkv, mask.dense(device)), qkv)


def assert_same_with_gradients(got, wanted, qkv):
    close = {} if got.device == CPU else {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(got, wanted, **close)
    if got.requires_grad:
        weights = torch.randn_like(got)
        gradients = (torch.autograd.grad(x, qkv, weights) for x in (got, wanted))
        torch.testing.assert_close(*gradients, **close)


@pytest.mark.parametrize("length", [100, 640, 700])
@pytest.mark.parametrize("starts", [None, [1, 127, 128], [129, 384, 511, 639]], ids=str)
def test_block_tables_are_those_of_evaluating_every_pair(length, starts):
    opens = torch.zeros(2, 700, dtype=torch.long)
    opens[1, starts or []] = 1
    documents, rows = (opens[:, :length].cumsum(1), 2) if starts else (None, None)
    for window in (None, 1, 128, 129, 130, 255, 256, 257, 400):
        mask = Mask(length, window, documents)
        allowed = replace(mask, window=window or length).dense(CPU).view(-1, length, length)
        wanted = create_block_mask(looked_up(allowed), rows, None, length, length, CPU)
        tables = block_tables(mask.first_keys(CPU))
        for kind in ("kv", "full_kv", "q", "full_q"):
            counts, indices = tables[f"{kind}_num_blocks"], tables[f"{kind}_indices"]
            assert torch.equal(counts, getattr(wanted, f"{kind}_num_blocks"))
            listed = torch.arange(indices.size(-1)) < counts[..., None]
            assert torch.equal(indices[listed], getattr(wanted, f"{kind}_indices")[listed])
            assert 0 <= indices.min() <= indices.max() < indices.size(-1)


def looked_up(allowed):
    return lambda batch, head, query, key: allowed[batch, query, key]


def test_a_kernel_that_cannot_run_raises_and_is_not_replaced():
    with pytest.raises(RuntimeError):
        attention_kernel("cudnn", MASKS["causal"], CPU)(*inputs())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mask"),
    [("flex", "causal"), ("flex", "window"), ("flex-small", "both")],
)
def test_compiled_flex_computes_the_same_mask(name, mask, device):
    device = device if device.type == "cuda" else CPU  # only on a GPU has it a backward pass
    qkv, mask = inputs(device=device, requires_grad=device != CPU), moved(MASKS[mask], device)
    got = attention_kernel(name, mask, device)(*qkv)
    assert_same_with_gradients(got, reference_attention(*qkv, mask.dense(device)), qkv)


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_varlen_is_asked_for_the_same_mask(mask, monkeypatch):
    """The kernel needs a GPU. This stand-in does what its documentation says of its arguments."""
    signature = inspect.signature(varlen.varlen_attn)

    def stand_in(*arguments, **keywords):
        given = signature.bind(*arguments, **keywords).arguments
        left, right = given.get("window_size", (-1, 0 if given.get("is_causal") else -1))
        parts = []
        for start, end in pairwise(given["cu_seq_q"].tolist()):
            allowed = torch.ones(end - start, end - start, dtype=torch.bool)
            allowed = allowed.tril(right) if right >= 0 else allowed
            allowed = allowed.triu(-left) if left >= 0 else allowed
            qkv = (given[x][None, start:end].transpose(1, 2) for x in ("query", "key", "value"))
            parts.append(reference_attention(*qkv, allowed)[0].transpose(0, 1))
        return torch.cat(parts)

    stand_in.__signature__ = signature
    monkeypatch.setattr(varlen, "varlen_attn", stand_in)
    if mask.window and not HAS_WINDOWS:
        with pytest.raises(NotImplementedError, match=r"torch 2\.11"):
            attention_kernel("varlen", mask, CPU)
        return
    qkv = inputs()
    got = attention_kernel("varlen", mask, CPU)(*qkv)
    torch.testing.assert_close(got, reference_attention(*qkv, mask.dense(CPU)))


def test_the_real_varlen_accepts_the_call():
    qkv = inputs(device="meta", dtype=torch.bfloat16)
    assert attention_kernel("varlen", Mask(LENGTH), qkv[0].device)(*qkv).shape == qkv[0].shape
