"""A model of how llama.cpp reads a GGUF's tokenizer, since llama.cpp is seldom installed.

The tests compare it with `llama-tokenize`.
"""

import math
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

from gguf import TokenType
from tokenizers import Regex, pre_tokenizers

from lmkiln.data.tokenizer.tokenizers import BYTE_OF, GPT2_PATTERN
from lmkiln.interop.export.tokenizer import BYTES, SPACE, SPLITTERS

# llama.cpp ends a reply at a token with one of these names, whatever the file says.
END_NAMES = (
    *("</s>", "<eos>", "<EOT>", "_<EOT>", "[EOS]", "[EOT]", "<end_of_turn>", "<end_of_utterance>"),
    *("<turn|>", "<|call|>", "<|calls|>", "<|end|>", "<|end_of_text|>", "<|endoftext|>"),
    *("<|eom_id|>", "<|eot_id|>", "<|flush|>", "<|im_end|>", "<|return|>", "<|tool_response>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
# It also ends one at the token in each of these roles. A file has one id for each role.
END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# If the file leaves out one of these roles, it goes to a token with one of these names.
_INFILL_NAMES = {
    "fim_pre": "<PRE> \u2581<PRE> <fim-prefix> <fim_prefix> <|code_prefix|> <|fim_prefix|>",
    "fim_suf": "<SUF> \u2581<SUF> <fim-suffix> <fim_suffix> <|code_suffix|> <|fim_suffix|>",
    "fim_mid": "<MID> \u2581<MID> <fim-middle> <fim_middle> <|code_middle|> <|fim_middle|>",
    "fim_rep": "<REPO> <fim-repo> <reponame> <|fim_repo|> <|repo_name|>",
    "fim_sep": "<|file_sep|>",
}
_PASSES = {name: [pattern] for name, pattern in SPLITTERS.items()}
_PASSES |= {"gpt-2": [GPT2_PATTERN], "smollm": [r"\p{N}", GPT2_PATTERN]}


def infill_roles(ids: Mapping[str, int]) -> dict[str, int]:
    """Return the tokens that llama.cpp would choose, by name, to build its prompts for /infill."""
    return {
        role: ids[x] for role, names in _INFILL_NAMES.items() for x in names.split() if x in ids
    }


def merged(text: str, rank: Callable[[str, str], float]) -> list[str]:
    """Join neighbours, from characters up: the lowest finite rank first, then the leftmost."""
    parts = list(text)
    while len(parts) > 1:
        best, n = min((rank(*pair), n) for n, pair in enumerate(pairwise(parts)))
        if best == math.inf:
            break
        parts[n : n + 2] = [parts[n] + parts[n + 1]]
    return parts


class LlamaCpp:
    """The tokenizer that llama.cpp makes of the metadata in one of lmkiln's GGUF files."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._keys = keys = {k.removeprefix("tokenizer.ggml."): x for k, x in metadata.items()}
        self.texts: list[str] = keys["tokens"]
        self.template: str | None = keys.get("tokenizer.chat_template")
        self.begin: list[int] = [keys["bos_token_id"]] * keys["add_bos_token"]
        self._ids = {text: n for n, text in enumerate(self.texts)}
        self._ranks = {merge: rank for rank, merge in enumerate(keys.get("merges", []))}
        named = {self._ids[name] for name in END_NAMES if name in self._ids}
        self.ends: set[int] = named | {keys[f"{role}_token_id"] for role in END_ROLES}
        self._kinds = [
            TokenType.CONTROL if n in named else kind for n, kind in enumerate(keys["token_type"])
        ]
        whole = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
        self.added = {n: self.texts[n] for n, kind in enumerate(self._kinds) if kind in whole}
        self._whole = sorted(self.added.values(), key=lambda name: -len(name.encode()))

    def encode(self, text: str) -> list[int]:
        return self.begin + self._cut(text)

    def encode_chat(self, text: str) -> list[int]:
        """Encode a rendered template. llama-server does not add a second beginning token."""
        return self.encode(text.removeprefix("".join(self.texts[n] for n in self.begin)))

    def decode(self, ids: list[int]) -> str:
        return b"".join(map(self._piece, ids)).decode(errors="replace")

    def _cut(self, text: str) -> list[int]:
        """Take out the special and added tokens, the longest first, and encode what is between."""
        if name := next((name for name in self._whole if name in text), None):
            before, _, after = text.partition(name)
            return [*self._cut(before), self._ids[name], *self._cut(after)]
        if not text:
            return []
        return self._by_scores(text) if self._keys["model"] == "llama" else self._by_merges(text)

    def _by_scores(self, text: str) -> list[int]:
        def rank(left: str, right: str) -> float:
            token = self._ids.get(left + right)
            return math.inf if token is None else -float(self._keys["scores"][token])

        parts = merged((" " * self._keys["add_space_prefix"] + text).replace(" ", SPACE), rank)
        spelled = ([x] if x in self._ids else [BYTES[byte] for byte in x.encode()] for x in parts)
        return [self._ids[name] for names in spelled for name in names if name in self._ids]

    def _by_merges(self, text: str) -> list[int]:
        def rank(left: str, right: str) -> float:
            return self._ranks.get(f"{left} {right}", math.inf)

        steps: list[Any] = [
            *(pre_tokenizers.Split(Regex(x), "isolated") for x in _PASSES[self._keys["pre"]]),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
        parts = []
        for word, _ in pre_tokenizers.Sequence(steps).pre_tokenize_str(text):
            is_whole = self._keys["pre"] == "llama-bpe" and word in self._ids
            parts += [word] if is_whole else merged(word, rank)
        return [self._ids[part] for part in parts if part in self._ids]

    def _piece(self, token: int) -> bytes:
        text, kind = self.texts[token], self._kinds[token]
        if kind == TokenType.USER_DEFINED:
            return text.encode()
        if kind == TokenType.BYTE:
            return bytes([BYTES.index(text)])
        if kind != TokenType.NORMAL:
            return b""
        if self._keys["model"] == "llama":
            return text.replace(SPACE, " ").encode()
        return bytes(BYTE_OF.get(character, ord("?")) for character in text)
