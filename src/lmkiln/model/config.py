"""The `model` section of params.yaml, and the shape that it and a tokenizer give."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from lmkiln.config import Auto, Config, Count, PluginName, Positive, Source, is_plugin
from lmkiln.model.architectures import (
    ARCHITECTURES,
    NGRAM_ROWS,
    NGRAM_VALUES,
    TRANSFORMERS,
    Arch,
    architecture_of,
)
from lmkiln.model.shape import Shape, round_up
from lmkiln.plugins.plugin import Plugin

SHAPE_KEYS = ("arch", "layers", "heads", "kv_heads", "width")  # that `model.init` decides
OPTIONAL_KEYS = ("mlp_width", "head_size", "tied_head", "rotary_base")  # likewise, or `auto`


def model_keys(shape: Shape) -> dict[str, Any]:
    """Return a shape as the keys of `model` in params.yaml, with a value for every `auto`."""
    keys = (*SHAPE_KEYS, "context", "mlp_width", "head_size")
    features = {key: getattr(shape.architecture, key) for key in ("tied_head", "rotary_base")}
    return {key: getattr(shape, key) for key in keys} | features


class ModelConfig(Config):
    arch: Arch | Literal["transformers"] | PluginName = "lfm2"
    init: Source = "scratch"
    lora_rank: Annotated[int, Field(ge=0)] = 0
    layers: Count = 2
    heads: Count = 2
    kv_heads: Auto | Count = "auto"
    width: Count = 128
    mlp_width: Auto | Count = "auto"
    head_size: Auto | Count = "auto"
    tied_head: Auto | bool = "auto"
    context: Annotated[Count, Field(le=2**20)] = 256
    rotary_base: Auto | Annotated[Positive, Field(ge=1)] = "auto"
    copy_start: Auto | bool = "auto"  # `TrainConfig.model_for` decides `auto`, by the run's length
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.arch not in ARCHITECTURES:  # it reads the keys in its own way
            return self
        pairs = 2 if ARCHITECTURES[self.arch].rotation else 1  # channels rotate in pairs
        if self.head_size != "auto" and self.head_size % pairs:
            raise ValueError(f"model.head_size must be even, as {self.arch} has rotary positions.")
        if self.head_size == "auto" and self.width % (self.heads * pairs):
            unit = self.heads * pairs
            raise ValueError(
                f"model.width ({self.width}) must split into model.heads ({self.heads}) heads of "
                f"{'an even' if pairs == 2 else 'a whole'} size. "
                f"The nearest width that does is {max(1, round(self.width / unit)) * unit}."
            )
        if self.kv_heads == "auto" or self.kv_heads == self.heads:
            return self
        if self.arch == "gpt2":
            raise ValueError("model.arch gpt2 has no grouped heads. Set model.kv_heads to auto.")
        if self.heads % self.kv_heads:
            divisors = [str(n) for n in range(1, self.heads + 1) if self.heads % n == 0]
            raise ValueError(
                f"model.kv_heads ({self.kv_heads}) must divide model.heads ({self.heads}). "
                f"Choose from {', '.join(divisors)}."
            )
        return self

    @model_validator(mode="after")
    def _has_its_start(self) -> Self:
        if self.arch == TRANSFORMERS and self.init == "scratch":
            raise ValueError(
                "model.arch transformers runs the model that model.init names. Name one, or set "
                "model.arch to one that starts from scratch, such as lfm2."
            )
        return self

    @model_validator(mode="after")
    def _adapters_fit(self) -> Self:
        if self.lora_rank and self.init == "scratch":
            raise ValueError("model.lora_rank adapts a trained model. Name one in model.init.")
        if self.lora_rank and is_plugin(self.arch):
            raise ValueError("model.lora_rank does not adapt a model of your own. Set it to 0.")
        if self.lora_rank > self.width:
            raise ValueError(f"model.lora_rank must be at most model.width ({self.width}).")
        return self

    @model_validator(mode="after")
    def _dropout_applies(self) -> Self:
        if self.dropout and self.arch not in ARCHITECTURES:
            raise ValueError(
                "model.dropout reaches only the built-in architectures. Set it to 0."
                + " A model of your own can have nn.Dropout." * is_plugin(self.arch)
            )
        return self

    def resolved(self) -> Self:
        """Return it as recipes hold it. An optional key that has its automatic value is `auto`."""
        usual = self._automatic().items()
        same = {key: "auto" for key, value in usual if getattr(self, key) == value}
        decided = {"kv_heads": self._kv_heads(), "copy_start": self._starts_copying()}
        return self.model_copy(update=decided | same)

    def _starts_copying(self) -> bool:
        """Return whether it asks for the copy start, and is a new model that has room for one."""
        head_size = self.width // self.heads if self.head_size == "auto" else self.head_size
        has_room = self.layers >= 2 and self.width >= 16 and head_size >= 8
        is_new = self.arch == "lfm2" and self.init == "scratch" and self.tied_head is not True
        return self.copy_start is True and is_new and has_room

    def _automatic(self) -> dict[str, Any]:
        architecture = architecture_of(self.arch)
        # A gated MLP has three matrices, not two: 8/3 keeps the parameter count.
        gated = architecture.is_gated
        return {
            "mlp_width": round_up(8 * self.width // 3, 64) if gated else 4 * self.width,
            "head_size": self.width // self.heads,
            "tied_head": architecture.tied_head,
            "rotary_base": architecture.rotary_base,
        }

    def shape(
        self,
        vocab_size: int,
        end_of_text: int | None = None,
        base: Shape | None = None,
        plugins: Mapping[str, Plugin] | None = None,
    ) -> Shape:
        """Resolve the config to a shape.

        `base` is the shape of `init`. End-of-text is the last id unless another is given.
        """
        if base and not base.is_custom:
            own = {"context": self.context, "lora_rank": self.lora_rank}
            return base.model_copy(update=own | {"dropout": self.dropout or None})
        end_of_text = vocab_size - 1 if end_of_text is None else end_of_text
        architecture, automatic = architecture_of(self.arch), self._automatic()
        given = {key: x for key in automatic if (x := getattr(self.resolved(), key)) != "auto"}
        ngram_rows = round_up(min(NGRAM_ROWS * vocab_size, NGRAM_VALUES // self.width), 64)
        return Shape(
            arch=self.arch,
            layers=self.layers,
            heads=self.heads,
            kv_heads=self._kv_heads(),
            width=self.width,
            mlp_width=(automatic | given)["mlp_width"],
            context=self.context,
            vocab_size=vocab_size,
            end_of_text=end_of_text if architecture.documents or is_plugin(self.arch) else None,
            dropout=self.dropout or None,
            rotary_base=given.get("rotary_base"),
            copy_start=self._starts_copying(),
            ngram_rows=ngram_rows if architecture.ngrams else None,
            tied_head=given.get("tied_head"),
            head_dim=given.get("head_size"),
            # Exports fold this norm into the table, which would change a tied head.
            embedding_norm=False if self.arch == "lfm2" and given.get("tied_head") else None,
            plugin=(plugins or {}).get(self.arch),
        )

    def _kv_heads(self) -> int:
        return self.heads if self.kv_heads == "auto" else self.kv_heads
