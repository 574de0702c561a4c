"""A pipeline takes a step's micro-batches in rounds.

torch keeps buffers for every micro-batch of a schedule, so a schedule cannot span a step of
hundreds. Between two rounds the pipeline drains, which idles each stage for (stages - 1)
micro-batches.
"""

ROUND_PER_STAGE = 8  # micro-batches at most, which idles the stages for under a ninth of the time


def rounds_of(micro_batches: int, stages: int, per_stage: int = ROUND_PER_STAGE) -> tuple[int, int]:
    """Return the number of rounds, and the micro-batches in each. Padding makes up the rest."""
    rounds = -(-micro_batches // (per_stage * stages))
    return rounds, max(stages, -(-micro_batches // max(1, rounds)))
