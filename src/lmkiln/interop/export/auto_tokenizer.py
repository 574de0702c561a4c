"""Check a folder's tokenizer as transformers loads it. mlx-lm and PEFT use that one too."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lmkiln.console import warn
from lmkiln.data.tokenizer.template import TODAY, Message
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.interop.export.differences import Comparison, Runtime


def check_folder(tokenizer: Tokenizer, folder: Path) -> None:
    with _quiet_transformers() as transformers:
        try:
            said = _differences(transformers, Comparison(tokenizer), folder)
        except Exception as error:  # the tokenizers library raises the bare class
            said = f"transformers cannot use the exported tokenizer: {error}"
    if said:
        warn(said)


def _differences(transformers: Any, comparison: Comparison, folder: Path) -> str | None:
    said = comparison.of_tokens(_runtime(transformers, "AutoTokenizer", folder))
    # For some model types, such as qwen2, AutoTokenizer has rules that override the files'.
    if said and not comparison.of_tokens(_runtime(transformers, "PreTrainedTokenizerFast", folder)):
        said += "\n  Load the tokenizer with PreTrainedTokenizerFast, which has no difference."
    return said


def _runtime(transformers: Any, loader: str, folder: Path) -> Runtime:
    theirs = getattr(transformers, loader).from_pretrained(
        folder, local_files_only=True, trust_remote_code=False
    )

    def prompt(talk: list[Message]) -> list[int]:
        options = {"add_generation_prompt": True, "strftime_now": TODAY.strftime}
        return list(theirs.apply_chat_template(talk, return_dict=False, **options))

    return Runtime(loader, theirs.encode, theirs.decode, prompt)


@contextmanager
def _quiet_transformers() -> Iterator[Any]:
    import transformers  # it takes a second

    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield transformers
    finally:
        transformers.logging.set_verbosity(level)
