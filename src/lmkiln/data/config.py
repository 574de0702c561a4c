"""The `data` and `tokenizer` sections of params.yaml, and the sources of the tuning stages."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from lmkiln.config import (
    Auto,
    Config,
    Count,
    NonNegative,
    PluginName,
    Seed,
    Source,
    SourceOrPlugin,
    is_plugin,
)

GPT2_VOCAB_SIZE = 50_257
VAL_TOKENS = 100_000


@dataclass(frozen=True)
class Known:
    """A data set with a short name. A subset is the files whose path starts with its prefix."""

    repository: str
    subsets: dict[str, tuple[str, float]]  # prefix, and rough bytes of text; the default first


_SAMPLES = {"sample-10BT": ("sample/10BT/", 46e9), "sample-100BT": ("sample/100BT/", 460e9)}
KNOWN = {
    "fineweb": Known("HuggingFaceFW/fineweb", _SAMPLES),
    "fineweb-edu": Known("HuggingFaceFW/fineweb-edu", _SAMPLES),
    "fineweb-gpt2": Known("kjj0/fineweb10B-gpt2", {"default": ("fineweb_", 46e9)}),
    "tinystories": Known("roneneldan/TinyStories", {"default": ("data/train-", 1.9e9)}),
}
NAMED_SOURCES = ("demo", *KNOWN)

OWN_VALIDATION = "val_source"  # what `data.val_source` is called among a mixture's sources
REPLAY = "general text"  # and the source that `data.replay` adds. No other name has a space
OWN = "own"  # and a single source beside that
REPLAY_KEYS = {"tokens": 10_000_000, "val_tokens": 1000, "sampling": "head"}
CLEANING_KEYS = ("dedup", "decontaminate", "filter")
WEIGHT_KEYS = ("weight", "final_weight")
# A source of a mixture takes these from `data`, unless it has its own.
INHERITED_KEYS = (
    *("tokens", "val_tokens", "text_column", "encoding"),
    *("read_twice", "quoted", "sampling", "seed"),
)


class SourceConfig(Config):
    """One source of text, and how much of it to take."""

    source: SourceOrPlugin = "demo"
    tokens: Literal["all"] | Count = "all"
    val_tokens: Auto | Annotated[Count, Field(ge=2)] = "auto"
    subset: str = "auto"
    split: str = "train"
    revision: str = "main"
    text_column: str | Annotated[list[str], Field(min_length=1)] = "auto"
    encoding: str = "auto"
    read_twice: bool = False
    quoted: Auto | bool = "auto"
    val_source: str = "none"
    sampling: Literal["head", "spread"] = "spread"
    seed: Seed = 0

    @field_validator("val_source")
    @classmethod
    def _val_source_is_a_path(cls, source: str) -> str:
        if not source.strip() or "://" in source or source.startswith("hf:") or is_plugin(source):
            raise ValueError("should be none, or a file, folder or glob on this machine")
        return source

    @field_validator("encoding")
    @classmethod
    def _encoding_exists(cls, name: str) -> str:
        try:
            if name != "auto":
                "".encode(name)
            return name
        except LookupError:
            raise ValueError("should be auto or an encoding, such as utf-8 or cp1251") from None

    @model_validator(mode="after")
    def _hub_keys_apply(self) -> Self:
        known = KNOWN.get(self.source)
        if known and self.subset not in ("auto", *known.subsets):
            raise ValueError(
                f"data.subset is {self.subset}, and {self.source} has {', '.join(known.subsets)}."
            )
        unread = ["split"] if known else [] if self.repository else ["subset", "split", "revision"]
        for key in unread:
            if getattr(self, key) != (default := type(self).model_fields[key].default):
                raise ValueError(
                    f"data.{key} does not apply to {self.source}. Set it to {default}."
                )
        return self

    def held_out_tokens(self, available: float = math.inf) -> int:
        """Return `val_tokens` as a number, for a source that has about `available` tokens."""
        if self.val_tokens == "auto":
            return max(2, int(min(VAL_TOKENS, available / 10)))
        return self.val_tokens

    @property
    def text_columns(self) -> list[str]:
        return [self.text_column] if isinstance(self.text_column, str) else self.text_column

    @property
    def token_limit(self) -> int | None:
        return None if self.tokens == "all" else self.tokens

    @property
    def repository(self) -> str | None:
        """The source's repository on the hub, or None if it is elsewhere."""
        if self.source in KNOWN:
            return KNOWN[self.source].repository
        return self.source.removeprefix("hf:") if self.source.startswith("hf:") else None

    @property
    def known_subset(self) -> tuple[str, float] | None:
        subsets = KNOWN[self.source].subsets if self.source in KNOWN else {}
        return subsets.get(self.subset) or next(iter(subsets.values()), None)

    @property
    def is_local(self) -> bool:
        return self.source != "demo" and not self.repository and not is_plugin(self.source)


