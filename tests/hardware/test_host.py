import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from lmkiln.hardware import discovery, host, nvidia


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step\n",
            "sys/fs/cgroup/job/step/cpu.max": "max 100000\n",
            "sys/fs/cgroup/job/step/memory.max": "max\n",
            "sys/fs/cgroup/job/cpu.max": "50000 100000\n",
            "sys/fs/cgroup/job/memory.max": "1073741824\n",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1\n",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000\n",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1073741824\n",
        },
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_a_containers_limits_are_respected(files, tmp_path):
    assert (host.cores(tree(tmp_path, files)), host.memory_bytes(tmp_path)) == (1, 2**30)


def test_a_missing_compiler_is_noticed(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert host.compiler() is None


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Puts an nvidia-smi on PATH that lists the given GPU."""

    def install(line):
        tree(tmp_path, {"nvidia-smi": f"#!/bin/sh\necho '{line}'\n"})
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    return install


@pytest.mark.parametrize(
    ("gpu", "pins"),
    [
        ("NVIDIA GeForce RTX 4090, 580.65.06, 8.9", "constraints.txt"),
        ("NVIDIA GeForce RTX 4090, 550.54.15, 8.9", "constraints-cuda12.txt"),
        ("Tesla V100-SXM2-16GB, 580.65.06, 7.0", "constraints-cuda12.txt"),
        ("No devices were found", "constraints.txt"),
    ],
)
def test_setup_picks_the_pins_by_driver_and_gpu(gpu, pins, driver):
    driver(gpu)
    assert (
        subprocess.check_output([sys.executable, "-IS", nvidia.__file__], text=True) == pins + "\n"
    )


def test_a_gpu_that_torch_cannot_use_is_reported_unless_it_is_hidden(driver, monkeypatch):
    driver("NVIDIA RTX A6000, 535.104.05, 8.6")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    (problem,) = discovery.discover().problems
    assert "RTX A6000" in problem and "torch==2.10.0" in problem
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert discovery.discover().problems == []


@pytest.mark.parametrize(("minor", "usable"), [(5, True), (0, False)], ids=["T4", "V100"])
def test_a_gpu_is_judged_by_its_capability_not_by_its_claims(minor, usable, driver, monkeypatch):
    driver(f"Tesla, 580.1, 7.{minor}")
    gpu = SimpleNamespace(
        name="Tesla", major=7, minor=minor, total_memory=2**34, shared_memory_per_block_optin=65_536
    )
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for name, value in {
        "is_available": True,
        "is_bf16_supported": True,
        "device_count": 1,
        "get_arch_list": ["sm_75", "sm_90a", "compute_120"],
        "get_device_properties": gpu,
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    machine = discovery.discover()
    if usable:
        assert machine.accelerators[0].precisions == ["fp16", "fp32"]
    else:
        assert machine.best_device == "cpu" and "needs CUDA 12" in machine.problems[0]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it is GNU OpenMP's setting")
@pytest.mark.parametrize(
    ("chosen", "spins"),
    [({}, 1000), ({"OMP_WAIT_POLICY": "PASSIVE"}, 0), ({"GOMP_SPINCOUNT": "5"}, 5)],
)
def test_torchs_threads_spin_briefly_unless_the_user_chose(chosen, spins):
    variables = {name: x for name, x in os.environ.items() if "OMP_" not in name}
    variables |= chosen | {"OMP_DISPLAY_ENV": "verbose"}
    command = [sys.executable, "-c", "import lmkiln.training.step"]
    shown = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", shown.stderr)) == {str(spins)}
