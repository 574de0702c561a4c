"""The `export` section of params.yaml."""

from typing import Literal

from lmkiln.config import Config
from lmkiln.model.config import Arch

Format = Literal["hf", "gguf", "mlx"]

POSSIBLE: dict[Arch, tuple[Format, ...]] = {
    "gpt2": ("hf", "gguf"),
    "llama": ("hf", "gguf"),
    "modern": ("hf", "mlx"),
    "speedrun": (),
}


class ExportConfig(Config):
    formats: list[Format] = ["hf"]

    def problem(self, arch: Arch, pattern: str = "gpt2") -> str | None:
        """Why such a model cannot have these formats, if it cannot."""
        if impossible := [name for name in self.formats if name not in POSSIBLE[arch]]:
            return (
                f"export.formats has {', '.join(impossible)}, which model.arch {arch} cannot be "
                f"written as. Set export.formats to [{', '.join(POSSIBLE[arch])}]."
            )
        if "gguf" in self.formats and pattern != "gpt2":
            return "export.formats has gguf, which cannot hold a tokenizer.pattern other than gpt2."
        return None
