import pytest
import torch

from lmkiln.optim.gradients import Gradients
from lmkiln.optim.muon import Muon, orthogonalise
from lmkiln.optim.schedule import lr_factor


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_muon_agrees_with_torchs(dtype):
    start = [torch.randn(shape) for shape in ((48, 16), (48, 16), (16, 64), (32, 32))]
    ours, theirs = ([w.clone().requires_grad_() for w in start] for _ in range(2))
    muon = Muon(ours, momentum=0.9, weight_decay=0.1, dtype=dtype)
    reference = torch.optim.Muon(theirs, lr=0.02, momentum=0.9, weight_decay=0.1)
    for _ in range(5):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        muon.step(0.02)
        reference.step()
    for a, b, w in zip(ours, theirs, start, strict=True):
        assert (a - b).norm() / (b - w).norm() < 0.03  # torch's iterates in bf16


def test_orthogonalising_applies_the_quintic_to_the_singular_values():
    matrices = torch.randn(3, 40, 24, dtype=torch.float64)
    u, s, vh = torch.linalg.svd(matrices, full_matrices=False)
    s = s / s.norm(dim=1, keepdim=True)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    torch.testing.assert_close(orthogonalise(matrices), u * s[:, None] @ vh)
    assert not orthogonalise(torch.zeros(1, 4, 4)).any()


def test_the_schedule_warms_up_holds_and_decays():
    def factors(**keys):
        return [lr_factor(step, 10, **keys) for step in range(10)]

    linear = factors(warmup=0.2, decay=0.4, final=0.0, curve="linear")
    assert linear == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    cosine = factors(warmup=0.2, decay=1.0, final=0.1, curve="cosine")
    assert [cosine[2], cosine[6], cosine[9]] == pytest.approx([1, 0.55, 0.13425], abs=1e-5)
    assert factors(warmup=0.0, decay=0.0, final=0.0, curve="linear") == [1] * 10


def test_autograd_adds_into_the_one_buffer():
    a, b = torch.ones(3, requires_grad=True), torch.ones(40, 40, requires_grad=True)
    gradients = Gradients([a, b])
    for _ in range(2):
        (a.sum() + 2 * b.sum()).backward()
    gradients.loss += 5
    assert gradients.loss_and_norm() == pytest.approx((5, (3 * 2**2 + 1600 * 4**2) ** 0.5))
    gradients.clear()
    assert not b.grad.any()
