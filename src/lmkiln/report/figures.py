"""Plots for pages that need no network: drawn by matplotlib, and embedded as SVG."""

import base64
import io
import logging
from typing import Any

BLUE, RED, GREY = "#2563eb", "#dc2626", "#6b7280"


def new_axes(x_label: str, y_label: str) -> Any:
    logging.getLogger("matplotlib").setLevel(logging.ERROR)  # it logs building its font cache
    from matplotlib.figure import Figure

    axes = Figure(figsize=(5.2, 3), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.ticklabel_format(useOffset=False)
    return axes


def data_url(axes: Any) -> str:
    import matplotlib

    picture = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "lmkiln"}):  # the same bytes every time
        axes.figure.savefig(picture, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(picture.getvalue()).decode()
