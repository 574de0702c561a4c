"""Continuations of the recipe's prompts, and a chat model's replies to its questions."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from lmkiln.console import detail, printable, warn
from lmkiln.data.shards.prompts import read_prompts
from lmkiln.data.tokenizer.template import ChatTemplate, Message
from lmkiln.data.tokenizer.tokenizers import Tokenizer, load_tokenizer
from lmkiln.evaluation.config import SampleConfig
from lmkiln.files import read_versioned, to_json, write_text, write_versioned
from lmkiln.inference.completion import Completion, reply
from lmkiln.inference.decoding import Sampling
from lmkiln.inference.device import inference_rank
from lmkiln.model.build import Model
from lmkiln.model.store import load_model

VERSION = 1  # of questions.json
QUESTIONS = 3  # that are taken from the held-out conversations


def sample(config: SampleConfig, model_folder: Path, out: Path, chat: Path | None = None) -> None:
    tokenizer = load_tokenizer(model_folder)
    model = load_model(model_folder, tokenizer.hash, inference_rank().device)
    samples = []
    prompts = read_prompts(model_folder) if config.prompts == "auto" else config.prompts
    for index, prompt in enumerate(prompts):
        text = continuation(model, tokenizer, prompt, config, config.seed + index)
        samples.append({"prompt": prompt, "text": text})
        detail(f"\n{printable(prompt + text)}")
    if chat and (chat / "model").exists():
        samples += _replies(config, chat)
    write_text(out, to_json(samples))


def write_questions(conversations: Iterable[list[Message]], chat: Path) -> None:
    """Keep each conversation's first question, for a recipe that has none of its own."""
    asked = ([x["content"] for x in turns if x["role"] == "user"][:1] for turns in conversations)
    write_versioned(
        chat / "questions.json", VERSION, {"questions": [x for own in asked for x in own]}
    )


def _replies(config: SampleConfig, chat: Path) -> Iterator[dict[str, str]]:
    template = ChatTemplate(tokenizer := load_tokenizer(chat / "model"))
    model = load_model(chat / "model", tokenizer.hash, inference_rank().device)
    questions = config.questions or read_versioned(chat / "questions.json", VERSION)["questions"]
    for index, question in enumerate(questions):
        sampling = Sampling(config.temperature, config.top_k, config.top_p, config.seed + index)
        asked = [Message(role="user", content=question)]
        completion = reply(model, template, asked, config.max_tokens, sampling)
        if completion.cut_notice:
            warn(completion.cut_notice)
        text = "".join(completion)
        detail(f"\n> {printable(question)}\n{printable(text)}")
        yield {"prompt": question, "text": text, "model": "chat"}


def continuation(
    model: Model, tokenizer: Tokenizer, prompt: str, config: SampleConfig, seed: int
) -> str:
    """Continue the prompt, up to `max_tokens` or the end of the document."""
    sampling = Sampling(config.temperature, config.top_k, config.top_p, seed)
    completion = Completion(model, tokenizer, prompt, config.max_tokens, sampling)
    if completion.cut_notice:
        warn(completion.cut_notice)
    return "".join(completion)
