"""From a split of the corpus to its shards."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path

from lmkiln.console import count, detail, progress, warn
from lmkiln.data.corpus.edits import clean_groups, read_summary
from lmkiln.data.corpus.splits import Split, read_manifest, source_names, text_file
from lmkiln.data.parts import Reuse, always_make, naming_source
from lmkiln.data.shards.format import MIXTURE_VERSION, Ids, open_stream, write_shards
from lmkiln.data.shards.held_out import TOLERANCE, divide_held_out
from lmkiln.data.shards.ready import UNKNOWN_TOKENIZER
from lmkiln.data.tokenizer.fast_encoder import GroupEncoder
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.files import replacing_folder, write_versioned


def tokenize(
    text: Path,
    split: Split,
    tokenizer: Tokenizer,
    folder: Path,
    limit: int | None = None,
    edits: Path | None = None,
    reuse: Reuse = always_make,
) -> None:
    """Write the split's documents in order, as cleaning's `edits` leave them, up to `limit` tokens.

    Each source of a mixture gets a subfolder, and has its own limit.
    """
    if (names := source_names(text, split)) == [""]:
        _tokenize_source(text, split, tokenizer, folder, limit, edits, split)
        return
    with replacing_folder(folder) as new:
        for name in names:
            manifest, own = read_manifest(text / name), edits and edits / name
            limit = manifest["limit"] if split == "train" and manifest["limit"] != "all" else None
            job = (text / name, split, tokenizer, new / name, limit, own, f"{name} {split}")
            inputs = [manifest, read_summary(own).get("content"), split, tokenizer.hash]
            with naming_source(name):
                reuse(inputs, new / name, partial(_tokenize_source, *job))
        write_versioned(new / "manifest.json", MIXTURE_VERSION, {"sources": names})


def _tokenize_source(
    text: Path,
    split: Split,
    tokenizer: Tokenizer,
    folder: Path,
    limit: int | None,
    edits: Path | None,
    label: str,
) -> None:
    manifest, text_bytes = read_manifest(text), None
    wanted = manifest["val"].get("tokens") if "spare" in manifest["val"] else None
    if text_file(text, split) is None:
        pieces = _fitting(text / split, tokenizer)
        if split == "val":  # its first token is never a target
            ids = [i for piece in _fitting(text / split, tokenizer) for i in piece.tolist()][1:]
            text_bytes = len(tokenizer.decode_bytes([i for i in ids if i != tokenizer.end_of_text]))
    else:
        encode, groups = GroupEncoder(tokenizer), clean_groups(text, edits, split)
        kept = read_summary(edits).get(split, manifest[split])
        if wanted:
            val, spare = divide_held_out(text, edits, encode)
            if split == "val":
                groups = iter([val])
                kept = {"documents": len(val), "bytes": sum(len(x.encode()) for x in val)}
            elif spare:
                groups, kept = chain([spare], groups), kept | {"spare": len(spare)}
        pieces = _encode(groups, kept["documents"] + kept.get("spare", 0), encode, limit, label)
        text_bytes = kept["bytes"] if limit is None and "spare" not in kept else None
    tokens = write_shards(
        pieces, folder, tokenizer.vocab_size, tokenizer.hash, text_bytes=text_bytes
    )
    detail(f"{label}: {tokens:,} tokens")
    if limit is not None and tokens < limit:
        cause = " after cleaning" * bool(read_summary(edits).get("dropped"))
        warn(f"data.tokens asks for {count(limit)}, and the data has only {count(tokens)}{cause}.")
    if split == "val" and wanted and abs(tokens / wanted - 1) > TOLERANCE:
        warn(f"data.val_tokens is {wanted:,}, and the text that is held out gives {tokens:,}.")


def _fitting(folder: Path, tokenizer: Tokenizer) -> Iterator[Ids]:
    for ids in open_stream(folder, UNKNOWN_TOKENIZER).shards:
        if (largest := int(ids.max())) >= tokenizer.vocab_size:
            raise LmkilnError(
                f"The shards hold the id {largest:,}, and the tokenizer has only "
                f"{tokenizer.vocab_size:,}. Set tokenizer.source to the one that made them."
            )
        yield ids


def _encode(
    groups: Iterator[list[str]], total: int, encode: GroupEncoder, limit: int | None, label: str
) -> Iterator[Ids]:
    documents = tokens = 0
    with ThreadPoolExecutor(1) as reader, progress(f"tokenize {label}", total) as report:
        ahead = reader.submit(next, groups, None)
        while group := ahead.result():
            ahead = reader.submit(next, groups, None)
            ids = encode(group)[: None if limit is None else limit - tokens]
            yield ids
            documents, tokens = documents + len(group), tokens + len(ids)
            report(total if tokens == limit else documents, f"{count(tokens)} tokens")
            if tokens == limit:
                return
