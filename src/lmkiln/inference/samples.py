"""The sample stage: continuations of the recipe's prompts, and replies before and after tuning."""

from collections.abc import Iterator
from pathlib import Path

from lmkiln.console import detail, printable
from lmkiln.data.shards.prompts import read_prompts
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.files import to_json, write_text
from lmkiln.inference.completion import Completion, Settings, texts_of
from lmkiln.inference.config import SampleConfig
from lmkiln.inference.questions import asking, decoder_of, read_questions, replies
from lmkiln.inference.sampling import Sampling
from lmkiln.model.shape import base_shape, tuned_folders

QUESTIONS = 3  # that are taken from the held-out records


def sample(
    config: SampleConfig,
    model_folder: Path,
    out: Path,
    chat: Path | None = None,
    base: Path | None = None,
) -> None:
    """Write the model's continuations of the prompts, and the last tuned model's replies.

    Beside each reply is that of the model that the run started from, or else of the pretrained one.
    """
    samples = list(_continuations(config, model_folder))
    for stage, folder in list(tuned_folders(chat).items())[-1:]:
        samples += _replies(
            config, stage, folder, base if base and base_shape(base) else model_folder
        )
    write_text(out, to_json(samples))


def _continuations(config: SampleConfig, model: Path) -> Iterator[dict[str, str]]:
    prompts = read_prompts(model) if config.prompts == "auto" else config.prompts
    decoder = decoder_of(model)
    made = [Completion(decoder, x, _settings(config, n)) for n, x in enumerate(prompts)]
    for prompt, text in zip(prompts, texts_of(made), strict=True):
        detail(f"\n{printable(prompt + text)}")
        yield {"prompt": prompt, "text": text}


def _replies(
    config: SampleConfig, stage: str, folder: Path, start: Path
) -> Iterator[dict[str, str]]:
    questions = [*map(asking, config.questions)] or read_questions(folder)[:QUESTIONS]
    settings = [_settings(config, n) for n in range(len(questions))]
    chats = bool(load_tokenizer(folder / "model").special.chat_template)
    befores, afters = (
        list(texts_of(replies(model, questions, settings, chats=chats)))
        for model in (start, folder / "model")
    )
    for question, before, text in zip(questions, befores, afters, strict=True):
        prompt, reference = question["messages"][-1]["content"], question.get("reference")
        detail(f"\n> {printable(prompt)}\n{printable(text)}")
        own = {"prompt": prompt, "text": text, "model": stage, "before": before}
        yield own | ({"reference": reference} if reference else {})


def _settings(config: SampleConfig, index: int) -> Settings:
    sampling = Sampling(config.temperature, config.top_k, config.top_p, config.seed + index)
    return Settings(config.max_tokens, sampling)
