"""The tokenize stage: choose the validation documents, and encode each split as shards."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from lmkiln.console import count, detail, progress, say, size, warn
from lmkiln.data.config import REPLAY
from lmkiln.data.corpus.edits import (
    NOT_VALIDATED,
    Verdict,
    clean_groups,
    judged_groups,
    read_summary,
)
from lmkiln.data.corpus.splits import Split, last_break, read_manifest, source_names, text_file
from lmkiln.data.mixture import Reuse, always_make, naming_source
from lmkiln.data.shards.format import (
    VERSION,
    Ids,
    open_stream,
    record_cuts,
    write_shards,
)
from lmkiln.data.shards.passages import Cut, Passages
from lmkiln.data.shards.ready import UNKNOWN_TOKENIZER
from lmkiln.data.tokenizer.fast_encoder import GroupEncoder
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.files import replacing_folder, write_versioned

TOLERANCE = 0.2  # of data.val_tokens
LONG = 2048  # tokens; training's windows would cut such a document anyway


def divide_held_out(
    text: Path, edits: Path | None, encode: GroupEncoder
) -> tuple[list[str], list[str]]:
    """Count the held-out text's tokens, and return what validation needs and what is spare."""
    about, end = read_manifest(text)["val"], encode.tokenizer.end_of_text
    held_out: list[tuple[str, int]] = []
    lengths: list[int] = []
    for group in judged_groups(text, edits, "val"):
        if group := [item for item in group if item[1] not in NOT_VALIDATED]:
            ids = encode([document for document, _ in group])
            lengths += np.diff(np.flatnonzero(ids == end), append=len(ids)).tolist()
            held_out += group
    ends = _choose([document for document, _ in held_out], lengths, about["tokens"])
    val = [document[:end] for (document, _), end in zip(held_out, ends, strict=True) if end]
    spare = [
        document[end:]
        for (document, verdict), end in zip(held_out, ends, strict=True)
        if about["spare"] and verdict == Verdict.KEPT and end < len(document)
    ]
    return val, spare


def _choose(documents: Sequence[str], lengths: Sequence[int], wanted: int) -> list[int]:
    """Return how many characters of each document to take.

    If whole ones fall short, a long one is cut, or else the shortest is added if that comes nearer.
    """
    ends, total = [], 0
    for document, length in zip(documents, lengths, strict=True):
        fits = total < wanted and total + length <= (1 + TOLERANCE / 2) * wanted
        ends.append(len(document) * fits)
        total += length * fits
    left = sorted((length, index) for index, length in enumerate(lengths) if not ends[index])
    if total >= (1 - TOLERANCE) * wanted or not left:
        return ends
    (length, index), lacking = left[0], wanted - total
    if length - lacking > TOLERANCE * wanted and (left[-1][0] >= LONG or len(documents) == 1):
        length, index = left[-1]
        end = max(1, len(documents[index]) * lacking // length)
        cut = last_break(documents[index][:end])
        ends[index] = cut if cut >= (1 - TOLERANCE / 2) * end else end
    elif length - lacking < lacking or not total:
        ends[index] = len(documents[index])
    return ends


def tokenize(
    text: Path,
    split: Split,
    tokenizer: Tokenizer,
    folder: Path,
    limit: int | None = None,
    edits: Path | None = None,
    reuse: Reuse = always_make,
) -> None:
    """Encode a split's documents in order, after cleaning's `edits`, up to `limit` tokens.

    Each source of a mixture gets a subfolder, and has its own limit. Passages that any source's
    validation text has are cut out of the training text here, once validation is final.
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
        write_versioned(new / "manifest.json", VERSION, {"sources": names})


class _Source:
    """One source's text, after cleaning and the choice of validation documents."""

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
        tokenizer, cuts, source = self.encode.tokenizer, list[Cut](), self.manifest["source"]
        if text_file(self.text, split):
            documents, text_bytes = self._size(split, limit)
            groups = self.groups(split)
            groups = passages.without(groups, cuts) if split == "train" else groups
            pieces = _encode(groups, documents, self.encode, limit, label, cuts)
        else:
            pieces = _ready_tokens(self.text / split, tokenizer)
            text_bytes = _text_bytes(self.text / split, tokenizer) if split == "val" else None
        tokens = write_shards(
            pieces, folder, tokenizer.vocab_size, tokenizer.hash, text_bytes=text_bytes
        )
        if not tokens:
            raise LmkilnError(
                f"All the training text of {source} is validation text too. Add other text, or "
                "change data.val_source."
            )
        if cuts:
            total = sum(cut.bytes for cut in cuts)
            record_cuts(folder, {"passages": len(cuts), "bytes": total, "first": cuts[0].start})
            say(
                f"{source}: cut {size(total)} from the training text, because the validation text "
                "has the same passages."
            )
        detail(f"{label}: {tokens:,} tokens")
        if limit is not None and tokens < limit and folder.name != REPLAY:  # no key asked for it
            cause = " after cleaning" if cuts or self.cleaning.get("dropped") else ""
            asked = f"data.tokens asks for {count(limit)}"
            warn(f"{asked}, and the data has only {count(tokens)}{cause}.")
        if split == "val" and (wanted := self.wanted) and abs(tokens / wanted - 1) > TOLERANCE:
            warn(f"data.val_tokens is {wanted:,}, and the text that is held out gives {tokens:,}.")

    def _size(self, split: Split, limit: int | None) -> tuple[int, int | None]:
        """Return the split's documents, and its bytes if they are known before it is encoded."""
        kept, (val, spare) = self.cleaning.get(split, self.manifest[split]), self._held_out
        if split == "val" and self.wanted:
            return len(val), sum(len(document.encode()) for document in val)
        return kept["documents"] + len(spare), None if spare or limit else kept["bytes"]


def _ready_tokens(folder: Path, tokenizer: Tokenizer) -> Iterator[Ids]:
    for ids in open_stream(folder, UNKNOWN_TOKENIZER).shards:
        if (largest := int(ids.max())) >= tokenizer.vocab_size:
            raise LmkilnError(
                f"The shards hold the id {largest:,}, and the tokenizer has only "
                f"{tokenizer.vocab_size:,}. Set tokenizer.source to the one that made them."
            )
        yield ids


def _text_bytes(folder: Path, tokenizer: Tokenizer) -> int:
    """Count the bytes that ready shards decode to. Their first token is never a target."""
    ids = [i for piece in _ready_tokens(folder, tokenizer) for i in piece.tolist()][1:]
    return len(tokenizer.decode_bytes([i for i in ids if i != tokenizer.end_of_text]))


def _encode(
    groups: Iterator[list[str]],
    total: int,
    encode: GroupEncoder,
    limit: int | None,
    label: str,
    cuts: list[Cut],
) -> Iterator[Ids]:
    """Yield the ids. Text is read ahead, so `cuts` beyond the limit are removed from that list."""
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
