"""How many tokens a recipe's sources will give: as counted, or estimated before they are."""

import json
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from lmkiln.config import is_plugin
from lmkiln.console import warn
from lmkiln.data.config import DataConfig, SourceConfig
from lmkiln.data.corpus import demo
from lmkiln.data.corpus.layout import SHARD_FORMAT, format_of
from lmkiln.data.corpus.local import Files, by_split, find_files
from lmkiln.data.corpus.splits import VAL_BYTES_PER_TOKEN, take, wanted_bytes
from lmkiln.data.corpus.tally import Tally
from lmkiln.data.download import LOCAL_COPY, OFFLINE, text_bytes
from lmkiln.data.formats.archives import unpacked
from lmkiln.data.formats.documents import read_files
from lmkiln.data.hub.failures import hub_errors
from lmkiln.data.hub.listing import list_files
from lmkiln.data.mixture import naming_source
from lmkiln.data.shards.ready import stored_tokens
from lmkiln.data.tokenizer.sources import existing_tokenizer, train_tokenizer
from lmkiln.data.tokenizer.tokenizers import PATTERNS, Tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.files import text_md5
from lmkiln.interop.loading import model_tokenizer
from lmkiln.pipeline.recipes import recipe_texts
from lmkiln.recipe.params import Params
from lmkiln.workspace import lockfile, paths

READ_BYTES = 2**26  # of a source's text, up to which it is counted and not judged by its files
SAMPLE_BYTES, PIECE_CHARACTERS = 2**22, 2**14  # of that, what is tokenized, and in which pieces
# Of English web text, by the size of the vocabulary: for text that is not here to be sampled.
BYTES_PER_TOKEN = {256: 1.0, 512: 2.0, 4096: 3.4, 50_257: 4.6}


def source_tokens(params: Params, vocab_size: int, root: Path) -> dict[str, float]:
    """Return each source's training tokens. A single source is named ""."""
    return prepared_tokens(params, root) or _estimated_tokens(params, vocab_size, root)


def stale_stages(params: Params, root: Path) -> list[str]:
    """List the stages before `tune` whose entry in dvc.lock is not this recipe's."""
    lock, recipes = lockfile.read_lock(root), recipe_texts(params, root)
    made, stale = lockfile.output_hashes(lock), []
    for stage in ("base", "tasks", "download", "clean", "tokenizer", "tokenize", "describe"):
        inputs = lockfile.hashes(entry := lock.get(stage, {}), "deps").items()
        is_fresh = lockfile.recipe_hash(lock, stage) == text_md5(recipes.get(stage, ""))
        if not is_fresh or any(made.get(path, md5) != md5 for path, md5 in inputs):
            stale.append(stage)
            made |= dict.fromkeys(lockfile.hashes(entry, "outs"), "")  # so its readers are too
    return stale


def prepared_tokens(params: Params, root: Path) -> dict[str, float]:
    """Return each source's training tokens as counted, if the shards are this recipe's."""
    path = root / paths.DESCRIPTION
    if set(stale_stages(params, root)) - {"tasks"} or not path.exists():
        return {}
    sources = json.loads(path.read_bytes()).get("sources", {})
    return {
        name: source["train"]["tokens"] for name, source in sources.items() if "train" in source
    }


def available_bytes(data: SourceConfig, root: Path) -> float:
    """Estimate the source's bytes of text from its files. A hub data set is listed to find out."""
    if is_plugin(data.source):
        if data.tokens == "all":
            raise LmkilnError(f"{data.source} has no size until it has run. Set data.tokens.")
        return wanted_bytes(data)
    if data.known_subset:
        return data.known_subset[1]
    if data.repository:
        with hub_errors(data.repository, OFFLINE, local=LOCAL_COPY):
            return text_bytes({file.path: file.size for file in list_files(data, data.repository)})
    if not data.is_local:
        return demo.TEXT_BYTES
    files = by_split(_files(data, root), Tally())[0]
    return text_bytes({name: path.stat().st_size for name, path in files.items()})


