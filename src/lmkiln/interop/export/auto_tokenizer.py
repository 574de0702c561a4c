"""Check a folder's tokenizer as transformers loads it. mlx-lm and PEFT use that one too."""

from pathlib import Path
from typing import Any

from lmkiln.console import warn
from lmkiln.data.tokenizer.template import TODAY, Message
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.interop.export.differences import Comparison, Runtime
from lmkiln.pretrained import using_transformers


def check_folder(tokenizer: Tokenizer, folder: Path) -> None:
    try:
        with using_transformers("transformers cannot use the exported tokenizer") as transformers:
            said = _differences(transformers, Comparison(tokenizer), folder)
    except LmkilnError as error:  # the weights may still be of use
        said = str(error)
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
