"""`lmkiln export` and `publish`."""

import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from lmkiln.console import say, warn
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.export.config import ExportConfig, Format, Quantization
from lmkiln.files import write_text
from lmkiln.pretrained.loading import model_shape, open_model

if TYPE_CHECKING:
    from lmkiln.model.build import Model


def export(model: str, kind: Format, out: Path, quantize: Quantization, text: Path | None) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise LmkilnError(f"{out} exists. Name a new or empty folder with --out.")
    sample = _sample(text) if text else None
    network, tokenizer = _open(model, ExportConfig(formats=[kind], quantize=quantize))
    from lmkiln.export.formats import show_files, write_format

    out.mkdir(parents=True, exist_ok=True)  # filled, and not replaced: it may be the shell's `.`
    with tempfile.TemporaryDirectory(prefix="lmkiln-", dir=out) as new:
        cost = write_format(kind, quantize, network, tokenizer, _history(model), Path(new), sample)
        for path in list(Path(new).iterdir()):
            path.rename(out / path.name)
    show_files(out, out, quantize, cost)


def publish(
    model: str, repository: str, formats: list[Format], quantize: Quantization, public: bool
) -> None:
    from lmkiln.export.upload import require_publishable, upload

    require_publishable(repository)
    config = ExportConfig(formats=list(dict.fromkeys(formats or ["hf"])), quantize=quantize)
    if {"hf", "mlx"} <= set(config.formats):
        raise LmkilnError("--format hf and mlx have files of the same names. Publish them apart.")
    network, tokenizer = _open(model, config)
    from lmkiln.export.folders import short_card
    from lmkiln.export.formats import show_files, write_format
    from lmkiln.pipeline.origin import origin_of
    from lmkiln.report.card import UNKNOWN, provenance

    if (origin := origin_of(Path(model))) is None:
        warn(
            f"The card will lack the data, recipe and scores: {model} is not the result of a "
            "finished `lmkiln run`, in its workspace."
        )
    with tempfile.TemporaryDirectory(prefix="lmkiln-") as name:
        together, history = Path(name, "all"), _history(model)
        for kind in config.formats:
            folder, own = Path(name, kind), config.quantization_of(kind)
            cost = write_format(kind, own, network, tokenizer, history, folder)
            show_files(folder, Path(kind), own, cost)
            shutil.copytree(folder, together, copy_function=shutil.move, dirs_exist_ok=True)
        library = {"hf": "transformers", "llama2c": "llama2.c"}.get(kind := config.formats[0], kind)
        card = short_card(network, tokenizer, history, library)
        write_text(together / "README.md", card + (provenance(*origin) if origin else UNKNOWN))
        address = upload(together, repository, public=public)
    say(f"Published, {'in public' if public else 'privately'}: {address}")


def _open(model: str, config: ExportConfig) -> tuple["Model", Tokenizer]:
    """Load the model, after refusing what its shape tells. The flags stand for the keys."""
    shape = model_shape(model)
    try:
        if problem := config.problem(shape.arch, shape=shape):
            raise LmkilnError(problem)
        network, tokenizer = open_model(model)
        from lmkiln.export.formats import require_exportable

        require_exportable(config, network, tokenizer)
    except LmkilnError as error:
        message = str(error).replace("Set export.formats to []", "It has no export")
        message = message.replace("Set export.formats to", "It can be written as")
        message = message.replace("export.formats", "--format").replace("export.q", "--q")
        raise LmkilnError(message) from None
    return network, tokenizer


def _history(model: str) -> str:
    return f"Exported by lmkiln from {model}." if model.startswith("hf:") else "Made with lmkiln."


def _sample(path: Path) -> str:
    from lmkiln.data.tasks import load_task

    texts = load_task("text", str(path), Path(), Path()).wordings()
    return "\n\n".join(texts)
