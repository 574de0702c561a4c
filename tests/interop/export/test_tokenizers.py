"""An export's tokenizer and end tokens in its runtime, and the warnings where they differ."""

import ast
import json
import re
import subprocess
from itertools import islice, pairwise

import gguf
import pytest
import tokenizers
import torch
from tokenizers import AddedToken, normalizers, pre_tokenizers

from lmkiln.data.corpus.demo import demo_documents
from lmkiln.data.tokenizer.chatml import with_chatml
from lmkiln.data.tokenizer.sources import train_tokenizer
from lmkiln.data.tokenizer.tokenizers import (
    DEEPSEEK_PATTERN,
    BpeTokenizer,
    JsonTokenizer,
    SpecialTokens,
    parse_ranks,
)
from lmkiln.interop.export.auto_tokenizer import check_folder
from lmkiln.interop.export.differences import ENDINGS
from lmkiln.interop.export.formats import write_format
from lmkiln.interop.export.llama_cpp import END_NAMES, LlamaCpp
from lmkiln.interop.export.tokenizer import SPLITTERS, tokenizer_json
from tests.helpers import assistant, random_model, user
from tests.interop.export.runtimes import GREEDY, llama_cpp, needs_llama_cpp, needs_ollama, ollama

TALK = [{"role": "system", "content": "Be brief."}, user("Who?"), assistant("We."), user("Why?")]
WORDS = ["Route 66B", "Schrödinger", "<tag>"]
TURNS = (
    "{%% for m in messages %%}{{ '<|' + m.role + '|>\\n' + m.content + %s + '\\n' }}{%% endfor %%}"
    "{%% if add_generation_prompt %%}{{ '<|assistant|>\\n' }}{%% endif %%}"
)
ROLES = ["<|system|>", "<|user|>", "<|assistant|>"]


def changed(base, special=(), words=(), stops=(), template=None, **parts):
    """The tokenizer as a tokenizer.json with more tokens, or with other parts."""
    backend = tokenizers.Tokenizer.from_str(json.dumps(tokenizer_json(base)))
    for name, part in parts.items():
        setattr(backend, name, part)
    backend.add_special_tokens(list(special))
    backend.add_tokens(list(words))
    ids = [backend.token_to_id(name) for name in stops]
    uses = SpecialTokens(begin=base.special.begin, stops=ids, chat_template=template)
    return JsonTokenizer(backend.to_str(), "<|endoftext|>").with_special(uses)


def metaspace(scheme):
    splitter = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    return {"normalizer": None, "pre_tokenizer": splitter}


def ending(name):
    return TURNS % json.dumps(name, ensure_ascii=False)


def reciting(tokenizer, *chains):
    """A model that follows each token of a chain with the next, whatever came before."""
    model = random_model("llama", tokenizer.vocab_size, context=256, layers=1, tied_head=False)
    steps = {a: b for chain in chains for a, b in pairwise(chain)}
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        for channel, (token, following) in enumerate(steps.items()):
            dict(model.named_parameters())["embedding"][token, channel] = 1
            model.head[following, channel] = 10
    return model


@pytest.fixture
def written(tmp_path, capsys):
    def write(tokenizer, name="gguf", model=None, arch="llama"):
        """Return the folder of the export, and what it printed."""
        model = model or random_model(arch, tokenizer.vocab_size, context=256, layers=1)
        (folder := tmp_path / name).mkdir(exist_ok=True)
        capsys.readouterr()
        write_format(name, "none", model, tokenizer, tmp_path, "", folder)
        return folder, "".join(capsys.readouterr())

    return write


def llama_tokenize(folder, text):
    """Return llama.cpp's ids for the text, and those at which it ends a reply."""
    command = ["llama-tokenize", "-m", folder / "model.gguf", "--ids", "--stdin", "--no-escape"]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    ends = re.findall(rb"EOG token += (\d+)", done.stderr)
    return json.loads(done.stdout), set(map(int, ends))


def modelled(folder):
    fields = gguf.GGUFReader(folder / "model.gguf").fields
    return LlamaCpp({key: field.contents() for key, field in fields.items()})


