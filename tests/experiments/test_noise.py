"""Real, or noise? Groups of seeds, their differences, and what is said of them."""

import json
import random
import shlex
import shutil
from dataclasses import replace
from itertools import count
from statistics import fmean, stdev

import pytest

import lmkiln
from lmkiln.experiments.comparison import rank_groups, with_siblings
from lmkiln.experiments.conclusion import Comparison
from lmkiln.experiments.differences import differences
from lmkiln.experiments.provenance import completed
from lmkiln.experiments.records import Run, merged, read_runs
from lmkiln.experiments.sweep import grid
from tests.helpers import Workspace

NUMBERS = count()
STANDING = {"train.lr": 0.01, "train.seed": 0, "chat.seed": 0, "chat.lr": 1.0, "data.seed": 0}
STANDING |= {f"{stage}.source": "none" for stage in ("chat", "dpo", "grpo")}
MARKUP = "<img src=x onerror=alert(1)>"


def run(score, params=None, metric="val_bpb", metrics=None, **fields):
    stage = metric.partition("_")[0]
    outputs = {} if stage == "val" else {f"artifacts/{stage}": "tuned"}
    metrics = {metric: score, "tokens_per_second": 9, "seconds": 9} | (metrics or {})
    params = STANDING | (params or {})
    made = Run(f"run-{next(NUMBERS)}", "p", "", "", params, "", metrics, {}, {}, [], outputs)
    return replace(made, **fields)


def seeded(lr, scores, first=0, key="train.seed", varied="train.lr", **keys):
    return [run(x, {varied: lr, key: seed}, **keys) for seed, x in enumerate(scores, first)]


def compared(runs, current=STANDING):
    return Comparison(runs, [], rank_groups(runs), current)


def only(runs):
    (ranking,) = compared(runs).as_json()["rankings"]
    (contrast,) = ranking["comparisons"]
    return contrast | {"leader": ranking["leader"], "command": ranking["command"]}


def said(runs):
    return compared(runs).as_json()["conclusion"]


def test_a_change_that_is_smaller_than_its_scatter_is_within_noise():
    runs = seeded(0.01, [3.000, 3.024, 3.012]) + seeded(0.02, [3.006, 3.0145, 3.014])
    found = only(runs)
    assert found["leader"] == {"train.lr": 0.02}  # though the other has the best single run
    assert found["difference"] == pytest.approx(-0.0005) and found["significant"] is False
    assert "within noise" in said(runs) and "better" not in said(runs)
    assert said(runs).startswith("No clear winner.")


def test_pairing_finds_a_steady_gain_that_the_seeds_dwarf():
    a, b = [3.0, 3.2, 3.4], [3.010, 3.211, 3.409]
    found = only(seeded(0.01, a) + seeded(0.02, b)[::-1])
    assert (found["verdict"], found["method"]) == ("better", "paired")
    assert found["interval"] == pytest.approx([-0.01248, -0.00752], abs=1e-5)
    found = only(seeded(0.01, a) + seeded(0.02, b, first=2))
    assert (found["verdict"], found["method"]) == ("within noise", "welch")
    found = only(seeded(0.01, [*a, 2.0]) + seeded(0.02, b))  # the extra seed has no partner
    assert found["seeds"] == [3, 3] and found["difference"] == pytest.approx(-0.01)


@pytest.mark.parametrize("metric", ["grpo_reward", "dpo_accuracy"])
def test_the_highest_reward_or_accuracy_leads(metric):
    runs = seeded(0.01, [0.5, 0.52, 0.51], metric=metric)
    found = only(runs + seeded(0.02, [0.7, 0.73, 0.7], metric=metric))
    assert found["leader"] == {"train.lr": 0.02} and found["verdict"] == "better"
    assert found["interval"][0] > 0


@pytest.mark.parametrize(("groups", "offset"), [(2, 0), (2, 9), (5, 0)])
def test_noise_alone_is_called_real_at_about_the_stated_rate(groups, offset):
    draw, trials, alarms = random.Random(0), 1000, 0
    for _ in range(trials):
        luck = [draw.gauss(0, 0.02 * (not offset)) for _ in range(3)]  # that a seed's runs share
        runs = [
            x
            for n in range(groups)
            for x in seeded(n, [draw.gauss(3 + own, 0.01) for own in luck], first=n * offset)
        ]
        alarms += any(x.significant for x in rank_groups(runs)[0].contrasts)
    assert (0.025 if groups == 2 else 0.01) < alarms / trials < 0.065


