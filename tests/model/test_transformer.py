import math

import pytest
import torch

from lmkiln.model.cache import decoded_logits
from lmkiln.model.config import ModelConfig
from lmkiln.model.transformer import Transformer
from lmkiln.training.config import TrainConfig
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


@pytest.mark.parametrize(
    ("arch", "given", "base"), [("lfm2", "auto", 1e5), ("llama", "auto", 1e4), ("modern", 512, 512)]
)
def test_the_rotary_base_is_chosen_once_and_kept_in_fine_tuning(arch, given, base):
    shape = ModelConfig(arch=arch, context=512, rotary_base=given).shape(300)
    tuned = ModelConfig(arch=arch, context=64).shape(300, base=shape)
    assert shape.architecture.rotary_base == tuned.architecture.rotary_base == base


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"layers": 5, "heads": 4, "kv_heads": 2, "width": 256},
        {"layers": 2, "heads": 6, "width": 768},
        {"heads": 4, "head_size": 64},
    ],
)
def test_an_untrained_default_model_copies_from_its_context(keys):
    text = torch.randperm(1000)[:100]
    for copy_start in (True, False):
        model = Transformer(ModelConfig(copy_start=copy_start, **keys).shape(1000))
        model.initialise(0)
        logits = model.logits(model(text.repeat(2)[None]))[0, 102:-1]
        logits[range(97), text[2:-1]] = -torch.inf  # a token also raises its own logit
        copied = (logits.argmax(-1) == text[3:]).float().mean()
        assert copied > 0.5 if copy_start else copied < 0.05, copied


@pytest.mark.parametrize(
    "keys", [{"layers": 1}, {"width": 8}, {"tied_head": True}, {"arch": "llama"}, {"init": "x"}]
)
def test_a_model_that_cannot_start_copying_has_one_recipe_either_way(keys):
    on, off = (ModelConfig(copy_start=choice, **keys) for choice in (True, False))
    assert on.resolved() == off.resolved() and on.shape(300) == off.shape(300)


@pytest.mark.parametrize(
    ("train", "copy_start", "starts_copying"),
    [
        ({"tokens": "6M"}, "auto", True),
        ({"tokens": "24M"}, "auto", False),
        ({"tokens": "24M"}, True, True),
        ({"tokens": "6M"}, False, False),
        ({"epochs": 2}, "auto", False),
        ({"tokens": "24M", "lineage": [{"tokens": "6M"}]}, "auto", True),
    ],
)
def test_only_a_short_run_starts_copying_by_default(train, copy_start, starts_copying):
    model = TrainConfig(**train).model_for(ModelConfig(copy_start=copy_start))
    assert model.shape(300).copy_start == starts_copying


def test_gpt2_small_has_its_published_size():
    shape = ModelConfig(arch="gpt2", layers=12, heads=12, width=768, context=1024).shape(50_257)
    with torch.device("meta"):
        weights = sum(weight.numel() for weight in Transformer(shape).parameters())
    assert weights - (shape.padded_vocab - 50_257) * 768 == 124_439_808
    assert shape.parameters == pytest.approx(124_439_808, rel=2e-3)


def test_speedrun_attends_within_a_document_and_a_window():
    model, tokens = random_model("speedrun", layers=1), torch.randint(298, (1, 32))
    changed = tokens.clone()
    changed[0, 2] += 1

    def reached():
        return (model(tokens) != model(changed)).any(-1)[0].nonzero()[:, 0].tolist()

    assert reached() == list(range(2, 32))
    model.set_step(0, 1)
    assert reached() == list(range(2, 10))
    tokens[0, 6] = changed[0, 6] = 299
    assert reached() == list(range(2, 6))


@pytest.mark.parametrize("arch", ["speedrun2", "speedrun3"])
def test_nothing_crosses_the_start_of_a_document(arch):
    model, tokens = random_model(arch, layers=3), torch.randint(298, (1, 32))
    tokens[0, 6] = 299
    changed = tokens.clone()
    changed[0, 5] += 1
    assert (model(tokens) != model(changed)).any(-1)[0].nonzero().tolist() == [[5]]


@pytest.mark.parametrize("arch", ARCHS)
def test_every_weight_has_a_gradient(arch):
    model = random_model(arch, layers=4)
    model.loss(*torch.randint(300, (2, 2, 32))).backward()
    assert [name for name, w in model.named_parameters() if not w.grad.any()] == []


@pytest.mark.parametrize("arch", ARCHS)
def test_its_parts_count_the_matrices_that_it_has(arch):
    model = random_model(arch, 320, layers=3)
    matrices = [w for name, w in model.named_parameters() if model.roles()[name].kind != "scalar"]
    assert model.shape.parameters == sum(weight.numel() for weight in matrices)


@pytest.mark.parametrize("arch", ARCHS)
def test_the_cache_gives_the_logits_of_a_whole_pass(arch):
    model, tokens = random_model(arch), torch.randint(299, (1, 24))
    logits = decoded_logits(model, tokens[0].tolist(), steps=4)
    torch.testing.assert_close(logits, model.logits(model(tokens))[0, -1], atol=1e-4, rtol=1e-4)
