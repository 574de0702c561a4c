"""Plots of a run's log, as data URLs."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, cast

from lmkiln.report.page import BLUE, GREY, RED, data_url, new_axes
from lmkiln.training.history import LogRow, validation_curve

POINTS = 500
MOST_NAMED = 8  # layers in a legend, besides the first and last blocks
LEAST_SPAN = 1.0  # nats on the axis, so that a run which learnt nothing looks flat

Log = Sequence[Mapping[str, Any]]


def averaged(log: Log, key: str, points: int = POINTS) -> dict[int, float]:
    """Return a curve by step. A long run is averaged in spans."""
    rows = [row for row in log if "skipped" not in row]
    span = len(rows) // points + 1
    spans = (rows[start : start + span] for start in range(0, len(rows), span))
    return {part[-1]["step"]: statistics.fmean(row[key] for row in part) for part in spans}


def validated(log: Log) -> dict[int, float]:
    return validation_curve(cast(list[LogRow], log))


def loss_axes(log: Log, label: str = "loss", *, from_scratch: bool = True) -> Any:
    """Plot the training and validation losses, and the level of the model before training."""
    axes, training, held_out = new_axes("step", label), averaged(log, "loss"), validated(log)
    axes.plot(training.keys(), training.values(), BLUE, linewidth=1, label="training")
    axes.plot(held_out.keys(), held_out.values(), "o-", color=RED, markersize=3, label="validation")
    if training:
        level = held_out.get(0, next(iter(training.values())))  # older logs lack step 0
        name = "untrained" if from_scratch else "before"
        axes.axhline(level, color=GREY, linestyle="--", linewidth=1, label=name)
    widen(axes)
    axes.legend(frameon=False)
    return axes


def widen(axes: Any) -> None:
    low, high = axes.get_ylim()
    spare = max(0, LEAST_SPAN - (high - low))
    axes.set_ylim(max(0, low - 0.8 * spare), high + 0.2 * spare)


def loss_plot(log: Log, label: str = "loss", *, from_scratch: bool = True) -> str:
    return data_url(loss_axes(log, label, from_scratch=from_scratch))


def tuning_plot(log: Log) -> str:
    """Plot a post-training stage's loss, or its reward if it has one."""
    if "reward" not in log[0]:
        return loss_plot(log, "loss on replies", from_scratch=False)
    axes, training, held_out = new_axes("step", "reward"), averaged(log, "reward"), validated(log)
    axes.plot(training.keys(), training.values(), BLUE, linewidth=1, label="training")
    rewards = [-loss for loss in held_out.values()]
    axes.plot(held_out.keys(), rewards, "o-", color=RED, markersize=3, label="validation")
    axes.legend(frameon=False)
    return data_url(axes)


def speed_plot(log: Log) -> str:
    axes, speeds = new_axes("step", "tokens/s"), averaged(log, "tokens_per_second")
    axes.plot(speeds.keys(), speeds.values(), BLUE, linewidth=1)
    axes.set_ylim(0, 1.1 * max(speeds.values(), default=1))
    return data_url(axes)


def norm_plots(log: Log) -> dict[str, str]:
    """Plot each kind of norm by step. The blocks go from dark to light with their depth."""
    import matplotlib

    rows, plots = {row["step"]: row["norms"] for row in log if "norms" in row}, {}
    for kind, layers in next(iter(rows.values()), {}).items():
        axes = new_axes("step", f"{kind} norm")
        blocks = sorted(filter(_is_block, layers), key=lambda x: int(x.rpartition(".")[2]))
        others = [name for name in layers if not _is_block(name)]
        for index, name in enumerate(blocks + others):
            values = [own[kind].get(name) or math.nan for own in rows.values()]
            depth = 0.9 * index / max(1, len(blocks) - 1)
            style = (
                {"color": matplotlib.colormaps["viridis"](depth)}
                if name in blocks
                else {"ls": "--"}
            )
            label = name if name in (*blocks[:1], *blocks[-1:], *others[:MOST_NAMED]) else None
            axes.plot(rows.keys(), values, marker=".", markersize=3, lw=1, label=label, **style)
        if any(any(own[kind].values()) for own in rows.values()):
            axes.set_yscale("log")
        axes.figure.legend(frameon=False, loc="outside right upper", fontsize="small")
        plots[f"{kind.capitalize()} norms"] = data_url(axes)
    return plots


def _is_block(layer: str) -> bool:
    return layer.rpartition(".")[2].isdigit()
