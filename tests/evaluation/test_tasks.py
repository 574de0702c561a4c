import json
import math
import statistics

import pytest
import torch

from lmkiln.cli.main import main
from lmkiln.data.task_items import Choice, Task
from lmkiln.data.tasks import load_task
from lmkiln.errors import LmkilnError
from lmkiln.evaluation import likelihood
from lmkiln.evaluation.tasks import score_task
from tests.helpers import ARCHS, plain_log_probabilities, random_model, stored

ITEM = {"query": "Who?", "choices": ["We", "They"], "gold": 1}


def ids(length):
    return torch.randint(299, (length,)).tolist()


def load(tmp_path, name, *records, file="items.jsonl"):
    (tmp_path / file).write_text("".join(json.dumps(record) + "\n" for record in records))
    return load_task(name, file, tmp_path, tmp_path)


@pytest.mark.parametrize("batch_tokens", [1, 2048])
@pytest.mark.parametrize("arch", ARCHS)
def test_shared_rows_score_each_continuation_as_it_would_be_alone(arch, batch_tokens, monkeypatch):
    monkeypatch.setattr(likelihood, "BATCH_TOKENS", batch_tokens)
    model = random_model(arch)
    lengths = [(1, [1, 5]), (12, [3, 20, 1, 21, 22, 20]), (32, [1, 2]), (90, [4, 32])]
    requests = [(ids(context), list(map(ids, endings))) for context, endings in lengths]
    scores = likelihood.likelihoods(model, requests, lambda done: None)
    for (context, endings), own in zip(requests, scores, strict=True):
        for ending, score in zip(endings, own, strict=True):
            wanted = plain_log_probabilities(model, (context + ending)[-33:])[-len(ending) :]
            assert score.log_probabilities == pytest.approx(wanted.tolist(), abs=1e-4)


def test_perplexity_scores_every_token_of_a_long_text_once(tokenizer):
    model, text = random_model("llama", 600), "We the people, é 語. " * 4
    tokens = [tokenizer.end_of_text, *tokenizer.encode(text)]
    assert 33 < len(tokens) < 65
    first, last = (plain_log_probabilities(model, part) for part in (tokens[:33], tokens[-33:]))
    losses = (-torch.cat((first, last[33 - len(tokens) :]))).tolist()
    mean, error = statistics.fmean(losses), statistics.stdev(losses) / len(losses) ** 0.5
    assert score_task(model, tokenizer, "text", Task(texts=[text])) == pytest.approx(
        {
            "perplexity": math.exp(mean),
            "perplexity_stderr": math.exp(mean) * error,
            "loss": mean,
            "bits_per_byte": sum(losses) / math.log(2) / len(text.encode()),
            "count": len(losses),
        },
        rel=1e-4,
    )


def test_normalising_divides_by_the_choices_characters(tokenizer):
    model = random_model("modern", 600)
    model.head.data.zero_()  # every token costs the same
    choices = ["the the", "\x01"]  # two tokens of seven characters, and two of one
    items = [Choice(query="", choices=[*choices, "a"], gold=gold) for gold in (0, 0, 0, 2)]
    scores = score_task(model, tokenizer, "task", Task(choices=items))
    assert (scores["acc"], scores["acc_norm"], scores["count"]) == (0.25, 0.75, 4)
    assert scores["acc_stderr"] == scores["acc_norm_stderr"] == 0.25


@pytest.mark.parametrize(
    ("name", "record", "query", "choices"),
    [
        ("mine", ITEM | {"query": "Question: Who?"}, "Question: Who?", ["We", "They"]),
        ("arc_easy", ITEM | {"query": "Question: Who?"}, "Question: Who?\nAnswer:", ["We", "They"]),
        (
            "arc_easy",
            {
                "question": "Who?",
                "choices": {"text": ["x", "y"], "label": ["1", "2"]},
                "answerKey": "2",
            },
            "Question: Who?\nAnswer:",
            ["x", "y"],
        ),
        (
            "piqa",
            {"goal": "Boil", "sol1": "x", "sol2": "y", "label": 1},
            "Question: Boil\nAnswer:",
            ["x", "y"],
        ),
        (
            "hellaswag",
            {
                "activity_label": "Tea",
                "ctx_a": "[header] Brew [title] Boil.",
                "ctx_b": "he",
                "endings": [" x", "[step] y"],
                "label": "1",
            },
            "Tea: Brew. Boil. He",
            ["x", " y"],
        ),
    ],
)
def test_items_are_worded_as_the_harness_words_them(tmp_path, name, record, query, choices):
    assert load(tmp_path, name, record).choices == [Choice(query=query, choices=choices, gold=1)]


@pytest.mark.parametrize(
    ("record", "said"),
    [
        (ITEM | {"gold": 2}, "gold:.* 0 to 1"),
        (ITEM | {"gold": -1}, "gold:"),
        (ITEM | {"gold": 0.5}, "gold:"),
        (ITEM | {"gold": True}, "gold:"),
        (ITEM | {"choices": "We"}, "choices:"),
        (ITEM | {"choices": ["We"]}, "choices:"),
        (ITEM | {"choices": ["We", ""]}, "choices:"),
        (ITEM | {"query": None}, "query:"),
        ({"query": "Who?", "gold": 0}, "'choices'"),
        ("Who?", "'query'"),
    ],
)
def test_a_bad_item_is_refused_by_line(tmp_path, record, said):
    with pytest.raises(LmkilnError, match=f"items.jsonl, line 2: .*{said}"):
        load(tmp_path, "mine", ITEM, record)


def test_the_command_prints_only_json(tmp_path, tokenizer, capsys):
    folder = stored(random_model("gpt2", 600), tokenizer, tmp_path / "model")
    load(tmp_path, "mine", ITEM, ITEM, ITEM)
    load(tmp_path, "lambada", {"text": "We the people"}, file="passages.jsonl")
    tasks = [f"--task=mine={tmp_path}/items.jsonl", f"--task=lambada={tmp_path}/passages.jsonl"]
    assert main(["evaluate", str(folder), *tasks, "--limit=2", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert (scores["mine"]["count"], scores["lambada"]["count"]) == (2, 1)
    assert scores["lambada"]["perplexity"] > 1 and "acc_norm" in scores["mine"]
    for arguments, said in (
        ([str(folder), "--task=helaswag"], "hellaswag?"),
        ([str(folder), "--task=mine=nowhere.jsonl"], "nowhere.jsonl"),
        ([str(folder), tasks[0], "--limit=0"], "--limit"),
        ([str(tmp_path), tasks[0]], "config.json"),
    ):
        assert main(["evaluate", *arguments]) == 2
        assert said in capsys.readouterr().err
