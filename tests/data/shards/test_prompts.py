import numpy as np
import pytest

from lmkiln.data.shards.format import TokenStream
from lmkiln.data.shards.prompts import choose_prompts, read_prompts

LONG = "The quick brown fox jumps over the lazy dog, and then it runs far away."


@pytest.mark.parametrize(
    ("documents", "first"),
    [
        ([f"A title\n\n{LONG}", LONG], "The quick brown fox jumps over"),
        (
            ["吾輩は猫である名前はまだ無いどこで生れたかとんと見当がつかぬ。"] * 2,
            "吾輩は猫である名前はまだ",
        ),
        (
            ["def add(a, b):\n    return a + b + a + b + a + b + a + b + a"],
            "def add(a, b):\n    return a +",
        ),
        (["Hi"], "Hi"),
    ],
)
def test_a_prompt_begins_a_sentence_of_the_validation_text(tokenizer, documents, first):
    ids = [n for text in documents for n in (tokenizer.end_of_text, *tokenizer.encode(text))]
    prompts = choose_prompts([TokenStream([np.array(ids, np.uint16)])], tokenizer)
    assert prompts[0] == first and all(prompt in "".join(documents) for prompt in prompts)


def test_a_model_from_an_earlier_release_starts_a_document_and_says_why(tmp_path, capsys):
    assert read_prompts(tmp_path) == [""] and "sample.prompts" in capsys.readouterr().out
