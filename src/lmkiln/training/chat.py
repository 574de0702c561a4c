"""What tuning on conversations starts from: a model that has a template, and rows of tokens."""

from collections.abc import Iterator
from pathlib import Path

import torch

from lmkiln.console import progress, say, warn
from lmkiln.data.chat.stored import SPLITS, count_conversations, read_conversations
from lmkiln.data.shards.packed import Packing, write_rows
from lmkiln.data.tokenizer.special import CHAT_TOKENS
from lmkiln.data.tokenizer.template import ChatTemplate, Tokenized, with_chatml
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.model.build import Model
from lmkiln.model.store import stored_weights
from lmkiln.model.transformer import Transformer


@torch.no_grad()
def with_template(model: Model, tokenizer: Tokenizer) -> tuple[Model, Tokenizer]:
    """Give ChatML to a model that has no template, with rows for its tokens if it lacks them.

    Text never held those tokens, so they start as copies of end-of-text, which also parts texts.
    """
    if tokenizer.special.chat_template:
        return model, tokenizer
    tokenizer, old = with_chatml(tokenizer), model.shape
    if not isinstance(model, Transformer):
        if tokenizer.vocab_size > old.vocab_size:
            raise LmkilnError(
                f"{old.arch} has no rows for ChatML's tokens, and lmkiln cannot add any to a model "
                "of your own. Train its tokenizer, with tokenizer.chat_tokens=true."
            )
        return model, tokenizer
    if tokenizer.vocab_size > old.vocab_size:
        sized = (old.bigram_tokens or old.vocab_size) if old.bigram_rows else None
        sizes = {"vocab_size": tokenizer.vocab_size, "bigram_tokens": sized}
        weights, model = stored_weights(model), Transformer(old.model_copy(update=sizes))
        for name, weight in stored_weights(model).items():
            weight[: len(weights[name])] = weights[name]
    new = [tokenizer.special_ids[name] for name in CHAT_TOKENS]
    for table in (model.embedding, model.head_weight, *model.value_embeddings):
        table[new] = table[tokenizer.end_of_text].clone()
    return model, tokenizer


def pack_conversations(
    conversations: Path, model: Model, tokenizer: Tokenizer, out: Path
) -> dict[str, Packing]:
    """Write each split's rows to a folder of its name, and say what the context has cut."""
    template, context, result = ChatTemplate(tokenizer), model.shape.context, {}
    packed = not model.shape.is_custom  # a user's own model takes no mask
    for split in SPLITS:
        tokenized = _tokenized(conversations, split, template)
        own = result[split] = write_rows(tokenized, out / split, context, packed=packed)
        if not own.rows:
            raise LmkilnError(
                f"No reply in the {own.conversations:,} {split} conversations starts within "
                f"model.context ({context:,} tokens). Raise model.context, or use shorter prompts."
            )
    total, cut, dropped = (
        sum(getattr(own, key) for own in result.values())
        for key in ("conversations", "cut", "dropped")
    )
    lost = f" {dropped:,} of them lost every reply, and are left out." * bool(dropped)
    (warn if cut else say)(
        f"{cut:,} of {total:,} conversations are cut at the context of {context:,} tokens.{lost}"
    )
    train = result["train"]
    say(
        f"{train.tokens:,} tokens fill {train.tokens / (train.rows * context):.0%} of "
        f"{train.rows:,} rows, and {train.scored:,} are the assistant's."
    )
    return result


def _tokenized(folder: Path, split: str, template: ChatTemplate) -> Iterator[Tokenized]:
    total = count_conversations(folder, split)
    with progress("tokenize conversations", total, show=total > 10_000) as report:
        for number, messages in enumerate(read_conversations(folder, split), start=1):
            try:
                yield template.tokenize(messages)
            except LmkilnError as error:
                start = messages[0]["content"][:60]
                where = f"{folder / split}.jsonl, line {number}, which begins {start!r}"
                raise LmkilnError(f"{where}: {error}") from None
            report(number)
