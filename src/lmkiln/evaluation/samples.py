"""Continuations of the recipe's prompts."""

from itertools import islice, takewhile
from pathlib import Path

from lmkiln.console import printable, say, warn
from lmkiln.data.tokenizer import Tokenizer, load_tokenizer
from lmkiln.evaluation.config import SampleConfig
from lmkiln.files import to_json, write_text
from lmkiln.hardware.inference import inference_rank
from lmkiln.model.decoding import generate
from lmkiln.model.store import load_model
from lmkiln.model.transformer import Transformer


def sample(config: SampleConfig, model_folder: Path, out: Path) -> None:
    tokenizer = load_tokenizer(model_folder)
    model = load_model(model_folder, tokenizer.hash, inference_rank().device)
    samples = []
    for index, prompt in enumerate(config.prompts):
        text = continuation(model, tokenizer, prompt, config, config.seed + index)
        samples.append({"prompt": prompt, "text": text})
        say(f"\n{printable(prompt + text)}")
    write_text(out, to_json(samples))


def continuation(
    model: Transformer, tokenizer: Tokenizer, prompt: str, config: SampleConfig, seed: int
) -> str:
    """Text that follows the prompt, up to `max_tokens` or the end of the document."""
    ids = tokenizer.encode(prompt) or [tokenizer.end_of_text]
    if len(ids) > model.shape.context:
        warn(f"A prompt has {len(ids):,} tokens. The model sees its last {model.shape.context:,}.")
    tokens = islice(generate(model, ids, config.temperature, config.top_k, seed), config.max_tokens)
    new = takewhile(lambda token: token != tokenizer.end_of_text, tokens)
    # Decoded together: some tokenizers drop the space before a first word.
    return tokenizer.decode([*ids, *new])[len(tokenizer.decode(ids)) :]
