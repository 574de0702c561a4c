"""The kinds of tokenizer. One is stored with every model, and identified by a hash."""

import base64
import copy
import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import tiktoken
from numpy.typing import NDArray

from lmkiln.config import Config
from lmkiln.data.tokenizer import INFO_FILE
from lmkiln.errors import LmkilnError
from lmkiln.files import read_versioned, write_text, write_versioned

END_OF_TEXT = "<|endoftext|>"
TURN_END = "<|im_end|>"
CHAT_TOKENS = ("<|im_start|>", TURN_END)  # ChatML's
ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")  # as transformers names them
VERSION = 4  # which only added `SpecialTokens.unapplied`
# Trained tokenizers split text in one of two published ways, which inference runtimes know.
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# DeepSeek-V3's keeps combining marks with their letters, where GPT-2's cuts Hindi at every vowel.
# So does o200k's, but not as llama.cpp runs it. This is DeepSeek's three passes as one expression.
_CJK = "\u4e00-\u9fa5\u3040-\u30ff"
_LETTER, _SIGN = (f"[{kinds}&&[^{_CJK}]]" for kinds in (r"\p{L}\p{M}", r"\p{P}\p{S}"))
_NOT_OTHER = r"\p{L}\p{N}\p{P}\p{S}" + _CJK
DEEPSEEK_PATTERN = "|".join(
    (
        r"\p{N}{1,3}",
        rf"[{_CJK}&&[^\p{{P}}\p{{S}}]]+|[{_CJK}&&[\p{{P}}\p{{S}}]]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+",
        rf"[^\r\n{_NOT_OTHER}]?{_LETTER}+",
        rf" ?{_SIGN}+[\r\n]*",
        rf"\s*[\r\n]+|\s+(?=[\p{{N}}{_CJK}])|\s+(?!\S)|\s+",
        rf"(?:[^\s\p{{M}}{_NOT_OTHER}](?!{_LETTER}))+",  # control characters and the like
    )
)
PATTERNS = {"gpt2": GPT2_PATTERN, "deepseek_v3": DEEPSEEK_PATTERN}
PATTERN_NAMES = {pattern: name for name, pattern in PATTERNS.items()}
FRAME = 0xFDD5  # the first of six Unicode noncharacters. See `JsonTokenizer._framing`
RUN_LIMIT = 2**15  # characters
_SPACE = re.compile(r"\s")
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
# Byte-level vocabularies are written with a visible character for every byte.
_INVISIBLE = [*range(33), *range(127, 161), 173]
BYTE_CHARACTERS = {byte: chr(256 + n) for n, byte in enumerate(_INVISIBLE)}
BYTE_OF = {BYTE_CHARACTERS.get(byte, chr(byte)): byte for byte in range(256)}
Encoded = NDArray[np.uint32]


class SpecialTokens(Config):
    """How a model uses its special tokens. No field changes text's ids, so none is in the hash."""

    begin: int | None = None  # the token that leads every text
    stops: list[int] = []  # those that end generation, besides end-of-text
    names: dict[str, str] = {}  # of the tokens that have one of ROLES, or a role of the model's own
    chat_template: str | None = None
    max_length: int | None = None  # a rotary model's first context, before any shorter tuning
    unapplied: dict[str, Any] = {}  # transformers' settings for generating, which exports keep


def safe_pieces(text: str) -> Iterator[str]:
    """Yield the text in pieces, cut only inside very long runs of spaces or of non-spaces.

    A million spaces overflow the stack of tiktoken's regex engine. Real text is never cut.
    """
    start = 0
    for end in range(RUN_LIMIT, len(text), RUN_LIMIT):
        if not _SPACE.search(text, end - RUN_LIMIT, end) or text[end - RUN_LIMIT : end].isspace():
            yield text[start:end]
            start = end
    yield text[start:]


