"""Checks that a user's model is a causal language model, and the model that plans are tested on."""

from collections import Counter

import torch
from torch import Tensor

from lmkiln.console import count, say, warn
from lmkiln.errors import LmkilnError
from lmkiln.model.cache import decoded_logits
from lmkiln.model.custom import CustomModel, agree, seeded, with_auxiliary
from lmkiln.model.pretrained import PretrainedModel
from lmkiln.model.protocol import Model
from lmkiln.model.shape import Shape
from lmkiln.model.store import build_model
from lmkiln.model.transformer import Transformer

LENGTH = 256  # tokens, at most, so that the check is quick for any model
TOLERANCE = 1e-4  # of the logits' spread


def checked_model(shape: Shape, *, show: bool = False) -> Model:
    """Build a model, and raise if it is a user's that breaks the contract. `show` describes it."""
    if isinstance(model := build_model(shape, seed=0), CustomModel) and shape.is_custom:
        check_contract(model)
        if show:
            _describe(model)
    return model


def _describe(model: CustomModel) -> None:
    shape, kinds = model.shape, Counter(role.kind for role in model.roles().values())
    roles = ", ".join(f"{number} {kind}" for kind, number in sorted(kinds.items()))
    say(f"{shape.arch} is causal, and has {count(shape.parameters)} parameters. Roles: {roles}.")
    if unused := [name for name, weight in model.trained_weights().items() if weight.grad is None]:
        names = ", ".join(name.removeprefix("module.") for name in unused[:5])
        warn(f"{shape.arch} did not use {names} for a test batch.")
    if is_random(model):
        warn(
            f"{shape.arch} draws random numbers as it trains. A resumed run repeats the draws, "
            "but another device, micro-batch or number of processes gets others."
        )


def small_random_model(shape: Shape, least_layers: int = 1) -> tuple[Model, Tensor]:
    """Return a model to check kernels on, and two rows of tokens that are longer than its context.

    It is the real model with fewer layers, or a user's own model whole. Its weights are random,
    because projections of zeros would hide errors.
    """
    generator = torch.Generator().manual_seed(0)
    model: Transformer | CustomModel
    if shape.is_custom:
        disturb(model := CustomModel(shape))
        model.train(not is_random(model))  # no two devices draw the same dropout masks
        model.adds_auxiliary = False  # it may depend on the micro-batch
    elif shape.pretrained:
        try:
            (model := PretrainedModel(shape.with_layers(min(2, shape.layers)))).initialise(0)
            model(_tokens(model, 8))
        except (IndexError, ValueError):  # its code needs all of its layers
            (model := PretrainedModel(shape)).initialise(0)
        disturb(model)
    else:
        shape = shape.with_layers(max(shape.representative_layers, least_layers))
        if shape.ngram_rows:  # smaller, but still with rows that two sequences do not use
            rows = min(shape.ngram_rows, 64 * -(-shape.context // 2))
            shape = shape.model_copy(update={"ngram_rows": rows})
        model = Transformer(shape)
        for weight in model.parameters():
            scale = weight.size(-1) ** -0.5 if weight.ndim == 2 else 0.1
            weight.data.add_(torch.randn(weight.shape, generator=generator), alpha=scale)
    for name, weight in model.named_parameters() if shape.lora_rank else ():
        if name.endswith(".lora_out"):  # adapters that outweigh their matrices magnify rounding
            weight.data.mul_(0.1)
    tokens = torch.randint(shape.vocab_size, (2, shape.context + 1), generator=generator)
    if shape.end_of_text is not None:
        tokens[:, shape.context // 3] = shape.end_of_text
    return model, tokens


def disturb(model: CustomModel) -> None:
    """Add noise to the weights that start at zero, which would hide faults in earlier layers."""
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
    if not agree(logits, _run(model, tokens, training=False)[:1, :9]):
        raise LmkilnError(
            f"{name} gives other logits for a sequence's first tokens once the rest is cut off, so "
            "it would not decode as it was trained."
        )
    with torch.no_grad():
        if model.chunked and not agree(model.logits(model(short)), logits):
            raise LmkilnError(
                f"{name}: hidden_states, head_weight and logit_softcap do not give the logits that "
                "forward does."
            )
    decoded = decoded_logits(model, short[0].tolist(), steps=2)
    if not agree(decoded, logits[0, -1]):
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
        if not agree(_run(model, changed, training)[:, :cut], logits[:, :cut], TOLERANCE):
            raise LmkilnError(
                f"{name} sees future tokens{mode}: the logits before position {cut} change with "
                "the tokens from there on. Its loss would fall without it learning to predict. "
                "Look for attention without a causal mask, or a norm or convolution over time."
            )
    if not agree(
        _run(model, torch.stack((tokens[0], others[1])), training)[0], logits[0], TOLERANCE
    ):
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
        logits, auxiliary = with_auxiliary(model.module.train(training)(tokens))
    sizes = [tokens.shape[:n] for n in range(3)]
    if auxiliary is not None and getattr(auxiliary, "shape", None) not in sizes:
        raise LmkilnError(
            f"{model.shape.arch} returns a second value, which should be an auxiliary loss: a "
            "tensor of one number, or of one for each sequence or token."
        )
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
