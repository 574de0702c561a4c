"""The plan that all ranks follow. Each node reads its own params.yaml, and tunes for itself."""

from collections.abc import Sequence
from pathlib import Path

from lmkiln.console import say
from lmkiln.distributed.ranks import Rank
from lmkiln.errors import LmkilnError
from lmkiln.hardware.links import Link
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.timing import measure_link
from lmkiln.training.job import Job, Spread


def agreed_plan(job: Job, rank: Rank, sequences: int) -> Plan:
    """Return this rank's plan, or raise if the nodes cannot work together."""
    _require_alike(rank, {"the recipe, data and code": Path(job.run_folder).name})
    plan = job.plan
    if job.nodes.count > 1 and all(rank.gather(bool(job.spreads))):
        plan = _fastest_spread(job.spreads, rank)
    _require_alike(
        rank,
        {
            "hardware.precision": plan.precision,
            "hardware.shard": plan.shard,
            "hardware.tensor_parallel": plan.tensor_parallel,
            "hardware.pipeline_parallel": plan.pipeline_parallel,
            "hardware.micro_batch": plan.divides_model and plan.micro_batch,
            "hardware.recompute": plan.tensor_parallel > 1 and plan.recompute,
        },
    )
    if rank.world_size > sequences * plan.tensor_parallel * plan.pipeline_parallel:
        raise LmkilnError(
            f"A step has {sequences} sequences, too few for {rank.world_size} processes. "
            "Use fewer nodes, or lower hardware.processes."
        )
    return plan.but(reduce_once=all(rank.gather(plan.reduce_once)))


def _require_alike(rank: Rank, mine: dict[str, object]) -> None:
    for theirs in rank.gather(mine):
        if differing := [key for key in mine if mine[key] != theirs[key]]:
            raise LmkilnError(f"The nodes differ in {'; '.join(differing)}. Set them alike on all.")


def _fastest_spread(spreads: Sequence[Spread], rank: Rank) -> Plan:
    """Measure the link between the nodes, and take the layout that is then predicted fastest."""
    everyones = [
        {(spread := Spread(**fields)).plan.layout: spread for fields in theirs}
        for theirs in rank.gather([spread.model_dump() for spread in spreads])
    ]
    common = [name for name in everyones[0] if all(name in theirs for theirs in everyones)]
    if len(set(rank.gather(spreads[0].plan.processes))) > 1:  # the mesh needs equal nodes
        common = [name for name in common if not everyones[0][name].plan.splits_layers]
    if not common:
        raise LmkilnError(
            "No layout suits every node. Set hardware.processes, hardware.shard, "
            "hardware.tensor_parallel and hardware.pipeline_parallel alike on all."
        )
    chosen = common[0]
    if len(common) > 1:
        link = Link(**rank.gather(measure_link(rank).model_dump())[0])
        chosen = min(common, key=lambda name: max(_cost(x[name], link) for x in everyones))
        if rank.leads:
            say(f"The link between the nodes has {link}, so the layout is {chosen}.")
    plans = [theirs[chosen].plan for theirs in everyones]
    if not (plan := plans[rank.index]).divides_model:
        return plan
    micro_batch, recompute = min(p.micro_batch for p in plans), any(p.recompute for p in plans)
    return plan.but(micro_batch=micro_batch, recompute=recompute)


def _cost(spread: Spread, link: Link) -> float:
    return spread.plan.weighed(spread.seconds + link.seconds(spread.bytes_sent, spread.messages))
