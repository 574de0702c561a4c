"""Building blocks of the config classes, each of which lives beside its component."""

import re
import sys
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

_COUNT = re.compile(r"(\d+(?:\.\d+)?(?:e\+?\d{1,2})?) ?([kmbt]?)", re.IGNORECASE)
TUNING_STAGES = ("chat", "dpo", "grpo")  # each starts from the model before it
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


class Config(BaseModel):
    """Immutable, and strict: unknown keys are refused, and `true` is not the number 1."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


def only(*keys: str) -> PlainSerializer:
    """Annotate a section of which a stage reads only these keys. No others are dumped."""
    return PlainSerializer(lambda section: section.model_dump(include=set(keys)))


def all_but(*keys: str, **nested: Any) -> PlainSerializer:
    """Likewise for the keys that a stage does not read. `nested` is as pydantic's `exclude`."""
    excluded = dict.fromkeys(keys, True) | nested
    return PlainSerializer(lambda section: section.model_dump(exclude=excluded))


def parse_count(value: object) -> int:
    """Read a positive whole number written as 1000000, 1_000_000, 1e6 or 1M."""
    if match := _COUNT.fullmatch(str(value).strip().replace("_", "")):
        number = Decimal(match[1]) * _SUFFIXES[match[2].lower()]
        if number >= 1 and number == int(number):
            return int(number)
    raise ValueError("should be a positive whole number, such as 2048, 250M, 10B or 1e6")


def is_plugin(value: object) -> bool:
    """Return whether a value names the user's own code, as FILE.py:NAME."""
    return isinstance(value, str) and bool(re.fullmatch(r".+\.py:[^/]*", value))


def _check_plugin(entry: str) -> str:
    if not re.fullmatch(r"(\./)?(\w[\w-]*/)*\w[\w-]*\.py:[^\W\d]\w*", entry):
        raise ValueError("should be FILE.py:NAME, with the file's path within the workspace")
    entry = entry.removeprefix("./")
    if (top := re.split(r"[./]", entry)[0]) in sys.stdlib_module_names:
        raise ValueError(f"should be a file that does not hide Python's own module {top}")
    return entry


def _check_source(source: str) -> str:
    if not source.strip() or "://" in source or "\0" in source:
        raise ValueError("should be a source's name, hf:ORG/NAME, or a path on this machine")
    if source.startswith("hf:") and not re.fullmatch(r"hf:(\w[\w.-]*/)?\w[\w.-]*", source):
        raise ValueError("should be written hf:ORG/NAME")
    return source


Auto = Literal["auto"]
Off = Literal["none"]
Count = Annotated[int, BeforeValidator(parse_count)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
PluginName = Annotated[str, AfterValidator(_check_plugin)]
Source = Annotated[str, AfterValidator(_check_source)]
SourceOrPlugin = Annotated[
    Source, AfterValidator(lambda source: _check_plugin(source) if is_plugin(source) else source)
]