@pytest.fixture(scope="module")
def varied():
    """One with merges in the probes' scripts, so that a wrong split gives other ids."""
    texts = [*islice(demo_documents(), 1), *ENDINGS * 200]
    return train_tokenizer(iter(texts), 600, r"\s*\S+|\s+")


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("kind", ["gpt-2", "smollm", *SPLITTERS, "prefixed", "never"])
def test_the_model_of_llama_cpp_agrees_with_llama_cpp(written, varied, pieces, kind):
    parts, ranks = {}, parse_ranks(varied.definition.encode())
    base = BpeTokenizer(ranks, SPLITTERS.get(kind, DEEPSEEK_PATTERN))
    if kind in ("gpt-2", "smollm"):
        digits = [pre_tokenizers.Digits(individual_digits=True)] * (kind == "smollm")
        steps = [*digits, pre_tokenizers.ByteLevel(add_prefix_space=False)]
        parts = {"pre_tokenizer": pre_tokenizers.Sequence(steps)}
    elif kind not in SPLITTERS:
        base, parts = pieces, metaspace(kind) if kind == "never" else {}
    special = [*END_NAMES, "[PAD]", "<reponame>", "<s>"]
    # With one of these three, llama.cpp takes another name off its list. The model ignores that.
    special = [x for x in special if x not in ("<|return|>", "<|flush|>", "<|tool_response>")]
    folder, _ = written(changed(base, special, [*WORDS, "g> o"], **parts))
    text = "".join([*ENDINGS, *(f" {x} one{x}.\n{x}{x}" for x in (*WORDS, "<s>", "</s>")), "  "])
    ids = (ours := modelled(folder)).encode(text)
    assert llama_tokenize(folder, text) == (ids, ours.ends)
    if kind == "prefixed":
        with llama_cpp(folder / "model.gguf") as api:
            text = api.post("/detokenize", json={"tokens": ids}).json()["content"]
        assert re.sub(r"</?s>|<\|endoftext\|>", "", text) == ours.decode(ids)


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("template", [None, ending("<|over|>")], ids=["base", "chat"])
def test_llama_server_stops_at_every_end_token(written, tokenizer, template):
    names = ["<|over|>", "<|2|>", "<|3|>", "<|eot_id|>", "<done>", "Z"]
    own = changed(tokenizer, [*ROLES, *names[:4], "[PAD]"], ["<done>"], names, template)
    stops = [*own.special.stops, own.end_of_text]
    starts, (more,) = own.encode("a\nb\nc\nd\ne\nf\ng")[::2], own.encode("!")
    chains = [[start, stop, more, more] for start, stop in zip(starts, stops, strict=True)]
    folder, said = written(own, model=reciting(own, *chains, [*own.encode("\n"), starts[0]]))
    (z,) = own.encode("Z")
    assert said == f"warning: llama-server stops at {z} 'Z', but leaves that in its reply.\n"
    assert llama_tokenize(folder, "a")[1] == set(stops)
    with llama_cpp(folder / "model.gguf") as api:
        ask = {"temperature": 0, "max_tokens": 5}
        replies = [api.post("/completion", json=ask | {"prompt": [n]}).json() for n in starts]
        assert [x["content"] for x in replies] == ["Z" * (n == z) for n in stops]
        if template:
            answer = api.post("/v1/chat/completions", json=ask | {"messages": TALK}).json()
            assert answer["choices"][0]["message"]["content"] == "a"


def test_end_tokens_that_llama_cpp_lacks_or_adds_are_named(written, tokenizer):
    names = [f"<|{n}|>" for n in range(6)]
    _, said = written(changed(tokenizer, [*names, "</s>"], stops=names))
    assert said == (
        "warning: llama.cpp does not stop at 605 '<|5|>', and the model does. "
        "llama.cpp stops at 606 '</s>', and the model does not.\n"
    )


@pytest.mark.slow
@needs_llama_cpp
def test_a_model_for_code_keeps_its_separators_and_is_told_that_they_end(written, tokenizer):
    words = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|file_sep|>"]
    folder, said = written(changed(tokenizer, words=words))
    assert said == "warning: llama.cpp stops at 604 '<|file_sep|>', and the model does not.\n"
    assert llama_tokenize(folder, "".join(words)) == ([*range(600, 605)], {599, 604})


@pytest.mark.slow
@needs_llama_cpp
def test_added_words_keep_their_spaces_and_the_other_ids_are_shown(written, pieces):
    own = changed(pieces, words=WORDS)
    start, *rest = own.encode("a Route 66B of Schrödinger and <tag> the")
    folder, said = written(own, model=reciting(own, [start, *rest, own.end_of_text]))
    with llama_cpp(folder / "model.gguf") as api:
        ask = {"prompt": "a", "temperature": 0, "n_predict": 20}
        reply = api.post("/completion", json=ask).json()["content"]
    assert reply == " Route 66B of Schrödinger and <tag> the"
    text, *rows = said.splitlines()[1:4]
    assert text == "  'Say Route 66B one'"
    shown = [[int(n) for n in re.findall(r"(\d+) '", row)] for row in rows]
    text = "Say Route 66B one"
    assert shown == [own.begin + own.encode(text), llama_tokenize(folder, text)[0]]
    assert "llama2.c does not tokenize" in written(own, "llama2c")[1]


def test_llama2c_is_told_of_the_ends_that_it_lacks(written, pieces):
    assert written(pieces, "llama2c")[1] == ""
    assert (
        "llama2.c does not stop at 601 '<|im_end|>'" in written(with_chatml(pieces), "llama2c")[1]
    )


