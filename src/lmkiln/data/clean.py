"""The clean stage: a verdict on each document of a corpus, stored as edits to it.

Each source is scanned alone, so a mixture keeps the scans of the sources that it already had. Then
copies are found from the scans' records, without reading the text again.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lmkiln.console import plural, progress, say, size, warn
from lmkiln.data.cleaning.copies import Scan, mark_duplicates, mark_validation_copies
from lmkiln.data.cleaning.scan import BYTES, VERDICT, Scanner, scan_groups, task_ngrams
from lmkiln.data.config import DataConfig
from lmkiln.data.corpus import splits
from lmkiln.data.corpus.edits import NOT_VALIDATED, REASONS, VERSION, Verdict
from lmkiln.data.mixture import Reuse, always_make, naming_source
from lmkiln.data.task_items import Task
from lmkiln.errors import LmkilnError
from lmkiln.files import digest, replacing_folder, sha256, write_versioned
from lmkiln.plugins.plugin import Plugin, require_plugin

SCAN = "scan.bin"  # the records of a source's validation documents, and then of its training ones
EXCERPT = 100  # characters


def clean(
    config: DataConfig,
    text: Path,
    folder: Path,
    tasks: Mapping[str, Task] | None = None,
    plugins: Mapping[str, Plugin] | None = None,
    workers: int = 1,
    reuse: Reuse = always_make,
) -> None:
    """Clean the corpus in `text` as `config` says, and write the verdicts to `folder`."""
    with replacing_folder(folder) as new:
        write_versioned(new / splits.MANIFEST, VERSION, {})
        if not config.cleans:
            return
        plugin = (plugins or {}).get(config.filter)
        if config.filter != "none":
            plugin = require_plugin("data.filter", config.filter, plugin)
        wordings = [wording for task in (tasks or {}).values() for wording in task.wordings()]
        scanner = Scanner(config, plugin, task_ngrams(wordings))
        code = plugin and [plugin.entry, plugin.digest, plugin.custom]
        rules = [scanner.width, digest(wordings), code]
        scans = {}
        for name in splits.source_names(text):
            manifest = splits.read_manifest(text / name)
            if manifest["kind"] == "tokens":
                warn(f"{manifest['source']} is ready shards, and only text can be cleaned.")
                continue
            make = partial(_scan, scanner, text / name, new / name, workers)
            with naming_source(name):
                (reuse if name else always_make)([manifest, rules], new / name, make)
            records = np.memmap(new / name / SCAN, "<u8", "r").reshape(-1, scanner.width)
            verdicts, val = np.array(records[:, VERDICT], np.uint8), manifest["val"]
            scans[name] = Scan(
                manifest["source"], records, verdicts, val["documents"], "own" in val
            )
        if config.dedup != "none" and scans:
            mark_validation_copies(list(scans.values()))
        for name, scan in scans.items():
            if config.dedup != "none":
                mark_duplicates(scan, near=config.dedup == "near")
            with naming_source(name):
                _store(scan, text / name, new / name)
        (new / SCAN).unlink(missing_ok=True)  # only a mixture's can be reused


def _scan(scanner: Scanner, text: Path, folder: Path, workers: int) -> None:
    """Write one source's records, and its rewritten text. `val_source` is not filtered."""
    manifest = splits.read_manifest(text)
    groups = [
        (path, group, not (path.stem == "val" and manifest["val"].get("own")))
        for path in (text / "val.parquet", text / "train.parquet")
        if path.exists()
        for group in range(len(splits.group_lengths(path)))
    ]
    total = sum(manifest[split]["bytes"] for split in ("val", "train") if split in manifest)
    workers = min(workers, len(groups) if scanner.plugin else 1 + total // 2**24)
    folder.mkdir(exist_ok=True)
    with ExitStack() as stack:
        report = stack.enter_context(progress("clean", len(groups)))
        file = stack.enter_context((folder / SCAN).open("wb"))
        names = {path.name for path, _, filtered in groups if filtered and scanner.plugin}
        writers = {name: stack.enter_context(splits.text_writer(folder / name)) for name in names}
        for done, (records, rewritten) in enumerate(scan_groups(scanner, groups, workers)):
            file.write(records.astype("<u8").tobytes())
            if writer := writers.get(groups[done][0].name):
                splits.write_group(writer, rewritten)
            report(done + 1)


def _store(scan: Scan, text: Path, folder: Path) -> None:
    """Write one source's verdicts and their summary. Refuse if a split is left empty."""
    source, verdicts, held = scan.source, scan.verdicts, scan.held
    sizes, leaves_validation = np.array(scan.records[:, BYTES]), np.isin(verdicts, NOT_VALIDATED)
    np.save(folder / "val.npy", verdicts[:held])
    np.save(folder / "train.npy", verdicts[held:])
    is_train = np.arange(len(verdicts)) >= held

    def totals(chosen: Any) -> dict[str, Any]:
        return {"documents": int(chosen.sum()), "bytes": int(sizes[chosen].sum())}

    dropped = {}
    for verdict, reason in REASONS.items():
        if (chosen := (verdicts == verdict) & (is_train | leaves_validation)).any():
            dropped[reason] = totals(chosen) | {"first": _excerpt(text, int(chosen.argmax()))}
            say(f"{source}: dropped {chosen.sum():,} ({size(sizes[chosen].sum())}) {reason}")
    val = totals(~is_train & ~leaves_validation)
    train = totals(is_train & (verdicts == Verdict.KEPT))
    if is_train.any() and not train["documents"]:
        raise LmkilnError(
            f"Cleaning drops every training document of {source} ({', '.join(dropped)}). "
            "Change data.filter, data.decontaminate or data.dedup."
        )
    if not val["documents"]:
        raise LmkilnError(
            f"data.filter drops all {held:,} validation documents of {source}. Raise "
            "data.val_tokens, or give data.val_source."
        )
    changes = (x for path in folder.glob("*.parquet") for g in splits.row_groups(path) for x in g)
    if rewritten := sum(change is not None for change in changes):
        say(f"{source}: the filter rewrote {plural(rewritten, 'document')}")
    stored = [path for path in sorted(folder.iterdir()) if path.suffix in (".npy", ".parquet")]
    content = digest([*map(sha256, stored)])
    summary = {"train": train, "val": val, "dropped": dropped, "rewritten": rewritten}
    write_versioned(folder / splits.MANIFEST, VERSION, summary | {"content": content})


def _excerpt(text: Path, number: int) -> str:
    """Return the start of a document, by its number among the records."""
    for path in (text / "val.parquet", text / "train.parquet"):
        for group, length in enumerate(splits.group_lengths(path)):
            if number < length:
                return splits.read_group(path, group)[number][:EXCERPT]
            number -= length
    raise IndexError(number)
