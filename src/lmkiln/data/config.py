"""The `data` and `tokenizer` sections of params.yaml."""

from typing import Annotated, Literal, Self

from pydantic import Field

from lmkiln.config import Config, Count

GPT2_VOCAB_SIZE = 50_257


class DataConfig(Config):
    source: Literal["demo", "fineweb", "fineweb-edu", "tinystories"] = "demo"
    tokens: Literal["all"] | Count = "all"
    val_tokens: Count = 100_000


class TokenizerConfig(Config):
    source: Literal["train", "gpt2"] = "train"
    vocab_size: Annotated[Count, Field(ge=257, le=2**20)] = 4096  # 256 bytes and end-of-text

    def resolved(self) -> Self:
        """With the size that the vocabulary will have, so that an unread value changes nothing."""
        if self.source == "gpt2":
            return self.model_copy(update={"vocab_size": GPT2_VOCAB_SIZE})
        return self
