"""Two hosts on one machine, each in namespaces of its own. They reach nothing but each other.

As on Debian, each resolves its own name to 127.0.1.1. Its first interface leads nowhere.
"""

import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

NAMES = ("first", "second")
IPV4 = ("10.1.0.1", "10.1.0.2")
IPV6 = ("fd00::1", "fd00::2")  # on a link of their own
UNSHARE = ("unshare", "--net", "--mount", "--uts")


class Host:
    def __init__(self, pid):
        self.pid = pid
        self.entering = ("nsenter", f"--target={pid}", "--preserve-credentials", "--user")

    def within(self, folder=None):
        """The words that run a command on this host."""
        return (*self.entering, *UNSHARE[1:], "env", f"--chdir={folder or Path.cwd()}")

    def bytes_received(self, interface):
        table = Path(f"/proc/{self.pid}/net/dev").read_text()
        return int(table.partition(f"{interface}:")[2].split()[0])

    def shell(self, *lines):
        subprocess.run([*self.within(), "sh", "-ec", "\n".join(lines)], check=True)


@contextmanager
def _host(*command):
    """The namespaces last until their one process finds its input closed."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*command, "sh", "-c", "echo; read _"], **pipes) as keeper:
        if not keeper.stdout.readline():
            pytest.skip("cannot make network namespaces")
        yield Host(keeper.pid)


@contextmanager
def two_hosts(folder):
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("cannot make network namespaces without util-linux and iproute2")
    with ExitStack() as stack:
        first = stack.enter_context(_host(*UNSHARE, "--map-root-user"))
        second = stack.enter_context(_host(*first.entering, *UNSHARE))
        for n, host in enumerate((first, second)):
            names = f"127.0.0.1 localhost\n127.0.1.1 {NAMES[n]}\n{IPV4[1 - n]} {NAMES[1 - n]}\n"
            (file := folder / NAMES[n]).write_text(names)
            host.shell(
                f"hostname {NAMES[n]}",
                f"mount --bind '{file}' /etc/hosts",
                "ip link add name eth0 type veth peer name nowhere",
                f"ip address add 10.2.{n}.1/24 dev eth0",
            )
        links = ("eth4", "eth6")
        first.shell(
            *(f"ip link add name {x} type veth peer name {x} netns {second.pid}" for x in links)
        )
        for n, host in enumerate((first, second)):
            host.shell(
                f"ip address add {IPV4[n]}/24 dev eth4",
                f"ip address add {IPV6[n]}/64 dev eth6 nodad",
                *(f"ip link set {x} up" for x in ("lo", "eth0", "nowhere", *links)),
            )
        yield first, second
