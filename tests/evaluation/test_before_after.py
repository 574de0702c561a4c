"""A run beside its starting model: the table, the answers, and the verdicts drawn from them."""

import json
import math

import numpy as np
import pytest

from lmkiln.data.config import REPLAY, DataConfig
from lmkiln.data.shards.format import write_shards
from lmkiln.data.shards.packed import PackedRows, RowOrder, write_rows
from lmkiln.data.shards.replay import ReplayOrder, keep_replay
from lmkiln.data.tokenizer.template import Tokenized
from lmkiln.evaluation.answers import score_answers, token_f1, words_of
from lmkiln.evaluation.before_after import Tuning, forgetting, judge_answers
from lmkiln.inference.questions import read_questions, write_questions
from lmkiln.recipe.params import Params
from lmkiln.training.verdict import is_sound, stage_verdicts
from tests.helpers import assistant, random_model, scripted, stored, user, with_template

PLAIN = dict.fromkeys(("train", "chat", "dpo"), Tuning(replays=False, has_adapters=False))
FELL = "improved: the loss on held-out replies fell from 2.36 to 0.22."


def scores(perplexity, accuracy=0.5):
    text = {"loss": math.log(perplexity), "perplexity": perplexity, "count": 9}
    return {"general text": text, "quiz": {"acc": accuracy, "acc_stderr": 0.02, "count": 9}}


def test_forgetting_is_laid_to_the_stage_that_did_most_of_it():
    assert forgetting({"start": scores(22.9), "train": scores(24.5, 0.46)}, PLAIN) == {}
    models = {"start": scores(22.9), "train": scores(24), "chat": scores(32.3)}
    ((stage, said),) = forgetting(models, PLAIN).items()
    assert stage == "chat" and not is_sound(said) and "22.90 to 32.30" in said
    assert all(key in said for key in ("data.replay=", "chat.lr", "chat.lora_rank="))
    said = forgetting(models, {"chat": Tuning(replays=True, has_adapters=True)})["chat"]
    assert "Raise data.replay" in said and "lora_rank" not in said
    said = forgetting({"start": scores(22.9), "dpo": scores(22.9, 0.4)}, PLAIN)["dpo"]
    assert "quiz fell from 50% to 40%" in said and "replay" not in said


def test_evaluations_verdict_replaces_a_sound_one_and_follows_a_fault():
    stages = {
        "train": {"verdict": "still improving. Raise train.tokens."},
        "chat": {"verdict": "diverged."},
    }
    verdicts = stage_verdicts(stages, dict.fromkeys(stages, "has forgotten."), None)
    assert verdicts == {"train": "has forgotten.", "chat": "diverged. It also has forgotten."}


@pytest.mark.parametrize(
    ("matched", "ended", "words", "begins"),
    [
        (0.9, 1, 8, "improved"),
        (0, 1, 8, "answers differ"),
        (0, 1, 80, "improved"),
        (0.9, 0.2, 8, "runs on"),
    ],
)
def test_a_low_loss_with_false_answers_is_no_success(matched, ended, words, begins):
    answers = {"exact_match": matched, "token_f1": 0.8, "ends_turn": ended, "count": 10}
    said = judge_answers(FELL, answers, [["word"] * words] * 10)
    assert said.startswith(begins) and is_sound(said) == (begins == "improved")
    assert "2.36 to 0.22" in said and f"reference: {round(10 * matched)} of 10" in said


@pytest.mark.parametrize(
    ("reply", "reference", "f1"),
    [
        ("<think>Hm.</think> It is PARIS!", "it is Paris.", 1),
        ("It is 25 days", "It is 2.5 days", 0.75),
        ("-4", "4", 0),
        ("天气很好。", "天气不好", 0.75),
        ("नमस्ते दुनिया", "नमस्ते", 2 / 3),
        ("", "?", 0),
    ],
)
def test_answers_are_compared_by_their_words(reply, reference, f1):
    assert token_f1(words_of(reply), words_of(reference)) == pytest.approx(f1)


