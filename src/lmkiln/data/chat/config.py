"""The keys of the `chat` section that say which conversations are read."""

from typing import Literal, Self

from pydantic import field_validator, model_validator

from lmkiln.config import Auto, Config, Count, Source, is_plugin


class ConversationsConfig(Config):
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
            raise ValueError("should be none, demo, hf:ORG/NAME or a path")
        return source

    @model_validator(mode="after")
    def _hub_keys_apply(self) -> Self:
        for key in ("subset", "split", "revision") if self.is_on and not self.repository else ():
            if getattr(self, key) != (default := type(self).model_fields[key].default):
                raise ValueError(
                    f"chat.{key} does not apply to {self.source}. Set it to {default}."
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
        return self.source not in ("none", "demo") and not self.repository
