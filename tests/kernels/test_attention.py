import inspect
from itertools import pairwise

import pytest
import torch
from torch.nn.attention import varlen

from lmkiln.kernels.attention import reference_attention
from lmkiln.kernels.masks import Mask, attention_kernel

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


def inputs(**options):
    return [torch.randn(2, heads, LENGTH, 16, **options) for heads in (4, 2, 2)]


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
@pytest.mark.parametrize("name", ["flash", "strips", "math"])
def test_sdpa_agrees_with_the_reference(name, mask):
    qkv = inputs(requires_grad=True)
    got, wanted = (
        attention_kernel(name, mask, CPU)(*qkv),
        reference_attention(*qkv, mask.dense(CPU)),
    )
    weights = torch.randn_like(got)
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(
        torch.autograd.grad(got, qkv, weights), torch.autograd.grad(wanted, qkv, weights)
    )


def test_a_kernel_that_cannot_run_raises_and_is_not_replaced():
    with pytest.raises(RuntimeError):
        attention_kernel("cudnn", MASKS["causal"], CPU)(*inputs())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mask"),
    [("flex", "causal"), ("flex", "window"), ("flex", "documents"), ("flex-small", "both")],
)
def test_compiled_flex_computes_the_same_mask(name, mask):
    qkv, mask = inputs(), MASKS[mask]
    got = attention_kernel(name, mask, CPU)(*qkv)
    torch.testing.assert_close(got, reference_attention(*qkv, mask.dense(CPU)))


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_varlen_is_asked_for_the_same_mask(mask, monkeypatch):
    """The kernel needs a card. This stand-in does what its documentation says of its arguments."""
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