def test_one_seed_leaves_the_noise_unknown_however_often_it_is_run():
    runs = [run(score + rerun, {"train.lr": score}) for score in (1, 2) for rerun in (0, 1e-3)]
    runs += [run(1, {"train.lr": 1, "sample.seed": 5}), run(2, {"train.lr": 2, "chat.seed": 5})]
    found = only(runs)
    assert found["significant"] is None and found["seeds"] == [1, 1]
    assert found["command"] == "lmkiln sweep train.lr=1,2 train.seed=0,1,2"
    assert "noise is unknown" in said(runs) and "better" not in said(runs)


def test_a_lucky_single_run_does_not_hide_what_was_measured():
    runs = seeded(0.01, [3.0, 3.1]) + seeded(0.02, [4.0, 4.101]) + seeded(0.03, [2.0])
    (ranking,) = rank_groups(runs)
    assert [x.verdict for x in ranking.contrasts] == ["noise unknown", "better"]
    assert compared(runs).significant is None and "1.0500 behind train.lr=0.03" in said(runs)


def test_scores_that_agree_exactly_are_not_taken_as_free_of_noise():
    assert only(seeded(0.01, [3, 3, 3]) + seeded(0.02, [3, 3, 3]))["significant"] is False
    assert only(seeded(0.01, [3, 3]) + seeded(0.02, [4, 4], first=5))["significant"] is True
    keys = {"metric": "dpo_accuracy", "metrics": {"dpo_val_pairs": 10}}
    one_more_pair = seeded(0.01, [0.5, 0.5], **keys) + seeded(0.02, [0.6, 0.6], **keys)
    assert only(one_more_pair)["significant"] is False


def test_later_seeds_do_not_measure_an_earlier_stage():
    def varying(key):
        keys = {"key": "chat.seed", "varied": key, "metric": "chat_loss"}
        return only(seeded(1, [3.0, 3.1, 3.2], **keys) + seeded(2, [4.0, 4.11, 4.2], **keys))

    assert varying("chat.lr")["significant"] is True
    assert varying("train.lr")["significant"] is None
    assert varying("train.lr")["command"].endswith(" train.seed=0,1,2")


@pytest.mark.parametrize(
    ("metric", "other"),
    [
        ("val_bpb", {"metrics": {"val_bytes": 7}}),
        ("val_bpb", {"held_out": {"train": "other"}}),
        ("val_loss", {"outputs": {"artifacts/shards/val": "other"}}),
        ("dpo_accuracy", {"held_out": {"dpo": "other"}}),
        ("grpo_reward", {"params": {"grpo.reward": "mine.py:reward"}}),
    ],
)
def test_scores_on_other_held_out_data_are_not_compared(metric, other):
    same = {"held_out": {"train": "same", "dpo": "same"}, "metric": metric}
    runs = [run(1, **same), run(2, **same | other)]
    assert [len(ranking.groups) for ranking in rank_groups(runs)] == [1, 1]
    assert "not compared" in said(runs)


@pytest.mark.parametrize(
    ("other", "shown"),
    [
        ({"params": {"custom.act": "gelu"}}, "custom.act"),
        ({"params": {"data.seed": 1}}, "data.seed"),
        ({"code": {"reward.py": "edited"}}, "code"),
        ({"metrics": {"code": "abcdef"}}, "code"),
        ({"outputs": {"artifacts/shards/train": "edited"}}, "inputs"),
    ],
)
def test_what_changes_a_model_is_no_seed(other, shown):
    runs = [run(1, {"train.seed": 1}), run(2, **other)]
    assert list(only(runs)["against"]) == [shown] and shown in differences(runs)[0]
    assert with_siblings(runs[:1], runs) == runs[:1]


def test_a_run_is_ranked_by_its_last_stage():
    plain, tie = run(0.1), run(0.100001, {"train.lr": 1})
    failed = run(3, {"chat.lr": 2}, "chat_loss", verdicts={"chat": "no better"})
    sound = run(2, metric="chat_loss")
    told = said([plain, failed, sound])
    assert f"{sound.name}." in told and plain.name not in told and "fault" not in told
    assert "fault" in said([failed, run(4, metric="chat_loss")])
    assert "tie" in said([plain, tie])


def test_auto_is_the_value_that_it_had():
    def automatic(seed, **value):
        return run(3 + seed, {"train.lr": "auto", "train.seed": seed}, auto=value)

    now, then = automatic(0, **{"train.lr": 0.018}), automatic(1, **{"train.lr": 0.02})
    spelt = run(3, {"train.lr": 0.018, "train.seed": 2})
    shown = [own["train.lr"] for own in differences([now, then, automatic(3), spelt])]
    assert shown == ["auto (0.018)", "auto (0.02)", "auto", 0.018]
    assert only([now, then])["command"] == "lmkiln sweep train.lr=0.018,0.02 train.seed=0,1,2"
    assert with_siblings([now], [now, then, spelt]) == [now, spelt]
    assert merged(spelt, now).auto == {} and merged(then, now).auto == then.auto


