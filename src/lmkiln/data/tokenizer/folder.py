"""The tokenizer of a transformers folder, as that library reads it from all of its files."""

import json
from pathlib import Path
from typing import Any

from lmkiln.data.config import GPT2_VOCAB_SIZE
from lmkiln.data.tokenizer.sources import GPT2_FILES, from_definition, from_gpt2_files
from lmkiln.data.tokenizer.tokenizers import SpecialTokens, Tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.files import read_json, sha256
from lmkiln.pretrained import as_utf8, using_transformers

TOKENIZER_FILES = (
    *("tokenizer*", "vocab.json", "merges.txt", "chat_template.jinja", "spiece.model"),
    *("added_tokens.json", "special_tokens_map.json", "generation_config.json"),
    "additional_chat_templates/*.jinja",
)
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json")
PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
# Settings of generation_config.json that change a greedy reply, and the values that do nothing.
DECODING = {
    **dict.fromkeys(("repetition_penalty", "num_beams", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "stop_strings"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"), 0),
    **dict.fromkeys(("sequence_bias", "forced_bos_token_id", "forced_eos_token_id"), -1),
    "exponential_decay_length_penalty": 0,
}


def folder_tokenizer(folder: Path, context: int) -> Tokenizer:
    """Load it, for a model of that context. GPT-2's has one hash, whichever model brings it."""
    with (
        using_transformers(f"transformers cannot read the tokenizer of {folder}") as library,
        as_utf8(folder) as view,
    ):
        if not any((folder / name).exists() for name in VOCABULARIES):  # or it makes an empty one
            raise LmkilnError(f"{folder} has no tokenizer.json. save_pretrained adds it.")
        # For some families, AutoTokenizer would override even a folder that asks for its own file.
        is_plain = (
            read_json(folder / "tokenizer_config.json").get("tokenizer_class") in PLAIN_CLASSES
        )
        loader = library.PreTrainedTokenizerFast if is_plain else library.AutoTokenizer
        theirs = loader.from_pretrained(view, trust_remote_code=False)
        if not hasattr(theirs, "backend_tokenizer"):
            raise LmkilnError(f"{folder} has a {type(theirs).__name__}, with no tokenizer.json.")
        definition = _definition(view / "tokenizer.json", theirs.backend_tokenizer)
        tokenizer: Tokenizer = from_definition(definition, theirs.eos_token, folder)
        special = _special_tokens(folder, theirs, tokenizer, _generation(view, library), context)
    gpt2, parts = [folder / name for name in GPT2_FILES], json.loads(definition)
    if (
        all(path.exists() and sha256(path) == GPT2_FILES[path.name] for path in gpt2)
        and (tokenizer.vocab_size, len(parts["added_tokens"])) == (GPT2_VOCAB_SIZE, 1)
        and not parts["normalizer"]
        and (parts["pre_tokenizer"] or {}).get("add_prefix_space") is False
    ):
        tokenizer = from_gpt2_files(gpt2)
    return tokenizer.with_special(special)


def _definition(file: Path, backend: Any) -> str:
    """Return transformers' tokenizer.json. The file's own text is kept if it means the same."""
    if not file.exists():
        return str(backend.to_str())
    text = file.read_text(encoding="utf-8")
    own, theirs = (json.loads(x.to_str()) for x in (type(backend).from_str(text), backend))
    # Its class for GPT-2 drops any step before the last, such as the splitting of digits that
    # SmolLM2 was trained with. That one departure from the file is not followed.
    if (own["pre_tokenizer"] or {}).get("pretokenizers", [])[-1:] == [theirs["pre_tokenizer"]]:
        theirs["pre_tokenizer"] = own["pre_tokenizer"]
    return text if _meaning(own) == _meaning(theirs) else json.dumps(theirs, ensure_ascii=False)


def _meaning(definition: dict[str, Any]) -> list[Any]:
    model = {key: x for key, x in definition["model"].items() if x not in (None, "")}
    return [model, *map(definition.get, ("added_tokens", "normalizer", "pre_tokenizer", "decoder"))]


def _generation(folder: Path, library: Any) -> Any:
    names = (x for x in ("generation_config.json", "config.json") if (folder / x).exists())
    if name := next(names, None):
        return library.GenerationConfig.from_pretrained(folder, name, _from_model_config=True)
    return library.GenerationConfig()


def _special_tokens(
    folder: Path, theirs: Any, tokenizer: Tokenizer, generation: Any, context: int
) -> SpecialTokens:
    ids, end = tokenizer.special_ids, tokenizer.end_of_text
    names = {role: x for role, x in theirs.special_tokens_map.items() if x in ids}
    text, whole = (theirs.encode("a", add_special_tokens=x) for x in (False, True))
    start = next(n for n in range(len(whole) + 1) if whole[n : n + len(text)] == text)
    if start > 1:
        leading = " ".join(theirs.convert_ids_to_tokens(whole[:start]))
        raise LmkilnError(f"{folder} puts {leading} before every text, and lmkiln puts only one.")
    ends = generation.eos_token_id
    stops = {*(ends if isinstance(ends, list) else [ends]), theirs.eos_token_id} - {None, end}
    unapplied = {
        key: value
        for key, idle in DECODING.items()
        if (value := generation.to_dict().get(key)) not in (None, [], idle)
    }
    if whole[start + len(text) :]:
        unapplied["add_eos_token"] = True
    return SpecialTokens(
        begin=whole[0] if start else None,
        stops=sorted(n for n in stops if 0 <= n < tokenizer.vocab_size),
        names={} if {ids[name] for name in names.values()} <= {end} else names,  # as exports assume
        chat_template=_template(theirs.chat_template),
        max_length=context,
        unapplied=unapplied,
    )


def _template(given: str | dict[str, str] | None) -> str | None:
    """Join a model's templates into one. transformers takes `tool_use` if there are tools."""
    if not isinstance(given, dict):
        return given
    if not {"default", "tool_use"} <= given.keys():
        return given.get("default")
    for_tools, usual = (given[name].removesuffix("\n") for name in ("tool_use", "default"))
    return "{% if tools %}\n" + for_tools + "{% else %}\n" + usual + "{% endif %}"
