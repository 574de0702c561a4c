"""The page of `lmkiln scale`: iso-FLOP curves and frontiers, in one file that needs no network."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.ticker import LogLocator, NullFormatter

from lmkiln.console import count
from lmkiln.experiments.scaling_law import Fit, by_budget, parabola
from lmkiln.files import write_text
from lmkiln.report.page import BLUE, RED, data_url, new_axes, render

PAGE = Path(__file__).with_name("scaling.html.jinja")


def summarise(fits: Mapping[str, Fit], flops: float) -> list[str]:
    """Say what each fit predicts at that budget, and whether a second recipe's gain lasts."""
    lines = []
    for name, fit in fits.items():
        law, best = fit.law, fit.law.at(flops)
        (low, high), sizes = (
            fit.bounds(flops),
            " to ".join(map(count, fit.bounds(flops, "parameters"))),
        )
        lines.append(
            f"{name}: loss = {f'{law.floor:.2f} + ' * bool(law.floor)}{law.scale:.4g} x "
            f"FLOPs^-{law.exponent:.4f}. At {flops:.2g} FLOPs it predicts {best.loss:.3f} "
            f"({low:.3f} to {high:.3f}), with {count(best.parameters)} matmul parameters ({sizes}) "
            f"and {count(best.tokens)} tokens."
        )
        if edges := [f"{point.flops:.2g}" for point in fit.frontier if not point.is_inside]:
            lines.append(f"At {', '.join(edges)} FLOPs, its best size is an end of those trained.")
    if len(fits) == 2:
        (_, first), (name, second) = fits.items()
        budgets = (first.frontier[0].flops, first.frontier[-1].flops, flops)
        gaps = [first.gap_to(second, budget) for budget in budgets]
        said = (
            f"{gap:+.3f} ({low:+.3f} to {high:+.3f}) at {budget:.2g}"
            for budget, (gap, low, high) in zip(budgets, gaps, strict=True)
        )
        _, low, high = gaps[-1]
        end = "better" if high < 0 else "worse" if low > 0 else "not clearly different"
        lines.append(f"{name} changes the loss by {', '.join(said)} FLOPs. There it is {end}.")
    return lines


def write_page(fits: Mapping[str, Fit], flops: float, out: Path) -> None:
    page = render(
        PAGE,
        fits=fits,
        summary=summarise(fits, flops),
        plots={
            "Frontier": _frontier(fits, flops, "loss", "validation loss"),
            "Best size": _frontier(fits, flops, "parameters", "best size, in matmul parameters"),
        },
        curves={name: _iso_flop_curves(fit) for name, fit in fits.items()},
    )
    write_text(out, page)


def _frontier(fits: Mapping[str, Fit], flops: float, field: str, label: str) -> str:
    axes = new_axes("FLOPs", label)
    for (name, fit), colour in zip(fits.items(), (BLUE, RED), strict=False):
        budgets = [point.flops for point in fit.frontier]
        grid = np.geomspace(min(*budgets, flops), max(*budgets, flops), 24)
        law = [getattr(fit.law.at(x), field) for x in grid]
        axes.plot(grid, law, colour, linewidth=1, label=name[:60].replace("$", r"\$"))
        low, high = zip(*(fit.bounds(x, field) for x in grid), strict=True)
        axes.fill_between(grid, low, high, color=colour, alpha=0.15, linewidth=0)
        axes.plot(budgets, [getattr(point, field) for point in fit.frontier], "o", color=colour)
        axes.vlines(flops, *fit.bounds(flops, field), color=colour)
        axes.plot(flops, getattr(fit.law.at(flops), field), "o", color=colour, fillstyle="none")
    axes.set(xscale="log", yscale="linear" if field == "loss" else "log")
    axes.xaxis.set_minor_formatter(NullFormatter())  # budgets' long labels would overlap
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter("{x:.0e}")
    axes.legend(frameon=False)
    return data_url(axes)


def _iso_flop_curves(fit: Fit) -> str:
    axes = new_axes("matmul parameters", "validation loss")
    for budget, runs in by_budget(fit.runs).items():
        sizes = [run.parameters for run in runs]
        grid = np.geomspace(sizes[0], sizes[-1], 40)
        (line,) = axes.plot(grid, parabola(runs)(np.log(grid)), linewidth=1, label=f"{budget:.2g}")
        axes.plot(sizes, [run.loss for run in runs], "o", color=line.get_color(), markersize=4)
    best = [(point.parameters, point.loss) for point in fit.frontier]
    axes.plot(*zip(*best, strict=True), "k--x", linewidth=1, label="frontier")
    axes.set_xscale("log")
    axes.legend(
        title="FLOPs", frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1)
    )
    return data_url(axes)
