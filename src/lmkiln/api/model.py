"""`lmkiln.load`, and its model. A wrong name is refused before torch is imported."""

import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from numbers import Integral, Real
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack, get_args, overload

from lmkiln import SPINS
from lmkiln.console import warn
from lmkiln.data.task_items import Scoring, Task, parse_sources
from lmkiln.data.tokenizer.template import ChatTemplate, Message
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.errors import LmkilnError, suggest
from lmkiln.files import cache_folder
from lmkiln.inference.config import Precision
from lmkiln.interop.export.config import Format, Quantization
from lmkiln.interop.loading import open_model
from lmkiln.processes import setting_variable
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
    from torch import Tensor

    from lmkiln.inference.completion import Completion, Settings
    from lmkiln.inference.decoding import Decoder
    from lmkiln.model.protocol import Model as Module


class Options(TypedDict, total=False):
    max_tokens: int
    temperature: float  # 0 always takes the likeliest token
    top_k: int  # 0 is all
    top_p: float
    seed: int | Sequence[int]  # for a list of prompts, each may have its own
    stop: str | Sequence[str]


@contextmanager
def importing_to_decode() -> Iterator[None]:
    """If torch is first imported here, its threads spin for longer between operators.

    Decoding has more Python between them than training has, and is a quarter faster so.
    """
    is_default = os.environ.get("GOMP_SPINCOUNT") == SPINS
    with setting_variable("GOMP_SPINCOUNT", "4000") if is_default else nullcontext():
        yield


def load(
    model: str | PathLike[str], *, trust_code: bool = False, precision: Precision = "auto"
) -> "Model":
    """Open a model's folder, or `hf:ORG/NAME`, on this machine's best device.

    `latest` is the run that is training in the workspace around the working directory.
    `trust_code` runs Python that is in the folder, as a model of someone's own has. `precision`
    is that of generating: `auto`, `fp32`, `bf16` or `fp16`.
    """
    if precision not in get_args(Precision):
        raise LmkilnError(
            f"precision is {precision!r}, and should be one of {', '.join(get_args(Precision))}."
        )
    with importing_to_decode():
        if run := runs.named_run(name := fspath(model)):
            checkpoint = runs.fresh_checkpoint(run)
            from lmkiln.training.checkpoints import load_checkpoint

            module, tokenizer = load_checkpoint(checkpoint, run.steps, trust_code)
        else:
            module, tokenizer = open_model(name, Path(), trust_code)
    return Model(name, module, tokenizer, precision, on_cpu=bool(run and run.is_live))


