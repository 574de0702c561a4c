"""The process of each rank: `python -m lmkiln.training.worker FOLDER`."""

import gc
import os
import signal
import sys
from pathlib import Path

from lmkiln.errors import EXIT_REFUSED, LmkilnError, Stopped
from lmkiln.files import write_text
from lmkiln.plugins.plugin import describe_error
from lmkiln.processes import die_with_parent, end_quickly, watch_parent
from lmkiln.signals import stop_signals
from lmkiln.training.job import Control, Job


def main(control: Control) -> None:
    gc.disable()  # collecting among the imports takes a third of their time
    import torch

    from lmkiln.hardware.process import is_out_of_memory, joined, limit_allocator
    from lmkiln.training.loop import train

    gc.freeze()
    gc.enable()

    job = Job.model_validate_json(control.job.read_bytes())
    if job.is_one_rank:  # as under torchrun: if the launcher dies, it gets SIGTERM and time to save
        die_with_parent(signal.SIGTERM)
        watch_parent(signal.SIGKILL, grace=job.checkpoint.hang_seconds)
    else:
        die_with_parent(signal.SIGKILL)
    for number in stop_signals():
        signal.signal(number, lambda *_: control.stop.touch())

    def stop_requested() -> bool:
        control.stepping.touch()  # first, so that the launcher never kills a rank in mid-run
        return control.stop.exists()

    meeting = control.folder / "meeting" if job.nodes.count == 1 else None
    try:
        with joined(job.plan, int(os.environ["LOCAL_RANK"]), meeting) as rank:
            if job.plan.memory_limit:
                limit_allocator(rank.device, job.plan.memory_limit)
            try:
                train(job, rank, stop_requested, control.heartbeat.touch)
            except Stopped as stopped:
                if rank.leads or job.nodes.index:
                    write_text(control.stopped, str(stopped) if rank.leads else "Stopped.")
    except LmkilnError as error:
        write_text(control.refusal, str(error))
        sys.exit(EXIT_REFUSED)
    except Exception as error:
        if is_out_of_memory(error):
            control.out_of_memory.touch()
        # An error in the user's code would only repeat. But a failed device, or under FSDP2 a lost
        # rank, also raises inside that code, and a restart may cure those.
        elif not (isinstance(error, torch.AcceleratorError) or job.plan.shard) and (
            said := describe_error(error)
        ):
            write_text(control.refusal, said)
        raise


if __name__ == "__main__":
    main(Control(Path(sys.argv[1])))
    end_quickly()
