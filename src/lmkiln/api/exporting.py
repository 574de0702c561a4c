"""Export any model, outside the pipeline."""

import copy
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.interop.export.config import ExportConfig, Format, Quantization
from lmkiln.interop.loading import model_shape, open_model

if TYPE_CHECKING:
    from lmkiln.model.protocol import Model

Opened = tuple["Model", Tokenizer]


def export_to(
    name: str,
    kind: Format,
    out: Path,
    quantize: Quantization,
    text: Path | None,
    opened: Opened | None = None,
) -> None:
    """Write a model to a new or empty folder. It is loaded by name, unless it is `opened`."""
    for what, value, choices in (("format", kind, Format), ("quantize", quantize, Quantization)):
        if value not in get_args(choices):
            raise LmkilnError(f"{what} is {value!r}. Choose from {', '.join(get_args(choices))}.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise LmkilnError(
            f"{out} exists. Name a new or empty folder{'' if opened else ' with --out'}."
        )
    sample = _sample(text) if text else None
    network, tokenizer = exportable(name, ExportConfig(formats=[kind], quantize=quantize), opened)
    from lmkiln.interop.export.formats import show_files, write_format

    out.mkdir(parents=True, exist_ok=True)  # filled, and not replaced: it may be the shell's `.`
    with tempfile.TemporaryDirectory(prefix="lmkiln-", dir=out) as new:
        cost = write_format(kind, quantize, network, tokenizer, history_of(name), Path(new), sample)
        for path in list(Path(new).iterdir()):
            path.rename(out / path.name)
    show_files(out, out, quantize, cost)


def exportable(name: str, config: ExportConfig, opened: Opened | None = None) -> Opened:
    """Return the model on the CPU, after refusing what its shape tells.

    An error names the command's flags, or for an `opened` model the method's arguments.
    """
    shape = opened[0].shape if opened else model_shape(name)
    try:
        if problem := config.problem(shape.arch, shape=shape):
            raise LmkilnError(problem)
        if shape.lora_rank:
            raise LmkilnError(f"{name} has adapters that are still training. Export its result.")
        network, tokenizer = opened or open_model(name)
        from lmkiln.interop.export.formats import require_exportable

        require_exportable(config, network, tokenizer)
    except LmkilnError as error:
        dashes = "" if opened else "--"
        message = str(error).replace("Set export.formats to []", "It has no export")
        message = message.replace("Set export.formats to", "It can be written as")
        message = message.replace("export.formats", f"{dashes}format")
        raise LmkilnError(message.replace("export.q", f"{dashes}q")) from None
    is_on_cpu = next(network.parameters()).device.type == "cpu"
    return network if is_on_cpu else copy.deepcopy(network).cpu(), tokenizer


def history_of(model: str) -> str:
    return f"Exported by lmkiln from {model}." if model.startswith("hf:") else "Made with lmkiln."


def _sample(path: Path) -> str:
    from lmkiln.data.tasks import load_task

    texts = load_task("text", str(path), Path(), Path()).wordings()
    return "\n\n".join(texts)