def test_a_normalisation_that_llama_cpp_omits_is_shown(written, tokenizer):
    own = changed(tokenizer, normalizer=normalizers.NFC())
    title, text, *rows = written(own)[1].splitlines()
    assert ("llama.cpp" in title, text) == (True, "  'Say e\\u0301'")
    shown = [[int(n) for n in re.findall(r"(\d+) '", row)] for row in rows]
    assert shown == [tokenizer.encode("Say é"), tokenizer.encode("Say e\u0301")]
    assert written(own, "hf")[1] == ""


def test_lmkilns_own_tokenizers_get_no_warning(written, tokenizer, pieces):
    for own in (tokenizer, pieces):
        assert written(own.with_tokens(["<|im_end|>"]))[1] == ""
        assert written(chat := with_chatml(own))[1] == written(chat, "hf")[1] == ""


def spaced(kind, tokenizer, pieces):
    """A chat tokenizer with a way with spaces that a GGUF has no setting for."""
    flags = {"rstrip": "rstrip" in kind, "lstrip": "lstrip" in kind, "normalized": False}
    special, template = [AddedToken(x, **flags) for x in (*ROLES, "<|over|>")], ending("<|over|>")
    if kind == "first, plain roles":
        special = special[-1:]
    if kind == "always":
        template = template.replace("|>\\n' +", "|> ' +")
    parts = {} if "strip" in kind else metaspace(kind.split(",")[0])
    base = tokenizer if "lstrip" in kind else pieces
    return changed(base, special, stops=["<|over|>"], template=template, **parts)


def transformers_prompt(folder):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(folder)
    return theirs.apply_chat_template(TALK, add_generation_prompt=True, return_dict=False)


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("kind", ["rstrip", "lstrip", "first", "first, plain roles", "always"])
def test_llama_server_has_transformers_chat_prompt(written, tokenizer, pieces, kind):
    own = spaced(kind, tokenizer, pieces)
    folder, said = written(own)
    assert "<|over|>" not in said  # no chat is among the texts that differ
    with llama_cpp(folder / "model.gguf") as api:
        text = api.post("/apply-template", json={"messages": TALK}).json()["prompt"]
        ids = api.post("/tokenize", json={"content": text, "add_special": True}).json()["tokens"]
    assert ids == transformers_prompt(written(own, "hf")[0])


@pytest.mark.slow
@needs_ollama
def test_ollama_reads_awkward_stops_and_template_text(written, tokenizer, tmp_path):
    names = ["<\uff5cfin\u2581é\uff5c>", '<"q">', '""a"', "<\\n\\>", "<a\n b\t>", "<\u200b>"]
    special = [*(AddedToken(x, rstrip=True, normalized=False) for x in ROLES), *names]
    template = ending(names[0]).replace("'\\n' }}", "'\u00a0\"{\\n' }}")
    own = changed(tokenizer, special, stops=names, template=template)
    starts, (more,) = own.encode("a\nb\nc\nd\ne\nf")[::2], own.encode("!")
    chains = [[a, b, more, more] for a, b in zip(starts, own.special.stops, strict=True)]
    folder, _ = written(own, model=reciting(own, *chains))
    with ollama(folder, tmp_path) as (api, _):
        ask = {"model": "mine", "stream": False, "options": GREEDY | {"num_predict": 3}}
        for prompt in "abcdef":  # the last is past the GGUF's six roles, and cannot be written
            said = api.post("/api/generate", json=ask | {"prompt": prompt, "raw": True}).json()
            assert (said["done_reason"] == "stop") == (prompt != "f")
        counted = api.post("/api/chat", json=ask | {"messages": TALK}).json()["prompt_eval_count"]
    stored = [x.read_bytes() for x in (tmp_path / "models/blobs").iterdir()]
    (settings,) = (json.loads(x) for x in stored if x.startswith(b'{"num_ctx"'))
    assert settings["stop"] == ["<|endoftext|>", *names[:-1]]
    assert counted == len(transformers_prompt(written(own, "hf")[0]))


def test_what_auto_tokenizer_changes_is_shown_with_the_remedy(written, varied):
    from transformers import AutoTokenizer

    own = BpeTokenizer(parse_ranks(varied.definition.encode()), DEEPSEEK_PATTERN)
    folder, said = written(own, "hf", arch="qwen2")
    _, text, *rows = said.splitlines()
    text = ast.literal_eval(text.strip())
    shown = [[int(n) for n in re.findall(r"(\d+) ['\"]", row)] for row in rows[:2]]
    both = own.encode(text), AutoTokenizer.from_pretrained(folder).encode(text)
    assert shown[0] != shown[1]
    assert all(str(part)[1:-1] in str(whole) for part, whole in zip(shown, both, strict=True))
    assert "PreTrainedTokenizerFast" in rows[-1]


def test_a_folder_that_transformers_cannot_load_is_told_of(written, tokenizer, capsys):
    folder, _ = written(tokenizer, "hf")
    (folder / "tokenizer.json").write_text("{}")
    check_folder(tokenizer, folder)
    assert "transformers cannot use the exported tokenizer" in capsys.readouterr().out