class Model:
    """A language model. `module` is its `torch.nn.Module`, and `tokenizer` encodes for it."""

    def __init__(
        self,
        name: str,
        module: "Module",
        tokenizer: Tokenizer,
        precision: Precision = "auto",
        *,
        on_cpu: bool,
    ) -> None:
        """With `on_cpu`, it keeps off the GPU, whose memory a run may have filled."""
        from lmkiln.inference.runtime import inference_rank, placed

        self.name, self.tokenizer, self.precision = name, tokenizer, precision
        self.module = module if on_cpu else placed(module, inference_rank().device)
        self._decoding: tuple[Decoder, object, Tensor] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_decoding": None}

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
    @overload
    def generate(self, prompt: list[str], **options: Unpack[Options]) -> list[str]: ...
    def generate(
        self, prompt: str | list[str] = "", *, stream: bool = False, **options: Unpack[Options]
    ) -> str | Iterator[str] | list[str]:
        """Return the prompt's continuation, or with `stream` its pieces as they come.

        A list of prompts is decoded together, and gives a list. The options and their defaults:
        max_tokens=100, temperature=0.8, top_k=50, top_p=1, seed=0, and stop, a string or several
        that end the text.
        """
        from lmkiln.inference.completion import texts_of

        if isinstance(prompt, list | tuple):
            _require_whole(stream)
            return list(texts_of(self.completions(prompt, options)))
        (completion,) = self.completions([prompt], options)
        return _streamed(completion) if stream else "".join(_streamed(completion))

    def completions(self, prompts: Sequence[str], options: Options) -> list["Completion"]:
        from lmkiln.inference.completion import Completion

        for number, prompt in enumerate(prompts, start=1):
            require_text(f"Prompt {number}" if prompts[1:] else "The prompt", prompt)
        settings, decoder = _resolved(options, 100, len(prompts)), self._decoder()
        return [Completion(decoder, *each) for each in zip(prompts, settings, strict=True)]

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
    @overload
    def chat(
        self, messages: list[str] | Sequence[Messages], **options: Unpack[Options]
    ) -> list[str]: ...
    def chat(
        self, messages: Any, *, stream: bool = False, **options: Unpack[Options]
    ) -> str | Iterator[str] | list[str]:
        """Return the reply to a question, or to a list of `{"role": ..., "content": ...}`.

        A list of questions or of conversations gives a list of replies. The options are those of
        `generate`, with max_tokens=256. The earliest turns are left out if they do not fit in the
        context.
        """
        from lmkiln.inference.completion import recent_turns, reply, texts_of

        is_one = isinstance(messages, str) or any(isinstance(x, Mapping) for x in messages)
        talks = list(map(_conversation, [messages] if is_one else messages))
        _require_whole(stream and not is_one)
        all_settings = _resolved(options, 256, len(talks))
        decoder, template, replies = self._decoder(), ChatTemplate(self.tokenizer), []
        for talk, settings in zip(talks, all_settings, strict=True):
            # Each turn of a conversation has another seed.
            seed = settings.sampling.seed + sum(turn["role"] == "assistant" for turn in talk)
            settings = settings._replace(sampling=replace(settings.sampling, seed=seed))
            prompt = recent_turns(template, talk, decoder.context, settings.max_tokens)
            replies.append(reply(decoder, template, prompt, settings))
        if stream:
            return _streamed(replies[0])
        texts = list(texts_of(replies))
        return texts[0] if is_one else texts

    def _decoder(self) -> "Decoder":
        """Return the decoder, which is made anew whenever the user has changed the model."""
        import torch

        from lmkiln.inference.decoding import Decoder

        tensors = self.module.state_dict().values()
        addresses = [x.data_ptr() for x in tensors]
        places = self.module, self.tokenizer, addresses, self.module.python_state()
        # A write through `.data` leaves no other trace than the values.
        sums = torch.cat([x.sum(-1).flatten().float() for x in tensors])
        # A hook may change the results in any way, so nothing is kept while there is one.
        if any(x._forward_hooks or x._forward_pre_hooks for x in self.module.network.modules()):
            self._decoding = None
            return Decoder(self.module, self.tokenizer, self.precision)
        if not (self._decoding and self._decoding[1] == places and self._decoding[2].equal(sums)):
            self._decoding = None  # to free its memory first
            self._decoding = Decoder(self.module, self.tokenizer, self.precision), places, sums
        return self._decoding[0]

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
        device, self._decoding = next(self.module.parameters()).device, None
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
        """Write `hf`, `gguf`, `mlx`, `llama2c` or `peft` to a new folder, and return that.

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


def _streamed(completion: "Completion") -> Iterator[str]:
    if completion.cut_notice:
        warn(completion.cut_notice)
    return iter(completion)


def _require_whole(stream: bool) -> None:
    if stream:
        raise LmkilnError("stream=True takes one prompt, and this is a list of them.")


def _resolved(options: Options, max_tokens: int, prompts: int) -> list["Settings"]:
    """Return each prompt's settings."""
    from lmkiln.inference.completion import Settings
    from lmkiln.inference.sampling import Sampling

    given: dict[str, Any] = {"max_tokens": max_tokens, **SAMPLING, **options}
    for name in given.keys() - Options.__optional_keys__:
        raise TypeError(f"{name} is not an option.{suggest(name, Options.__optional_keys__)}")
    stop, seed = given.pop("stop", ()), given.pop("seed")
    seeds = seed if isinstance(seed, list | tuple | range) else [seed] * prompts
    if len(seeds) != prompts:
        raise LmkilnError(f"seed has {len(seeds)} numbers, for {prompts} prompts.")
    for each in seeds:
        require_options(given | {"seed": each})
    length, stops = given.pop("max_tokens"), [stop] if isinstance(stop, str) else [*stop]
    return [Settings(length, Sampling(**given, seed=int(each)), stops) for each in seeds]


def _conversation(messages: str | Messages) -> list[Message]:
    turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    if not isinstance(turns, Sequence):
        raise LmkilnError("A conversation should be text, or a list of messages.")
    for number, turn in enumerate(turns, start=1):
        if not isinstance(turn, Mapping) or turn.get("role") not in ROLES or "content" not in turn:
            raise LmkilnError(
                f"Message {number} should have a content, and a role of {', '.join(ROLES)}."
            )
        require_text(f"Message {number}", turn["content"])
    if not turns or turns[-1]["role"] != "user":
        raise LmkilnError("The last message should be the user's.")
    return [Message(role=turn["role"], content=turn["content"]) for turn in turns]
