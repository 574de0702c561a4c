"""All of params.yaml: its sections, the rules between them, and errors that name the key."""

import json
import math
import re
import shlex
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import AfterValidator, ValidationError, model_validator
from pydantic_core import ErrorDetails

from lmkiln.checkpoint.folder import CheckpointConfig
from lmkiln.config import TUNING_STAGES, Config, is_plugin
from lmkiln.data.config import DataConfig, MixSource, TokenizerConfig
from lmkiln.distributed.layouts.limits import refusal
from lmkiln.errors import LmkilnError, suggest
from lmkiln.evaluation.config import EvalConfig
from lmkiln.hardware.plan import HardwareConfig
from lmkiln.inference.config import SampleConfig
from lmkiln.interop.export.config import ExportConfig
from lmkiln.model.config import OPTIONAL_KEYS, SHAPE_KEYS, ModelConfig
from lmkiln.training.config import EarlierRun, TrainConfig
from lmkiln.training.post_config import ChatConfig, DpoConfig, GrpoConfig, PostConfig

WORD_LISTS = ("eval.tasks", "export.formats", "chat.columns")  # no item of these has a comma
MIX_EXAMPLE = "{name: web, source: fineweb, weight: 0.8}"


class LoggingConfig(Config):
    tensorboard: bool = False
    wandb: bool = False


def _check_custom(values: Any, key: str = "custom") -> Any:
    """Refuse what a recipe, which is JSON, could not hold, or a dotted key could not name."""
    if isinstance(values, dict):
        for name, value in values.items():
            if not isinstance(name, str) or not name or "." in name:
                raise ValueError(f"{key} has the key {name!r}, which should be text without a dot.")
            _check_custom(value, f"{key}.{name}")
    elif isinstance(values, list):
        for value in values:
            _check_custom(value, key)
    elif not isinstance(values, str | int | None) and not (
        isinstance(values, float) and math.isfinite(values)
    ):
        raise ValueError(f"{key} is {values}, and should be a finite number, or text in quotes.")
    return values


