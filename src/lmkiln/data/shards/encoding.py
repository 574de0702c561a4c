"""From a split of the corpus to its shards."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path

from lmkiln.console import count, detail, progress, say, size, warn
from lmkiln.data.corpus.edits import clean_groups, read_summary
from lmkiln.data.corpus.splits import Split, read_manifest, source_names, text_file
from lmkiln.data.parts import Reuse, always_make, naming_source
from lmkiln.data.shards.format import (
    MIXTURE_VERSION,
    Ids,
    open_stream,
    read_cuts,
    record_cuts,
    write_shards,
)
from lmkiln.data.shards.held_out import TOLERANCE, divide_held_out
from lmkiln.data.shards.passages import Cut, Passages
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

    Each source of a mixture gets a subfolder, and has its own limit. Training text loses the
    passages that any source's validation has. That is done here, where validation is final.
    """
    encode = GroupEncoder(tokenizer)
    sources = {x: _Source(text / x, edits and edits / x, encode) for x in source_names(text)}
    held_out = sources.values() if split == "train" else ()
    passages = Passages(x for source in held_out for group in source.groups("val") for x in group)
    if "" in sources:
        sources[""].write(split, folder, limit, passages, split)
        return
    with replacing_folder(folder) as new:
        for name in (names := source_names(text, split)):
            source, manifest = sources[name], sources[name].manifest
            limit = manifest["limit"] if split == "train" and manifest["limit"] != "all" else None
            write = partial(source.write, split, new / name, limit, passages, f"{name} {split}")
            # The other sources matter to this one only through what they cut out of it.
            cuts = passages.cuts(source.groups(split)) if split == "train" else []
            inputs = [manifest, source.cleaning.get("content"), split, tokenizer.hash, *cuts]
            with naming_source(name):
                reuse(inputs, new / name, write)
        write_versioned(new / "manifest.json", MIXTURE_VERSION, {"sources": names})


class _Source:
    """One source's text, as cleaning and the choice of validation leave it."""

    def __init__(self, text: Path, edits: Path | None, encode: GroupEncoder) -> None:
        self.text, self.edits, self.encode = text, edits, encode
        self.manifest, self.cleaning = read_manifest(text), read_summary(edits)
        self.wanted = self.manifest["val"]["tokens"] if "spare" in self.manifest["val"] else None

    @cached_property
    def _held_out(self) -> tuple[list[str], list[str]]:
        return divide_held_out(self.text, self.edits, self.encode) if self.wanted else ([], [])

    def groups(self, split: Split) -> Iterator[list[str]]:
        """Yield the split's documents. Ready shards have none."""
        val, spare = self._held_out
        if chosen := val if split == "val" else spare:
            yield chosen
        if text_file(self.text, split) and not (split == "val" and self.wanted):
            yield from clean_groups(self.text, self.edits, split)

    def write(
        self, split: Split, folder: Path, limit: int | None, passages: Passages, label: str
    ) -> None:
        if text_file(self.text, split):
            tokens = self._write_text(split, folder, limit, passages, label)
        else:
            tokens = self._write_tokens(split, folder)
        detail(f"{label}: {tokens:,} tokens")
        if limit is not None and tokens < limit:
            cause = " after cleaning" * bool(self.cleaning.get("dropped") or read_cuts(folder))
            asked = f"data.tokens asks for {count(limit)}"
            warn(f"{asked}, and the data has only {count(tokens)}{cause}.")
        if split == "val" and (wanted := self.wanted) and abs(tokens / wanted - 1) > TOLERANCE:
            warn(f"data.val_tokens is {wanted:,}, and the text that is held out gives {tokens:,}.")

    def _write_tokens(self, split: Split, folder: Path) -> int:
        tokenizer, text_bytes = self.encode.tokenizer, None
        pieces = partial(_fitting, self.text / split, tokenizer)
        if split == "val":  # its first token is never a target
            ids = [i for piece in pieces() for i in piece.tolist()][1:]
            text_bytes = len(tokenizer.decode_bytes([i for i in ids if i != tokenizer.end_of_text]))
        return write_shards(
            pieces(), folder, tokenizer.vocab_size, tokenizer.hash, text_bytes=text_bytes
        )

    def _write_text(
        self, split: Split, folder: Path, limit: int | None, passages: Passages, label: str
    ) -> int:
        tokenizer, (val, spare) = self.encode.tokenizer, self._held_out
        kept = self.cleaning.get(split, self.manifest[split])
        documents, text_bytes = kept["documents"], kept["bytes"]
        if split == "val" and self.wanted:
            documents, text_bytes = len(val), sum(len(x.encode()) for x in val)
        elif spare or limit is not None:
            documents, text_bytes = documents + len(spare), None
        groups, cuts = self.groups(split), list[Cut]()
        groups = passages.without(groups, cuts) if split == "train" else groups
        pieces = _encode(groups, documents, self.encode, limit, label, cuts)
        tokens = write_shards(
            pieces, folder, tokenizer.vocab_size, tokenizer.hash, text_bytes=text_bytes
        )
        source = self.manifest["source"]
        if not tokens:
            raise LmkilnError(
                f"All the training text of {source} is validation text too. Add other text, or "
                "change data.val_source."
            )
        if cuts:
            total = sum(cut.bytes for cut in cuts)
            record_cuts(folder, {"passages": len(cuts), "bytes": total, "first": cuts[0].start})
            say(f"{source}: cut out {len(cuts):,} ({size(total)}) passages that validation has too")
        return tokens


def _fitting(folder: Path, tokenizer: Tokenizer) -> Iterator[Ids]:
    for ids in open_stream(folder, UNKNOWN_TOKENIZER).shards:
        if (largest := int(ids.max())) >= tokenizer.vocab_size:
            raise LmkilnError(
                f"The shards hold the id {largest:,}, and the tokenizer has only "
                f"{tokenizer.vocab_size:,}. Set tokenizer.source to the one that made them."
            )
        yield ids


def _encode(
    groups: Iterator[list[str]],
    total: int,
    encode: GroupEncoder,
    limit: int | None,
    label: str,
    cuts: list[Cut],
) -> Iterator[Ids]:
    """Yield the ids. Text is read ahead, so the `cuts` beyond the limit are taken back."""
    documents = tokens = 0
    with ThreadPoolExecutor(1) as reader, progress(f"tokenize {label}", total) as report:
        ahead = reader.submit(next, groups, None)
        while group := ahead.result():
            ahead = reader.submit(next, groups, None)
            ids = encode(group)[: None if limit is None else limit - tokens]
            yield ids
            if (tokens := tokens + len(ids)) == limit:
                documents += int((ids == encode.tokenizer.end_of_text).sum())
                break
            documents += len(group)
            report(min(total - 1, documents), f"{count(tokens)} tokens")
        report(total, f"{count(tokens)} tokens")
    if tokens == limit:
        cuts[:] = [cut for cut in cuts if cut.place < documents]
