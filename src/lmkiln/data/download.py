"""The download stage: from `data.source` to a corpus. A new kind of source is a branch here."""

import math
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from lmkiln.config import is_plugin
from lmkiln.console import size
from lmkiln.data.config import OWN_VALIDATION, DataConfig, SourceConfig, files_under
from lmkiln.data.corpus import demo, splits
from lmkiln.data.corpus.layout import (
    ARCHIVE_FORMATS,
    COMPRESSIONS,
    DOCUMENT_FORMATS,
    SHARD_FORMAT,
    format_of,
)
from lmkiln.data.corpus.local import Files, by_split, find_files, used_files
from lmkiln.data.corpus.shuffle import shuffled
from lmkiln.data.corpus.tally import Tally
from lmkiln.data.formats.archives import unpacked
from lmkiln.data.formats.documents import checked, read_files
from lmkiln.data.formats.extraction import Extraction
from lmkiln.data.mixture import Reuse, always_make, naming_source
from lmkiln.data.shards.ready import import_shards
from lmkiln.errors import LmkilnError
from lmkiln.files import digest, replacing_folder, sha256
from lmkiln.plugins.plugin import Plugin, require_plugin

# On disk, for each byte of text: parquet in the downloads, the workspace and DVC's cache, and
# shards in the last two.
DISK_PER_BYTE = 3 * 0.35 + 2 * 0.45
OFFLINE = "With no network, `lmkiln preset demo` needs no download."
LOCAL_COPY = "If you have a copy, give its path as data.source, or as a source in data.mix."

Hashes = dict[str, str]
Manifest = dict[str, Any]


def download(
    config: DataConfig,
    folder: Path,
    base: Path = Path(),
    downloads: Path = Path("downloads"),
    hashes: Hashes | None = None,
    plugins: Mapping[str, Plugin] | None = None,
    reuse: Reuse = always_make,
    workers: int = 0,
) -> None:
    """Write the training and validation text to `folder`. A mixture has a subfolder a source.

    Relative paths start at `base`. `hashes` are the recipe's hashes of the local files. That many
    `workers` extract the text of documents, which is kept among the `downloads`.
    """
    extraction = Extraction(downloads / "extracted", workers)

    def job(source: SourceConfig, into: Path, prefix: str = "") -> _Download:
        listed = {key: files_under(prefix + key, hashes or {}) for key in ("source", "val_source")}
        plugin = (plugins or {}).get(source.source)
        return _Download(source, into, base, downloads, listed, plugin, extraction)

    with replacing_folder(folder) as new:
        if not config.mix:
            job(config, new).write()
            return
        for source in config.mix:
            own = job(source, new / source.name, f"mix.{source.name}.")
            code = own.plugin and [own.plugin.digest, own.plugin.custom]
            with naming_source(source.name):
                inputs = [source.canonical() | {"name": None}, own.hashes, code]
                reuse(inputs, own.folder, partial(own.write, in_mixture=True))
        names = list(config.sources)
        if config.val_source != "none":
            job(config, new / OWN_VALIDATION).write(in_mixture=True, only_validation=True)
            names.append(OWN_VALIDATION)
        splits.write_manifest(new, {"sources": names})


def text_bytes(sizes: dict[str, int]) -> float:
    """Estimate the bytes of text in files of these names and sizes."""
    return sum(n * _text_share(name) for name, n in sizes.items())


def _text_share(name: str) -> float:
    if format_of(name) in (*DOCUMENT_FORMATS, ".warc"):  # most of it is markup, fonts or pictures
        return 0.2
    packed = (*COMPRESSIONS, *ARCHIVE_FORMATS, ".parquet", SHARD_FORMAT)
    return 2.3 if name.lower().endswith(packed) else 1


