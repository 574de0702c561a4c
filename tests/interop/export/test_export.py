"""Each format in the runtime that it is for, and transformers' folders back in lmkiln."""

import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

from lmkiln.data.corpus.demo import demo_documents
from lmkiln.data.tokenizer.sources import gpt2_tokenizer, train_tokenizer
from lmkiln.data.tokenizer.tokenizers import DEEPSEEK_PATTERN, BpeTokenizer, parse_ranks
from lmkiln.errors import LmkilnError
from lmkiln.inference.batch import Generation
from lmkiln.inference.decoding import Decoder
from lmkiln.inference.sampling import Sampling
from lmkiln.interop.export.config import ExportConfig
from lmkiln.interop.export.formats import export
from lmkiln.interop.export.tokenizer import SPLITTERS, gguf_splitter, tokenizer_json
from lmkiln.interop.loading import open_model
from tests.helpers import generated, random_model, stored
from tests.interop.export.runtimes import GREEDY, llama_cpp, needs_llama_cpp, needs_ollama, ollama

AWKWARD = "Déjà vu, naïve e\u0301!  日本語のテキスト 😀👩‍👩‍👧   it's 12345\t\n\n  The Government  "
MARKED = " हिन्दी भाषा ที่นี่ Привет CamelCase we'LL a/b.\n/ "
AWKWARD += MARKED
SHAPES = {
    "gpt2": ("gpt2", {"kv_heads": 4}),
    "llama": ("llama", {"kv_heads": 4}),
    "grouped llama": ("llama", {"kv_heads": 2}),
    "reshaped gpt2": ("gpt2", {"kv_heads": 4, "mlp_width": 96, "tied_head": False}),
    "reshaped llama": ("llama", {"mlp_width": 96, "head_size": 64, "tied_head": True}),
    "modern": ("modern", {"kv_heads": 2}),
    "tied modern": ("modern", {"mlp_width": 96, "tied_head": True}),
    "reshaped modern": ("modern", {"mlp_width": 96, "head_size": 16, "tied_head": True}),
    "lfm2": ("lfm2", {"layers": 3, "kv_heads": 2}),
    "tied lfm2": ("lfm2", {"mlp_width": 96, "tied_head": True}),
    "one-layer lfm2": ("lfm2", {"layers": 1}),
    "qwen2": ("qwen2", {"kv_heads": 2}),
    "qwen3": ("qwen3", {"kv_heads": 2, "head_size": 64}),
}


def for_shapes(*left_out):
    names = [name for name in SHAPES if name not in left_out]
    return pytest.mark.parametrize(("arch", "keys"), [SHAPES[n] for n in names], ids=names)


@pytest.fixture(scope="module")
def marked_tokenizer():
    """One that splits text as a new workspace's does, and has merges that span combining marks."""
    texts = [*islice(demo_documents(), 2), *[MARKED] * 300]
    return train_tokenizer(iter(texts), 600, DEEPSEEK_PATTERN)


@pytest.fixture
def tokenizer(request, tokenizer, marked_tokenizer):
    """`lfm2` is tried with a new workspace's tokenizer, and the rest with GPT-2's pattern."""
    if "qwen" in request.node.name and "llama_cpp" in request.node.name:  # and Llama 3's way
        pattern = SPLITTERS["qwen2" if "qwen2" in request.node.name else "llama-bpe"]
        return BpeTokenizer(parse_ranks(marked_tokenizer.definition.encode()), pattern)
    is_new = "ollama" in request.node.name or "lfm2" in request.node.name
    return marked_tokenizer if is_new else tokenizer


@pytest.fixture
def exported(tmp_path, tokenizer):
    def make(arch, keys, name):
        model = random_model(arch, tokenizer.vocab_size, context=256, width=128, **keys)
        folder = stored(model, tokenizer, tmp_path / "model")
        export(ExportConfig(formats=[name]), folder, "A test.", tmp_path / "export")
        return model, tmp_path / "export" / name

    return make


def logits_of(model, ids):
    return model.logits(model(torch.tensor([ids]))).detach()


@for_shapes()
def test_transformers_loads_it_and_lmkiln_loads_what_transformers_saves(
    exported, tokenizer, arch, keys, tmp_path, capsys
):
    from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

    model, folder = exported(arch, keys, "hf")
    assert ("PreTrainedTokenizerFast" in capsys.readouterr().out) == (arch == "qwen2")
    loader = PreTrainedTokenizerFast if arch == "qwen2" else AutoTokenizer
    theirs, ids = loader.from_pretrained(folder), tokenizer.encode(AWKWARD)
    assert theirs(AWKWARD).input_ids == ids and theirs.decode(ids) == AWKWARD
    assert (len(theirs), theirs.eos_token_id) == (600, 599) and len(ids) > 64
    peer, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    wanted = peer(torch.tensor([ids])).logits
    torch.testing.assert_close(logits_of(model, ids), wanted, rtol=0, atol=1e-4)
    assert "A test." in (folder / "README.md").read_text()

    peer.save_pretrained(tmp_path / "saved", max_shard_size="500KB")
    theirs.save_pretrained(tmp_path / "saved")
    again, its_tokenizer = open_model(str(tmp_path / "saved"))
    assert its_tokenizer.encode(AWKWARD) == ids
    torch.testing.assert_close(logits_of(again, ids), wanted, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("arch", "keys", "name", "left"),
    [
        ("gpt2", {"head_size": 16, "kv_heads": 4}, "hf", ""),
        ("modern", {"head_size": 16}, "mlx", "hf"),
        ("llama", {"head_size": 16, "heads": 3, "kv_heads": 3}, "hf", "gguf"),
    ],
)
def test_a_head_size_that_the_target_cannot_hold_is_refused(exported, arch, keys, name, left):
    with pytest.raises(LmkilnError, match=rf"model.head_size .* export.formats to \[{left}\]"):
        exported(arch, keys, name)


