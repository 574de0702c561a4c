"""`lmkiln.load`, and its model. A wrong name is refused before torch is imported."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral, Real
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, get_args, overload

from lmkiln.console import warn
from lmkiln.data.task_items import Scoring, Task, parse_sources
from lmkiln.data.tokenizer.template import Message
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.errors import LmkilnError, suggest
from lmkiln.files import cache_folder
from lmkiln.interop.export.config import Format, Quantization
from lmkiln.interop.loading import open_model
from lmkiln.storage import runs

RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, 1, sys.maxsize),
    "temperature": (Real, 0, math.inf),
    "top_k": (Integral, 0, math.inf),
    "top_p": (Real, 0, 1),
    "seed": (Integral, 0, 2**63 - 1),
    "limit": (Integral, 1, math.inf),
    "shots": (Integral, 0, math.inf),
    "port": (Integral, 0, 65535),
}
Messages = Sequence[Mapping[str, str]]
ROLES = ("system", "user", "assistant")
SAMPLING = {"temperature": 0.8, "top_k": 50, "top_p": 1.0, "seed": 0}


def require_options(options: Mapping[str, Any], *, as_flags: bool = False) -> None:
    """Check numbers before a model is loaded, and name them as their caller spells them."""
    for name in options.keys() & RANGES.keys():
        value, (kind, low, high) = options[name], RANGES[name]
        spelt = f"--{name.replace('_', '-')}" if as_flags else name
        if value is None and name in ("limit", "shots"):
            continue
        if not issubclass(type(value), kind):
            number = "a whole number" if kind is Integral else "a number"
            raise LmkilnError(f"{spelt} is {value!r}, and should be {number}.")
        if not low <= value <= high or value == math.inf:
            wanted = f"{low} or more" if high == math.inf else f"from {low} to {high}"
            raise LmkilnError(f"{spelt} is {value}, and should be {wanted}.")


def require_text(what: str, text: str) -> None:
    if not isinstance(text, str):
        raise LmkilnError(f"{what} should be text, and is of the type {type(text).__name__}.")
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise LmkilnError(f"{what} is not valid UTF-8.")


if TYPE_CHECKING:
    from lmkiln.inference.decoding import Sampling
    from lmkiln.model.protocol import Model as Module


class Options(TypedDict, total=False):
    max_tokens: int
    temperature: float  # 0 always takes the likeliest token
    top_k: int  # 0 is all
    top_p: float
    seed: int
    stop: str | Sequence[str]


def load(model: str | PathLike[str], *, trust_code: bool = False) -> "Model":
    """Open a model's folder, or `hf:ORG/NAME`, on this machine's best device.

    `latest` is the run that is training in the workspace around the working directory.
    `trust_code` runs Python that is in the folder, as a model of someone's own has.
    """
    if run := runs.named_run(name := fspath(model)):
        checkpoint = runs.fresh_checkpoint(run)
        from lmkiln.training.checkpoints import load_checkpoint

        module, tokenizer = load_checkpoint(checkpoint, run.steps, trust_code)
    else:
        module, tokenizer = open_model(name, Path(), trust_code)
    return Model(name, module, tokenizer, on_cpu=bool(run and run.is_live))


class Model:
    """A language model. `module` is its `torch.nn.Module`, and `tokenizer` encodes for it."""

    def __init__(self, name: str, module: "Module", tokenizer: Tokenizer, *, on_cpu: bool) -> None:
        """With `on_cpu`, it keeps off the GPU, whose memory a run may have filled."""
        from lmkiln.inference.decoding import inference_rank

        self.name, self.tokenizer = name, tokenizer
        self.module = module if on_cpu else module.to(inference_rank().device)

    def __repr__(self) -> str:
        shape = self.module.shape
        return f"<{self.name}: {shape.arch}, {shape.parameters:,} parameters>"

    @overload
    def generate(
        self, prompt: str = "", *, stream: Literal[False] = False, **options: Unpack[Options]
    ) -> str: ...
    @overload
    def generate(
        self, prompt: str = "", *, stream: Literal[True], **options: Unpack[Options]
    ) -> Iterator[str]: ...
    def generate(
        self, prompt: str = "", *, stream: bool = False, **options: Unpack[Options]
    ) -> str | Iterator[str]:
        """Return the prompt's continuation, or with `stream` its pieces as they come.

        The options and their defaults: max_tokens=100, temperature=0.8, top_k=50, top_p=1, seed=0,
        and stop, a string or several that end the text.
        """
        from lmkiln.inference.completion import Completion

        require_text("The prompt", prompt)
        completion = Completion(self.module, self.tokenizer, prompt, *_resolved(options, 100))
        if completion.cut_notice:
            warn(completion.cut_notice)
        return iter(completion) if stream else "".join(completion)

    @overload
    def chat(
        self,
        messages: str | Messages,
        *,
        stream: Literal[False] = False,
        **options: Unpack[Options],
    ) -> str: ...
    @overload
    def chat(
        self, messages: str | Messages, *, stream: Literal[True], **options: Unpack[Options]
    ) -> Iterator[str]: ...
    def chat(
        self, messages: str | Messages, *, stream: bool = False, **options: Unpack[Options]
    ) -> str | Iterator[str]:
        """Return the reply to a question, or to a list of `{"role": ..., "content": ...}`.

        The options are those of `generate`, with max_tokens=256. The earliest turns are left out
        if they do not fit in the context.
        """
        from lmkiln.inference.completion import Dialogue

        *earlier, last = _conversation(messages)
        dialogue = Dialogue(self.module, self.tokenizer, *_resolved(options, 256))
        dialogue.resume(earlier)
        pieces = dialogue.ask(last["content"])
        return pieces if stream else "".join(pieces)

    def evaluate(
        self,
        tasks: str | Sequence[str],
        *,
        limit: int | None = None,
        shots: int | None = None,
        scoring: Scoring = "harness",
    ) -> dict[str, dict[str, float]]:
        """Return each task's scores. A task is a name, such as `hellaswag`, or `NAME=FILE`."""
        from lmkiln.evaluation.tasks import score_tasks

        items = task_items([tasks] if isinstance(tasks, str) else tasks, limit, shots, scoring)
        device = next(self.module.parameters()).device
        try:  # scoring gives each device its own copy, from the CPU
            return score_tasks(self.module.cpu(), self.tokenizer, items)
        finally:
            self.module.to(device)

    def export(
        self,
        format: Format,
        out: str | PathLike[str],
        *,
        quantize: Quantization = "none",
        text: str | PathLike[str] | None = None,
    ) -> Path:
        """Write `hf`, `gguf`, `mlx` or `llama2c` to a new folder, and return that.

        The cost of quantizing is measured on the file `text`, or else on the demo's text.
        """
        from lmkiln.api.exporting import export_to

        out, sample = Path(out).expanduser(), Path(text).expanduser() if text else None
        export_to(self.name, format, out, quantize, sample, (self.module, self.tokenizer))
        return out


