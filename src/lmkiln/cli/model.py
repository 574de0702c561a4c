"""`lmkiln evaluate`, `generate`, `chat` and `serve`."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from typing import cast

from lmkiln.api.model import Options, load, task_items
from lmkiln.api.options import as_flag, require_options, require_text
from lmkiln.console import encodable, printable, say, warn
from lmkiln.data.task_items import Scoring
from lmkiln.errors import LmkilnError
from lmkiln.files import to_json
from lmkiln.interop.loading import open_model

KEY_VARIABLE = "LMKILN_API_KEY"


def evaluate(
    model: str,
    tasks: list[str],
    limit: int | None,
    as_json: bool,
    trust_code: bool = False,
    shots: int | None = None,
    scoring: Scoring = "harness",
) -> None:
    require_options(as_flag, limit=limit, shots=shots)
    with redirect_stdout(sys.stderr):  # only the scores are output
        items = task_items(tasks, limit, shots, scoring, "--task")  # first, as they may be wrong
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
    options = _options(max_tokens, temperature, top_k, top_p, seed, stop)
    require_text("The prompt", prompt)
    with redirect_stdout(sys.stderr):  # only the continuation is output
        pieces = load(model, trust_code=trust_code).generate(prompt, stream=True, **options)
    _stream(pieces)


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
    options = _options(max_tokens, temperature, top_k, top_p, seed, stop)
    require_text("--system", system or "")
    with redirect_stdout(sys.stderr):  # only the replies are output
        loaded = load(model, trust_code=trust_code)
        if not loaded.tokenizer.special.chat_template:
            warn(f"{model} has no chat template, so it continues a plain transcript.")
    messages = [{"role": "system", "content": system}] if system else []
    for question in _questions():
        require_text("A turn", question)
        if question == "/clear":
            del messages[bool(system) :]
            continue
        messages.append({"role": "user", "content": question})
        pieces = loaded.chat(messages, stream=True, **options)
        messages.append(reply := {"role": "assistant", "content": ""})
        try:
            if not _stream(_kept(pieces, reply)):
                return
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            print()


def _kept(pieces: Iterable[str], reply: dict[str, str]) -> Iterator[str]:
    """Add each piece to the reply as it passes, so that one which is broken off is remembered."""
    for piece in pieces:
        reply["content"] += piece
        yield piece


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


def _options(
    max_tokens: int, temperature: float, top_k: int, top_p: float, seed: int, stop: list[str]
) -> Options:
    """Check the options now, since loading the model takes seconds."""
    options = Options(
        max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
    )
    require_options(as_flag, **cast(dict[str, float], options))
    return {**options, "stop": stop}


def serve(
    model: str,
    host: str,
    port: int,
    api_key: str | None,
    trust_code: bool = False,
    origins: Sequence[str] = (),
) -> None:
    from lmkiln.serving.app import listen, run

    require_options(as_flag, port=port)
    origins = [origin.lower().removesuffix("/") for origin in origins]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/\s*]+", origin):
            raise LmkilnError(
                f"--cors is {origin}, and should be like http://localhost:3000, or *."
            )
    api_key = api_key or os.environ.get(KEY_VARIABLE) or None
    with listen(host, port, protected=api_key is not None) as listener:
        loaded = load(model, trust_code=trust_code)
        from lmkiln.serving.app import create_app

        run(create_app(model, loaded.module, loaded.tokenizer, api_key, origins), listener)