class Params(Config):
    data: DataConfig = DataConfig()
    tokenizer: TokenizerConfig = TokenizerConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    chat: ChatConfig = ChatConfig()
    dpo: DpoConfig = DpoConfig()
    grpo: GrpoConfig = GrpoConfig()
    eval: EvalConfig = EvalConfig()
    sample: SampleConfig = SampleConfig()
    export: ExportConfig = ExportConfig()
    hardware: HardwareConfig = HardwareConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    logging: LoggingConfig = LoggingConfig()
    custom: Annotated[dict[Any, Any], AfterValidator(_check_custom)] = {}  # for the user's code

    @model_validator(mode="before")
    @classmethod
    def _tokenizer_follows_init(cls, content: Any) -> Any:
        model, tokenizer = content.get("model"), content.get("tokenizer", {})
        continues = isinstance(model, dict) and model.get("init", "scratch") != "scratch"
        if continues and isinstance(tokenizer, dict):
            return content | {"tokenizer": {"source": "init"} | tokenizer}
        return content

    @model_validator(mode="after")
    def _model_can_be_made(self) -> Self:
        init, source = self.model.init, self.tokenizer.source
        if init == "scratch" and source == "init":
            raise ValueError("tokenizer.source is init, and model.init names no model.")
        if init != "scratch" and source == "train":
            raise ValueError(f"{init} has a tokenizer of its own. Set tokenizer.source to init.")
        if problem := self.export.problem(
            self.model.arch, self.tokenizer.pattern, self.model.shape(1)
        ) or self.export.tokenizer_problem(self.tokenizer):
            raise ValueError(problem)
        return self

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        context, batch = self.model.context, self.train.batch_tokens
        if batch % context:
            raise ValueError(
                f"train.batch_tokens ({batch}) must be a multiple of model.context ({context}). "
                f"The nearest is {max(1, round(batch / context)) * context}."
            )
        if self.train.epochs == "none" and self.train.tokens < batch and not self.keeps_init:
            raise ValueError(
                f"train.tokens ({self.train.tokens}) must be at least one step, which is "
                f"train.batch_tokens ({batch}). It may be 0 with a built-in model in model.init."
            )
        together = math.prod(self.hardware.pinned_layout)
        if (
            self.hardware.processes != "auto"
            and self.hardware.processes > batch // context * together
        ):
            raise ValueError(
                f"hardware.processes ({self.hardware.processes}) must be at most "
                f"{batch // context * together}: the sequences in a step (train.batch_tokens / "
                "model.context), times any pinned hardware.tensor_parallel and pipeline_parallel."
            )
        # Refused before any download. What depends on the vocabulary or a base is left to `tune`.
        if together > 1 and self.model.init == "scratch":
            shape = self.model.shape(64 * together)
            if problem := refusal(shape, self.train.optimizer, *self.hardware.pinned_layout):
                raise ValueError(problem)
        return self

    @property
    def keeps_init(self) -> bool:
        """Whether the starting model is taken as it stands, with no training on text."""
        has_model = self.model.init != "scratch" and not is_plugin(self.model.arch)
        return has_model and self.train.epochs == "none" and not self.train.tokens

    @property
    def post_training(self) -> dict[str, PostConfig]:
        """The stages after pretraining that are on, in order."""
        return {name: own for name in TUNING_STAGES if (own := getattr(self, name)).is_on}

    @property
    def has_adapters(self) -> bool:
        return any(x.lora_rank for x in (self.model, *self.post_training.values()))

    @model_validator(mode="after")
    def _post_training_fits(self) -> Self:
        model = self.model
        for name, stage in self.post_training.items():
            if stage.lora_rank > model.width and model.init == "scratch":
                raise ValueError(f"{name}.lora_rank must be at most model.width ({model.width}).")
            if is_plugin(model.arch) and stage.lora_rank:
                raise ValueError(
                    f"{name}.lora_rank does not adapt a model of your own. Set it to 0."
                )
            if name in self.eval.sources:
                raise ValueError(
                    f"eval.tasks has a task named {name}, as the {name} model's scores are."
                )
        name, last = [("model", model), *self.post_training.items()][-1]
        if "peft" in self.export.formats and not (
            last.lora_rank and (self.post_training or not self.keeps_init)
        ):
            raise ValueError(f"export.formats has peft, which needs a {name}.lora_rank above 0.")
        return self

    @model_validator(mode="after")
    def _losses_apply(self) -> Self:
        if self.train.needs_all_logits and self.train.sampled_softmax not in ("auto", "none"):
            raise ValueError(
                "train.teacher and train.loss need the whole softmax. Set train.sampled_softmax to "
                "auto."
            )
        if self.train.needs_all_logits and self.keeps_init:
            raise ValueError(
                "train.tokens is 0, so train.teacher and train.loss would do nothing. A chat's "
                "teacher is chat.teacher."
            )
        return self

    @model_validator(mode="after")
    def _chat_can_be_tuned(self) -> Self:
        chat, model = self.chat, self.model
        if not chat.is_on:
            return self
        if chat.batch_tokens != "auto" and chat.batch_tokens % model.context:
            raise ValueError(
                f"chat.batch_tokens ({chat.batch_tokens}) must be auto, or a multiple of "
                f"model.context ({model.context})."
            )
        lacks_tokens = (
            self.tokenizer.source in ("train", "gpt2") and not self.tokenizer.resolved().chat_tokens
        )
        if is_plugin(model.arch) and lacks_tokens:
            raise ValueError(
                "lmkiln cannot add ChatML's tokens to a model of your own. Set tokenizer.source to "
                "train, and tokenizer.chat_tokens to true."
            )
        return self

    @model_validator(mode="after")
    def _lineage_grows(self) -> Self:
        train = self.train
        runs: list[EarlierRun | TrainConfig] = [*train.lineage, train]
        for before, after in pairwise(runs):
            is_exact = before.epochs == before.max_epochs == after.epochs == "none"
            if is_exact and after.tokens < before.tokens + train.batch_tokens:
                raise ValueError(
                    f"train.lineage has a run of {before.tokens:,} tokens, and the next would end "
                    f"at {after.tokens:,}. Raise train.tokens, or set train.lineage to []."
                )
        if self.data.mix and any(run.data_tokens for run in train.lineage):
            raise ValueError("train.lineage is of a run on a single source. Set it to [].")
        return self

    @model_validator(mode="after")
    def _data_suits_the_rest(self) -> Self:
        context, gpt2 = self.model.context, ("init", "gpt2", "hf:gpt2", "hf:openai-community/gpt2")
        for name, source in self.data.sources.items():
            section = f"data.mix.{name}" if name else "data"
            if source.tokens != "all" and source.tokens <= context:
                raise ValueError(
                    f"{section}.tokens ({source.tokens}) must be at least {context + 1}: one "
                    "sequence of model.context, and its last target."
                )
            if source.source == "fineweb-gpt2" and self.tokenizer.source not in gpt2:
                raise ValueError(
                    f"{section}.source fineweb-gpt2 is GPT-2's tokens. "
                    "Set tokenizer.source to gpt2."
                )
        if self.data.decontaminate and not self.eval.tasks:
            raise ValueError("data.decontaminate is true, and eval.tasks has no task to keep out.")
        if self.data.mix and "sources" in self.eval.sources:
            raise ValueError("eval.tasks has a task named sources, as a mixture's scores are.")
        return self


