"""The `export` section of params.yaml."""

from typing import Literal

from lmkiln.config import Config
from lmkiln.data.config import TokenizerConfig
from lmkiln.model.shape import Shape

Format = Literal["hf", "gguf", "mlx", "llama2c", "peft"]
Quantization = Literal["none", "f16", "q8_0", "q4_0"]
FOR_LLAMA2C = "Train with tokenizer.source=train and tokenizer.kind=sentencepiece."

POSSIBLE: dict[str, tuple[Format, ...]] = {
    "gpt2": ("hf", "gguf", "peft"),
    "llama": ("hf", "gguf", "llama2c", "peft"),
    "qwen2": ("hf", "gguf", "peft"),
    "qwen3": ("hf", "gguf", "peft"),
    "modern": ("hf", "mlx", "peft"),
    "lfm2": ("hf", "gguf", "mlx", "peft"),
    "transformers": ("hf", "peft"),
}
WITH_CODE: tuple[Format, ...] = ("hf",)  # for any other model, which then brings its own code
# The runtimes of these formats take the size of a head to be width / heads.
DERIVE_HEAD_SIZE: dict[str, tuple[Format, ...]] = {
    "gpt2": ("hf", "gguf"),
    "llama": ("llama2c",),
    "qwen2": ("gguf",),
    "modern": ("mlx",),
    "lfm2": ("hf", "mlx"),
}
QUANTIZED: dict[Format, tuple[Quantization, ...]] = {
    "hf": ("f16",),
    "gguf": ("f16", "q8_0", "q4_0"),
}


class ExportConfig(Config):
    formats: list[Format] = ["hf"]
    quantize: Quantization = "none"

    def quantization_of(self, name: Format) -> Quantization:
        """Return how a format is quantized. One that cannot hold `quantize` stays in fp32."""
        return self.quantize if self.quantize in QUANTIZED.get(name, ()) else "none"

    def tokenizer_problem(self, tokenizer: TokenizerConfig) -> str | None:
        trains_bytes = tokenizer.source == "train" and tokenizer.kind == "bytes"
        if "llama2c" in self.formats and (trains_bytes or tokenizer.source == "gpt2"):
            return f"export.formats has llama2c, which needs SentencePiece. {FOR_LLAMA2C}"
        return None

    def problem(self, arch: str, pattern: str = "gpt2", shape: Shape | None = None) -> str | None:
        """Say why such a model cannot be written in these formats, if it cannot."""
        possible, model = POSSIBLE.get(arch, WITH_CODE), f"model.arch {arch}"
        for cause, names in _obstacles(shape).items() if shape else ():
            model += f" with {cause}" if set(names) & set(self.formats) & set(possible) else ""
            possible = tuple(name for name in possible if name not in names)
        if impossible := [name for name in self.formats if name not in possible]:
            return (
                f"export.formats has {', '.join(impossible)}, which {model} cannot be written as. "
                f"Set export.formats to [{', '.join(x for x in possible if x != 'peft')}]."
            )
        if "gguf" in self.formats and pattern not in ("gpt2", "deepseek_v3"):
            return "export.formats has gguf, which needs tokenizer.pattern gpt2 or deepseek_v3."
        if self.quantize != "none" and self.quantize not in map(self.quantization_of, self.formats):
            able = " or ".join(name for name, kinds in QUANTIZED.items() if self.quantize in kinds)
            return f"export.quantize is {self.quantize}, which needs {able} in export.formats."
        return None


def _obstacles(shape: Shape) -> dict[str, tuple[Format, ...]]:
    """Return what is unusual about a shape, and the formats that each rules out."""
    found: dict[str, tuple[Format, ...]] = {}
    if shape.heads * shape.head_size != shape.width:
        unable = DERIVE_HEAD_SIZE.get(shape.arch, ())
        if shape.arch == "llama" and shape.width % shape.heads:  # transformers refuses this
            unable += ("hf",)
        found["heads of that model.head_size"] = (*unable, "peft") if "hf" in unable else unable
    if shape.arch == "lfm2" and shape.attention_layers == shape.layers:
        found["no convolution among its model.layers"] = ("gguf",)  # llama.cpp would abort
    if shape.window:
        found["a sliding window"] = ("llama2c",)
    if shape.rotary_scaling or shape.architecture.rotary_base != 1e4:
        found["a rotary base other than 10,000"] = ("llama2c",)  # it is fixed in run.c
    return found