def _files(data: SourceConfig, root: Path) -> Files:
    if (files := find_files(data.source, root)) is None:
        raise LmkilnError(f"data.source {data.source} is not on this machine to be measured.")
    return files


def is_shards(source: SourceConfig, root: Path) -> bool:
    """Return whether a source is known to be tokens already."""
    if source.is_local:
        return format_of(next(iter(_files(source, root)), "")) == SHARD_FORMAT
    return source.source == "fineweb-gpt2"


def _estimated_tokens(params: Params, vocab_size: int, root: Path) -> dict[str, float]:
    """Tokenize a sample of each source that is here, and scale that up to the source's text."""
    sizes, samples, tokens = {}, {}, {}
    for name, source in params.data.sources.items():
        with naming_source(name):
            if source.is_local and is_shards(source, root):
                tokens[name] = float(stored_tokens(_files(source, root), source))
            else:
                sizes[name], samples[name] = _sample(source, params.data, root)
    tokenizer = _tokenizer(params, [x for sample in samples.values() for x in sample], root)
    rate = np.interp(math.log(vocab_size), np.log([*BYTES_PER_TOKEN]), [*BYTES_PER_TOKEN.values()])
    for name, sample in samples.items():
        source, bytes_per_token = params.data.sources[name], float(rate)
        if tokenizer and sample:
            encoded = sum(len(tokenizer.encode(piece)) for piece in sample)
            bytes_per_token = sum(len(piece.encode()) for piece in sample) / encoded
        held_out = float(source.held_out_tokens(sizes[name] / VAL_BYTES_PER_TOKEN))
        held_out *= VAL_BYTES_PER_TOKEN / bytes_per_token if source.sampling == "head" else 1
        has_split = source.is_local and by_split(_files(source, root), Tally())[1]
        has_own = has_split or source.val_source != "none"
        tokens[name] = sizes[name] / bytes_per_token - (0 if has_own else held_out)
    return {
        name: max(1, min(tokens[name], math.inf if source.tokens == "all" else source.tokens))
        for name, source in params.data.sources.items()
    }


def _sample(source: SourceConfig, data: DataConfig, root: Path) -> tuple[float, list[str]]:
    """Return the source's bytes of text, and evenly spaced pieces of what was read of it."""
    with _documents(source, root) as documents:
        read = list(take(documents, READ_BYTES))
    is_whole = 0 < sum(len(x.encode()) for x in read) < READ_BYTES
    read = read if data.dedup == "none" else list(dict.fromkeys(read))
    n_bytes = sum(len(x.encode()) + 1 for x in read)
    step = PIECE_CHARACTERS
    pieces = [x[start : start + step] for x in read for start in range(0, len(x), step)]
    sample = pieces[:: n_bytes // SAMPLE_BYTES + 1]
    return n_bytes if is_whole else available_bytes(source, root), sample


@contextmanager
def _documents(source: SourceConfig, root: Path) -> Iterator[Iterator[str]]:
    """Yield the training documents of a source that can be read with no download or user's code."""
    if not source.is_local:
        yield demo.demo_documents() if source.source == "demo" else iter(())
        return
    with (
        tempfile.TemporaryDirectory(prefix="lmkiln-") as folder,
        unpacked(_files(source, root), Path(folder), tally := Tally()) as files,
    ):
        yield read_files(by_split(files, tally)[0], source, tally)


def _tokenizer(params: Params, sample: list[str], root: Path) -> Tokenizer | None:
    if not sample:
        return None
    config = params.tokenizer.resolved()
    try:
        if params.model.init != "scratch":
            return model_tokenizer(params.model.init, root)
        if config.source == "train":
            return train_tokenizer(iter(sample), config.vocab_size, PATTERNS[config.train_pattern])
        return existing_tokenizer(config, root)
    except LmkilnError as error:
        warn(f"The data's tokens are only guessed, as a sample cannot be tokenized: {error}")
        return None