class Tokenizer(ABC):
    """No text encodes to the end-of-text token, not even that token's name."""

    file: str  # where `definition` is stored
    special_ids: dict[str, int]  # by name
    special = SpecialTokens()

    def __init__(
        self, definition: str, setting: dict[str, Any], vocab_size: int, end_of_text: int
    ) -> None:
        self.definition, self.setting = definition, setting
        self.vocab_size, self.end_of_text = vocab_size, end_of_text
        self.hash = _hash(setting, definition.encode())

    @abstractmethod
    def encode_piece(self, text: str) -> Encoded:
        """Encode one piece of text. It releases the GIL, so threads run it in parallel."""

    @abstractmethod
    def decode_bytes(self, ids: list[int]) -> bytes: ...

    def token_bytes(self, token: int) -> bytes:
        """Return what a token adds to a text, which may be a part of a character."""
        return b"" if token == self.end_of_text else self._bytes_within(token)

    def _bytes_within(self, token: int) -> bytes:
        """Decode a token after another, since some decoders drop the space before a first word."""
        anchor = self._anchor
        return self.decode_bytes([*anchor, token]).removeprefix(self.decode_bytes(anchor))

    @cached_property
    def _anchor(self) -> list[int]:
        return self.encode("a")

    @abstractmethod
    def _with_tokens(self, names: Sequence[str]) -> "Tokenizer": ...

    def with_tokens(self, names: Sequence[str]) -> "Tokenizer":
        """Return a tokenizer that has these special tokens. New ones follow all the old ids."""
        new = [name for name in names if name not in self.special_ids]
        return self._with_tokens(new).with_special(self.special) if new else self

    def with_special(self, special: SpecialTokens) -> Self:
        (changed := copy.copy(self)).special = special
        return changed

    @property
    def begin(self) -> list[int]:
        """The ids that lead every text: a model's beginning token, if it has one."""
        return [] if self.special.begin is None else [self.special.begin]

    @property
    def document_start(self) -> Encoded:
        return np.array(list(dict.fromkeys((self.end_of_text, *self.begin))), np.uint32)

    def encode_between(self, before: str, text: str, after: str) -> list[int]:
        """Encode the text between two special tokens, either of which may be "", without them."""
        return self.encode(text)

    def encode(self, text: str) -> list[int]:
        return [i for piece in safe_pieces(text) for i in self.encode_piece(piece).tolist()]

    def encode_document(self, text: str) -> Encoded:
        return np.concatenate((self.document_start, *map(self.encode_piece, safe_pieces(text))))

    def decode(self, ids: Iterable[int]) -> str:
        return self.decode_bytes([i for i in ids if i != self.end_of_text]).decode(errors="replace")

    def save(self, folder: Path) -> None:
        write_text(folder / self.file, self.definition)
        info = {
            "file": self.file,
            "setting": self.setting,
            "vocab_size": self.vocab_size,
            "end_of_text": self.end_of_text,
            "hash": self.hash,
            "special": self.special.model_dump(exclude_defaults=True),
        }
        write_versioned(folder / INFO_FILE, VERSION, info)


class BpeTokenizer(Tokenizer):
    """Byte-level BPE, run by tiktoken. The ids are the ranks, end-of-text, then the reserved."""

    file = "tokenizer.tiktoken"

    def __init__(self, ranks: dict[bytes, int], pattern: str, reserved: Sequence[str] = ()) -> None:
        pieces = sorted(ranks, key=ranks.__getitem__)
        listing = "".join(f"{base64.b64encode(p).decode()} {ranks[p]}\n" for p in pieces)
        setting = {"pattern": pattern} | ({"reserved": list(reserved)} if reserved else {})
        super().__init__(listing, setting, len(ranks) + 1 + len(reserved), len(ranks))
        self.special_ids = {x: n for n, x in enumerate((END_OF_TEXT, *reserved), start=len(ranks))}
        decoded = {name: self.special_ids[name] for name in reserved}
        self._encoding = tiktoken.Encoding(
            self.hash, pat_str=pattern, mergeable_ranks=ranks, special_tokens=decoded
        )

    def _with_tokens(self, names: Sequence[str]) -> Tokenizer:
        ranks, reserved = parse_ranks(self.definition.encode()), self.setting.get("reserved", [])
        return BpeTokenizer(ranks, self.setting["pattern"], [*reserved, *names])

    def encode_piece(self, text: str) -> Encoded:
        return self._encoding.encode_to_numpy(text, disallowed_special=())

    def decode_bytes(self, ids: list[int]) -> bytes:
        return self._encoding.decode_bytes(ids)


