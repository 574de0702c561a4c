"""The describe stage: what the model will be trained on, in figures and a few samples."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from lmkiln.data.corpus.edits import read_summary
from lmkiln.data.corpus.splits import read_manifest, source_names
from lmkiln.data.shards.format import TokenStream, open_stream, read_cuts
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.files import write_versioned

VERSION = 1
QUANTILES = {"least": 0, "median": 0.5, "90%": 0.9, "99%": 0.99, "most": 1}
SAMPLES, SAMPLE_TOKENS = 3, 48
CHUNK = 2**24  # tokens


def describe(
    text: Path, edits: Path, tokenizer: Tokenizer, train: Path, val: Path
) -> dict[str, Any]:
    """Describe each source from its shards and manifests. A single source is named ""."""
    sources = {}
    for name in source_names(text):
        manifest, cleaning = read_manifest(text / name), read_summary(edits / name)
        folders = {split: top / name for split, top in (("train", train), ("val", val))}
        streams = {s: open_stream(f, tokenizer.hash) for s, f in folders.items() if s in manifest}
        dropped = cleaning.get("dropped", {})
        if "train" in manifest and (cuts := read_cuts(train / name)):
            counts = {"documents": cuts["passages"], "bytes": cuts["bytes"], "first": cuts["first"]}
            dropped["passages that validation has too"] = counts
        sources[name] = {
            "source": manifest["source"],
            **{split: _figures(stream, tokenizer.end_of_text) for split, stream in streams.items()},
            "bytes_per_token": round((streams["val"].text_bytes or 0) / len(streams["val"]), 2),
            "notes": manifest.get("notes", {}),
            "dropped": dropped,
            "rewritten": cleaning.get("rewritten", 0),
            "samples": _samples(streams.get("train", streams["val"]), tokenizer),
        }
    return sources


def write_description(sources: dict[str, Any] | None, path: Path) -> None:
    write_versioned(path, VERSION, {"sources": sources} if sources else {})


def _figures(stream: TokenStream, end_of_text: int) -> dict[str, Any]:
    """Count tokens and documents, and find the quantiles of the documents' lengths in tokens."""
    lengths, start = Counter[int](), 0
    for offset in range(0, len(stream), CHUNK):
        starts = offset + np.flatnonzero(stream.read(offset, CHUNK) == end_of_text)
        lengths.update(np.diff(starts, prepend=start).tolist())
        start = int(starts[-1]) if len(starts) else start
    lengths[len(stream) - start] += 1
    del lengths[0]
    values = sorted(lengths)
    counts = np.cumsum([lengths[value] for value in values])
    return {
        "tokens": len(stream),
        "documents": int(counts[-1]),
        "lengths": {
            n: values[np.searchsorted(counts, q * counts[-1])] for n, q in QUANTILES.items()
        },
    }


def _samples(stream: TokenStream, tokenizer: Tokenizer) -> list[list[str]]:
    """Return each token's text at evenly spaced places, from a document's start if one is near."""
    samples = []
    for place in range(SAMPLES):
        ids = stream.read(place * len(stream) // SAMPLES, 2**14).tolist()
        if tokenizer.end_of_text in ids[:-1]:
            ids = ids[ids.index(tokenizer.end_of_text) + 1 :]
        ids = ids[: [*ids[:SAMPLE_TOKENS], tokenizer.end_of_text].index(tokenizer.end_of_text)]
        # A character that takes several tokens is shown in the last of them.
        texts = [tokenizer.decode(ids[:end]).rstrip("\ufffd") for end in range(len(ids) + 1)]
        samples.append([texts[n + 1][len(texts[n]) :] for n in range(len(ids))])
    return [sample for n, sample in enumerate(samples) if sample and sample not in samples[:n]]
