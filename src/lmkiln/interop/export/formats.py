"""The export stage: write each format, and report each file's size and quantization loss."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import torch

from lmkiln.console import detail, say, size, table
from lmkiln.data.tokenizer.tokenizers import Tokenizer, load_tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.files import replacing_folder, write_versioned
from lmkiln.interop.export.auto_tokenizer import check_folder
from lmkiln.interop.export.config import ExportConfig, Format, Quantization
from lmkiln.interop.export.folders import write_hf, write_mlx
from lmkiln.interop.export.gguf_file import NAMES, write_gguf
from lmkiln.interop.export.llama2c import write_llama2c
from lmkiln.interop.export.peft_folder import write_peft
from lmkiln.interop.export.quantizing import Cost, quantizing_cost, rounded_copy
from lmkiln.interop.export.tokenizer import require_tokenizer
from lmkiln.model.protocol import Model
from lmkiln.model.store import load_model

VERSION = 1
WRITERS: dict[Format, Callable[..., None]] = {
    "hf": write_hf,
    "gguf": write_gguf,
    "mlx": write_mlx,
    "llama2c": write_llama2c,
}


def export(config: ExportConfig, model_folder: Path, history: str, out: Path) -> None:
    """Write each format to a folder of its name. `history` is a sentence for the model card."""
    tokenizer = load_tokenizer(model_folder)
    model = load_model(model_folder, tokenizer.hash, torch.device("cpu"))
    require_exportable(config, model, tokenizer)
    with replacing_folder(out) as new:
        costs = {}
        for name in dict.fromkeys(config.formats):
            quantization = config.quantization_of(name)
            what = model, tokenizer, model_folder
            if cost := write_format(name, quantization, *what, history, new / name):
                costs[name] = {"quantize": quantization, **asdict(cost)}
            show_files(new / name, Path(out.name, name), quantization, cost)
        record = {"formats": config.formats} | ({"quantized": costs} if costs else {})
        write_versioned(new / "formats.json", VERSION, record)


def require_exportable(config: ExportConfig, model: Model, tokenizer: Tokenizer) -> None:
    if problem := config.problem(model.shape.arch, shape=model.shape):
        raise LmkilnError(problem)
    require_tokenizer(config.formats, tokenizer)


def write_format(
    name: Format,
    quantization: Quantization,
    model: Model,
    tokenizer: Tokenizer,
    source: Path,
    history: str,
    folder: Path,
    text: str | None = None,
) -> Cost | None:
    """Write one format of the model in `source`. Returns the cost of quantizing, on the text."""
    cost = None
    if name == "peft":
        write_peft(model, tokenizer, history, folder, source)
    elif quantization == "none":
        WRITERS[name](model, tokenizer, history, folder)
    else:
        names = NAMES[model.shape.arch] if name == "gguf" else None
        after = rounded_copy(model, names, quantization)
        WRITERS[name](model, tokenizer, history, folder, quantization)
        cost = quantizing_cost(model, after, tokenizer, text)
    if name in ("hf", "mlx", "peft"):  # the other writers check their own tokenizers
        check_folder(tokenizer, folder)
    return cost


def show_files(folder: Path, shown_as: Path, quantization: Quantization, cost: Cost | None) -> None:
    detail(f"Wrote {shown_as}, in {'fp32' if quantization == 'none' else quantization}:")
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    table([(f"  {x.relative_to(folder)}", size(x.stat().st_size)) for x in files], detail)
    if cost:
        say(
            f"Quantizing takes the loss from {cost.loss_before:.4f} to {cost.loss:.4f} "
            f"({cost.loss - cost.loss_before:+.4f}) on {cost.tokens:,} tokens, with a KL "
            f"divergence of {cost.divergence:.4f}."
        )
