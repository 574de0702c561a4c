"""Obtain a tokenizer: train one, fetch a published one, or read the user's file."""

import base64
import codecs
import io
import json
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import rustbpe
from tiktoken.load import data_gym_to_mergeable_bpe_ranks

from lmkiln.console import detail, say
from lmkiln.data.config import TokenizerConfig
from lmkiln.data.corpus import splits
from lmkiln.data.corpus.edits import Verdict, clean_groups, judged_groups
from lmkiln.data.tokenizer.tokenizers import (
    CHAT_TOKENS,
    END_OF_TEXT,
    GPT2_PATTERN,
    PATTERNS,
    BpeTokenizer,
    JsonTokenizer,
    SentencePieceTokenizer,
    SpecialTokens,
    Tokenizer,
    parse_ranks,
    safe_pieces,
)
from lmkiln.errors import LmkilnError
from lmkiln.files import replacing_folder, sha256
from lmkiln.processes import setting_variable

SENTENCE = 4096  # characters; the trainer takes text in short parts
GPT2_REPOSITORY = "openai-community/gpt2"
GPT2_FILES = {
    "merges.txt": "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
    "vocab.json": "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
}
END_OF_TEXT_NAMES = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
SAMPLE_BYTES = 2**28  # of training text; more changes few merges
SAMPLE_BYTES_PER_TOKEN = 500  # of the vocabulary
OFFLINE = "With no network, use `lmkiln set tokenizer.source=train`."


def train_sentencepiece(documents: Iterator[str], vocab_size: int) -> SentencePieceTokenizer:
    """Train BPE over characters, with bytes for the rare ones. No text is normalised.

    End-of-text is id 1, with which llama2.c starts a text and at which it stops. The bytes follow
    from id 3.
    """
    import sentencepiece

    model = io.BytesIO()
    parts = (text[n : n + SENTENCE] for text in documents for n in range(0, len(text), SENTENCE))
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=parts,
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            max_sentence_length=4 * SENTENCE,  # bytes
            byte_fallback=True,
            split_digits=True,
            allow_whitespace_only_pieces=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            eos_id=1,
            eos_piece=END_OF_TEXT,
            bos_id=2,
            minloglevel=2,
        )
    except RuntimeError as error:
        reason = str(error).rpartition("] ")[2]
        raise LmkilnError(f"tokenizer.vocab_size does not suit the text: {reason}") from None
    tokenizer = SentencePieceTokenizer(base64.b64encode(model.getvalue()).decode())
    return tokenizer.with_special(SpecialTokens(begin=tokenizer.end_of_text))


def build_tokenizer(
    config: TokenizerConfig,
    text: Path,
    folder: Path,
    base: Path = Path(),
    edits: Path | None = None,
    data_tokens: int | None = None,
) -> None:
    """Train a tokenizer on the text after cleaning's `edits`, or load the one that is named.

    With `data_tokens`, it is trained only on the text that this smaller `data.tokens` would give.
    """
    if config.source == "train":
        documents, pattern = _sample(text, edits, config.vocab_size), PATTERNS[config.train_pattern]
        if data_tokens:
            documents = islice(documents, _documents_within(text, edits, data_tokens))
        reserved = CHAT_TOKENS if config.chat_tokens else ()
        if config.kind == "sentencepiece":
            trained = train_sentencepiece(documents, config.vocab_size - len(reserved))
            tokenizer = trained.with_tokens(reserved)
        else:
            tokenizer = train_tokenizer(documents, config.vocab_size, pattern, reserved)
    else:
        tokenizer = existing_tokenizer(config, base)
    with replacing_folder(folder) as new:
        tokenizer.save(new)
    detail(f"tokenizer: {tokenizer.vocab_size:,} tokens, hash {tokenizer.hash[:12]}")


def _sample(text: Path, edits: Path | None, vocab_size: int) -> Iterator[str]:
    """Yield as much of each source as the smallest has, or enough for the vocabulary if more.

    A mixture's weights are ignored, so that they can change without a new tokenizer.
    """
    names = splits.source_names(text, "train")
    smallest = min(splits.read_manifest(text / name)["train"].get("bytes", 0) for name in names)
    share = min(SAMPLE_BYTES / len(names), max(smallest, SAMPLE_BYTES_PER_TOKEN * vocab_size))
    share = share if names[1:] else SAMPLE_BYTES  # a filter may have lengthened the text
    for name in names:
        groups = clean_groups(text / name, edits and edits / name, "train")
        yield from splits.take(chain.from_iterable(groups), share)


def _documents_within(text: Path, edits: Path | None, data_tokens: int) -> int:
    """Count the documents that are fetched for that `data.tokens`, and that cleaning keeps."""
    documents = chain.from_iterable(splits.read_groups(text, "train"))
    fetched = splits.take(documents, data_tokens * splits.TRAIN_BYTES_PER_TOKEN)
    judged = chain.from_iterable(judged_groups(text, edits, "train"))
    return sum(verdict == Verdict.KEPT for _, (_, verdict) in zip(fetched, judged, strict=False))


