"""Read a folder of transformers' with that library's own code, and make a lmkiln model of it.

A model that a built-in architecture computes exactly becomes one. Any other keeps their code.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lmkiln.console import warn
from lmkiln.errors import LmkilnError
from lmkiln.interop.hf_config import shape_of
from lmkiln.interop.hf_weights import hf_weights
from lmkiln.model.custom import agree
from lmkiln.model.pretrained import Hooks, PretrainedModel, empty_network
from lmkiln.model.protocol import Model
from lmkiln.model.shape import Pretrained, Shape
from lmkiln.model.store import distinct_tensors, fill
from lmkiln.model.transformer import Transformer
from lmkiln.pretrained import OWN_CODE, as_utf8, using_transformers

PROBE = 12  # tokens


def read_config(folder: Path, name: str, stated: dict[str, Any]) -> Any:
    """Return transformers' config, given what config.json states. Raises if it cannot be used."""
    if stated.get("quantization_config"):
        raise LmkilnError(f"{name} has a quantization_config. Name the model before quantizing.")
    with using_transformers(f"transformers cannot read the config.json of {name}") as library:
        if (kind := stated.get("model_type")) not in library.CONFIG_MAPPING:
            remedy = "Upgrade transformers, if a later version has it."
            if stated.get("auto_map"):
                remedy = "Its auto_map names code in its folder, which lmkiln does not run."
            raise LmkilnError(
                f"{name} has model_type {kind}, which transformers {library.__version__} lacks. "
                + remedy
            )
        with as_utf8(folder) as view:
            config = library.AutoConfig.from_pretrained(view, trust_remote_code=False)
        if type(config) not in library.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
            raise LmkilnError(f"{name} has model_type {kind}, which is no causal language model.")
    return config


def read_network(folder: Path, name: str) -> Any:
    """Load transformers' model in fp32. No weight may be left at a random value."""
    options = {"dtype": torch.float32, "use_safetensors": True, **OWN_CODE}
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    with using_transformers(f"transformers cannot load {name}") as library, as_utf8(folder) as view:
        network, found = library.AutoModelForCausalLM.from_pretrained(view, **options)
    if wrong := sorted({*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}):
        raise LmkilnError(f"{name} does not match its config.json in: {', '.join(wrong[:9])}.")
    if unused := sorted(found["unexpected_keys"]):
        warn(f"{name} has {len(unused):,} unused weights, such as {unused[0]}.")
    return network


@torch.no_grad()
def model_of(network: Any, name: str) -> Model:
    """Take over the weights of transformers' model, which is of no use afterwards."""
    if network.get_output_embeddings().weight is not network.get_input_embeddings().weight:
        for config in (network.config, network.config.get_text_config()):
            config.tie_word_embeddings = False  # transformers unties two tables that differ
    with using_transformers(f"{name} does not run in transformers"):
        shape = shape_of(network.config)
        ids = torch.arange(min(PROBE, shape.context))[None] * 37 % shape.vocab_size
        wanted = network(input_ids=ids, use_cache=False).logits
        if shape.pretrained:
            return PretrainedModel(_probed(shape, network, ids, wanted, name), network=network)
    found = {key.removeprefix("transformer."): x for key, x in network.state_dict().items()}
    if shape.head.is_tied:
        del found["lm_head.weight"]
    network.to("meta")  # so that each weight is freed once it is copied
    for weight in (model := Transformer(shape, allocated=False)).parameters():
        weight.data = torch.empty_like(weight, memory_format=torch.contiguous_format)
        weight[shape.vocab_size :] = 0  # padding. The rest takes no memory until it is filled
    fill(hf_weights(model), found, Path(name))
    if wanted.isfinite().all() and not agree(model.logits(model(ids)), wanted, 0.01):
        raise LmkilnError(f"lmkiln's {shape.arch} does not give transformers' logits for {name}.")
    return model


def _probed(shape: Shape, network: Any, ids: Tensor, wanted: Tensor, name: str) -> Shape:
    """Find out which faster ways give the model's own logits."""
    assert shape.pretrained
    hooks, half = Hooks(network, packed=False), ids.size(1) // 2
    if not wanted.isfinite().all():
        raise LmkilnError(f"The logits of {name} are not finite, so its weights are damaged.")
    if not agree(hooks(ids[:, :half]), wanted[:, :half]):
        raise LmkilnError(f"{name} sees future tokens, so it is no causal language model.")

    def through_head() -> Tensor:
        logits, cap = hooks.hidden_states(ids) @ hooks.head_weight.T, hooks.logit_softcap
        return torch.as_tensor(cap * (logits / cap).tanh() if cap else logits)

    def after_another() -> Tensor:
        row = torch.cat((ids.flip(1)[:, :half], ~ids[:, :1], ids[:, 1:half]), dim=1)
        return torch.as_tensor(Hooks(network, packed=True)(row)[:, half:])

    with torch.device("meta"):
        grown = empty_network(shape.model_copy(update={"vocab_size": shape.vocab_size + 1}))
    head, sizes = network.get_output_embeddings(), grown.state_dict()
    tables = {key: x for key, x in distinct_tensors(network).items() if x.shape != sizes[key].shape}
    own = Pretrained(
        config=shape.pretrained.config,
        tables=sorted(tables, key=lambda key: not tables[key].is_set_to(head.weight)),
        has_plain_head=getattr(head, "bias", None) is None and _gives(through_head, wanted, 1e-4),
        packs=_gives(after_another, wanted[:, :half], 1e-3),
    )
    return shape.model_copy(update={"pretrained": own})


def _gives(compute: Callable[[], Tensor], wanted: Tensor, tolerance: float) -> bool:
    with suppress(Exception):  # the model does not work in that way
        return agree(compute(), wanted, tolerance)
    return False
