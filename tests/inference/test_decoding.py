"""The decoder against the plain forward pass, as sequences join, leave, wait and share."""

import random
from dataclasses import replace

import pytest
import torch

from benchmarks.launches import numbered_tokenizer
from lmkiln.data.tokenizer.tokenizers import SpecialTokens
from lmkiln.errors import LmkilnError
from lmkiln.inference import batch, decoding, runtime, scheduler
from lmkiln.inference.batch import Generation
from lmkiln.inference.decoding import Decoder
from lmkiln.inference.runtime import Way
from lmkiln.inference.sampling import Sampling
from lmkiln.model import transformer_cache
from lmkiln.model.transformer import Transformer
from tests.helpers import ARCHS, random_model
from tests.training.tape import TapeRecorder

TOKENIZER = numbered_tokenizer(300)


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    """So that short texts are read in chunks, and make the cache grow."""
    monkeypatch.setattr(scheduler, "SHORTEST", 8)
    monkeypatch.setattr(transformer_cache, "CHUNK", 11)
    monkeypatch.setattr(transformer_cache, "PASS_TOKENS", 64)


@torch.no_grad()
def plain_logprobs(decoder, generation):
    """Each token's, by a whole pass over what the model should see."""
    model, context, seen, found = decoder.model, decoder.context, generation.prompt, []
    seen = seen[-context:]
    for token in generation.tokens:
        if model.shape.has_boundaries and model.shape.end_of_text in seen:
            seen = seen[len(seen) - 1 - seen[::-1].index(model.shape.end_of_text) :]
        found.append(float(model.logits(model(torch.tensor([seen])))[0, -1].log_softmax(0)[token]))
        seen = [*seen, token] if len(seen) < context else [*seen, token][-(context // 2) :]
    return found


def check_under_load(decoder, count=24, tolerance=2e-4):
    """Prompts arrive at random, go on from earlier texts, and some are ended early."""
    rng, made, context = random.Random(0), [], decoder.context
    while len(made) < count or decoder.scheduler.unfinished():
        for _ in range(rng.choice([0, 0, 0, 1, 4]) * (len(made) < count)):
            earlier = rng.choice(made) if made and rng.random() < 0.7 else Generation([], 0)
            start = (earlier.prompt + earlier.tokens)[: rng.choice([context // 2, context - 9])]
            new = rng.choices(range(decoder.vocab_size), k=rng.choice([not start, 1, 3, 20]))
            sampling = Sampling(
                rng.choice([0, 1]), rng.choice([0, 9]), rng.choice([1, 0.9]), len(made)
            )
            made.append(Generation(start + new, rng.randint(1, 20), sampling, wants_logprobs=True))
            decoder.add(made[-1])
        if made and rng.random() < 0.05:
            rng.choice(made).end()
        decoder.step()
    for x in made:
        found = [scores.own for scores in x.logprobs]
        assert found == pytest.approx(plain_logprobs(decoder, x), abs=tolerance)
        assert len(x.tokens) == x.max_tokens or x.finish_reason == "stop"
    return made


@pytest.mark.parametrize("arch", ARCHS)
def test_every_architecture_decodes_as_its_forward_pass_and_as_each_would_alone(arch):
    model = random_model(arch, kv_heads=4 if arch == "gpt2" else 2, context=64)
    for x in check_under_load(Decoder(model, TOKENIZER, kept_rows=4))[:8]:
        alone = Generation(x.prompt, len(x.tokens), x.sampling)
        assert Decoder(model, TOKENIZER).run([alone]) == [x.tokens]


@pytest.mark.parametrize("arch", ["lfm2", "speedrun3"])
def test_replayed_steps_do_too(arch, monkeypatch):
    monkeypatch.setattr(batch, "CudaRecorder", TapeRecorder)
    monkeypatch.setattr(decoding, "ways_to_try", lambda *_: [Way(replayed=True)])
    monkeypatch.setattr("lmkiln.inference.sampling.largest", lambda x, n: x.topk(n).values)
    replays = TapeRecorder.replays
    check_under_load(Decoder(random_model(arch, context=64), TOKENIZER))
    assert TapeRecorder.replays > replays + 20


@pytest.mark.slow
def test_compiled_steps_do_too_once_there_has_been_enough_work(monkeypatch):
    monkeypatch.setattr(decoding, "can_compile", lambda way: True)
    monkeypatch.setattr(decoding, "COMPILE_AFTER", 0)
    check_under_load(decoder := Decoder(random_model("lfm2", context=64), TOKENIZER))
    assert decoder.way.compiled


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-4), ("bf16", 0.1)])
def test_a_large_model_has_packed_matrices_on_a_cpu(precision, tolerance, monkeypatch):
    if not torch.backends.mkldnn.is_available() or (
        precision == "bf16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    ):
        pytest.skip("this CPU cannot use oneDNN")
    monkeypatch.setattr(runtime, "LARGE_ON_CPU", 0)
    decoder = Decoder(random_model("qwen2", context=64), TOKENIZER, precision)
    check_under_load(decoder, tolerance=tolerance)
    assert decoder.way == Way(precision, packed=True)


def test_a_full_cache_makes_requests_wait_and_changes_no_reply(monkeypatch):
    model, sizes = random_model("lfm2", context=64), []
    asked = [Generation([n + 1] * 5, 50, Sampling(seed=n)) for n in range(12)]
    wanted = Decoder(model, TOKENIZER).run([replace(x, tokens=[]) for x in asked])
    decoder = Decoder(model, TOKENIZER, cache_bytes=(limit := 128 * 512))

    def note():
        held = sum(x.nbytes for layer in decoder.scheduler.rows.cache.layers for x in layer)
        sizes.append((held, len(decoder.scheduler.running)))

    for generation in asked:
        generation.on_token = note
    assert decoder.run(asked) == wanted
    assert max(held for held, _ in sizes) == limit and {12, 8, 4, 2} <= {n for _, n in sizes}


@pytest.mark.parametrize(("arch", "overlap"), [("llama", 0), ("lfm2", 2)])
def test_a_shared_beginning_is_computed_once(arch, overlap, monkeypatch):
    monkeypatch.setattr(transformer_cache, "CHUNK", 512)
    decoder, read = Decoder(model := random_model(arch, context=256), TOKENIZER, kept_rows=4), []
    model.register_forward_pre_hook(lambda _, given: read.append(given[0].numel()))

    def tokens_read(*prompts):
        read.clear()
        made = decoder.run([Generation(x, 10, Sampling(seed=n)) for n, x in enumerate(prompts)])
        return sum(read) - 10 * len(prompts), made[0]  # without the decoded ones

    first, second = list(range(100)), list(range(150, 250))
    (count, reply), _ = tokens_read(first), tokens_read(second)
    assert count == 99 and tokens_read([*first, *reply, 7, 8])[0] == 2 + overlap
    assert tokens_read(*[first[::-1]] * 6)[0] == 99 + 5 * overlap


def test_a_document_starts_afresh_after_its_separator():
    decoder = Decoder(random_model("speedrun3"), TOKENIZER)
    ends = torch.arange(300) == 299
    bias = [lambda tokens: (1e4 * ends * (len(tokens) == 3)).numpy()]
    decoder.run([made := Generation([5, 299, 6, 7], 12, biases=bias, wants_logprobs=True)])
    assert made.tokens[3] == 299 and made.seen == made.tokens[3:]
    assert [x.own for x in made.logprobs] == pytest.approx(plain_logprobs(decoder, made), abs=2e-4)


def test_a_model_tuned_on_a_shorter_context_keeps_its_own():
    whole = random_model("llama", context=128)
    (tuned := Transformer(whole.shape.model_copy(update={"context": 16}))).load_state_dict(
        whole.state_dict()
    )
    tokenizer = TOKENIZER.with_special(SpecialTokens(max_length=128))
    made = [Decoder(x, tokenizer).run([Generation(list(range(90)), 20)]) for x in (whole, tuned)]
    assert made[0] == made[1] and tuned.shape.context == 16


def test_ids_that_the_tokenizer_lacks_are_never_drawn():
    decoder = Decoder(random_model("llama"), numbered_tokenizer(257))
    assert max(decoder.run([Generation([1], 200, Sampling(temperature=100.0))])[0]) < 257


def test_half_precision_is_refused_if_it_is_inexact_and_left_if_it_overflows(monkeypatch, capsys):
    monkeypatch.setattr(decoding, "ways_to_try", lambda *_: [Way("fp16"), Way()])
    model = random_model("llama")
    with torch.no_grad():
        model.blocks[0].attention_norm.weight[0] = 2e4  # harmless, until a token has that channel
        model.embedding[:, 0], model.embedding[7, 0] = 0, 100
    asked = [Generation([1, 2], 9, Sampling(0)), Generation([7, 3], 9, Sampling(0))]
    decoder = Decoder(model, TOKENIZER, "fp16")
    assert decoder.way == Way("fp16")
    decoder.run(asked)
    assert decoder.way == Way() and "not finite" in capsys.readouterr().out
    assert decoder.run([Generation([7, 3], 9, Sampling(0))]) == [asked[1].tokens]

    model.head.data += 300  # which changes no probability, but leaves few bits for them
    assert Decoder(model, TOKENIZER, "fp16").way == Way() and "from fp32" in capsys.readouterr().out
    model.head.data[0] = torch.nan
    with pytest.raises(LmkilnError, match="not finite"):
        Decoder(model, TOKENIZER).run([Generation([1], 1)])


def test_after_an_interruption_the_others_go_on_unchanged():
    decoder, calls = Decoder(model := random_model("lfm2"), TOKENIZER), iter(range(99))
    wanted = decoder.run([Generation([1, 2, 3], 20)])

    def interrupt(*_):
        if next(calls) == 6:
            raise KeyboardInterrupt

    model.blocks[1].register_forward_pre_hook(interrupt)
    decoder.add(other := Generation([1, 2, 3], 20))
    with pytest.raises(KeyboardInterrupt):
        decoder.run([Generation([4], 20)])
    while not other.finish_reason:
        decoder.step()
    assert [other.tokens] == wanted