def train_tokenizer(
    documents: Iterator[str],
    vocab_size: int,
    pattern: str = GPT2_PATTERN,
    reserved: Sequence[str] = (),
) -> BpeTokenizer:
    trainer = rustbpe.Tokenizer()
    texts = (piece for document in documents for piece in safe_pieces(document))
    trainer.train_from_iterator(texts, vocab_size - 1 - len(reserved), pattern=pattern)
    pieces = dict.fromkeys(bytes(piece) for piece, _ in trainer.get_mergeable_ranks())
    if (size := len(pieces) + 1 + len(reserved)) < vocab_size:
        raise LmkilnError(
            f"tokenizer.vocab_size is {vocab_size:,}, but the training text yields only "
            f"{size:,} tokens. Lower it to that, or use more text."
        )
    return BpeTokenizer({piece: rank for rank, piece in enumerate(pieces)}, pattern, reserved)


def existing_tokenizer(config: TokenizerConfig, base: Path) -> Tokenizer:
    """Load or fetch the tokenizer that the config names. A relative path starts at `base`."""
    if config.source in ("gpt2", "hf:gpt2", f"hf:{GPT2_REPOSITORY}"):
        return gpt2_tokenizer()
    if not config.is_local:
        repository = config.source.removeprefix("hf:")
        if (definition := _fetch(repository, "tokenizer.json")) is None:
            if model := _fetch(repository, "tokenizer.model") or _fetch(repository, "spiece.model"):
                return _from_sentencepiece(model)
            raise LmkilnError(f"tokenizer.source: {repository} has no tokenizer.json or .model.")
        return _from_json(definition, _fetch(repository, "tokenizer_config.json"))
    path = base / Path(config.source).expanduser()
    if not path.is_file():
        raise LmkilnError(f"tokenizer.source {config.source} is not a file on this machine.")
    suffix = path.suffix.lower()
    if suffix in (".model", ".spm") and not path.read_bytes().isascii():
        return _from_sentencepiece(path)
    if suffix in (".tiktoken", ".model"):  # Llama 3's tokenizer.model holds ranks
        return _from_ranks(path, config.pattern)
    return _from_json(path, None)


def gpt2_tokenizer() -> BpeTokenizer:
    paths = []
    for name, digest in GPT2_FILES.items():
        if (path := _fetch(GPT2_REPOSITORY, name)) is None or sha256(path) != digest:
            raise LmkilnError(f"{path or name} is not GPT-2's {name}. Delete it, and run again.")
        paths.append(path)
    return from_gpt2_files(paths)


def from_gpt2_files(paths: list[Path]) -> BpeTokenizer:
    # tiktoken would keep a second copy by path, and serve it in place of the verified file.
    with setting_variable("TIKTOKEN_CACHE_DIR", ""):
        ranks = data_gym_to_mergeable_bpe_ranks(str(paths[0]), str(paths[1]))
    return BpeTokenizer(ranks, GPT2_PATTERN)


def _fetch(repository: str, name: str) -> Path | None:
    from lmkiln.data.hub.models import fetch_tokenizer_file  # slow to import, and seldom needed

    return fetch_tokenizer_file(repository, name, OFFLINE)


def _from_sentencepiece(path: Path) -> SentencePieceTokenizer:
    try:
        return SentencePieceTokenizer(base64.b64encode(path.read_bytes()).decode())
    except RuntimeError:
        raise LmkilnError(f"{path} is damaged, or is not a SentencePiece model.") from None


def _from_ranks(path: Path, pattern: str) -> BpeTokenizer:
    try:
        ranks = parse_ranks(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise LmkilnError(f"{path} should hold lines of base64 and a rank ({error}).") from None
    has_bytes = all(bytes([byte]) in ranks for byte in range(256))
    if not has_bytes or sorted(ranks.values()) != list(range(len(ranks))):
        raise LmkilnError(f"{path} should have every single byte, and ranks from 0 with no gap.")
    try:
        tokenizer = BpeTokenizer(ranks, PATTERNS.get(pattern, pattern))
    except ValueError as error:
        raise LmkilnError(f"tokenizer.pattern is not a regular expression: {error}") from None
    if tokenizer.decode(tokenizer.encode(trial := "It's 1 test:\n\t é 語 _")) != trial:
        raise LmkilnError("tokenizer.pattern drops text. It should be gpt2, or match everything.")
    say(f"A .tiktoken file does not say how to split text. Using tokenizer.pattern: {pattern}")
    return tokenizer


def _from_json(path: Path, settings: Path | None) -> JsonTokenizer:
    try:
        declared = json.loads(settings.read_bytes()).get("eos_token") if settings else None
        declared = declared["content"] if isinstance(declared, dict) else declared
        return from_definition(path.read_text(encoding="utf-8-sig"), declared, path)
    except LmkilnError:
        raise
    except Exception as error:  # the tokenizers library raises the bare class
        raise LmkilnError(
            f"{path} is neither a .tiktoken or .model file nor a tokenizer.json: {error}"
        ) from None


def from_definition(definition: str, eos_token: str | None, origin: Path) -> JsonTokenizer:
    """Choose the token that separates documents. A chat model's `eos_token` may end a turn."""
    added = [token["content"] for token in json.loads(definition)["added_tokens"]]
    for name in (*END_OF_TEXT_NAMES[:2], eos_token, *END_OF_TEXT_NAMES):
        if name and name in added:
            return JsonTokenizer(definition, name)
    raise LmkilnError(
        f"{origin} has no token to separate documents. Add one of: {' '.join(END_OF_TEXT_NAMES)}"
    )