def test_the_command_gives_back_the_settings_from_any_params_yaml():
    awkward = ["a, b; $(x) 'c'", "1"]
    runs = [run(n, {"custom.act": x, "train.lr": 1e-9}) for n, x in enumerate(awkward)]
    current = STANDING | {"chat.source": "demo"}
    ((_, command),) = compared(runs, current).findings
    expected = {"train.lr": 1e-9, "chat.source": "none"}
    assert grid(shlex.split(command)[2:]) == [
        expected | {"custom.act": x, "train.seed": seed} for x in awkward for seed in range(3)
    ]
    runs = [run(1, {"train.lr": 1, "model.layers": 1}), run(2, {"train.lr": 2, "model.layers": 2})]
    assert only(runs)["command"].count("lmkiln sweep") == 2  # one grid would have four settings


@pytest.mark.slow
def test_the_page_has_the_verdict_and_fits_a_phone(page, tmp_path):
    keys = {"varied": "custom.act"}
    runs = seeded(MARKUP, [3.0, 3.1, 3.2], **keys) + seeded("x" * 200, [3.5, 3.61, 3.7], **keys)
    (comparison := compared(runs + seeded("once", [4], **keys))).write_page(tmp_path / "a.html")
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((tmp_path / "a.html").as_uri())
    assert page.locator("p").first.inner_text() == comparison.findings[0][0]
    assert page.inner_text("pre") == comparison.findings[0][1] and not page.locator("img").count()
    assert page.locator("[data-label=mean]").all_inner_texts() == ["3.1000", "3.6033", "4.0000"]
    assert page.locator("[data-label=val_bpb]").first.inner_text() == "3.0000"
    assert page.evaluate(
        "[...document.querySelectorAll('html, table')].every(x => x.scrollWidth <= x.clientWidth)"
    )


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    workspace = Workspace.create(tmp_path_factory.mktemp("noise") / "w")
    return workspace, workspace.lmkiln("sweep", "train.adam_lr=auto,0.001", "train.seed=0,1,2")


@pytest.mark.slow
@pytest.mark.long
def test_a_sweep_over_seeds_names_the_better_setting(swept):
    workspace, told = swept
    assert "on average: train.adam_lr=auto (0.012)," in told
    assert "better than train.adam_lr=0.001" in told
    runs = json.loads(workspace.lmkiln("runs", "--json"))
    names, scores = [x["name"] for x in runs], [x["metrics"]["val_bpb"] for x in runs]
    found = json.loads(workspace.lmkiln("compare", names[0], names[4], "--json"))
    assert found == lmkiln.Workspace(workspace.root).compare(names[0], names[4])
    (ranking,) = found["rankings"]
    assert [sorted(x["runs"]) for x in ranking["groups"]] == [sorted(names[:3]), sorted(names[3:])]
    gaps = [a - b for a, b in zip(scores[:3], scores[3:], strict=True)]
    margin = 4.30265 * stdev(gaps) / 3**0.5
    expected = [fmean(gaps) - margin, fmean(gaps) + margin]
    assert ranking["comparisons"][0]["interval"] == pytest.approx(expected, abs=1e-5)
    assert found["significant"] is True
    verdict = found["conclusion"].splitlines()[0]
    assert verdict in told and verdict in workspace.lmkiln("runs")
    assert verdict in (workspace.root / "compare.html").read_text()


@pytest.mark.slow
@pytest.mark.long
def test_an_earlier_releases_auto_has_the_value_of_its_day_or_none(swept, tmp_path):
    workspace = Workspace(shutil.copytree(swept[0].root, tmp_path / "w", symlinks=True))
    for file in workspace.root.glob(".lmkiln/records/*/*.json"):
        record = json.loads(file.read_bytes()).items()
        file.write_text(
            json.dumps({k: x for k, x in record if k not in ("auto", "code", "held_out")})
        )
    for file in workspace.root.glob(".lmkiln/recipes/*.json"):
        file.write_text(file.read_text().replace('"adam_lr": 0.012,', '"adam_lr": 0.025,'))
    assert "train.adam_lr=auto (0.025)," in workspace.lmkiln("runs")
    shutil.rmtree(workspace.root / ".lmkiln/recipes")
    assert "train.adam_lr=auto, with" in workspace.lmkiln("runs")
    oldest = completed(workspace.root, read_runs(workspace.root))[0]
    assert oldest.auto["train.lr"] == 0.018  # as its log has it
    shutil.rmtree(workspace.root / ".dvc/cache")
    assert "train.lr" not in completed(workspace.root, read_runs(workspace.root))[0].auto
