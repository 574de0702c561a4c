"""The sample stage: continuations of the recipe's prompts, and a chat model's replies."""

from collections.abc import Iterable
from pathlib import Path

from lmkiln.console import detail, printable, warn
from lmkiln.data.shards.prompts import read_prompts
from lmkiln.data.tokenizer.template import ChatTemplate, Message
from lmkiln.data.tokenizer.tokenizers import Tokenizer, load_tokenizer
from lmkiln.files import read_versioned, to_json, write_text, write_versioned
from lmkiln.inference.completion import Completion, reply
from lmkiln.inference.config import SampleConfig
from lmkiln.inference.decoding import Sampling, inference_rank
from lmkiln.model.protocol import Model
from lmkiln.model.store import load_model

VERSION, FILE = 1, "questions.json"
QUESTIONS = 3  # that are taken from the held-out conversations


def sample(config: SampleConfig, model_folder: Path, out: Path, chat: Path | None = None) -> None:
    """Write the model's continuations of the prompts, and any chat model's replies."""
    model, tokenizer = _load(model_folder)
    samples, length = [], config.max_tokens
    prompts = read_prompts(model_folder) if config.prompts == "auto" else config.prompts
    for index, prompt in enumerate(prompts):
        text = _text(Completion(model, tokenizer, prompt, length, _sampling(config, index)))
        samples.append({"prompt": prompt, "text": text})
        detail(f"\n{printable(prompt + text)}")
    if chat and (chat / "model").exists():
        model, tokenizer = _load(chat / "model")
        questions = config.questions or read_versioned(chat / FILE, VERSION)["questions"]
        for index, question in enumerate(questions):
            template, asked = ChatTemplate(tokenizer), [Message(role="user", content=question)]
            text = _text(reply(model, template, asked, length, _sampling(config, index)))
            samples.append({"prompt": question, "text": text, "model": "chat"})
            detail(f"\n> {printable(question)}\n{printable(text)}")
    write_text(out, to_json(samples))


def write_questions(conversations: Iterable[list[Message]], chat: Path) -> None:
    """Store each conversation's first question, for a recipe that has none of its own."""
    asked = ([x["content"] for x in turns if x["role"] == "user"][:1] for turns in conversations)
    write_versioned(chat / FILE, VERSION, {"questions": [x for own in asked for x in own]})


def _load(folder: Path) -> tuple[Model, Tokenizer]:
    tokenizer = load_tokenizer(folder)
    return load_model(folder, tokenizer.hash, inference_rank().device), tokenizer


def _sampling(config: SampleConfig, index: int) -> Sampling:
    return Sampling(config.temperature, config.top_k, config.top_p, config.seed + index)


def _text(completion: Completion) -> str:
    if completion.cut_notice:
        warn(completion.cut_notice)
    return "".join(completion)
