"""The commands that take a model: `evaluate`, `generate`, `chat`, `serve`, `export`, `publish`."""

import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from typing import Unpack

from lmkiln.api.exporting import export_to, exportable, history_of, origin_of
from lmkiln.api.model import (
    Model,
    Options,
    importing_to_decode,
    load,
    require_options,
    require_text,
    task_items,
)
from lmkiln.console import encodable, printable, say, warn
from lmkiln.data.task_items import Scoring
from lmkiln.errors import LmkilnError
from lmkiln.files import to_json, write_text
from lmkiln.inference.config import Precision
from lmkiln.interop.export.config import ExportConfig, Format, Quantization
from lmkiln.interop.loading import open_model

KEY_VARIABLE = "LMKILN_API_KEY"
PROMPTS_AT_ONCE = 4096  # of a file, which bounds the memory for their tokens


def evaluate(
    model: str,
    tasks: list[str],
    limit: int | None,
    as_json: bool,
    trust_code: bool,
    shots: int | None,
    scoring: Scoring,
) -> None:
    require_options({"limit": limit, "shots": shots}, as_flags=True)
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
    prompt: str | None,
    file: Path | None,
    trust_code: bool,
    precision: Precision,
    **options: Unpack[Options],
) -> None:
    require_options(options, as_flags=True)
    if (prompt is None) == (file is None):
        raise LmkilnError('Give either a PROMPT or --file. The prompt "" starts a new document.')
    require_text("The prompt", prompt or "")
    with redirect_stdout(sys.stderr):  # only the continuation is output
        if file:
            from lmkiln.data.formats.prompts import read_prompt_file

            prompts = read_prompt_file(file.expanduser())  # first, as it may be wrong
        loaded = load(model, trust_code=trust_code, precision=precision)
        if prompt is not None:
            pieces = loaded.generate(prompt, stream=True, **options)
        else:
            pieces = _json_lines(loaded, prompts, options)
    _stream(pieces, end="" if file else "\n")


def _json_lines(model: Model, prompts: list[str], options: Options) -> Iterator[str]:
    from lmkiln.inference.completion import texts_of

    for start in range(0, len(prompts), PROMPTS_AT_ONCE):
        part = prompts[start : start + PROMPTS_AT_ONCE]
        for prompt, text in zip(part, texts_of(model.completions(part, options)), strict=True):
            line = json.dumps(record := {"prompt": prompt, "text": text}, ensure_ascii=False)
            yield (
                line if line.isprintable() and encodable(line) == line else json.dumps(record)
            ) + "\n"


def chat(
    model: str,
    system: str | None,
    trust_code: bool,
    precision: Precision,
    **options: Unpack[Options],
) -> None:
    require_options(options, as_flags=True)
    require_text("--system", system or "")
    with redirect_stdout(sys.stderr):  # only the replies are output
        loaded = load(model, trust_code=trust_code, precision=precision)
        if not loaded.tokenizer.special.chat_template:
            warn(f"{model} has no chat template, so it continues a plain transcript.")
    messages = [{"role": "system", "content": system}] if system else []
    for question in _questions():
        require_text("A turn", question)
        if question == "/clear":
            del messages[bool(system) :]
            continue
        messages.append({"role": "user", "content": question})
        with redirect_stdout(sys.stderr):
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


def _stream(pieces: Iterable[str], end: str = "\n") -> bool:
    """Print text as it comes, and any warning apart from it. Returns whether it is still read."""
    output = sys.stdout
    try:
        with redirect_stdout(sys.stderr):
            for text in pieces:
                shown = encodable(printable(text) if output.isatty() else text)
                print(shown, end="", file=output, flush=True)
        print(end=end, flush=True)
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())
        return False
    return True


def serve(
    model: str,
    name: str | None,
    host: str,
    port: int,
    api_key: str | None,
    trust_code: bool,
    precision: Precision,
    origins: list[str],
) -> None:
    with importing_to_decode():
        from lmkiln.inference.decoding import Decoder
        from lmkiln.serving.app import KEPT_CHATS, create_app, listen, run
        from lmkiln.serving.engine import Engine

    require_options({"port": port}, as_flags=True)
    require_text("--name", name or "")
    origins = [origin.lower().removesuffix("/") for origin in origins]
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/\s*]+", origin):
            raise LmkilnError(
                f"--cors is {origin}, and should be like http://localhost:3000, or *."
            )
    api_key = api_key or os.environ.get(KEY_VARIABLE) or None
    with listen(host, port, protected=api_key is not None) as listener:
        loaded = load(model, trust_code=trust_code)
        decoder = Decoder(loaded.module, loaded.tokenizer, precision, kept_rows=KEPT_CHATS)
        names = [name or _model_name(model), model]
        about = f"The model is {names[0]}, with a context of {decoder.context:,}, in {decoder.way}."
        run(create_app(names, engine := Engine(decoder), api_key, origins), engine, listener, about)


def _model_name(model: str) -> str:
    """Name a model after its repository, its workspace or its folder."""
    if model.startswith("hf:"):
        return model.removeprefix("hf:")
    match (folder := Path(model).expanduser().resolve()).parts:
        case (*_, workspace, "artifacts", "model"):
            return workspace
        case (*_, workspace, "artifacts", stage, "model"):
            return f"{workspace}-{stage}"
    return folder.name


def export(
    model: str, kind: Format, out: Path, quantize: Quantization, text: Path | None, trust_code: bool
) -> None:
    export_to(model, kind, out, quantize, text, trust_code=trust_code)


def publish(
    model: str,
    repository: str,
    formats: list[Format],
    quantize: Quantization,
    public: bool,
    trust_code: bool,
) -> None:
    from lmkiln.interop.export.upload import require_publishable, upload

    require_publishable(repository)
    config = ExportConfig(formats=list(dict.fromkeys(formats or ["hf"])), quantize=quantize)
    if {"hf", "mlx"} <= set(config.formats):
        raise LmkilnError("--format hf and mlx have files of the same names. Publish them apart.")
    network, tokenizer = exportable(model, config, trust_code=trust_code)
    from lmkiln.interop.export.folders import short_card
    from lmkiln.interop.export.formats import show_files, write_format
    from lmkiln.report.writing import UNKNOWN, provenance

    if (origin := origin_of(Path(model))) is None:
        warn(
            f"The card will lack the data, recipe and scores: {model} is not the result of a "
            "finished `lmkiln run`, in its workspace."
        )
    with tempfile.TemporaryDirectory(prefix="lmkiln-") as name:
        together, history = Path(name, "all"), history_of(model)
        for kind in config.formats:
            folder, own = Path(name, kind), config.quantization_of(kind)
            cost = write_format(
                kind, own, network, tokenizer, Path(model).expanduser(), history, folder
            )
            show_files(folder, Path(kind), own, cost)
            shutil.copytree(folder, together, copy_function=shutil.move, dirs_exist_ok=True)
        library = {"hf": "transformers", "llama2c": "llama2.c"}.get(kind := config.formats[0], kind)
        card = short_card(network, tokenizer, history, library)
        write_text(together / "README.md", card + (provenance(*origin) if origin else UNKNOWN))
        address = upload(together, repository, public=public)
    say(f"Published, {'in public' if public else 'privately'}: {address}")