class JsonTokenizer(Tokenizer):
    """Any tokenizer.json, run by the library that defines the format."""

    file = "tokenizer.json"

    def __init__(self, definition: str, end_of_text: str) -> None:
        self._backend = _json_backend(definition)
        ids = self._backend.get_vocab()
        super().__init__(
            definition, {"end_of_text": end_of_text}, max(ids.values()) + 1, ids[end_of_text]
        )
        added = self._backend.get_added_tokens_decoder().items()
        self.special_ids = {x.content: n for n, x in added if x.special or n == self.end_of_text}

    def _with_tokens(self, names: Sequence[str]) -> Tokenizer:
        (backend := _json_backend(self.definition)).add_special_tokens(list(names))
        return JsonTokenizer(backend.to_str(), self.setting["end_of_text"])

    def encode_piece(self, text: str) -> Encoded:
        return self._encode(text, self._backend, [self.end_of_text])

    def encode_between(self, before: str, text: str, after: str) -> list[int]:
        backend, left, right = self._framing
        pieces = list(safe_pieces(text))
        pieces[0] = left[before] + pieces[0]
        pieces[-1] += right[after]
        ids = [i for x in pieces for i in self._encode(x, backend, self._markers).tolist()]
        return ids[bool(before) : len(ids) - bool(after)]

    @cached_property
    def _framing(self) -> tuple[Any, dict[str, str], dict[str, str]]:
        """A backend with stand-ins for the special tokens, to put before and after a text.

        They have the tokens' flags, so that the library strips and adds spaces as it would for the
        tokens themselves, whose names stay plain text.
        """
        from tokenizers import AddedToken

        backend, left, right = _json_backend(self.definition), {"": ""}, {"": ""}
        for token in backend.get_added_tokens_decoder().values():
            left[token.content] = chr(FRAME + token.rstrip + 2 * token.normalized)
            right[token.content] = chr(FRAME + 4 + token.lstrip)
        flags = [{"rstrip": n % 2 == 1, "normalized": n >= 2} for n in range(4)]
        flags += [{"lstrip": x, "normalized": False} for x in (False, True)]
        backend.add_tokens([AddedToken(chr(FRAME + n), **x) for n, x in enumerate(flags)])
        return backend, left, right

    @cached_property
    def _markers(self) -> list[int]:
        """The special ids, except the one for an unknown character."""
        model = json.loads(self.definition)["model"]
        unknown = model.get("unk_id", self.special_ids.get(model.get("unk_token")))
        return [n for n in self.special_ids.values() if n != unknown or n == self.end_of_text]

    def _encode(self, text: str, backend: Any, banned: Collection[int]) -> Encoded:
        (encoded,) = backend.encode_batch([text], add_special_tokens=False)
        ids = np.array(encoded.ids, np.uint32)
        if not len(found := np.flatnonzero(np.isin(ids, list(banned)))):
            return ids
        # Some models have the name in their own vocabulary, or use it for unknown characters.
        start, end = encoded.offsets[found[0]]
        if len(text) == 1:
            raise LmkilnError(f"tokenizer.source has no token for {text!r}. Choose another.")
        cut = min(len(text) - 1, max(1, (start + end) // 2)) if len(text) < 256 else len(text) // 2
        halves = text[:cut], text[cut:]
        return np.concatenate([self._encode(half, backend, banned) for half in halves])

    def decode_bytes(self, ids: list[int]) -> bytes:
        return str(self._backend.decode(ids, skip_special_tokens=False)).encode()

    def _bytes_within(self, token: int) -> bytes:
        name = self._backend.id_to_token(token) or ""
        if '"ByteFallback"' in self._decoders and (byte := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        if '"ByteLevel"' in self._decoders and set(name) <= BYTE_OF.keys():
            return bytes(BYTE_OF[character] for character in name)
        if suffix := getattr(self._backend.decoder, "suffix", None):  # it marks a word's end
            return name.replace(suffix, " ").encode()
        return super()._bytes_within(token)

    @cached_property
    def _decoders(self) -> str:
        return json.dumps(json.loads(self.definition).get("decoder"))


def _json_backend(definition: str) -> Any:
    import tokenizers

    backend = tokenizers.Tokenizer.from_str(definition)
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = True  # that is, as the plain text of their names
    return backend


class SentencePieceTokenizer(Tokenizer):
    """A tokenizer.model, run by its own library. An end token is added if it has none."""

    file = "tokenizer.model.base64"

    def __init__(self, definition: str) -> None:
        import sentencepiece

        self.model = base64.b64decode(definition)
        self._backend = backend = sentencepiece.SentencePieceProcessor(model_proto=self.model)
        end, pieces = backend.eos_id(), backend.get_piece_size()
        name = backend.id_to_piece(end) if end >= 0 else END_OF_TEXT
        end = end if end >= 0 else pieces
        super().__init__(definition, {"end_of_text": name}, max(pieces, end + 1), end)
        controls = filter(backend.is_control, range(pieces))
        self.special_ids = {backend.id_to_piece(n): n for n in controls} | {name: end}

    def _with_tokens(self, names: Sequence[str]) -> Tokenizer:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        proto = ModelProto.FromString(self.model)
        if self.end_of_text == len(proto.pieces):
            names, proto.trainer_spec.eos_piece = (END_OF_TEXT, *names), END_OF_TEXT
        for name in names:
            proto.pieces.add(piece=name, type=ModelProto.SentencePiece.CONTROL)
        return SentencePieceTokenizer(base64.b64encode(proto.SerializeToString()).decode())

    def encode_piece(self, text: str) -> Encoded:
        return np.array(self._backend.encode(text), np.uint32)

    def decode_bytes(self, ids: list[int]) -> bytes:
        return str(self._backend.decode(ids)).encode()

    def _bytes_within(self, token: int) -> bytes:
        if self._backend.is_byte(token):
            return bytes.fromhex(self._backend.id_to_piece(token)[3:5])
        return super()._bytes_within(token)


def _hash(setting: dict[str, Any], definition: bytes) -> str:
    value = "\n".join(map(str, setting.values()))
    return hashlib.sha256(f"{value}\n".encode() + definition).hexdigest()


def parse_ranks(listing: bytes) -> dict[bytes, int]:
    lines = filter(None, map(bytes.split, listing.splitlines()))
    return {base64.b64decode(piece, validate=True): int(rank) for piece, rank in lines}


def load_tokenizer(folder: Path) -> Tokenizer:
    info = read_versioned(folder / INFO_FILE, VERSION)
    kind = {kind.file: kind for kind in (BpeTokenizer, SentencePieceTokenizer)}.get(info["file"])
    path = folder / (kind or JsonTokenizer).file
    definition = path.read_bytes() if path.exists() else b""
    if _hash(info["setting"], definition) != info["hash"]:
        raise LmkilnError(f"{path} is missing or damaged: {INFO_FILE} records another hash.")
    special = SpecialTokens(**info.get("special", {}))
    if kind is BpeTokenizer:
        return BpeTokenizer(parse_ranks(definition), **info["setting"]).with_special(special)
    if kind is SentencePieceTokenizer:
        return SentencePieceTokenizer(definition.decode()).with_special(special)
    return JsonTokenizer(definition.decode(), **info["setting"]).with_special(special)
