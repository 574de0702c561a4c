"""CORE's conventions, examples in the prompt, and conversations as a task."""

import functools
import json
import random
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lmkiln.cli.main import main
from lmkiln.data import core_tasks
from lmkiln.data.task_items import read_tasks, write_tasks
from lmkiln.data.tasks import load_task, load_tasks
from lmkiln.data.tokenizer.template import ChatTemplate
from lmkiln.errors import LmkilnError
from lmkiln.evaluation.tasks import score_task, task_requests
from tests.helpers import (
    conversations,
    plain_log_probabilities,
    random_model,
    stored,
    with_template,
    write_lines,
)

WORDS = ["nation", "people", "war", "peace", "law", "freedom", "the", "of", "great"]


def phrase(draw, length=2):
    return " ".join(draw.sample(WORDS, length))


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "bundle/eval_data").mkdir(parents=True)
    draw = random.Random(0)
    items = {
        "copa": lambda: {
            "query": phrase(draw),
            "choices": [f"the {phrase(draw, n)}." for n in (1, 3)],
            "gold": 1,
        },
        "winograd_wsc": lambda: {
            "context_options": [f"{x} {phrase(draw)} and" for x in ("We", "They")],
            "continuation": phrase(draw),
            "gold": 0,
        },
        "bigbench_operators": lambda: {"context": phrase(draw) + " ", "continuation": "17"},
    }
    for name, item in items.items():
        write_lines(folder / f"{name}.jsonl", [item() for _ in range(20)])
    return folder


def test_the_option_with_the_lowest_mean_loss_after_end_of_text_wins(folder, tokenizer):
    model = random_model("llama", 600, context=64)
    tasks = load_tasks(
        {name: f"{name}.jsonl" for name in ("copa", "winograd_wsc")}, folder, folder, "core"
    )

    def winner(texts, part):
        ids = [tokenizer.encode_document(text).tolist() for text in texts]
        means = [plain_log_probabilities(model, x)[part(ids) :].mean() for x in ids]
        return means.index(max(means))

    def after_shared_start(ids):
        return next(n for n, (a, b) in enumerate(zip(*ids, strict=False)) if a != b) - 1

    def shared_end(ids):
        return -after_shared_start([x[::-1] for x in ids]) - 1

    choices = [
        winner([f"{x.query} {c}" for c in x.choices], after_shared_start) == 1
        for x in tasks["copa"].choices
    ]
    schemas = [
        winner([f"{c} {x.continuation}" for c in x.context_options], shared_end) == 0
        for x in tasks["winograd_wsc"].schemas
    ]
    for (name, task), right in zip(tasks.items(), (choices, schemas), strict=True):
        assert (
            score_task(model, tokenizer, name, task)["acc"] == sum(right) / 20
            and 0 < sum(right) < 20
        )


@pytest.mark.parametrize("scoring", ["harness", "core"])
def test_examples_are_other_items_drawn_as_nanochat_draws_them(folder, tokenizer, scoring):
    task = load_tasks({"sums": "bigbench_operators.jsonl"}, folder, folder, scoring, 2)["sums"]
    write_tasks({"sums": task}, folder / "tasks.json")
    context, (ending,) = task_requests(
        tokenizer, "", read_tasks(folder / "tasks.json")["sums"]
    ).requests[5]
    items = [item.context.strip() for item in task.continuations]
    drawn = random.Random(1239).sample([n for n in range(20) if n != 5], 2)
    assert tokenizer.decode(context) == "".join(f"{items[n]} 17\n\n" for n in drawn) + items[5]
    assert tokenizer.decode(ending) == " 17" and (context[0] == 599) == (scoring == "core")
    assert len(task.first(1)) == 1 and task.first(1).continuations[0].context.count("17") == 2
    with pytest.raises(LmkilnError, match=r"sums .* 20 shots"):
        load_tasks({"sums": "bigbench_operators.jsonl"}, folder, folder, scoring, 20)


def test_core_is_the_centred_mean_from_a_folder_or_the_bundle(
    folder, tokenizer, tmp_path, monkeypatch, capsys
):
    model = str(stored(random_model("llama", 600, context=64), tokenizer, tmp_path / "model"))

    def scores(task):
        assert main(["evaluate", model, "--task", task, "--json"]) == 0
        said = capsys.readouterr()
        assert "warning" in said.err
        return json.loads(said.out)

    local = scores(f"core={folder}")
    centred = [2 * local[f"core/{name}"]["acc"] - 1 for name in ("copa", "winograd")]
    mean = (sum(centred) + local["core/bigbench_operators"]["acc"]) / 3
    assert local["core"] == {"centred_mean": pytest.approx(mean), "count": 3}

    listing = "icl_tasks:\n- {label: copa, dataset_uri: copa.jsonl, num_fewshot: [0]}\n"
    (folder.parent / "core.yaml").write_text(listing)
    (folder.parent / "eval_meta_data.csv").write_text("Eval Task,Random baseline\ncopa,20\n")
    shutil.make_archive(tmp_path / "eval_bundle", "zip", tmp_path, "bundle")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("LMKILN_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(
            core_tasks, "BUNDLE_URL", f"http://127.0.0.1:{server.server_port}/eval_bundle.zip"
        )
        fetched = scores("core")
        server.shutdown()
    assert fetched["core"]["centred_mean"] == pytest.approx((local["core/copa"]["acc"] - 0.2) / 0.8)
    assert scores("core") == fetched  # from the cache


def test_conversations_give_the_loss_on_the_assistants_tokens(tokenizer, tmp_path):
    model, chatml = with_template(random_model("lfm2", 600, context=128), tokenizer)
    write_lines(tmp_path / "talk.jsonl", ({"messages": turns} for turns in conversations(6)))
    scores = score_task(model, chatml, "talk", load_task("talk", "talk.jsonl", tmp_path, tmp_path))
    losses = [
        -float(plain_log_probabilities(model, whole.ids)[n - 1])
        for whole in map(ChatTemplate(chatml).tokenize, conversations(6))
        for reply in whole.replies
        for n in reply
    ]
    assert (scores["loss"], scores["count"]) == pytest.approx(
        (sum(losses) / len(losses), len(losses)), abs=1e-5
    )
