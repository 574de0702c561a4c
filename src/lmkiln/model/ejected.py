"""A built-in architecture as one plain PyTorch file, which is a model of the user's own."""

import inspect
import re
from importlib.resources import files
from typing import Any

import jinja2
import torch

from lmkiln.model.copy_start import start_copying
from lmkiln.model.custom import CustomModel
from lmkiln.model.shape import Shape
from lmkiln.model.transformer import Transformer
from lmkiln.plugins.plugin import Plugin

ENTRY = "network.py:Model"


def model_source(shape: Shape, hashed_rows: int | None = None) -> str:
    """Return the source of a shape's architecture, with none of the other architectures' parts.

    Its sizes come from its config. `hashed_rows` fixes that of its table of n-grams.
    """
    template = files("lmkiln.model").joinpath("ejected.py.jinja").read_text(encoding="utf-8")
    options: dict[str, Any] = {
        "trim_blocks": True,
        "lstrip_blocks": True,
        "keep_trailing_newline": True,
    }
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, **options)
    return environment.from_string(template).render(
        **vars(shape.architecture),
        arch=shape.arch,
        shifts=shape.architecture.shifts,
        hashed_rows=hashed_rows,
        copy_start=shape.copy_start and inspect.getsource(start_copying),
    )


@torch.no_grad()
def ejected(model: Transformer) -> CustomModel:
    """Return a speedrun model in that form, with its weights."""
    shape, weights = model.shape, model.state_dict()
    source = model_source(shape, shape.bigram_rows or shape.ngram_rows)
    plugin = Plugin(entry=ENTRY, files={ENTRY.partition(":")[0]: source.encode()})
    own = {"arch": ENTRY, "plugin": plugin, "rotary_base": shape.architecture.rotary_base}
    copy = CustomModel(shape.model_copy(update=own))
    for name, weight in copy.network.named_parameters():
        name = re.sub(r"\.(attention|mlp)\.", ".", name)
        weight.copy_(weights[name if name in weights else name.removesuffix(".weight")])
    return copy
