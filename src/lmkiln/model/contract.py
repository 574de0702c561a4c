"""Check that a user's own module is a causal language model, and that its hooks agree with it."""

from typing import Any

import torch
from torch import Tensor

from lmkiln.errors import LmkilnError
from lmkiln.inference.decoding import Decoder
from lmkiln.model.custom import CustomModel, seeded

LENGTH = 256  # tokens, at most, so that the check is quick for any model
TOLERANCE = 1e-4  # of the logits' spread


def disturb(model: CustomModel) -> None:
    """Add noise to the weights that start at zero, which would hide all that lies before them."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.trained_weights().values():
        if not weight.any():
            scale = 0.5 * weight.size(-1) ** -0.5 if weight.ndim == 2 else 0.1
            weight.data.add_(torch.randn(weight.shape, generator=generator), alpha=scale)


def is_random(model: CustomModel) -> bool:
    """Return whether the model draws random numbers as it trains, as dropout does."""
    with seeded(0):
        before = torch.get_rng_state()
        model.train()(_tokens(model, 8))
        return not before.equal(torch.get_rng_state())


def check_contract(model: CustomModel) -> None:
    """Raise an LmkilnError that says what is wrong, if anything is. It alters the weights."""
    disturb(model)
    tokens = _tokens(model, LENGTH)
    for training in (False, True):
        _check_causal(model, tokens, training)
    name, short = model.shape.arch, tokens[:1, :9]
    logits = _run(model, short, training=False)
    if _differ(logits, _run(model, tokens, training=False)[:1, :9], 10 * TOLERANCE):
        raise LmkilnError(
            f"{name} gives other logits for a sequence's first tokens once the rest is cut off, so "
            "it would not decode as it was trained."
        )
    with torch.no_grad():
        if model.chunked and _differ(model.logits(model(short)), logits, 10 * TOLERANCE):
            raise LmkilnError(
                f"{name}: hidden_states, head_weight and logit_softcap do not give the logits that "
                "forward does."
            )
    decoder, ids = Decoder(model), short[0].tolist()
    decoded = [decoder.feed(part) for part in (ids[:-2], ids[-2:-1], ids[-1:]) if part][-1]
    if _differ(decoded, logits[0, -1], 10 * TOLERANCE):
        raise LmkilnError(f"{name}: cached_forward does not give the logits that forward does.")
    if not (loss := model.train().loss(short, short)).requires_grad:
        raise LmkilnError(f"{name} returns logits that have no gradient.")
    loss.backward()


def _check_causal(model: CustomModel, tokens: Tensor, training: bool) -> None:
    name, length = model.shape.arch, tokens.size(1)
    logits, others = _run(model, tokens, training), (tokens + 1) % model.shape.vocab_size
    mode = " in training mode" if training else ""
    for cut in sorted({1, 2, length // 3 + 1, length // 2, length - 1} & set(range(1, length))):
        changed = torch.cat((tokens[:, :cut], others[:, cut:]), dim=1)
        if _differ(_run(model, changed, training)[:, :cut], logits[:, :cut]):
            raise LmkilnError(
                f"{name} sees future tokens{mode}: the logits before position {cut} change with "
                "the tokens from there on. Its loss would fall without it learning to predict. "
                "Look for attention without a causal mask, or a norm or convolution over time."
            )
    if _differ(_run(model, torch.stack((tokens[0], others[1])), training)[0], logits[0]):
        raise LmkilnError(
            f"{name} mixes the sequences of a batch{mode}, so its result would depend on the "
            "hardware's micro-batch."
        )


def _tokens(model: CustomModel, length: int) -> Tensor:
    size, generator = (2, min(length, model.shape.context)), torch.Generator().manual_seed(0)
    return torch.randint(model.shape.vocab_size, size, generator=generator)


@torch.no_grad()
def _run(model: CustomModel, tokens: Tensor, training: bool) -> Tensor:
    with seeded(0):
        logits: Any = model.module.train(training)(tokens)
    wanted = [*tokens.shape, model.shape.vocab_size]
    found = list(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
    if found != wanted:
        raise LmkilnError(
            f"{model.shape.arch} should return logits [batch, time, vocab_size]. Given "
            f"{list(tokens.shape)} tokens it returned {found}, and not {wanted}."
        )
    if not logits.isfinite().all():
        raise LmkilnError(f"{model.shape.arch} returns logits that are not finite.")
    return torch.as_tensor(logits)


def _differ(found: Tensor, wanted: Tensor, tolerance: float = TOLERANCE) -> bool:
    if found.shape != wanted.shape:
        return True
    return not (found - wanted).abs().max() <= tolerance * wanted.std() + 1e-7
