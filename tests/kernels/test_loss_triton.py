import os
import subprocess
import sys

import pytest
import torch

from lmkiln.kernels.loss import IGNORE, chunked_loss, reference_loss

triton = pytest.importorskip("triton")

SHARED_MEMORY = {
    75: 65_536,
    80: 166_912,
    86: 101_376,
    89: 101_376,
    90: 232_448,
    120: 101_376,
    "gfx942": 65_536,
}


def errors(device):
    """The largest relative error of the loss and its gradients, for each precision and size."""
    from lmkiln.kernels.loss_triton import triton_rows

    torch.manual_seed(0)
    for dtype in (torch.float32, torch.float16):
        for vocab, padded, softcap in ((300, 320, 0.0), (8200, 8256, 15.0), (4096, 4096, 15.0)):
            hidden = torch.randn(12, 16).to(device, dtype).requires_grad_()
            head = torch.randn(padded, 16).to(device).requires_grad_()
            targets = torch.tensor([IGNORE, 0, vocab - 1, *torch.randint(vocab, (9,))]).to(device)
            got = chunked_loss(hidden, head, targets, vocab, softcap, triton_rows)
            wanted = reference_loss(hidden.float(), head, targets, vocab, softcap)
            results = ([x, *torch.autograd.grad(x, (hidden, head))] for x in (got, wanted))
            pairs = zip(*results, strict=True)
            yield max(((a - b).float().norm() / b.float().norm()).item() for a, b in pairs)


def test_on_a_gpu_or_else_in_the_interpreter_it_agrees_with_the_reference(device):
    if device.type == "cuda":
        found = list(errors(device))
    else:  # Triton chooses its interpreter as a kernel is defined, so it needs a new process
        script = f"import runpy; print(*runpy.run_path({__file__!r})['errors']('cpu'))"
        variables = os.environ | {"TRITON_INTERPRET": "1"}
        output = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
        found = list(map(float, output.split()))
    assert all(error < bound for error, bound in zip(found, [1e-5] * 3 + [5e-3] * 3, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_it_compiles_within_each_gpus_shared_memory(arch):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from lmkiln.kernels.loss_triton import THREADS, cross_entropy_rows

    constants = {"VOCAB": 50_257, "PADDED": 50_304, "SOFTCAP": 15.0, "LANES": THREADS}
    constants["ROUGH"] = arch not in (75, "gfx942")
    pointers = {"logits": "*fp16" if arch == 75 else "*bf16", "targets": "*i64", "losses": "*fp32"}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(3)}  # as in a real launch
    source = ASTSource(
        cross_entropy_rows, pointers | dict.fromkeys(constants, "constexpr"), constants, aligned
    )
    target = GPUTarget("hip", arch, 64) if arch == "gfx942" else GPUTarget("cuda", arch, 32)
    kernel = triton.compile(
        source, target=target, options={"num_warps": THREADS // target.warp_size}
    )
    assert kernel.asm["hsaco" if arch == "gfx942" else "cubin"]
    assert kernel.metadata.shared <= SHARED_MEMORY[arch]
