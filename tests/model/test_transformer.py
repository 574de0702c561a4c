import math

import pytest
import torch

from lmkiln.model.config import ModelConfig
from lmkiln.model.transformer import Transformer
from tests.helpers import ARCHS, random_model


@pytest.mark.parametrize("arch", ARCHS)
def test_a_position_sees_only_what_came_before(arch):
    model, tokens = random_model(arch), torch.randint(299, (1, 32))
    changed = tokens.clone()
    changed[0, 20] += 1
    differs = (model(tokens) != model(changed)).any(-1)[0]
    assert differs.tolist() == [False] * 20 + [True] * 12


@pytest.mark.parametrize("arch", ARCHS)
def test_a_seed_fixes_the_start_which_is_near_a_uniform_guess(arch):
    models = [Transformer(ModelConfig(arch=arch).shape(1000)) for _ in range(3)]
    for model, seed in zip(models, (1, 1, 2), strict=True):
        model.initialise(seed)
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)
    assert not torch.equal(models[0].embedding, models[2].embedding)
    inputs, targets = torch.randint(1000, (2, 4, 256))
    assert models[0].loss(inputs, targets).item() / 1024 == pytest.approx(math.log(1000), abs=0.1)


def test_gpt2_small_has_its_published_size():
    shape = ModelConfig(arch="gpt2", layers=12, heads=12, width=768, context=1024).shape(50_257)
    with torch.device("meta"):
        weights = sum(weight.numel() for weight in Transformer(shape).parameters())
    assert weights - (shape.padded_vocab - 50_257) * 768 == 124_439_808
    assert shape.parameters == pytest.approx(124_439_808, rel=2e-3)


def peer_of(model):
    """The same weights in transformers' class for the architecture."""
    import transformers

    shape, ours = model.shape, model.state_dict()
    vocab = shape.vocab_size
    if shape.arch == "gpt2":
        config = transformers.GPT2Config(
            vocab_size=vocab, n_positions=32, n_embd=64, n_layer=2, n_head=4
        )
        names = {"attention_norm": "ln_1", "mlp_norm": "ln_2", "qkv": "attn.c_attn"}
        names |= {"out": "attn.c_proj", "up": "mlp.c_fc", "down": "mlp.c_proj"}
        theirs = {"wte.weight": ours["embedding"][:vocab], "wpe.weight": ours["positions"]}
        for kind in ("weight", "bias"):
            theirs[f"ln_f.{kind}"] = ours[f"final_norm.{kind}"]
            for n in range(2):
                theirs |= {
                    f"h.{n}.{b}.{kind}": ours[f"blocks.{n}.{a}.{kind}"].t()
                    for a, b in names.items()
                }
        peer = transformers.GPT2LMHeadModel(config)
        peer.transformer.load_state_dict(theirs)
        return peer.eval()

    llama = shape.arch == "llama"
    config = (transformers.LlamaConfig if llama else transformers.NanoChatConfig)(
        vocab_size=vocab,
        hidden_size=64,
        intermediate_size=shape.mlp_width,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        rms_norm_eps=shape.architecture.norm_eps,
    )
    theirs = {"model.embed_tokens": ours["embedding"][:vocab], "lm_head": ours["head"][:vocab]}
    for n, block in enumerate(model.blocks):
        projections = (*block.qkv.weight.split([64, 32, 32]), block.out.weight)
        layer = {f"self_attn.{x}_proj": w for x, w in zip("qkvo", projections, strict=True)}
        if llama:
            layer["mlp.gate_proj"], layer["mlp.up_proj"] = block.up.weight.chunk(2)
            layer["mlp.down_proj"] = block.down.weight
            layer["input_layernorm"] = block.attention_norm.weight
            layer["post_attention_layernorm"] = block.mlp_norm.weight
            theirs["model.norm"] = model.final_norm.weight
        else:
            layer |= {"mlp.fc1": block.up.weight, "mlp.fc2": block.down.weight}
        theirs |= {f"model.layers.{n}.{name}": weight for name, weight in layer.items()}
    peer = transformers.AutoModelForCausalLM.from_config(config)
    peer.load_state_dict({f"{name}.weight": weight for name, weight in theirs.items()})
    return peer.eval()


@pytest.mark.slow
@pytest.mark.parametrize("arch", ARCHS)
def test_each_architecture_is_the_one_that_transformers_knows(arch):
    model = random_model(arch, kv_heads=4 if arch == "gpt2" else 2)
    tokens = torch.randint(300, (2, 32))
    wanted = peer_of(model)(tokens).logits
    torch.testing.assert_close(model.logits(model(tokens)), wanted, rtol=0, atol=1e-4)
