import copy
import json
import random
import weakref

import pytest

import lmkiln
from lmkiln.cli.main import main
from lmkiln.data.tokenizer.tokenizers import JsonTokenizer
from lmkiln.errors import LmkilnError
from lmkiln.inference.completion import Completion, Settings
from lmkiln.inference.decoding import Decoder
from lmkiln.inference.sampling import Sampling
from lmkiln.interop.export.tokenizer import end_of_text_name, tokenizer_json
from tests.helpers import assistant, completed, random_model, scripted, stored, user

PROMPTS = ["We the people", "Déjà vu, 日本", 'A "quoted", long; prompt']


@pytest.fixture
def says(tokenizer, monkeypatch):
    """A completion whose model says the given tokens."""
    script = []
    scripted(monkeypatch, lambda _: script)

    def make(ids, max_tokens=200, stop=(), prompt="é語語語", tokenizer=tokenizer):
        script[:] = ids
        decoder = Decoder(random_model("llama", tokenizer.vocab_size), tokenizer)
        return Completion(decoder, prompt, Settings(max_tokens, Sampling(), stop))

    return make


@pytest.fixture
def folder(tokenizer, tmp_path):
    return str(stored(random_model("lfm2", 600), tokenizer, tmp_path / "model"))


def test_a_character_split_across_tokens_arrives_whole(says):
    text = "a語😀é" * 4
    assert list(says(text.encode())) == list(text)  # a token for each byte


def test_bytes_that_are_no_character_are_marked_and_not_lost(says):
    assert "".join(says(b"a\xffb\xe8\xaa")) == "a\ufffdb\ufffd"


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize("kind", ["tokenizer", "pieces"])
def test_streamed_text_is_the_whole_decoded_text(kind, as_json, says, request):
    tokenizer, rng = request.getfixturevalue(kind), random.Random(0)
    if as_json:
        tokenizer = JsonTokenizer(
            json.dumps(tokenizer_json(tokenizer)), end_of_text_name(tokenizer)
        )
    words = ["今天天气很好，我们", " the", "  ", "\n", "😀👩‍👧", " Government", "é", "\ufffd", "."]  # noqa: RUF001
    for prompt in ("", "We", "日本 "):
        start, ids = tokenizer.encode(prompt), tokenizer.encode("".join(rng.sample(words, 9)))
        text = "".join(says(ids, prompt=prompt, tokenizer=tokenizer))
        assert tokenizer.decode(start) + text == tokenizer.decode(start + ids)
    ids = tokenizer.encode("今天天")  # a cut within a character spoils only that character
    assert "".join(says(ids, len(ids) - 1, prompt="", tokenizer=tokenizer)) == "今天\ufffd"


@pytest.mark.parametrize(
    ("stop", "max_tokens", "text", "tokens", "reason"),
    [
        (["bcd", "e"], 100, "abca", 7, "stop"),
        (["cde!"], 100, "abcabcde", 9, "stop"),
        (["abcd"], 5, "abcab", 5, "length"),
        (["a"], 100, "", 1, "stop"),
        (["b"], 2, "a", 2, "stop"),
    ],
)
def test_it_ends_before_a_stop_string(says, stop, max_tokens, text, tokens, reason):
    generation = (made := says(b"abcabcde", max_tokens, stop)).generation
    assert ("".join(made), len(generation.tokens), generation.finish_reason) == (
        text,
        tokens,
        reason,
    )


def test_the_command_prints_only_the_continuation(folder, capsys):
    model = lmkiln.load(folder)
    for prompt in ("", "x " * 100):
        assert main(["generate", folder, "--max-tokens=50", prompt, "--seed=3", "--top-p=0.9"]) == 0
        wanted = completed(model.module, model.tokenizer, prompt, 50, Sampling(0.8, 50, 0.9, 3))
        output = capsys.readouterr()
        assert output.out == wanted + "\n" and len(wanted) > 20
        assert ("warning" in output.err) == bool(prompt)
    for flag in ("--temperature=nan", "--top-p=2", "--max-tokens=0", "--seed=-1", "--file=x"):
        assert main(["generate", folder, "x", flag]) == 2
        assert flag.partition("=")[0] in capsys.readouterr().err


def test_lists_and_interleaved_streams_give_what_each_would_alone(folder):
    model, short = lmkiln.load(folder), {"max_tokens": 12}
    alone = [model.generate(x, **short) for x in PROMPTS]
    assert model.generate(PROMPTS, **short) == alone and model.generate([]) == []
    streams = [model.generate(x, stream=True, **short) for x in PROMPTS]
    firsts = list(map(next, streams))
    assert [a + "".join(b) for a, b in zip(firsts, streams, strict=True)] == alone
    samples = model.generate(PROMPTS[:1] * 3, seed=range(3), **short)
    assert samples[0] == alone[0] and len(set(samples)) == 3
    talks = ["Hi", [user("Hi"), assistant("Yes"), user("So")]]
    assert model.chat(talks, **short) == [model.chat(talk, **short) for talk in talks]
    for bad in ({"stream": True}, {"seed": [1]}):
        with pytest.raises(LmkilnError, match=next(iter(bad))):
            model.generate(PROMPTS, **bad)


def test_a_change_to_the_weights_is_seen_however_it_is_made(folder):
    model = lmkiln.load(folder, precision="bf16")
    before = model.generate(PROMPTS[2], max_tokens=12)
    earlier = weakref.ref(model._decoder())
    model.module.blocks[0].conv_out.weight.data.neg_()
    assert model.generate(PROMPTS[2], max_tokens=12) != before and earlier() is None
    model.module.blocks[0].conv_out.weight.data.neg_()
    assert model.generate(PROMPTS[2], max_tokens=12) == before
    with model.module.blocks[0].register_forward_hook(lambda *given: -given[2]):
        assert (
            model.generate(PROMPTS[2], max_tokens=12)
            == copy.deepcopy(model).generate(PROMPTS[2], max_tokens=12)
            != before
        )
    assert model.generate(PROMPTS[2], max_tokens=12) == before


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\r\n\r\n".join(PROMPTS).encode("utf-16")),
        ("a.JSONL", "\n".join(json.dumps({"id": 1, "Prompt": x}) for x in PROMPTS).encode()),
        ("a.json", json.dumps(PROMPTS).encode("utf-8-sig")),
        (
            "a.csv",
            'Mine\nn;prompt\n1;{}\n;\n2;{}\n3;"A ""quoted"", long; prompt"'.format(
                *PROMPTS
            ).encode(),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_prompts_gives_json_lines(folder, tmp_path, capsys, name, content):
    (path := tmp_path / name).write_bytes(content)
    assert main(["generate", folder, "--file", str(path), "--max-tokens=9"]) == 0
    found = list(map(json.loads, capsys.readouterr().out.splitlines()))
    texts = lmkiln.load(folder).generate(PROMPTS, max_tokens=9)
    assert found == [{"prompt": x, "text": y} for x, y in zip(PROMPTS, texts, strict=True)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "no prompts"), ('{"prompt": "a"}\n{"q": "b"}', "line 2"), ('{"prompt": 5}', "text")],
)
def test_a_bad_file_of_prompts_is_refused_before_the_model_loads(tmp_path, capsys, content, cause):
    (path := tmp_path / "a.jsonl").write_text(content)
    assert main(["generate", "nowhere", "--file", str(path)]) == 2
    assert cause in capsys.readouterr().err