@dataclass
class _Download:
    """The download of one source into one folder."""

    config: SourceConfig
    folder: Path
    base: Path
    downloads: Path
    hashes: dict[str, Hashes]  # of the files of `source` and `val_source`, if the recipe has them
    plugin: Plugin | None
    extraction: Extraction
    tally: Tally = field(default_factory=Tally)
    stack: ExitStack = field(default_factory=ExitStack)  # temporary files

    def write(self, *, in_mixture: bool = False, only_validation: bool = False) -> None:
        config, folder = self.config, self.folder
        folder.mkdir(exist_ok=True)
        with self.stack:
            manifest: Manifest = {"source": config.val_source, "kind": "text"}
            if not only_validation:
                manifest = {"source": config.source, **self._write_source()}
            if only_validation or (config.val_source != "none" and manifest["kind"] == "tokens"):
                shutil.rmtree(folder / "val", ignore_errors=True)
                manifest["val"] = splits.write_validation(
                    self._validation(), config.val_source, folder
                )
        manifest["notes"] = self.tally.dump()
        if in_mixture:  # later stages identify the source, and find its limit, by this manifest
            files = sorted(path for path in folder.rglob("*") if path.is_file())
            manifest |= {"limit": config.tokens, "content": digest([*map(sha256, files)])}
        splits.write_manifest(folder, manifest)
        self.tally.show()

    def _write_source(self) -> Manifest:
        if self.config.repository:
            return self._from_hub(self.config.repository)
        if is_plugin(self.config.source):  # it may be endless, so it is not shuffled
            return self._write_text(self._plugin_documents(), math.inf)
        if self.config.is_local:
            return self._from_files()
        return self._write_shuffled(demo.demo_documents(), demo.TEXT_BYTES)

    def _write_text(
        self, documents: Iterator[str], available: float, validation: Iterator[str] | None = None
    ) -> Manifest:
        if self.config.val_source != "none":
            validation = self._validation()
        return splits.write_corpus(
            documents, self.config, available, self.folder, self.tally, validation
        )

    def _write_shuffled(
        self, documents: Iterator[str], available: float, validation: Iterator[str] | None = None
    ) -> Manifest:
        """Write text that is all on this machine. With `spread` it is shuffled first."""
        config = self.config
        if config.sampling == "spread":
            ample = 2 * (splits.wanted_bytes(config) + splits.LOOK_AHEAD_BYTES)
            shuffle = self.stack.enter_context(shuffled(documents, config.seed, self.folder, ample))
            documents, available = iter(shuffle), shuffle.total_bytes
            if validation:
                chosen = shuffled(validation, config.seed, self.folder, ample)
                validation = iter(self.stack.enter_context(chosen))
        return self._write_text(documents, available, validation)

    def _validation(self) -> Iterator[str]:
        yield from self._read(self._unpacked(self._find("val_source")))

    def _read(self, files: Files) -> Iterator[str]:
        return read_files(files, self.config, self.tally, self.extraction)

    def _plugin_documents(self) -> Iterator[str]:
        source = self.config.source
        plugin = require_plugin("data.source", source, self.plugin)
        documents = plugin.load()(plugin.config(self.config.model_dump()))
        if isinstance(documents, str | bytes) or not isinstance(documents, Iterable):
            raise LmkilnError(f"{source} should yield documents, each a string.")
        numbered = enumerate(documents, start=1)
        return checked(((text, f"{source}, document {n}") for n, text in numbered), self.tally)

    def _find(self, key: str) -> Files:
        source = getattr(self.config, key)
        if (files := find_files(source, self.base, self.tally)) is None:
            names = list(self.hashes[key])
            more = f", and {len(names) - 5:,} more" if names[5:] else ""
            raise LmkilnError(
                f"data.{key} {source} is not on this machine, and no stored result was made "
                f"from it with these settings. Missing: {', '.join(names[:5]) or source}{more}."
            )
        return files

    def _unpacked(self, files: Files) -> Files:
        return self.stack.enter_context(unpacked(files, self.folder, self.tally))

    def _require_disk(self, available: float, held: int = 0) -> None:
        needed = DISK_PER_BYTE * min(available, splits.wanted_bytes(self.config)) - held
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise LmkilnError(
                f"{self.config.source} needs about {size(needed)} of disk as text and shards, and "
                f"{size(free)} is free. Make room, or lower data.tokens."
            )

    def _from_files(self) -> Manifest:
        config, files = self.config, self._find("source")
        available = text_bytes({name: path.stat().st_size for name, path in files.items()})
        self._require_disk(available)
        if format_of(next(iter(files))) == SHARD_FORMAT:
            fetchers = {name: partial(Path, path) for name, path in files.items()}
            manifest = import_shards(fetchers, config, self.folder)
        else:
            train, val = by_split(self._unpacked(files), self.tally)
            is_validated = val and config.val_source == "none"
            validation = self._read(val) if is_validated else None
            is_known = all(_text_share(name) >= 1 for name in train)
            manifest = self._write_shuffled(
                self._read(train), available if is_known else math.inf, validation
            )
        hashes = self.hashes["source"] or {k: sha256(x) for k, x in used_files(files).items()}
        return manifest | {"files": hashes}

    def _from_hub(self, repository: str) -> Manifest:
        from lmkiln.data.hub import failures, listing, reading, transfer  # slow to import

        config, downloads = self.config, self.downloads
        with failures.hub_errors(repository, OFFLINE, local=LOCAL_COPY):
            files = listing.list_files(config, repository)
            available = text_bytes({file.path: file.size for file in files})
            held = sum(path.stat().st_size for path in (downloads / repository).rglob("*"))
            self._require_disk(available, held)
            if all(format_of(file.path) == SHARD_FORMAT for file in files):
                fetchers = {f.path: partial(transfer.fetch_whole, f, downloads) for f in files}
                manifest = import_shards(fetchers, config, self.folder)
            else:
                for file in [file for file in files if format_of(file.path) == SHARD_FORMAT]:
                    self.tally.note("files of other formats skipped", file.path, file.size)
                    files.remove(file)
                wanted = splits.wanted_bytes(config)
                documents = reading.read_documents(
                    files, config, wanted, downloads, self.tally, self._read
                )
                with closing(documents):
                    manifest = self._write_text(documents, available)
        return manifest | {"repository": repository, "revision": files[0].commit}
