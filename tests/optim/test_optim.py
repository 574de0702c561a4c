import pytest
import torch

from lmkiln.distributed.data_parallel import Gradients
from lmkiln.optim.adamw import WhitenedAdam
from lmkiln.optim.muon import Muon
from lmkiln.optim.roots import inverse_fourth_root, orthogonalise
from lmkiln.training.config import lr_factor


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_muon_takes_torchs_step_evened_out_between_neurons(dtype):
    start = [torch.randn(shape) for shape in ((48, 16), (48, 16), (16, 64), (32, 32))]
    ours, wanted = ([w.clone() for w in start] for _ in range(2))
    steps, powers = [torch.zeros_like(w) for w in start], [0] * len(start)
    muon = Muon(dict.fromkeys(ours, ()), momentum=0.9, weight_decay=0.1, dtype=dtype)
    reference = torch.optim.Muon(steps, lr=0.02, momentum=0.9, weight_decay=0)
    for _ in range(5):
        for weight, step in zip(ours, steps, strict=True):
            uneven = torch.linspace(0.2, 1, len(step))[:, None] * torch.linspace(1, 2, step.size(1))
            weight.grad = step.zero_().grad = torch.randn_like(step) * uneven
        muon.step(0.02)
        reference.step()
        for n, step in enumerate(steps):
            across = 1 if step.size(0) >= step.size(1) else 0
            powers[n] = 0.95 * powers[n] + 0.05 * step.square().mean(across, keepdim=True)
            even = step / powers[n].sqrt()
            wanted[n] = wanted[n] * (1 - 0.02 * 0.1) + even * step.norm() / even.norm()
    for a, b, w in zip(ours, wanted, start, strict=True):
        assert (a - b).norm() / (b - w).norm() < 0.03  # torch's iterates in bf16


@pytest.mark.parametrize("parts", [(16, 16, 16), (16, 8, 8)])
def test_muon_orthogonalises_the_parts_of_a_fused_matrix_apart(parts, monkeypatch):
    monkeypatch.setattr("lmkiln.optim.muon._normalise_neurons", lambda *_: None)
    fused, plain = torch.zeros(2, sum(parts), 16).unbind()
    fused.grad = plain.grad = torch.randn_like(fused) * torch.logspace(-2, 0, len(fused))[:, None]
    Muon({fused: parts, plain: ()}, momentum=0.9, weight_decay=0).step(1)
    apart = torch.cat([quintic_of(part[None])[0] for part in fused.grad.split(parts)])
    together = quintic_of(plain.grad[None])[0] * (sum(parts) / 16) ** 0.5
    torch.testing.assert_close(-fused, apart.float(), atol=1e-3, rtol=0)
    torch.testing.assert_close(-plain, together.float(), atol=1e-3, rtol=0)


def quintic_of(matrices):
    u, s, vh = torch.linalg.svd(matrices.double(), full_matrices=False)
    s = s / s.norm(dim=1, keepdim=True)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return u * s[:, None] @ vh


@pytest.mark.parametrize("sides", [(40, 24), (24, 96), (30, 24), (24, 24)])
def test_orthogonalising_applies_the_quintic_to_the_singular_values(sides):
    matrices = torch.randn(3, *sides, dtype=torch.float64)
    torch.testing.assert_close(orthogonalise(matrices), quintic_of(matrices))
    assert not orthogonalise(torch.zeros(1, *sides)).any()


@pytest.mark.parametrize("decades", [2, 4, 12])
def test_orthogonalising_in_fp32_is_accurate_however_the_singular_values_spread(decades):
    u, _, vh = torch.linalg.svd(torch.randn(2, 512, 128), full_matrices=False)
    matrices = u * torch.logspace(-2, -2 - decades, 128) @ vh
    wanted = quintic_of(matrices)
    assert (orthogonalise(matrices) - wanted).norm() / wanted.norm() < 5e-3


def root_of(covariance):
    values, vectors = torch.linalg.eigh(covariance.double())
    roots = (values / values.mean() + 0.03) ** -0.25
    return (vectors * (roots / roots.square().mean().sqrt()) @ vectors.T).float()


@pytest.mark.parametrize(("width", "rank"), [(16, 64), (128, 1), (768, 40)])
def test_the_inverse_root_is_that_of_a_decomposition(width, rank):
    samples = 1e-4 * torch.randn(rank, width)
    covariance = samples.T @ samples
    wanted = root_of(covariance)
    assert (inverse_fourth_root(covariance, 0.03) - wanted).norm() / wanted.norm() < 1e-3
    torch.testing.assert_close(inverse_fourth_root(0 * covariance, 0.03), torch.eye(width))


def test_the_heads_step_is_torchs_adam_between_two_whitenings():
    head, wanted, step = torch.zeros(3, 200, 16).unbind()
    ours, mixing, covariance = WhitenedAdam(head, 0.02, (0.8, 0.99)), torch.randn(16, 16), 0
    adam = torch.optim.Adam([step], 0.01, (0.8, 0.99))
    for n in range(12):
        head.grad = torch.randn(200, 16) @ mixing.roll(n // 3, 1)
        if n % 10 == 0:
            covariance = 0.6 * covariance + 0.4 * head.grad.T @ head.grad
        step.zero_().grad = head.grad @ root_of(covariance)
        adam.step()
        wanted += step @ root_of(covariance)
        if ours.count_step():
            ours.renew()
        ours.step(0.5)
    assert (head - wanted).norm() / wanted.norm() < 1e-3


def test_no_gradient_means_no_step():
    matrix, head = torch.ones(32, 8), torch.ones(32, 8)
    matrix.grad = head.grad = torch.zeros(32, 8)
    Muon({matrix: ()}, momentum=0.9, weight_decay=0).step(0.02)
    (adam := WhitenedAdam(head, 0.02, (0.8, 0.99))).renew()
    adam.step(1)
    assert matrix.eq(1).all() and head.eq(1).all()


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