def task_items(
    tasks: Sequence[str],
    limit: int | None,
    shots: int | None,
    scoring: Scoring,
    what: str = "tasks",
) -> dict[str, Task]:
    """Read the tasks. `what` is their name in an error."""
    from lmkiln.data.tasks import load_tasks

    require_options({"limit": limit, "shots": shots})
    if scoring not in get_args(Scoring):
        raise LmkilnError(
            f"scoring is {scoring!r}, and should be {' or '.join(get_args(Scoring))}."
        )
    try:
        sources = parse_sources(list(tasks))
    except ValueError as error:
        raise LmkilnError(f"{what} is {' '.join(tasks)}, and {error}.") from None
    loaded = load_tasks(sources, Path(), cache_folder() / "downloads", scoring, shots)
    return {name: task.first(limit) for name, task in loaded.items()}


def _resolved(options: Options, max_tokens: int) -> tuple[int, "Sampling", list[str]]:
    from lmkiln.inference.decoding import Sampling

    given: dict[str, Any] = {"max_tokens": max_tokens, **SAMPLING, **options}
    stop = given.pop("stop", ())
    for name in given.keys() - Options.__optional_keys__:
        raise TypeError(f"{name} is not an option.{suggest(name, Options.__optional_keys__)}")
    require_options(given)
    return given.pop("max_tokens"), Sampling(**given), [stop] if isinstance(stop, str) else [*stop]


def _conversation(messages: str | Messages) -> list[Message]:
    turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    for number, turn in enumerate(turns, start=1):
        if not isinstance(turn, Mapping) or turn.get("role") not in ROLES or "content" not in turn:
            raise LmkilnError(
                f"Message {number} should have a content, and a role of {', '.join(ROLES)}."
            )
        require_text(f"Message {number}", turn["content"])
    if not turns or turns[-1]["role"] != "user":
        raise LmkilnError("The last message should be the user's.")
    return [Message(role=turn["role"], content=turn["content"]) for turn in turns]
