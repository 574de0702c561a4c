"""Child processes that neither outlive their parent nor report home."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

NO_TELEMETRY = {"DVC_NO_ANALYTICS": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
_PR_SET_PDEATHSIG = 1


def die_with_parent(how: signal.Signals) -> None:
    """Arrange for this process to get the signal `how` when its parent ends."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(how))
    else:
        threading.Thread(target=_watch_parent, args=(os.getppid(), how), daemon=True).start()


def _watch_parent(parent: int, how: signal.Signals) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), how)


def run_child(
    command: Sequence[str],
    environment: Mapping[str, str],
    *,
    cwd: Path | None = None,
    stderr: IO[bytes] | None = None,
) -> int:
    """Run a command to its end. If this process is interrupted or killed, the child is stopped."""
    with subprocess.Popen(
        command,
        env={**os.environ, **environment},
        cwd=cwd,
        stderr=stderr,
        # The kernel's request survives exec; a watching thread would not.
        preexec_fn=(lambda: die_with_parent(signal.SIGTERM)) if sys.platform == "linux" else None,
    ) as child:
        try:
            return child.wait()
        except BaseException:
            child.terminate()
            child.wait()
            raise
