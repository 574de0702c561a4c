import pytest

from lmkiln.cli.main import main
from lmkiln.inference import completion
from lmkiln.inference.completion import Completion
from lmkiln.inference.decoding import Sampling
from tests.helpers import random_model, stored


@pytest.fixture
def scripted(tokenizer, monkeypatch):
    """A completion whose model says the given tokens."""

    def make(ids, max_tokens=100, stop=()):
        monkeypatch.setattr(completion, "generate", lambda *_: iter([*ids, tokenizer.end_of_text]))
        return Completion(None, tokenizer, "é語語語", max_tokens, Sampling(), stop)

    return make


def test_a_character_split_across_tokens_arrives_whole(scripted):
    text = "a語😀é" * 4
    pieces = [piece for piece in scripted(text.encode()) if piece]  # a token for each byte
    assert pieces == list(text)


def test_bytes_that_are_no_character_are_marked_and_not_lost(scripted):
    assert "".join(scripted(b"a\xffb\xe8\xaa")) == "a\ufffdb\ufffd"


@pytest.mark.parametrize(
    ("stop", "max_tokens", "text", "tokens", "reason"),
    [
        (["bcd", "e"], 100, "abca", 7, "stop"),
        (["cde!"], 100, "abcabcde", 9, "stop"),
        (["abcd"], 5, "abcab", 5, "length"),
        (["a"], 100, "", 1, "stop"),
    ],
)
def test_it_ends_before_a_stop_string(scripted, stop, max_tokens, text, tokens, reason):
    made = scripted(b"abcabcde", max_tokens, stop)
    assert ("".join(made), made.new_tokens, made.finish_reason) == (text, tokens, reason)


def test_the_command_prints_only_the_continuation(tmp_path, tokenizer, capsys):
    model = random_model("llama", 600)
    folder = str(stored(model, tokenizer, tmp_path))
    for prompt in ("", "x " * 100):
        assert main(["generate", folder, prompt, "--max-tokens=50", "--seed=3", "--top-p=0.9"]) == 0
        wanted = "".join(Completion(model, tokenizer, prompt, 50, Sampling(0.8, 50, 0.9, 3)))
        output = capsys.readouterr()
        assert output.out == wanted + "\n" and len(wanted) > 20
        assert ("warning" in output.err) == bool(prompt)
    for flag in ("--temperature=nan", "--top-p=2", "--max-tokens=0", "--seed=-1"):
        assert main(["generate", folder, "x", flag]) == 2
        assert flag.partition("=")[0] in capsys.readouterr().err