def test_a_tokenizer_that_every_runtime_reads_rightly_gets_no_warning_for_lfm2(exported, capsys):
    for name in ("gguf", "mlx"):
        exported("lfm2", {}, name)
    assert "warning" not in capsys.readouterr().out


def test_an_lfm2_that_llama_cpp_would_abort_on_is_refused(exported):
    with pytest.raises(LmkilnError, match=r"model.layers .* export.formats to \[hf, mlx\]"):
        exported("lfm2", {"layers": 1}, "gguf")


def test_another_split_pattern_goes_into_tokenizer_json_and_not_into_gguf(tokenizer):
    import tokenizers

    own = BpeTokenizer(parse_ranks(tokenizer.definition.encode()), r"\p{L}{1,3}|\P{L}")
    theirs = tokenizers.Tokenizer.from_str(json.dumps(tokenizer_json(own)))
    assert theirs.encode(AWKWARD).ids == own.encode(AWKWARD) != tokenizer.encode(AWKWARD)
    with pytest.raises(LmkilnError, match=r"export\.formats"):
        gguf_splitter(tokenizer_json(own))


@pytest.mark.slow
def test_gpt2s_merges_are_recovered_from_its_ranks():
    from huggingface_hub import hf_hub_download

    published = Path(hf_hub_download("openai-community/gpt2", "merges.txt")).read_text("utf-8")
    assert tokenizer_json(gpt2_tokenizer())["model"]["merges"] == published.splitlines()[1:]


@pytest.mark.slow
@for_shapes("reshaped gpt2", "reshaped modern", "qwen2")
def test_mlx_lm_loads_it(exported, tokenizer, arch, keys):
    mlx_lm = pytest.importorskip("mlx_lm", reason="mlx needs glibc 2.35 or macOS 14")
    mx = pytest.importorskip("mlx.core")
    model, folder = exported(arch, keys, "mlx" if arch in ("modern", "lfm2") else "hf")
    (peer, theirs), ids = mlx_lm.load(str(folder)), tokenizer.encode(AWKWARD)
    assert theirs.encode(AWKWARD) == ids
    np.testing.assert_allclose(np.array(peer(mx.array([ids]))), logits_of(model, ids), atol=1e-3)
    cache = mlx_lm.models.cache.make_prompt_cache(peer)
    *_, last = (peer(mx.array([part]), cache=cache) for part in (ids[:-2], ids[-2:-1], ids[-1:]))
    np.testing.assert_allclose(np.array(last)[0, 0], logits_of(model, ids)[0, -1], atol=1e-3)


@pytest.mark.slow
@needs_llama_cpp
@for_shapes("modern", "tied modern", "reshaped modern", "one-layer lfm2")
def test_llama_cpp_gives_the_same_ids_and_greedy_tokens(exported, tokenizer, arch, keys):
    model, folder = exported(arch, keys, "gguf")
    ids = tokenizer.encode(AWKWARD)
    # The server refuses to return a random model's bytes where they are not text.
    banned = [n for n in range(599) if not tokenizer.decode([n]).isascii()] + [599]
    with llama_cpp(folder / "model.gguf") as api:
        assert api.post("/tokenize", json={"content": AWKWARD}).json()["tokens"] == ids
        ask = {"prompt": ids, "n_predict": 64, "temperature": 0, "return_tokens": True}
        ask["logit_bias"] = [[n, False] for n in banned]
        made = api.post("/completion", json=ask).json()["tokens"]
    bias = np.zeros(tokenizer.vocab_size, np.float32)
    bias[banned] = -np.inf
    (wanted,) = Decoder(model, tokenizer).run(
        [Generation(ids, 64, Sampling(0), biases=[lambda _: bias])]
    )
    assert made == wanted and len(set(made)) > 3


@pytest.mark.slow
@needs_ollama
def test_ollama_gives_the_same_greedy_text(tmp_path, tokenizer):
    model = random_model("lfm2", tokenizer.vocab_size, layers=4, kv_heads=2, context=256, width=128)
    # Ollama drops bytes that are not text, and stops at end-of-text.
    model.head.data[[n for n in range(599) if not tokenizer.decode([n]).isalpha()] + [599]] = 0
    export(
        ExportConfig(formats=["gguf"]), stored(model, tokenizer, tmp_path / "m"), "", tmp_path / "e"
    )
    prompt = "Déjà vu: it's 12345, Привет 日本語.\n\n  The Union is"
    with ollama(tmp_path / "e/gguf", tmp_path) as (api, _):
        ask = {
            "model": "mine",
            "prompt": prompt,
            "stream": False,
            "options": GREEDY | {"num_predict": 32},
        }
        said = api.post("/api/generate", json=ask)
    wanted = generated(model, tokenizer, tokenizer.encode(prompt), 32, Sampling(0))
    assert said.json()["prompt_eval_count"] == len(tokenizer.encode(prompt))
    assert said.json()["response"] == tokenizer.decode(wanted) and len(set(wanted)) > 3