class MixSource(SourceConfig):
    """An item of `data.mix`."""

    name: str
    source: SourceOrPlugin
    weight: NonNegative = 1.0
    final_weight: Auto | NonNegative = "auto"

    @field_validator("name")
    @classmethod
    def _name_suits_a_folder(cls, name: str) -> str:
        is_plain = re.fullmatch(r"\w[\w-]{0,63}", name, re.ASCII) or name == REPLAY
        if not is_plain or name.lower() == OWN_VALIDATION:
            raise ValueError(f"should be letters, digits, _ and -, and not {OWN_VALIDATION}")
        return name

    def canonical(self) -> dict[str, Any]:
        """Dump the keys that say how the source is prepared. Its weights have no say in that."""
        return self.model_dump(exclude=set(WEIGHT_KEYS))


class DataConfig(SourceConfig):
    mix: list[MixSource] = []  # in place of `source`
    dedup: Literal["none", "exact", "near"] = "exact"
    decontaminate: bool = False
    filter: Literal["none"] | PluginName = "none"
    # These are short for a source of `mix`, which is all that a recipe has of them.
    replay: Annotated[float, Field(ge=0, lt=1, exclude=True)] = 0.0
    replay_source: Annotated[SourceOrPlugin, Field(exclude=True)] = "fineweb-edu"

    @model_validator(mode="before")
    @classmethod
    def _sources_inherit(cls, content: Any) -> Any:
        if not (isinstance(content, dict) and isinstance(mix := content.get("mix"), list)):
            return content
        shared = {key: content[key] for key in INHERITED_KEYS if key in content}
        return content | {"mix": [shared | x if isinstance(x, dict) else x for x in mix]}

    @model_validator(mode="wrap")
    @classmethod
    def _replay_joins_mix(cls, content: Any, validate: Callable[[Any], Self]) -> Self:
        config = validate(content)
        if isinstance(content, cls) or not config.replay:
            return config
        if REPLAY in config.sources:
            raise ValueError(f"data.mix already has {REPLAY}. Set data.replay to 0.")
        keys = config.model_dump()
        if not config.mix:
            own = config.model_dump(include=set(SourceConfig.model_fields))
            keys |= {"mix": [own | {"name": OWN}], "val_source": "none"}
        totals = map(sum, zip(*(config.weights.values() or [(1, 1)]), strict=True))
        weights = (round(total * config.replay / (1 - config.replay), 6) for total in totals)
        general = SourceConfig(source=config.replay_source).model_dump() | REPLAY_KEYS
        keys["mix"].append(
            general | {"name": REPLAY} | dict(zip(WEIGHT_KEYS, weights, strict=True))
        )
        return validate(keys | {"replay": config.replay, "replay_source": config.replay_source})

    @model_validator(mode="after")
    def _mix_can_be_drawn(self) -> Self:
        names = [source.name.lower() for source in self.mix]  # a Mac's disk ignores case
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"data.mix has two sources named {twice[0]}. Rename one.")
        if names == [REPLAY]:
            raise ValueError(f"data.mix needs a source besides {REPLAY}.")
        for key, weights in zip(
            WEIGHT_KEYS, zip(*self.weights.values(), strict=True), strict=False
        ):
            if not any(weights):
                raise ValueError(f"Every {key} in data.mix is 0. Raise at least one.")
        return self

    def as_written(self) -> dict[str, Any]:
        """Dump it with `replay` in place of the sources that it stands for."""
        keys: dict[str, Any] = self.model_dump() | {
            "replay": self.replay,
            "replay_source": self.replay_source,
        }
        if self.replay:
            keys["mix"] = mix = [x for x in keys["mix"] if x["name"] != REPLAY]
            if [(x["name"], x["source"]) for x in mix] == [(OWN, self.source)]:
                keys |= {"mix": [], "val_source": mix[0]["val_source"]}
        return keys

    def resolved(self) -> "DataConfig":
        """Return a mixture with its final weights, and without the single source it replaces."""
        if not self.mix:
            return self
        kept = {key: getattr(self, key) for key in (*INHERITED_KEYS, *CLEANING_KEYS, "val_source")}
        mix = [x.model_copy(update={"final_weight": self.weights[x.name][1]}) for x in self.mix]
        return DataConfig(**kept, mix=mix)

    @property
    def sources(self) -> dict[str, SourceConfig]:
        """The sources by name. Without a mixture there is one, named ""."""
        return {source.name: source for source in self.mix} or {"": self}

    @property
    def weights(self) -> dict[str, tuple[float, float]]:
        """Each mixed source's weight before the decay, and during it."""
        return {
            x.name: (x.weight, x.weight if x.final_weight == "auto" else x.final_weight)
            for x in self.mix
        }

    @property
    def cleans(self) -> bool:
        return self.dedup != "none" or self.decontaminate or self.filter != "none"

    @property
    def local_paths(self) -> dict[str, str]:
        """The paths that are read, by their key within `data`, as `mix.code.source`."""
        found = {}
        for name, source in self.sources.items():
            prefix = f"mix.{name}." if name else ""
            if source.is_local:
                found[f"{prefix}source"] = source.source
            found[f"{prefix}val_source"] = source.val_source
        found["val_source"] = self.val_source
        return {
            k: path for k, path in found.items() if not k.endswith("val_source") or path != "none"
        }


