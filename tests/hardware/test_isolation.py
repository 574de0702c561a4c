import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from lmkiln.hardware import nvidia
from lmkiln.hardware.discovery import check_all_reduce, checked_link
from lmkiln.hardware.isolation import Failure, bytes_saved_by_fork, run_isolated
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.probe import known_probe, probe
from lmkiln.hardware.process import process_peak_bytes
from lmkiln.processes import is_alive
from tests.helpers import wait_until

PAIR = Plan(processes=2)


def crash(rank):
    os.kill(os.getpid(), signal.SIGSEGV)


def exhaust(rank):
    return torch.empty(2**60, dtype=torch.uint8) if rank.index == 1 else rank.sum(1)


def hang(rank):
    time.sleep(600)


def listening(rank):
    sockets = psutil.Process().net_connections()
    return os.getpid(), {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN}


def copies_zeros(rank):
    dist.all_reduce = lambda values: values.zero_()
    return checked_link(rank)


def hangs_with_peer_to_peer(rank):
    return checked_link(rank) if os.environ.get("NCCL_P2P_DISABLE") else hang(rank)


@pytest.mark.parametrize(
    ("work", "deadline", "kind"),
    [(crash, 120, "failed"), (exhaust, 120, "out of memory"), (hang, 1, "hung")],
)
def test_a_fault_costs_only_its_own_work(work, deadline, kind):
    with pytest.raises(Failure) as failure:
        run_isolated(work, PAIR, deadline)
    assert failure.value.kind == kind


def test_ranks_listen_on_loopback_only_and_do_not_survive():
    for pid, addresses in run_isolated(listening, PAIR, 120):
        assert addresses and addresses <= {"127.0.0.1", "::1"}
        assert not psutil.pid_exists(pid)


def test_a_wrong_sum_is_a_failure_after_one_retry():
    result, link = check_all_reduce(PAIR, copies_zeros)
    assert (result.bytes_per_second, link, len(result.failures)) == (None, None, 2)


@pytest.mark.slow
def test_a_hung_all_reduce_is_retried_without_peer_to_peer():
    result, link = check_all_reduce(PAIR, hangs_with_peer_to_peer, deadline=12)
    assert result.bytes_per_second == link.bytes_per_second > 0 and not result.peer_to_peer
    assert len(result.failures) == 1


def test_the_ceiling_is_measured_once_for_a_machine(here):
    assert here.matmul_ceiling("cpu", "fp32", 2) == here.cpu.matmul_flops["fp32"] > 0
    assert probe() == here


def test_a_change_that_may_alter_the_machine_has_it_described_again(here, monkeypatch):
    assert probe() == known_probe() == here
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "7")
        assert known_probe() is None
    with monkeypatch.context() as patch:
        patch.setattr(nvidia, "gpus", lambda: [nvidia.Gpu("another", "580", 90)])
        assert known_probe() is None
    monkeypatch.setattr(psutil, "boot_time", lambda: 0)
    assert known_probe() is None
    assert probe() == known_probe() == here  # it is the same machine, so nothing is measured


# The matmul starts OpenMP's threads, after which a plain fork would hang in its own.
FORKING = """
import os, pathlib, sys, time, torch
from lmkiln.hardware.isolation import Failure, forking_from_here, run_isolated
from lmkiln.hardware.plan import Plan
from lmkiln.signals import unwind_on_signals

def multiply(rank):
    return (torch.ones(512, 512) @ torch.ones(512, 512))[0, 0].item(), MARK
def crash(rank):
    os.abort()
def hang(rank):
    pathlib.Path(sys.argv[1]).touch()
    time.sleep(600)

MARK = "inherited"
unwind_on_signals()
with forking_from_here(True):
    multiply(None)
    for work, deadline in (crash, 60), (hang, 1):
        try:
            run_isolated(work, Plan(processes=2), deadline)
        except Failure as failure:
            print(failure.kind)
    pathlib.Path(sys.argv[1]).unlink(missing_ok=True)
    print(run_isolated(multiply, Plan(), 60), flush=True)
    run_isolated(hang, Plan(processes=2), 600)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_work_forked_from_a_copy_fails_alone_and_ends_with_its_process(number, tmp_path):
    command = [sys.executable, "-c", FORKING, tmp_path / "hanging"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        said = [process.stdout.readline().strip() for _ in range(3)]
        wait_until(lambda: process.poll() or (tmp_path / "hanging").exists(), "the last work")
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
    assert said == ["failed", "hung", "[(512.0, 'inherited')]"] and len(family) == 3
    wait_until(lambda: not any(map(is_alive, family)), "every process to end")


def weigh(rank):
    return process_peak_bytes(rank.device) + bytes_saved_by_fork(Plan())


def test_isolated_work_weighs_what_a_fresh_process_does():
    code = (
        "import torch, pytest, lmkiln.hardware.process as memory;"
        "print(memory.process_peak_bytes(torch.device('cpu')))"
    )
    fresh = int(subprocess.check_output([sys.executable, "-c", code]))
    assert run_isolated(weigh, Plan(), 120)[0] == pytest.approx(fresh, rel=0.15)
