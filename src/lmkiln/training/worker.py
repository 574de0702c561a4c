"""What torchrun starts for each rank: `python -m lmkiln.training.worker FOLDER`."""

import os
import signal
import sys
from pathlib import Path

from lmkiln.errors import EXIT_REFUSED, LmkilnError
from lmkiln.files import write_text
from lmkiln.hardware.memory import limit_allocator
from lmkiln.hardware.ranks import joined
from lmkiln.processes import die_with_parent
from lmkiln.training.job import Job
from lmkiln.training.loop import train

JOB_FILE = "job.json"
REFUSAL_FILE = "refusal.txt"


def main(folder: Path) -> None:
    die_with_parent(signal.SIGKILL)
    job = Job.model_validate_json((folder / JOB_FILE).read_bytes())
    try:
        with joined(job.plan, int(os.environ["RANK"]), folder / "meeting") as rank:
            if job.plan.memory_limit:
                limit_allocator(rank.device, job.plan.memory_limit)
            train(job, rank)
    except LmkilnError as error:
        write_text(folder / REFUSAL_FILE, str(error))
        sys.exit(EXIT_REFUSED)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
