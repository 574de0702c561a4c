"""`lmkiln evaluate`, `generate`, `chat` and `serve`."""

import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from lmkiln.console import encodable, printable, say, warn
from lmkiln.data.task_items import Scoring, parse_sources
from lmkiln.data.tasks import load_tasks
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.files import cache_folder, to_json
from lmkiln.pretrained.loading import open_model

if TYPE_CHECKING:
    from lmkiln.model.build import Model

KEY_VARIABLE = "LMKILN_API_KEY"


def _on_best_device(name: str, trust_code: bool) -> tuple["Model", Tokenizer]:
    model, tokenizer = open_model(name, Path(), trust_code)  # a wrong name need not wait for torch
    from lmkiln.hardware.inference import inference_rank

    return model.to(inference_rank().device), tokenizer


def _require(flag: str, value: float, low: float, high: float = math.inf) -> None:
    if not low <= value <= high or value == math.inf:
        wanted = f"{low} or more" if high == math.inf else f"from {low} to {high}"
        raise LmkilnError(f"{flag} is {value}, and should be {wanted}.")


def evaluate(
    model: str,
    tasks: list[str],
    limit: int | None,
    as_json: bool,
    trust_code: bool = False,
    shots: int | None = None,
    scoring: Scoring = "harness",
) -> None:
    if limit is not None:
        _require("--limit", limit, 1)
    _require("--shots", shots or 0, 0)
    try:
        sources = parse_sources(tasks)
    except ValueError as error:
        raise LmkilnError(f"--task is {' '.join(tasks)}, and {error}.") from None
    with redirect_stdout(sys.stderr):  # only the scores are output
        loaded = load_tasks(sources, Path(), cache_folder() / "downloads", scoring, shots)
        items = {name: task.first(limit) for name, task in loaded.items()}
        network, tokenizer = open_model(model, Path(), trust_code)
        from lmkiln.evaluation.tasks import score_tasks, show_scores

        scores = score_tasks(network, tokenizer, items)
    if as_json:
        say(to_json(scores).rstrip())
    else:
        show_scores(scores)


def generate(
    model: str,
    prompt: str,
    max_tokens: int,
    temperature: float,
    top_k: int,
    top_p: float,
    seed: int,
    stop: list[str],
    trust_code: bool = False,
) -> None:
    _require_options(max_tokens, temperature, top_k, top_p, seed)
    _require_text("The prompt", prompt)
    with redirect_stdout(sys.stderr):  # only the continuation is output
        network, tokenizer = _on_best_device(model, trust_code)
        from lmkiln.evaluation.completion import Completion
        from lmkiln.model.decoding import Sampling

        sampling = Sampling(temperature, top_k, top_p, seed)
        completion = Completion(network, tokenizer, prompt, max_tokens, sampling, stop)
        if completion.cut_notice:
            warn(completion.cut_notice)
    _stream(completion)


def chat(
    model: str,
    max_tokens: int,
    temperature: float,
    top_k: int,
    top_p: float,
    seed: int,
    stop: list[str],
    system: str | None = None,
    trust_code: bool = False,
) -> None:
    _require_options(max_tokens, temperature, top_k, top_p, seed)
    _require_text("--system", system or "")
    with redirect_stdout(sys.stderr):  # only the replies are output
        network, tokenizer = _on_best_device(model, trust_code)
        from lmkiln.evaluation.dialogue import Dialogue
        from lmkiln.model.decoding import Sampling

        if not tokenizer.special.chat_template:
            warn(f"{model} has no chat template, so it continues a plain transcript.")
    sampling = Sampling(temperature, top_k, top_p, seed)
    dialogue = Dialogue(network, tokenizer, max_tokens, sampling, stop, system)
    for question in _questions():
        _require_text("A turn", question)
        if question == "/clear":
            dialogue.turns.clear()
            continue
        try:
            if not _stream(dialogue.ask(question)):
                return
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            print()


def _questions() -> Iterator[str]:
    """Yield the lines that are typed or piped in, without the empty ones."""
    if not sys.stdin.isatty():
        text = (line.decode(errors="surrogateescape") for line in sys.stdin.buffer)
        yield from filter(None, (line.lstrip("\ufeff").strip() for line in text))
        return
    import_module("readline")  # gives `input` editing and a history
    print("Ctrl-C ends a reply, /clear starts anew, and Ctrl-D leaves.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            yield from filter(None, [input("\n> ").strip()])
    print()


def _stream(pieces: Iterable[str]) -> bool:
    """Print text as it comes, and any warning apart from it. Returns whether it is still read."""
    output = sys.stdout
    try:
        with redirect_stdout(sys.stderr):
            for text in pieces:
                shown = encodable(printable(text) if output.isatty() else text)
                print(shown, end="", file=output, flush=True)
        print(flush=True)
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())
        return False
    return True


def _require_options(
    max_tokens: int, temperature: float, top_k: int, top_p: float, seed: int
) -> None:
    _require("--max-tokens", max_tokens, 1, sys.maxsize)
    _require("--temperature", temperature, 0)
    _require("--top-k", top_k, 0)
    _require("--top-p", top_p, 0, 1)
    _require("--seed", seed, 0, 2**63 - 1)


def _require_text(what: str, text: str) -> None:
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise LmkilnError(f"{what} is not valid UTF-8.")


def serve(
    model: str,
    host: str,
    port: int,
    api_key: str | None,
    trust_code: bool = False,
    origins: Sequence[str] = (),
) -> None:
    from lmkiln.serving.listener import listen, run

    _require("--port", port, 0, 65535)
    origins = [origin.lower().removesuffix("/") for origin in origins]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/\s*]+", origin):
            raise LmkilnError(
                f"--cors is {origin}, and should be like http://localhost:3000, or *."
            )
    api_key = api_key or os.environ.get(KEY_VARIABLE) or None
    with listen(host, port, protected=api_key is not None) as listener:
        network, tokenizer = _on_best_device(model, trust_code)
        from lmkiln.serving.app import create_app

        run(create_app(model, network, tokenizer, api_key, origins), listener)
