"""What the set-up chooses for described machines, and whether uv finds wheels for that choice."""

import os
import subprocess
import sys
from functools import cache

import pytest

from lmkiln.hardware.nvidia import CUDA_12_PINS, CUDA_13_PINS, Gpu
from lmkiln.installer.wheels import OLDEST_PYTHON, Host, SetupError, choose, dotted, major_minor
from tests.installing import CHECKOUT, UV, needs_uv

EXTRAS = ["dev", "mlx", "s3", "tensorboard", "wandb"]


def linux(glibc, *gpus, processor="x86_64"):
    return Host("Linux", processor, (2, glibc), gpus)


def mac(release, processor="arm64"):
    return Host("Darwin", processor, (release, 0))


def h100(driver):
    return Gpu("H100", driver, 90)


GTX_1080 = Gpu("GTX 1080", "570.86", 61)
MLX = "mlx is left out, with its tests: it needs"
SUPPORTED = {  # the host, its pins, its newest Python, and words from each note
    "Ubuntu 22.04": (linux(35, h100("580.65")), CUDA_13_PINS, "3.14", []),
    "an old driver": (linux(35, h100("535.104")), CUDA_12_PINS, "3.14", []),
    "RHEL 9": (linux(34), CUDA_13_PINS, "3.14", [f"{MLX} glibc 2.35"]),
    "Ubuntu 20.04": (linux(31), CUDA_13_PINS, "3.14", [MLX]),
    "RHEL 8": (linux(28, h100("550.54")), CUDA_12_PINS, "3.14", [MLX]),
    "GTX 1080": (linux(35, GTX_1080, GTX_1080), CUDA_13_PINS, "3.14", ["CUDA 12.6 build"]),
    "aarch64": (linux(28, h100("580.65"), processor="aarch64"), CUDA_13_PINS, "3.14", [MLX]),
    "aarch64, old driver": (
        linux(35, h100("550.54"), processor="aarch64"),
        CUDA_13_PINS,
        "3.14",
        ["needs driver 580 or later, and a T4 or newer. Until then lmkiln uses the CPU."],
    ),
    "macOS 14": (mac(14), CUDA_13_PINS, "3.14", []),
    "macOS 13": (mac(13), CUDA_12_PINS, "3.13", ["The GPU needs macOS 14", f"{MLX} macOS 14"]),
    "macOS 12": (mac(12), CUDA_12_PINS, "3.13", ["the CPU", MLX, "wandb is left out"]),
}
REFUSED = {
    "Intel Mac": (mac(15, "x86_64"), "Apple silicon"),
    "macOS 11": (mac(11), "macOS 12 or later, and this machine has macOS 11"),
    "CentOS 7": (linux(17), "glibc 2.28 or later, and this machine has glibc 2.17"),
    "Alpine": (Host("Linux", "x86_64", ()), "has another C library"),
    "Windows": (Host("Windows", "AMD64", ()), "use WSL 2"),
    "RISC-V": (linux(39, processor="riscv64"), "no wheels for riscv64"),
}


@pytest.mark.parametrize("name", SUPPORTED)
def test_a_machine_gets_what_works_and_hears_what_it_goes_without(name):
    host, pins, newest_python, notes = SUPPORTED[name]
    choice = choose(host, EXTRAS)
    assert (choice.pins, dotted(choice.newest_python)) == (pins, newest_python)
    for note, words in zip(choice.notes, notes, strict=True):
        assert words in note and "\n" not in note
    assert choice.extras == [e for e in EXTRAS if f"{e} is left out" not in str(choice.notes)]


@pytest.mark.parametrize("name", REFUSED)
def test_a_machine_without_wheels_hears_what_is_needed(name):
    host, words = REFUSED[name]
    with pytest.raises(SetupError, match=f"^lmkiln needs .*{words}.*$"):
        choose(host, [])


def test_pins_that_are_asked_for_are_taken_but_never_leave_a_gpu_idle_in_silence():
    choice = choose(linux(35, h100("580.65"), processor="aarch64"), [], CUDA_12_PINS)
    assert choice.pins == CUDA_12_PINS and "built for the CPU only" in choice.notes[0]
    assert "needs CUDA 12" in choose(linux(35, h100("535.104")), [], CUDA_13_PINS).notes[0]


def test_versions_are_read_as_systems_spell_them():
    spelt = ("13.6.1", "14", "Python 3.15.0rc1\n", "")
    assert list(map(major_minor, spelt)) == [(13, 6), (14, 0), (3, 15), ()]


@cache
def resolve(host, python, pins, extras=()):
    """What uv would install there from wheels alone, or else its explanation."""
    processor, variables = host.processor.replace("arm64", "aarch64"), dict(os.environ)
    if host.system == "Darwin":
        target = f"{processor}-apple-darwin"
        variables["MACOSX_DEPLOYMENT_TARGET"] = dotted(host.release)
    elif host.release:
        target = f"{processor}-manylinux_2_{host.release[1]}"
    else:
        target = f"{processor}-unknown-linux-musl"
    command = [
        *(UV, "pip", "compile", "pyproject.toml", "--quiet", "--no-header", "-c", pins),
        *(f"--python-platform={target}", f"--python-version={dotted(python)}"),
        f"--python={sys.executable}",  # or uv spends seconds looking for one of that version
        *("--only-binary=:all:", "--no-binary=antlr4-python3-runtime"),  # which is pure Python
        *(f"--extra={extra}" for extra in extras),
    ]
    done = subprocess.run(command, cwd=CHECKOUT, env=variables, capture_output=True, text=True)
    return done.stdout + done.stderr


@pytest.mark.slow
@needs_uv
@pytest.mark.parametrize("name", SUPPORTED)
def test_every_choice_has_wheels_and_what_it_leaves_out_has_none(name):
    choice = choose(SUPPORTED[name][0], EXTRAS)
    host = SUPPORTED[name][0]._replace(gpus=())  # machines that differ in no more share answers
    for python in (OLDEST_PYTHON, choice.newest_python):
        found = resolve(host, python, choice.pins, tuple(choice.extras))
        assert "\ntorch==" in found, found
        assert ("\nnvidia-cudnn" in found) == (host.system == "Linux")
    for extra in set(EXTRAS) - set(choice.extras):
        assert "No solution" in resolve(host, OLDEST_PYTHON, choice.pins, (extra,))


@pytest.mark.slow
@needs_uv
@pytest.mark.parametrize("name", ["Intel Mac", "macOS 11", "CentOS 7", "Alpine"])
def test_a_refused_machine_has_no_wheels_with_either_pins(name):
    for pins in (CUDA_13_PINS, CUDA_12_PINS):
        assert "No solution" in resolve(REFUSED[name][0], OLDEST_PYTHON, pins)


@pytest.mark.slow
@needs_uv
def test_the_pythons_and_pins_that_are_passed_over_would_not_work():
    assert "No solution" in resolve(linux(35), (3, 15), CUDA_13_PINS)
    assert "No solution" in resolve(mac(13), (3, 14), CUDA_12_PINS)
    assert "No solution" in resolve(mac(13), OLDEST_PYTHON, CUDA_13_PINS)
    found = resolve(linux(35, processor="aarch64"), OLDEST_PYTHON, CUDA_12_PINS)
    assert "\ntorch==" in found and "\nnvidia-" not in found