KEYS = {
    f"{name}.{key}": field.annotation
    for name, section in Params()
    if isinstance(section, Config)
    for key, field in type(section).model_fields.items()
}


_MIX_KEYS = ", ".join(MixSource.model_fields)


def claims_of(params: Params) -> dict[str, Any]:
    """Return the keys that params.yaml states about the starting model, without defaults."""
    if params.model.init == "scratch":
        return {"init": "scratch"}
    stated = params.model.model_dump(include={*SHAPE_KEYS, *OPTIONAL_KEYS}, exclude_unset=True)
    return {
        "init": params.model.init,
        "context": params.model.context,
        **{key: value for key, value in stated.items() if value != "auto"},
    }


def validate(content: object, origin: str) -> Params:
    """Check what was read from `origin`, and report all that is wrong with it at once."""
    if not isinstance(content, Mapping):
        raise LmkilnError(f"{origin} should hold sections of keys, such as `train:`.")
    # A section whose keys are all commented out is read as null.
    content = {name: {} if keys is None else keys for name, keys in content.items()}
    try:
        return Params.model_validate(content)
    except ValidationError as invalid:
        by_key: dict[str, list[ErrorDetails]] = {}
        for error in invalid.errors():  # a value that fits no side of a union has several
            depth = 4 if error["loc"][:2] == ("data", "mix") else 2
            by_key.setdefault(".".join(map(str, error["loc"][:depth])), []).append(error)
        # A wrong value of `data` is inherited by each source of a mixture, and is told of once.
        for key in [key for key in by_key if key.startswith("data.mix.")]:
            if f"data.{key.rpartition('.')[2]}" in by_key:
                del by_key[key]
        problems = [_explain(key, errors) for key, errors in by_key.items()]
        raise LmkilnError("\n".join(f"{origin}: {problem}" for problem in problems)) from None


def validate_value(key: str, value: object) -> None:
    """Refuse what is wrong for that key whatever the other keys hold."""
    section, leaf = key.split(".", 1)
    if section == "custom" or key.startswith("data.mix."):
        return
    try:
        Params.model_validate({section: {leaf: value}})
    except ValidationError as invalid:
        if errors := [error for error in invalid.errors() if error["loc"][:2] == (section, leaf)]:
            raise LmkilnError(_explain(key, errors)) from None


def require_key(key: str) -> None:
    """Refuse a dotted key that params.yaml cannot have. Under `custom`, any will do."""
    if in_mix := re.fullmatch(r"data\.mix\.[^.]+\.([^.]+)", key):
        if in_mix[1] not in MixSource.model_fields:
            raise LmkilnError(_unknown_in_mix(key))
    elif key not in KEYS and not re.fullmatch(r"custom(\.[^.]+)+", key):
        raise LmkilnError(unknown_key(key))


