"""Other people's models as transformers saves them, in lmkiln and out again."""

import pytest
import torch
import torch.nn.functional as F

from lmkiln.cli.main import main
from lmkiln.data.config import TokenizerConfig
from lmkiln.data.task_items import Task
from lmkiln.data.tokenizer.fast_encoder import GroupEncoder
from lmkiln.evaluation.tasks import score_task
from lmkiln.inference.batch import Generation
from lmkiln.inference.completion import Completion, Settings
from lmkiln.inference.decoding import Decoder
from lmkiln.inference.sampling import Sampling
from lmkiln.interop.loading import open_model, store_base
from lmkiln.model.config import ModelConfig
from lmkiln.model.pretrained_cache import KeyValueCache, StateCache
from lmkiln.training.results import write_untrained
from tests.interop.published import BUILT_IN, OTHERS, TEMPLATE, publish

TEXT = "The people of the United States."


@pytest.mark.parametrize("family", BUILT_IN | OTHERS)
def test_logits_and_greedy_replies_are_those_of_transformers_in_and_out(family, pieces, tmp_path):
    from transformers import AutoModelForCausalLM

    peer, _ = publish(tmp_path / "theirs", pieces, family)
    store_base(
        {"init": "theirs", "context": 32},
        TokenizerConfig(source="init"),
        tmp_path,
        base := tmp_path / "base",
    )
    model, tokenizer = open_model(str(base))
    assert model.shape.is_built_in == (family in BUILT_IN)
    assert model.shape.traits.chunks_loss == (family != "phi")
    assert model.shape.traits.packs == (family != "mamba")
    wanted = peer(ids := torch.randint(600, (1, 300))).logits
    torch.testing.assert_close(model.logits(model(ids)), wanted, rtol=0, atol=1e-4)
    loss = F.cross_entropy(wanted[0, :-1], ids[0, 1:], reduction="sum").item()
    assert model.loss(ids[:, :-1], ids[:, 1:]).item() == pytest.approx(loss, rel=1e-5)

    # They share their start, and end at different steps.
    asked = [Generation(ids[0, :n].tolist(), count) for n, count in ((1, 9), (30, 4), (24, 12))]
    for generation in asked:
        generation.sampling = Sampling(temperature=0)
    (decoder := Decoder(model, tokenizer)).run(asked)
    if family in OTHERS:
        kind = StateCache if family == "mamba" else KeyValueCache
        assert isinstance(decoder.scheduler.rows.cache, kind)
    unused = {"suppress_tokens": [*range(tokenizer.vocab_size, 640)], "eos_token_id": None}
    for x in asked:
        reply = peer.generate(ids[:, : len(x.prompt)], max_new_tokens=x.max_tokens, **unused)
        assert x.prompt + x.tokens == reply[0].tolist()

    assert main(["export", str(base), "--format", "hf", "--out", str(tmp_path / "out")]) == 0
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out")(ids).logits.equal(wanted)


def test_a_beginning_token_leads_every_text(pieces, tmp_path):
    peer, theirs = publish(tmp_path, pieces)
    model, tokenizer = open_model(str(tmp_path))
    ids = theirs(TEXT, return_tensors="pt").input_ids
    scores = score_task(model, tokenizer, "text", Task(texts=[TEXT]))
    assert scores["loss"] == pytest.approx(float(peer(ids, labels=ids).loss), abs=1e-5)
    completion = Completion(Decoder(model, tokenizer), TEXT, Settings(1, Sampling()))
    assert completion.generation.prompt == ids[0].tolist()
    assert GroupEncoder(tokenizer)([TEXT]).tolist() == [1, *ids[0].tolist()] and ids[0, 0] == 2


def test_its_special_tokens_template_and_length_outlast_fine_tuning(pieces, tmp_path):
    from transformers import AutoConfig, AutoTokenizer, GenerationConfig

    _, theirs = publish(tmp_path / "theirs", pieces)
    store_base(
        {"init": "theirs", "context": 32},
        TokenizerConfig(source="init"),
        tmp_path,
        tmp_path / "base",
    )
    out = tmp_path / "out"
    write_untrained(
        tmp_path / "base", ModelConfig(init="theirs", context=32), tmp_path / "model", tmp_path
    )
    assert (
        main(
            [
                "export",
                str(tmp_path / "model"),
                "--format",
                "hf",
                "--out",
                str(out),
            ]
        )
        == 0
    )
    again = AutoTokenizer.from_pretrained(out)
    assert (again.bos_token, again.eos_token, again.pad_token) == ("<s>", "<|im_end|>", "<unk>")
    assert again.chat_template == TEMPLATE and again(TEXT).input_ids == theirs(TEXT).input_ids
    assert set(again.all_special_tokens) >= {"<|im_start|>", *theirs.all_special_tokens}
    assert again.model_max_length == AutoConfig.from_pretrained(out).max_position_embeddings == 300
    generating = GenerationConfig.from_pretrained(out)
    assert (generating.eos_token_id, generating.pad_token_id, generating.max_length) == (
        [601, 1],
        0,
        300,
    )
