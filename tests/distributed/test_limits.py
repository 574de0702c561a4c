from itertools import combinations, pairwise

import pytest
import torch

from lmkiln.distributed.layouts.limits import refusal, rounds_of, stage_layers
from lmkiln.distributed.ranks import Rank
from lmkiln.distributed.tensors import is_unallocated
from lmkiln.errors import LmkilnError
from lmkiln.hardware.plan import Plan
from lmkiln.model.config import ModelConfig
from lmkiln.model.store import build_model, starting_model
from lmkiln.model.transformer import Transformer
from lmkiln.recipe.params import validate
from lmkiln.training.config import TrainConfig
from lmkiln.training.step import Trainer
from tests.helpers import ARCHS


def shape_of(arch="modern", vocab_size=50_257, **keys):
    keys = {"layers": 12, "heads": 12, "width": 768, "context": 1024} | keys
    return ModelConfig(arch=arch, **keys).shape(vocab_size)


def test_the_stage_with_the_head_gets_fewer_layers():
    assert list(map(len, stage_layers(shape_of(), 2))) == [8, 4]
    assert list(map(len, stage_layers(shape_of(), 4))) == [4, 4, 4, 0]
    assert list(map(len, stage_layers(shape_of(vocab_size=300), 4))) == [3, 3, 3, 3]
    assert all(stage_layers(shape_of().model_copy(update={"lora_rank": 4}), 4))


@pytest.mark.parametrize("stages", [2, 3, 5])
@pytest.mark.parametrize("arch", ["lfm2", "gpt2"])
def test_no_other_division_has_a_cheaper_costliest_stage(arch, stages):
    shape = shape_of(arch, 8000, layers=9)
    costs = [part.flops for part in (*shape.blocks, shape.head)]
    assert sum(costs) == shape.flops_per_token

    def costliest(starts):
        return max(sum(costs[a:b]) for a, b in pairwise([0, *starts, 10]))

    chosen = [layers.start for layers in stage_layers(shape, stages)[1:]]
    assert costliest(chosen) == min(map(costliest, combinations(range(1, 10), stages - 1)))


def test_rounds_are_equal_and_no_shorter_than_the_pipeline():
    found = [rounds_of(count, 4) for count in (0, 1, 32, 33, 128)]
    assert found == [(0, 4), (1, 4), (1, 32), (2, 17), (4, 32)]


@pytest.mark.parametrize(
    ("shape", "optimizer", "tensor", "pipeline", "said"),
    [
        (shape_of(), "muon", 8, 1, "model.heads"),
        (shape_of(kv_heads=3), "muon", 2, 1, "model.kv_heads"),
        (shape_of("speedrun"), "muon", 2, 2, "hardware.pipeline_parallel"),
        (shape_of(layers=2), "muon", 1, 4, "model.layers"),
        (shape_of("my.py:Net"), "muon", 2, 1, "my.py:Net"),
        (shape_of(), "my.py:lion", 1, 2, "my.py:lion"),
    ],
)
def test_a_layout_that_cannot_hold_the_model_is_refused(shape, optimizer, tensor, pipeline, said):
    assert said in refusal(shape, optimizer, tensor, pipeline)
    assert refusal(shape, optimizer, 1, 1) is None


def test_a_pin_is_refused_with_the_parameters():
    content = {"model": {"layers": 2}, "hardware": {"pipeline_parallel": 4}}
    with pytest.raises(LmkilnError, match=r"hardware\.pipeline_parallel is 4, but model\.layers"):
        validate(content, "params.yaml")
    two_rows = {"model": {"context": 64, "heads": 4}, "train": {"batch_tokens": 128}}
    validate(two_rows | {"hardware": {"processes": 4, "tensor_parallel": 2}}, "params.yaml")
    with pytest.raises(LmkilnError, match=r"hardware\.processes \(4\) must be at most 2"):
        validate(two_rows | {"hardware": {"processes": 4}}, "params.yaml")


def test_an_unallocated_model_of_7b_weights_takes_megabytes():
    model = Transformer(shape_of("llama", 32_000, layers=32, heads=32, width=4096), allocated=False)
    assert model.shape.parameters > 6.5e9
    assert sum(weight.untyped_storage().nbytes() for weight in model.parameters()) < 2**21


@pytest.mark.parametrize("arch", ARCHS)
def test_a_run_that_copies_its_weights_one_at_a_time_starts_from_the_seeds_model(arch):
    shape = shape_of(arch, 300, layers=3, heads=4, width=32, context=16)
    model, weights = starting_model(shape, seed=1)
    assert is_unallocated(model.embedding) and is_unallocated(model.blocks[2].up.weight)
    Trainer(
        model, TrainConfig().resolved(shape), Plan(), Rank(torch.device("cpu")), weights=weights
    )
    wanted = build_model(shape, seed=1).state_dict()
    torch.testing.assert_close(model.state_dict(), wanted, atol=0, rtol=0)