def _unknown_in_mix(key: str) -> str:
    hint = suggest(leaf := key.rpartition(".")[2], MixSource.model_fields)
    if leaf in DataConfig.model_fields:
        hint = f" data.{leaf} holds for all sources."
    return f"{key} is not a key.{hint or f' A source has: {_MIX_KEYS}.'}"


def unknown_key(key: str) -> str:
    section, _, leaf = key.rpartition(".")
    elsewhere = [known for known in KEYS if known.endswith(f".{leaf}")]
    # Post-training's keys repeat those of other sections, which are likelier to be meant.
    elsewhere = [x for x in elsewhere if x.partition(".")[0] not in TUNING_STAGES] or elsewhere
    if section in Params.model_fields:
        siblings = [known.split(".")[1] for known in KEYS if known.startswith(f"{section}.")]
        hint = suggest(leaf, siblings).replace("mean ", f"mean {section}.")
        listing = f" {section} has: {', '.join(siblings)}."
    else:
        hint = suggest(key, KEYS if section else Params.model_fields)
        listing = f" The sections are: {', '.join(Params.model_fields)}."
    if len(elsewhere) == 1 or (elsewhere and not hint):
        hint = f" Did you mean {' or '.join(elsewhere)}?"
    return f"{key} is not a key.{hint or listing}"


def _explain(key: str, errors: list[ErrorDetails]) -> str:
    first, annotation = errors[0], KEYS.get(key)
    if in_mix := re.fullmatch(r"data\.mix\.(\d+)(?:\.(.+))?", key):
        item = f"item {int(in_mix[1]) + 1} of data.mix"
        if first["type"] in ("missing", "model_type"):
            return f"{item} should have a name and a source, as {MIX_EXAMPLE}."
        if not in_mix[2]:
            return f"{item}: {first['msg'].removeprefix('Value error, ')}"
        if in_mix[2] not in MixSource.model_fields:
            return f"{item}: {_unknown_in_mix(in_mix[2])}"
        key, annotation = f"{item}: {in_mix[2]}", MixSource.model_fields[in_mix[2]].annotation
    if key == "train.lineage":
        return f"{key} should be [], or as `lmkiln extend` wrote it: {first['msg']}."
    if first["type"] in ("extra_forbidden", "invalid_key"):
        return unknown_key(key)
    if first["type"] == "list_type":
        return _list_advice(key, first["input"])
    if first["type"] in ("model_type", "dict_type"):
        return f"{key} should be a section of indented keys, not {first['input']!r}."
    if annotation is None:  # a rule between keys, which names them itself
        return first["msg"].removeprefix("Value error, ")

    if first["loc"][3:] and isinstance(first["loc"][3], int):  # an item, where `auto` would do too
        return f"an item of {key} is {first['input']!r}, and should be text."
    words = list(_words(annotation))
    others = [
        error["msg"].removeprefix("Value error, ").removeprefix("Input ").removeprefix("should be ")
        for error in errors
        if error["type"] != "literal_error"
    ]
    wanted = [*words, *(["true", "false"] if others == ["a valid boolean"] else others[:1])]
    choices = " or ".join(filter(None, (", ".join(wanted[:-1]), wanted[-1])))
    value = "empty" if first["input"] is None else repr(first["input"])
    is_item = not in_mix and first["loc"][2:] and isinstance(first["loc"][2], int)
    subject = f"an item of {key}" if is_item else key
    return f"{subject} is {value}, and should be {choices}.{suggest(str(first['input']), words)}"


def _list_advice(key: str, value: object) -> str:
    """Say how to write as a list what was given as one value."""
    if key == "data.mix":
        items = MIX_EXAMPLE
    elif key in WORD_LISTS or value is None:
        items = ", ".join(split_words(str(value or "")))
    else:
        items = json.dumps(str(value), ensure_ascii=False)
    command = shlex.quote(f"{key}=[{items}]")
    return f"{key} should be a list, in square brackets. To make it one: lmkiln set {command}"


def split_words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


def _words(annotation: Any) -> Iterator[str]:
    """Yield the literal choices within a type."""
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    else:
        for part in get_args(annotation):
            yield from _words(part)
