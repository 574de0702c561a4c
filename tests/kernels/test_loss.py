import pytest
import torch

from lmkiln.hardware.process import peak_bytes
from lmkiln.kernels.fp8 import Fp8Head
from lmkiln.kernels.loss import IGNORE, chunked_loss, reference_loss, torch_rows
from lmkiln.kernels.loss_polynomial import polynomial_rows


def case(rows=600, vocab=300, padded=320, device="cpu"):
    hidden = torch.randn(rows, 32).to(device).requires_grad_()
    head = torch.randn(padded, 32).to(device).requires_grad_()
    targets = torch.randint(vocab, (rows,))
    targets[::5] = IGNORE
    return hidden, head, targets.to(device)


@pytest.mark.parametrize("softcap", [0.0, 15.0, 100.0])
@pytest.mark.parametrize("vocab", [300, 320])
def test_loss_and_gradients_agree_with_plain_pytorch(softcap, vocab, device):
    hidden, head, targets = case(vocab=vocab, device=device)
    logits = hidden @ head[:vocab].T
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    wanted = torch.nn.functional.cross_entropy(
        logits, targets, ignore_index=IGNORE, reduction="sum"
    )
    got = chunked_loss(hidden, head, targets, vocab, softcap)

    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(
        torch.autograd.grad(got / 7, (hidden, head)),
        torch.autograd.grad(wanted / 7, (hidden, head)),
    )
    with torch.no_grad():
        torch.testing.assert_close(chunked_loss(hidden, head, targets, vocab, softcap), wanted)


@pytest.mark.parametrize("softcap", [0.0, 30.0, 100.0])
def test_huge_logits_do_not_overflow(softcap, device):
    hidden, head, targets = case(device=device)
    got = chunked_loss(100 * hidden, head, targets, 300, softcap)
    torch.testing.assert_close(got, reference_loss(100 * hidden, head, targets, 300, softcap))
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(got, (hidden, head)))


@pytest.mark.slow
def test_the_row_kernel_compiles_as_it_does_for_a_gpu(device):
    hidden, head, targets = case(rows=256, device=device)
    kernels = torch_rows, torch.compile(torch_rows, fullgraph=True, dynamic=False)
    losses = [chunked_loss(hidden, head, targets, 300, 15.0, kernel) for kernel in kernels]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, (hidden, head)) for loss in losses), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("softcap", [0.0, 15.0, 100.0])
@pytest.mark.parametrize("vocab", [300, 320])
@pytest.mark.parametrize("size", [0.01, 5.0, 500.0])
def test_polynomials_give_the_same_rows(softcap, vocab, size):
    logits, targets = size * torch.randn(600, 320), case(vocab=vocab)[2]
    got = polynomial_rows(logits, targets, vocab, softcap)
    wanted = torch_rows(logits.clone(), targets, vocab, softcap)
    torch.testing.assert_close(got, wanted, atol=2e-4, rtol=2e-4)
    assert not got[1][:, vocab:].any() and not got[1][targets == IGNORE].any()


@pytest.mark.parametrize("size", [1e-3, 1.0, 1e3])
def test_the_fp8_head_is_near_the_reference_at_any_size_of_its_inputs(size, device):
    if device.type != "cuda" or torch.cuda.get_device_capability() < (8, 9):
        device = torch.device("cpu")
    hidden, head, targets = case(rows=300, device=device)  # not a multiple of 16
    given = ((size * hidden).bfloat16(), head / size / 4, targets, 300, 15.0)
    got = chunked_loss(*given, torch_rows, Fp8Head)
    wanted = reference_loss(hidden, head / 4, targets, 300, 15.0)
    assert got.item() == pytest.approx(wanted.item(), rel=5e-3)
    gradients = (torch.autograd.grad(loss, (hidden, head)) for loss in (got, wanted))
    for ours, theirs in zip(*gradients, strict=True):
        assert 0.01 < (ours - theirs).norm() / theirs.norm() < 0.06  # bf16 alone gives less


def test_padding_takes_no_probability_and_no_gradient(device):
    hidden, head, targets = case(device=device)
    before = chunked_loss(hidden, head, targets, 300, 0.0)
    with torch.no_grad():
        head[300:] = 1e3
    after = chunked_loss(hidden, head, targets, 300, 0.0)
    after.backward()
    assert after == before
    assert not head.grad[300:].any()


@pytest.mark.parametrize("training", [True, False])
def test_the_logits_are_never_held_whole(training):
    hidden, head, targets = case(rows=32768, vocab=2048, padded=2048)

    def work():
        with torch.set_grad_enabled(training):
            loss = chunked_loss(hidden, head, targets, 2048, 15.0)
        if training:
            loss.backward()

    one_chunk, everything = 1024 * 2048 * 4, 32768 * 2048 * 4
    assert one_chunk < peak_bytes(torch.device("cpu"), work, []) < everything / 6
