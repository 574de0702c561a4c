"""Export any model outside the pipeline, and find the recipe and scores for its card."""

import copy
import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from lmkiln.data.tokenizer import INFO_FILE
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.interop.export.config import ExportConfig, Format, Quantization
from lmkiln.interop.loading import model_shape, open_model
from lmkiln.model.bases import reference_in
from lmkiln.recipe.code import read_plugins
from lmkiln.recipe.recipe import VERSION
from lmkiln.report.reproducing import with_code
from lmkiln.workspace import lockfile, paths

if TYPE_CHECKING:
    from lmkiln.model.protocol import Model

Opened = tuple["Model", Tokenizer]
Origin = tuple[dict[str, Any], dict[str, Any]]


def export_to(
    name: str,
    kind: Format,
    out: Path,
    quantize: Quantization,
    text: Path | None,
    opened: Opened | None = None,
    trust_code: bool = False,
) -> None:
    """Write a model to a new or empty folder. It is loaded by name, unless it is `opened`."""
    for what, value, choices in (("format", kind, Format), ("quantize", quantize, Quantization)):
        if value not in get_args(choices):
            raise LmkilnError(f"{what} is {value!r}. Choose from {', '.join(get_args(choices))}.")
    if kind == "peft" and not _has_base(Path(name).expanduser()):
        raise LmkilnError(f"{name} has no adapters. peft is for a model trained with a lora_rank.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise LmkilnError(
            f"{out} exists. Name a new or empty folder{'' if opened else ' with --out'}."
        )
    sample = _sample(text) if text else None
    config = ExportConfig(formats=[kind], quantize=quantize)
    network, tokenizer = exportable(name, config, opened, trust_code)
    from lmkiln.interop.export.formats import show_files, write_format

    out.mkdir(parents=True, exist_ok=True)  # filled, and not replaced: it may be the shell's `.`
    with tempfile.TemporaryDirectory(prefix="lmkiln-", dir=out) as new:
        model = network, tokenizer, Path(name).expanduser()
        cost = write_format(kind, quantize, *model, history_of(name), Path(new), sample)
        for path in list(Path(new).iterdir()):
            path.rename(out / path.name)
    show_files(out, out, quantize, cost)


def exportable(
    name: str, config: ExportConfig, opened: Opened | None = None, trust_code: bool = False
) -> Opened:
    """Return the model on the CPU, after refusing what its shape tells.

    An error names the command's flags, or for an `opened` model the method's arguments.
    """
    shape = opened[0].shape if opened else model_shape(name)
    try:
        if problem := config.problem(shape.arch, shape=shape):
            raise LmkilnError(problem)
        if shape.lora_rank:
            raise LmkilnError(f"{name} has adapters that are still training. Export its result.")
        network, tokenizer = opened or open_model(name, Path(), trust_code)
        from lmkiln.interop.export.formats import require_exportable

        require_exportable(config, network, tokenizer)
    except LmkilnError as error:
        dashes = "" if opened else "--"
        message = str(error).replace("Set export.formats to []", "It has no export")
        message = message.replace("Set export.formats to", "It can be written as")
        message = message.replace("export.formats", f"{dashes}format")
        raise LmkilnError(message.replace("export.q", f"{dashes}q")) from None
    is_on_cpu = next(network.parameters()).device.type == "cpu"
    if not is_on_cpu:
        (network := copy.deepcopy(network).cpu()).network.float()  # a GPU may have held it halved
    return network, tokenizer


def _has_base(folder: Path) -> bool:
    return (folder / INFO_FILE).exists() and bool(reference_in(folder))


def history_of(model: str) -> str:
    return f"Exported by lmkiln from {model}." if model.startswith("hf:") else "Made with lmkiln."


def _sample(path: Path) -> str:
    from lmkiln.data.tasks import load_task

    texts = load_task("text", str(path), Path(), Path()).wordings()
    return "\n\n".join(texts)


def origin_of(model: Path) -> Origin | None:
    """Return a model's recipe and scores, if it lies in a workspace whose report is up to date."""
    model = model.resolve()
    root = next((x.parent for x in model.parents if x.name == paths.ARTIFACTS.name), None)
    if root is None or not (root / paths.EVAL_METRICS).exists():
        return None
    place, lock = model.relative_to(root), lockfile.read_lock(root)
    is_export = place.parent == paths.EXPORT
    read, made = lockfile.hashes(lock.get("report", {}), "deps"), lockfile.output_hashes(lock)
    read |= lockfile.hashes(lock.get("export", {}), "deps") if is_export else {}
    is_current = all(made.get(path, md5) == md5 for path, md5 in read.items())
    stored = paths.past_recipe(root, lockfile.recipe_hash(lock, "report") or "")
    if not (is_current and stored.exists() and (is_export or place in paths.MODELS)):
        return None
    if (written := json.loads(stored.read_bytes()))["version"] != VERSION:
        return None
    recipe: dict[str, Any] = written["settings"]
    recipe = with_code(recipe, read_plugins(recipe, root).values())
    scores = json.loads((root / paths.EVAL_METRICS).read_bytes())
    tuned = {stage: scores.pop(stage) for stage in paths.TUNED if stage in recipe}
    for stage in [] if is_export else list(paths.TUNED)[paths.MODELS.index(place) :]:  # later ones
        recipe.pop(stage, None)
        tuned.pop(stage, None)
    return recipe, [scores, *tuned.values()][-1]