@pytest.fixture
def stage(tmp_path, tokenizer):
    model, chatml = with_template(random_model("llama", 600, context=128), tokenizer)
    stored(model, chatml, tmp_path / "model")
    return tmp_path, chatml


def test_replies_are_scored_against_the_first_scored_reply(stage, monkeypatch):
    (folder, tokenizer), wrong = stage, assistant("No.") | {"weight": 0}
    talks = [
        [user("a?"), assistant("We the people."), user("b?"), assistant("Later.")],
        [user("c?"), wrong, user("d?"), assistant("We the states")],
        [user("e?"), assistant("Union")],
        [user("too long " * 99), assistant("No room.")],
    ]
    write_questions([{"messages": turns} for turns in talks], folder)
    questions = read_questions(folder)
    assert [x["messages"] for x in questions] == [talks[0][:1], talks[1][:3], talks[2][:1]]
    said = {True: "and " * 99, False: "we the People"}
    scripted(monkeypatch, lambda ids: tokenizer.encode(said["e?" in tokenizer.decode(ids)]))
    wanted = {"exact_match": 1 / 3, "token_f1": (1 + 2 / 3) / 3, "ends_turn": 2 / 3, "count": 3}
    assert score_answers(folder / "model", questions) == pytest.approx(wanted)


def test_pairs_and_prompts_have_references_and_released_questions_open(stage):
    folder, asked = stage[0], [user("a?")]
    records = [{"chosen": [assistant("Yes")]}, {"record": {"Answer": 42}}, {"record": {}}]
    write_questions([x | {"prompt": asked} for x in records], folder)
    assert [x.get("reference") for x in read_questions(folder)] == ["Yes", "42", None]
    (folder / "questions.json").write_text(json.dumps({"version": 1, "questions": ["a?"]}))
    assert read_questions(folder) == [{"messages": asked}]


def test_replay_is_short_for_a_source_with_that_share():
    one = DataConfig(source="docs", val_source="held", text_column="body", replay=0.2)
    assert one.weights == {"own": (1, 1), REPLAY: (0.25, 0.25)}
    assert one.local_paths == {"mix.own.source": "docs", "mix.own.val_source": "held"}
    assert [x.text_column for x in one.mix] == ["body", "auto"]
    assert DataConfig(**one.model_dump()).resolved() == one.resolved()
    assert Params(data=one).data == one
    assert DataConfig(**one.as_written()) == one and one.as_written()["mix"] == []
    mix = [{"name": x, "source": x, "weight": 3, "final_weight": 1} for x in "ab"]
    assert DataConfig(mix=mix, replay=0.5).weights[REPLAY] == (6, 2)
    assert DataConfig(replay_source="x").model_dump() == DataConfig().model_dump()


def test_a_chat_keeps_its_order_among_general_text_that_never_repeats(stage):
    folder, tokenizer = stage
    write_shards([np.arange(500)], folder / "shards" / REPLAY, 600, tokenizer.hash)
    keep_replay(folder / "shards", {"": (1, 3), REPLAY: (1, 1)}, tokenizer, folder / "model")
    write_rows(
        (Tokenized([n, 1, 2], [range(2, 3)]) for n in range(10)),
        folder / "rows",
        4,
        packed=True,
        alone=True,
    )
    own = RowOrder(PackedRows(folder / "rows", 4), 3, seed=0)
    order = ReplayOrder(own, folder / "model", packed=True)
    steps = [np.concatenate([order.read(n, x) for x in (range(1), range(1, 3))]) for n in range(40)]
    assert [(x[:, 1] >= 0).sum() for x in steps] == list(map(order.scored, range(40)))
    rows = np.concatenate(steps)
    general = rows[is_general := (rows[:, 1] >= 0).all(1)]
    assert len(general) == len({*general[:, 1, 0]}) == 30 and order.epochs(40) == {"": 9}
    assert (~general[:, 0, 0] + 1 == general[:, 1, 0]).all()
    assert (rows[~is_general] == np.concatenate([own.read(n, range(3)) for n in range(30)])).all()
