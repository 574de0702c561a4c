"""`lmkiln export` and `publish`."""

import shutil
import tempfile
from pathlib import Path

from lmkiln.api.exporting import export_to, exportable, history_of
from lmkiln.console import say, warn
from lmkiln.errors import LmkilnError
from lmkiln.files import write_text
from lmkiln.interop.export.config import ExportConfig, Format, Quantization


def export(model: str, kind: Format, out: Path, quantize: Quantization, text: Path | None) -> None:
    export_to(model, kind, out, quantize, text)


def publish(
    model: str, repository: str, formats: list[Format], quantize: Quantization, public: bool
) -> None:
    from lmkiln.interop.export.upload import require_publishable, upload

    require_publishable(repository)
    config = ExportConfig(formats=list(dict.fromkeys(formats or ["hf"])), quantize=quantize)
    if {"hf", "mlx"} <= set(config.formats):
        raise LmkilnError("--format hf and mlx have files of the same names. Publish them apart.")
    network, tokenizer = exportable(model, config)
    from lmkiln.interop.export.folders import short_card
    from lmkiln.interop.export.formats import show_files, write_format
    from lmkiln.pipeline.origin import origin_of
    from lmkiln.report.writing import UNKNOWN, provenance

    if (origin := origin_of(Path(model))) is None:
        warn(
            f"The card will lack the data, recipe and scores: {model} is not the result of a "
            "finished `lmkiln run`, in its workspace."
        )
    with tempfile.TemporaryDirectory(prefix="lmkiln-") as name:
        together, history = Path(name, "all"), history_of(model)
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