def file_label(key: str) -> str:
    """Return what the names of a `local_paths` key's files begin with in a recipe."""
    return "" if key == "source" else f"{key}: "


def files_under(key: str, hashes: dict[str, str]) -> dict[str, str]:
    """Pick one `local_paths` key's files out of all that a recipe lists."""
    if not (label := file_label(key)):
        return {n: h for n, h in hashes.items() if not n.startswith(file_label("val_source"))}
    return {n.removeprefix(label): h for n, h in hashes.items() if n.startswith(label)}


class TokenizerConfig(Config):
    source: Source = "train"
    vocab_size: Annotated[Count, Field(ge=257, le=2**20)] = 4096  # 256 bytes and end-of-text
    pattern: str = "gpt2"
    train_pattern: Literal["gpt2", "deepseek_v3"] = "deepseek_v3"
    kind: Literal["bytes", "sentencepiece"] = "bytes"
    chat_tokens: bool = True

    @model_validator(mode="after")
    def _reserved_tokens_fit(self) -> Self:
        if self.source == "train" and self.chat_tokens and self.vocab_size < 259:
            raise ValueError(
                "tokenizer.chat_tokens takes two tokens. Set it to false, or raise "
                "tokenizer.vocab_size to 259."
            )
        return self

    @model_validator(mode="after")
    def _pattern_applies(self) -> Self:
        if self.pattern != "gpt2" and not self.source.lower().endswith((".tiktoken", ".model")):
            raise ValueError(
                "tokenizer.pattern applies only to a .tiktoken file. Set it to gpt2. A tokenizer "
                "that is trained here takes tokenizer.train_pattern."
            )
        return self

    @property
    def is_local(self) -> bool:
        return self.source not in ("train", "gpt2", "init") and not self.source.startswith("hf:")

    def resolved(self) -> Self:
        """Return a copy in which the keys of training are constant unless it is trained."""
        if self.source == "train":
            return self
        unread = {"train_pattern": "gpt2", "kind": "bytes", "chat_tokens": False}
        return self.model_copy(update={"vocab_size": GPT2_VOCAB_SIZE, **unread})


class RecordsConfig(Config):
    """Where a tuning stage's records come from."""

    section: ClassVar[str]
    noun: ClassVar[str]
    demos: ClassVar[tuple[str, ...]] = ("demo-sums",)

    source: Source = "none"
    subset: str = "auto"
    split: str = "train"
    revision: str = "main"
    limit: Literal["all"] | Count = "all"
    held_out: Auto | Count = "auto"

    @field_validator("source")
    @classmethod
    def _source_is_data(cls, source: str) -> str:
        if is_plugin(source):
            raise ValueError(f"should be none, {', '.join(cls.demos)}, hf:ORG/NAME or a path")
        return source

    @model_validator(mode="after")
    def _hub_keys_apply(self) -> Self:
        for key in ("subset", "split", "revision") if self.is_on and not self.repository else ():
            if getattr(self, key) != (default := type(self).model_fields[key].default):
                raise ValueError(
                    f"{self.section}.{key} does not apply to {self.source}. Set it to {default}."
                )
        return self

    @property
    def is_on(self) -> bool:
        return self.source != "none"

    @property
    def repository(self) -> str | None:
        return self.source.removeprefix("hf:") if self.source.startswith("hf:") else None

    @property
    def is_local(self) -> bool:
        return self.source not in ("none", *self.demos) and not self.repository

    @property
    def named_columns(self) -> list[str]:
        return []


class ConversationsConfig(RecordsConfig):
    section, noun, demos = "chat", "conversations", ("demo", "demo-sums")

    columns: Auto | list[str] = "auto"

    @model_validator(mode="after")
    def _columns_are_two(self) -> Self:
        if self.columns != "auto" and len(self.columns) != 2:
            raise ValueError("chat.columns should be auto, or two names, as [question, answer].")
        return self

    @property
    def named_columns(self) -> list[str]:
        return [] if self.columns == "auto" else self.columns


class PreferencesConfig(RecordsConfig):
    section, noun = "dpo", "preferences"


class PromptsConfig(RecordsConfig):
    section, noun = "grpo", "prompts"
