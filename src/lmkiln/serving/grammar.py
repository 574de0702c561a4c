"""Hold a reply to a JSON schema, or to a call of a tool, with llguidance."""

import json
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from lmkiln.data.tokenizer.chatml import CALL, CALL_END
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.serving.protocol import ApiError, Function

# With free whitespace, a small model may write nothing else.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
LONGEST_ENDING = 4096  # bytes


def grammar_of(schema: dict[str, Any] | None, functions: Sequence[Function], several: bool) -> str:
    """Write a grammar for JSON of that schema, or for calls of those functions, or for either."""
    starts, rules = [], []
    if schema is not None:
        starts.append("answer")
        rules.append(f"answer: {_json_rule(schema, strict=True)}")
    if functions:
        starts.append('call ("\\n" call)*' if several else "call")
        choices = " | ".join(f"function{n}" for n in range(len(functions)))
        rules.append(f'call: "{CALL}\\n" ({choices}) "}}\\n{CALL_END}"')
    for n, function in enumerate(functions):
        opening = f'{{"name": {json.dumps(function.name)}, "arguments": '
        is_closed = function.parameters.keys() <= {"type"} or "properties" in function.parameters
        defaults = {"type": "object"} | ({"additionalProperties": False} if is_closed else {})
        arguments = _json_rule(defaults | function.parameters, strict=function.strict)
        rules += [f"function{n}: {json.dumps(opening)} arguments{n}", f"arguments{n}: {arguments}"]
    # Without forcing, the model chooses the tokens even of text that is fixed.
    return "\n".join(['%llguidance {"no_forcing": true}', f"start: {' | '.join(starts)}", *rules])


def _json_rule(schema: dict[str, Any], *, strict: bool) -> str:
    """Unless it is strict, keywords that llguidance lacks are ignored."""
    return f"%json {json.dumps(schema | {'x-guidance': LAYOUT | {'lenient': not strict}})}"


class _Vocabulary:
    """A tokenizer, as llguidance reads one. A special token is never a part of the text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, stop_ids: Collection[int]) -> None:
        self.tokenizer, self.eos_token_id = tokenizer, tokenizer.end_of_text
        self.tokens = list(map(tokenizer.token_bytes, range(tokenizer.vocab_size)))
        special = {n for name, n in tokenizer.special_ids.items() if name not in (CALL, CALL_END)}
        empty = {n for n, data in enumerate(self.tokens) if not data}
        self.special_token_ids = sorted({*special, *empty, *stop_ids})

    def __call__(self, text: bytes) -> list[int]:
        return self.tokenizer.encode(text.decode(errors="replace"))


def vocabulary_of(tokenizer: Tokenizer, stop_ids: Collection[int]) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, stop_ids)))


class Constraint:
    """A `Bias` that forbids every token with which the reply would leave the grammar."""

    def __init__(
        self, vocabulary: LLTokenizer, stop_ids: Collection[int], grammar: str, param: str
    ) -> None:
        self.vocabulary, self.param, self._read = vocabulary, param, 0
        self._stop_ids = list(stop_ids)
        self._matcher = LLMatcher(vocabulary, grammar, log_level=0)
        self.require_valid()

    def require_valid(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().splitlines()[0]
            raise ApiError(400, f"{self.param} cannot be enforced: {reason}", self.param)

    def __call__(self, tokens: list[int]) -> NDArray[np.float32]:
        self._matcher.consume_tokens(tokens[self._read :])
        self._read = len(tokens)
        flags = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        allowed = flags[: self.vocabulary.vocab_size] > 0
        if self._matcher.is_error():  # end the reply, which `require_valid` then refuses
            allowed = np.arange(len(allowed)) == self.vocabulary.eos_token
        allowed[self._stop_ids] = allowed[self.vocabulary.eos_token]  # llguidance knows only one
        return np.where(allowed, np.float32(0), np.float32(-np.inf))

    def ending(self, tokens: list[int]) -> bytes:
        """Return a short text that makes JSON valid after it was cut off. A call is left open."""
        self._matcher.consume_tokens(tokens[self._read :])
        if self.vocabulary.decode_bytes(tokens[:1]).startswith(b"<"):
            return b""
        pieces = (self.vocabulary.decode_bytes([n]) for n in range(self.vocabulary.vocab_size))
        singles = {piece[0]: n for n, piece in enumerate(pieces) if len(piece) == 1}
        text = bytearray()
        while not self._matcher.is_accepting():
            allowed = [byte for byte, n in singles.items() if self._matcher.validate_tokens([n])]
            if not allowed or len(text) > LONGEST_ENDING:
                return b""
            is_in_string = set(b"}]") <= set(allowed)
            closers = [byte for byte in (b'"' if is_in_string else b'}]"') if byte in allowed]
            # The least used byte, so that a pattern's loop is left at last.
            text.append(closers[0] if closers else min(sorted(allowed), key=text.count))
            self._matcher.consume_token(singles[text[-1]])
        return bytes(text)
