"""Start the ranks under torchrun, and turn their end into a result or a clear error."""

import sys
import tempfile
from pathlib import Path

from lmkiln.errors import LmkilnError
from lmkiln.hardware.host import cores
from lmkiln.processes import run_child
from lmkiln.training import worker
from lmkiln.training.job import Job


def launch(job: Job) -> None:
    with tempfile.TemporaryDirectory(prefix="lmkiln-") as name:
        folder = Path(name)
        (folder / worker.JOB_FILE).write_text(job.model_dump_json(), encoding="utf-8")
        command = [
            *(sys.executable, "-m", "torch.distributed.run"),
            f"--nproc-per-node={job.plan.processes}",
            # A file store: torchrun's TCP store listens on every interface, even with --standalone.
            *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"),
            f"--rdzv-endpoint={folder / 'rendezvous'}",
            f"--log-dir={folder / 'logs'}",
            *("-m", worker.__name__, name),
        ]
        environment = {
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
            "OMP_NUM_THREADS": str(max(1, cores() // job.plan.processes)),
        }
        # Held back, because torchrun buries a rank's one-line refusal under its own traceback.
        with (folder / "stderr").open("wb") as stderr:
            code = run_child(command, environment, stderr=stderr)
        if (refusal := folder / worker.REFUSAL_FILE).exists():
            raise LmkilnError(refusal.read_text(encoding="utf-8"))
        sys.stderr.write((folder / "stderr").read_text(errors="replace"))
        if code:
            raise LmkilnError(f"Training failed: torchrun ended with code {code}, as shown above.")
