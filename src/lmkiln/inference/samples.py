"""The sample stage: continuations of the recipe's prompts, and a tuned model's replies."""

from collections.abc import Iterable
from pathlib import Path

import torch

from lmkiln.console import detail, printable
from lmkiln.data.shards.prompts import read_prompts
from lmkiln.data.tokenizer.template import ChatTemplate, Message
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.files import read_versioned, to_json, write_text, write_versioned
from lmkiln.inference.completion import Completion, Settings, reply, texts_of
from lmkiln.inference.config import SampleConfig
from lmkiln.inference.decoding import Decoder
from lmkiln.inference.runtime import inference_rank, placed
from lmkiln.inference.sampling import Sampling
from lmkiln.model.shape import tuned_folders
from lmkiln.model.store import load_model

VERSION, FILE = 1, "questions.json"
QUESTIONS = 3  # that are taken from the held-out conversations


def sample(config: SampleConfig, model_folder: Path, out: Path, chat: Path | None = None) -> None:
    """Write the model's continuations of the prompts, and the last tuned model's replies."""
    prompts = read_prompts(model_folder) if config.prompts == "auto" else config.prompts
    decoder, samples = _decoder(model_folder), []
    made = [Completion(decoder, x, _settings(config, n)) for n, x in enumerate(prompts)]
    for prompt, text in zip(prompts, texts_of(made), strict=True):
        samples.append({"prompt": prompt, "text": text})
        detail(f"\n{printable(prompt + text)}")
    for stage, folder in list(tuned_folders(chat).items())[-1:]:
        questions = config.questions or read_versioned(folder / FILE, VERSION)["questions"]
        del decoder, made  # to free the first model's memory
        template = ChatTemplate((decoder := _decoder(folder / "model")).tokenizer)
        asked = [template.prompt([Message(role="user", content=x)]) for x in questions]
        if template.tokenizer.special.chat_template:
            made = [reply(decoder, template, x, _settings(config, n)) for n, x in enumerate(asked)]
        else:  # it was tuned to continue plain text
            made = [Completion(decoder, x, _settings(config, n)) for n, x in enumerate(questions)]
        for question, text in zip(questions, texts_of(made), strict=True):
            samples.append({"prompt": question, "text": text, "model": stage})
            detail(f"\n> {printable(question)}\n{printable(text)}")
    write_text(out, to_json(samples))


def write_questions(conversations: Iterable[list[Message]], chat: Path) -> None:
    """Store each conversation's first question, for a recipe that has none of its own."""
    asked = ([x["content"] for x in turns if x["role"] == "user"][:1] for turns in conversations)
    write_versioned(chat / FILE, VERSION, {"questions": [x for own in asked for x in own]})


def _decoder(folder: Path) -> Decoder:
    """Decode in fp32, so that the stage has the same result on every device."""
    tokenizer = load_tokenizer(folder)
    model = load_model(folder, tokenizer.hash, torch.device("cpu"))
    return Decoder(placed(model, inference_rank().device), tokenizer, "fp32")


def _settings(config: SampleConfig, index: int) -> Settings:
    sampling = Sampling(config.temperature, config.top_k, config.top_p, config.seed + index)
    return Settings(config.max_tokens, sampling)
