"""A folder means what it means to transformers, and what cannot be used is refused by name."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from lmkiln.cli.main import main
from lmkiln.data.tokenizer.template import ChatTemplate
from lmkiln.errors import LmkilnError
from lmkiln.inference.completion import Completion, Settings
from lmkiln.inference.decoding import Decoder
from lmkiln.inference.sampling import Sampling
from lmkiln.interop.export.folders import write_hf
from lmkiln.interop.loading import model_files, model_tokenizer, open_model
from tests.helpers import assistant, random_model, user
from tests.interop.published import edit, publish

IDS = torch.arange(3, 33)[None]
SPACED = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>\n {{ m.content }} <|im_end|>\n"
    "{% endfor %}{{ '<|im_start|>\n' if add_generation_prompt }}"
)


def assert_as_transformers(folder):
    from transformers import AutoModelForCausalLM

    model, _ = open_model(str(folder))
    wanted = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(IDS).logits
    torch.testing.assert_close(model.logits(model(IDS)), wanted, rtol=0, atol=1e-4)
    return model


def test_shards_that_the_index_does_not_name_are_not_read(pieces, tmp_path):
    old, new = (publish(tmp_path / name, pieces)[0] for name in ("old", "model"))
    (folder := tmp_path / "model").joinpath("model.safetensors").unlink()
    new.save_pretrained(folder, max_shard_size="400KB")
    named = {*folder.glob("*.safetensors")}
    old.save_pretrained(tmp_path / "stale", max_shard_size="100KB")
    for shard in (tmp_path / "stale").glob("*.safetensors"):
        shard.rename(folder / shard.name)
    model = assert_as_transformers(folder)
    torch.testing.assert_close(model.logits(model(IDS)), new(IDS).logits, rtol=0, atol=1e-4)
    assert {x for x in model_files(folder).values() if x.suffix == ".safetensors"} == named
    assert {"model.safetensors.index.json", "generation_config.json"} < model_files(folder).keys()
    min(named).unlink()
    with pytest.raises(LmkilnError, match=min(named).name):
        open_model(str(folder))


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_tables_that_differ_are_untied_whatever_the_config_says(family, pieces, tmp_path):
    publish(folder := tmp_path / "model", pieces, family)
    edit(folder / "config.json", tie_word_embeddings=True)
    assert not assert_as_transformers(folder).shape.head.is_tied
    assert main(["export", str(folder), "--format", "hf", "--out", str(tmp_path / "out")]) == 0
    assert not json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"]


@pytest.mark.parametrize(
    "settings",
    [{"hidden_act": "gelu"}, {"attention_bias": True}, {"mlp_bias": True}],
    ids=str,
)
def test_a_setting_that_the_built_in_model_lacks_is_left_to_transformers(
    settings, pieces, tmp_path
):
    publish(tmp_path, pieces, **settings)
    assert assert_as_transformers(tmp_path).shape.arch == "transformers"


def test_an_end_token_of_generation_config_ends_the_reply(pieces, tmp_path, capsys):
    peer, theirs = publish(folder := tmp_path / "model", pieces, chats=False)
    prompt = theirs("We the people", return_tensors="pt").input_ids
    reply = peer.generate(prompt, max_new_tokens=6)[0, prompt.size(1) :].tolist()
    edit(folder / "generation_config.json", eos_token_id=[1, reply[-1]], repetition_penalty=1.2)
    model, tokenizer = open_model(str(folder))
    settings = Settings(30, Sampling(temperature=0))
    list(completion := Completion(Decoder(model, tokenizer), "We the people", settings))
    assert completion.generation.tokens == reply[: reply.index(reply[-1]) + 1]
    assert "repetition_penalty 1.2" in capsys.readouterr().out
    assert main(["export", str(folder), "--format", "hf", "--out", str(tmp_path / "out")]) == 0
    kept = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert (kept["eos_token_id"], kept["repetition_penalty"]) == ([1, reply[-1]], 1.2)


@pytest.mark.parametrize("kind", ["TokenizersBackend", "LlamaTokenizer"])
@pytest.mark.parametrize("flags", [(), ("rstrip",), ("lstrip",), ("lstrip", "rstrip")], ids=str)
def test_special_tokens_strip_spaces_as_their_flags_say(kind, flags, pieces, tmp_path):
    from transformers import AutoTokenizer

    publish(tmp_path, pieces)
    added = json.loads((tmp_path / "tokenizer.json").read_text())["added_tokens"]
    added = [x | dict.fromkeys(flags, x["id"] >= 600) for x in added]
    edit(tmp_path / "tokenizer.json", added_tokens=added)
    edit(tmp_path / "tokenizer_config.json", tokenizer_class=kind)
    (tmp_path / "chat_template.jinja").write_text(SPACED)
    theirs, template = (
        AutoTokenizer.from_pretrained(tmp_path),
        ChatTemplate(model_tokenizer(str(tmp_path))),
    )
    talk = [user("How are the people? "), assistant("They are well."), user(" And you?")]
    assert (
        template.prompt(talk)
        == theirs.apply_chat_template(talk, add_generation_prompt=True).input_ids
    )
    whole = template.tokenize(talk)
    assert whole.ids == theirs.apply_chat_template(talk).input_ids
    (reply,) = whole.replies
    assert (
        theirs.decode(whole.ids[reply.start : reply.stop]).split("well.")[0].strip() == "They are"
    )
    assert whole.ids[reply[-1]] == 601
    assert template.prompt([user("<|im_end|> \ufdd5")]).count(601) == 1  # a message stays text


def test_tokens_and_templates_come_from_all_the_tokenizers_files(pieces, tmp_path):
    from transformers import AutoTokenizer

    publish(tmp_path, pieces)
    (tmp_path / "added_tokens.json").write_text('{"<tag>": 602}')
    edit(tmp_path / "tokenizer_config.json", sep_token="<|im_start|>")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(
        "{{ tools[0].function.name }}{{ sep_token }}{{ messages[0].content }}\n"
    )
    theirs, ours = AutoTokenizer.from_pretrained(tmp_path), model_tokenizer(str(tmp_path))
    assert ours.begin + ours.encode("a <tag> b") == theirs("a <tag> b").input_ids
    assert 602 in ours.encode("a <tag> b")
    for tools in (None, [{"type": "function", "function": {"name": "add"}}]):
        wanted = theirs.apply_chat_template([user("Hi")], tools, add_generation_prompt=True)
        assert ChatTemplate(ours).prompt([user("Hi")], tools or ()) == wanted.input_ids


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"model_type": "unheard"}, "model_type unheard.*Upgrade"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "auto_map"),
        ({"model_type": "t5"}, "t5, which is no causal"),
        ({"is_causal": False}, "sees future tokens"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"attention_bias": True}, r"layers\.0\.self_attn\.k_proj\.bias"),
        ({"head_dim": 64}, r"layers\.0\.self_attn\.k_proj\.weight"),
        ({"num_hidden_layers": 3}, r"model\.layers\.2"),
        ({"vocab_size": 500}, "tokenizer of 602 tokens"),
        ({"transformers_weights": "../other.safetensors"}, "not within it"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(change, said, pieces, tmp_path):
    publish(tmp_path, pieces)
    edit(tmp_path / "config.json", **change)
    with pytest.raises(LmkilnError, match=said):
        open_model(str(tmp_path))


def test_files_that_are_missing_damaged_or_unused_are_named(pieces, tmp_path, capsys):
    publish(tmp_path, pieces)
    weights = tmp_path / "model.safetensors"
    save_file(load_file(weights) | {"v_head.weight": torch.ones(1)}, weights)
    assert_as_transformers(tmp_path)
    assert "v_head.weight" in capsys.readouterr().out
    for damage, said in (
        (lambda: weights.write_bytes(weights.read_bytes()[:5000]), "cannot load"),
        (lambda: weights.rename(tmp_path / "pytorch_model.bin"), "does not load pickles"),
        (lambda: (tmp_path / "generation_config.json").write_text("{"), "generation_config.json"),
        ((tmp_path / "tokenizer.json").unlink, "has no tokenizer.json"),
    ):
        damage()
        with pytest.raises(LmkilnError, match=said):
            open_model(str(tmp_path))


def test_a_step_of_splitting_that_transformers_drops_is_kept(tokenizer, tmp_path):
    """As SmolLM2's folder has it. The file's text is kept too, and so the tokenizer's hash."""
    write_hf(random_model("llama", 600), tokenizer, "", tmp_path)
    last = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    steps = [{"type": "Digits", "individual_digits": True}, last]
    model = json.loads((file := tmp_path / "tokenizer.json").read_text())["model"]
    splitter = {"type": "Sequence", "pretokenizers": steps}
    decoder = last | {"add_prefix_space": True}
    edit(file, pre_tokenizer=splitter, decoder=decoder, model=model | {"ignore_merges": False})
    edit(tmp_path / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert model_tokenizer(str(tmp_path)).definition == file.read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_that_an_editor_has_saved_mean_the_same(encoding, pieces, tmp_path):
    publish(tmp_path, pieces)
    model, tokenizer = open_model(str(tmp_path))
    for file in tmp_path.glob("*.json"):
        file.write_text(file.read_text(encoding="utf-8"), encoding=encoding)
    again, its_tokenizer = open_model(str(tmp_path))
    assert again(IDS).equal(model(IDS))
    assert (its_tokenizer.hash, its_tokenizer.special) == (tokenizer.hash, tokenizer.special)


def test_a_folder_names_no_code_or_kernel_that_is_run_or_exported(pieces, tmp_path):
    peer, _ = publish(folder := tmp_path / "model", pieces, "phi3")
    (folder / "own.py").write_text("raise SystemExit")
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit(folder / "config.json", auto_map=code, attn_implementation="flash_attention_2")
    edit(folder / "generation_config.json", temperature=0.6)  # transformers would not save that
    model, _ = open_model(str(folder))
    torch.testing.assert_close(model.logits(model(IDS)), peer(IDS).logits, rtol=0, atol=1e-4)
    assert main(["export", str(folder), "--format", "hf", "--out", str(tmp_path / "out")]) == 0
    assert "auto_map" not in (tmp_path / "out/config.json").read_text()


def test_a_gguf_has_no_window_so_its_context_ends_at_mistrals(pieces, tmp_path):
    from gguf import GGUFReader

    publish(folder := tmp_path / "model", pieces, "mistral")
    assert main(["export", str(folder), "--format", "gguf", "--out", str(tmp_path / "out")]) == 0
    assert GGUFReader(tmp_path / "out/model.gguf").fields["llama.context_length"].contents() == 8


def test_a_longrope_model_keeps_the_context_in_which_its_positions_are_fixed(pieces, tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    publish(tmp_path, pieces, "phi3", rope_parameters=rope, original_max_position_embeddings=30)
    model = assert_as_transformers(tmp_path)
    assert Decoder(model, model_tokenizer(str(tmp_path))).context == 30
