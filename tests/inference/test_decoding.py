from itertools import islice

import pytest
import torch

from lmkiln.inference.decoding import Decoder, Sampling, generate, sample
from tests.helpers import random_model


@pytest.mark.parametrize(
    ("arch", "kv_heads"),
    [
        ("modern", 4),
        ("modern", 1),
        ("gpt2", 4),
        ("llama", 2),
        ("speedrun", 2),
        ("lfm2", 2),
        ("speedrun2", 2),
        ("speedrun3", 2),
    ],
)
def test_cached_decoding_agrees_with_the_full_forward_pass(arch, kv_heads):
    model, tokens = random_model(arch, kv_heads=kv_heads), torch.randint(300, (32,)).tolist()
    tokens[3] = tokens[8] = 299  # end-of-text; the last document is longer than a short window
    wanted = model.logits(model(torch.tensor([tokens])))[0]
    decoder, start = Decoder(model), 0
    for end in (5, 6, 10, *range(11, 33)):
        torch.testing.assert_close(decoder.feed(tokens[start:end]), wanted[end - 1])
        start = end


def test_past_the_context_it_goes_on_from_the_latest_tokens():
    model, tokens = random_model("gpt2"), torch.randint(300, (41,)).tolist()
    decoder = Decoder(model)
    for fed, seen in ((tokens[:40], tokens[8:40]), (tokens[40:], tokens[-16:])):
        wanted = model.logits(model(torch.tensor([seen])))[0, -1]
        torch.testing.assert_close(decoder.feed(fed), wanted)


def test_padding_ids_are_never_sampled():
    model = random_model("llama", vocab_size=257)
    assert max(islice(generate(model, [1], Sampling(temperature=100.0)), 200)) < 257


def test_temperature_and_top_k_shape_the_draw():
    logits, generator = torch.tensor([1.0, 4.0, 2.0, 8.0]).log(), torch.Generator().manual_seed(0)
    assert (
        sample(logits, Sampling(0), generator) == sample(logits, Sampling(1e-300), generator) == 3
    )
    draws = torch.tensor([sample(logits, Sampling(0.5, 2), generator) for _ in range(2000)])
    assert (draws.bincount() / 2000).tolist() == pytest.approx([0, 0.2, 0, 0.8], abs=0.03)


@pytest.mark.parametrize(
    ("top_p", "drawn"), [(0, {3}), (0.5, {3}), (0.6, {1, 3}), (0.9, {1, 2, 3})]
)
def test_top_p_keeps_the_fewest_tokens_that_make_up_its_share(top_p, drawn):
    logits, generator = torch.tensor([1.0, 4.0, 2.0, 8.0]).log(), torch.Generator().manual_seed(0)
    assert {sample(logits, Sampling(top_p=top_p), generator) for _ in range(200)} == drawn
