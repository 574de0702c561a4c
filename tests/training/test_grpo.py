"""GRPO: its rollouts, its rewards and its verdicts."""

from functools import partial

import pytest

from lmkiln.errors import LmkilnError
from lmkiln.plugins.plugin import explaining_errors
from lmkiln.training.loop import train
from lmkiln.training.post_config import GrpoConfig
from lmkiln.training.rewards import exact
from tests.distributed.layouts import on_ranks
from tests.helpers import random_model, read_log, stored, with_template
from tests.training.post_jobs import job_on, metrics_of, outcome, prompts
from tests.training.test_resume import CPU, advance


@pytest.fixture
def new_job(tmp_path, tokenizer):
    def make(name, arch="lfm2", plan=None, **keys):
        if not (start := tmp_path / "start").exists():
            stored(*with_template(random_model(arch, 600, width=32, context=96), tokenizer), start)
        keys = {"lr": 0.01, "held_out": 4, "steps": 12, "prompts": 3, "max_tokens": 5} | keys
        return job_on(tmp_path / name, start, GrpoConfig, prompts(30), plan, **keys)

    return make


@pytest.mark.parametrize(
    ("arch", "keys"),
    [
        ("lfm2", {}),
        ("speedrun3", {}),
        ("llama", {"lora_rank": 4, "lr": 0.03, "plan": {"precision": "bf16"}}),
    ],
)
def test_the_reward_rises_and_a_resumed_run_is_exact(new_job, tmp_path, arch, keys):
    job, other = (new_job(name, arch, steps=30, **keys) for name in "ab")
    train(job, CPU)
    advance(other, 5)
    train(other, CPU)
    assert outcome(tmp_path / "a") == outcome(tmp_path / "b")
    metrics, log = metrics_of(tmp_path / "a"), read_log(tmp_path / "a")
    assert metrics["reward"] > metrics["reward_before"] + 0.02 and metrics["reply_tokens"] > 4
    assert metrics["verdict"].startswith("improved")
    assert metrics["tokens"] == sum(row["tokens"] for row in log)


@pytest.mark.parametrize(
    "plan", [{"micro_batch": 1}, pytest.param({"processes": 2}, marks=pytest.mark.slow)]
)
def test_every_plan_draws_the_same_replies(new_job, tmp_path, plan):
    keys = {"steps": 5, "held_out": 1, "lr": 0.001}
    train(new_job("one", **keys), CPU)
    work = partial(train, new_job("other", plan=plan, **keys))
    on_ranks(2, [work]) if "processes" in plan else work(CPU)
    for found, wanted in zip(*(outcome(tmp_path / x)[0] for x in ("other", "one")), strict=True):
        norms = [row.pop("norms", {}).get("gradient", {}) for row in (found, wanted)]
        assert norms[0] == pytest.approx(norms[1], rel=1e-2)
        assert found == pytest.approx(wanted, rel=1e-3, abs=1e-5)


def test_a_reward_that_never_varies_is_noticed(new_job, tmp_path):
    train(new_job("a", reward="def reward(reply, record): return 0.1", steps=2), CPU)
    assert "never varied" in metrics_of(tmp_path / "a")["verdict"]
    assert [row["grad_norm"] for row in read_log(tmp_path / "a")] == [0, 0]


def test_replies_that_collapse_are_noticed(new_job, tmp_path):
    train(
        new_job(
            "a",
            reward="def reward(reply, record): return len(reply)",
            max_tokens=1,
            steps=60,
            lr=0.05,
        ),
        CPU,
    )
    assert metrics_of(tmp_path / "a")["verdict"].startswith("collapsed")


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("def reward(reply, record):\n    return record['x']", "r.py, line 2: KeyError"),
        ("def reward(reply, record): pass", "r.py:reward returned None"),
        ("def reward(reply, record): return float('nan')", "should return a finite number"),
        ("def reward(reply): return 1", "should take a reply and a record"),
    ],
)
def test_a_faulty_reward_is_named(new_job, source, said):
    with pytest.raises(LmkilnError, match=said), explaining_errors():
        train(new_job("a", reward=source), CPU)


@pytest.mark.parametrize(
    ("reply", "answer", "reward"),
    [
        ("12 + 30 = 42.", 42, 1),
        ("42 is wrong, so 43", "42", 0),
        ("It costs $1,250.50", "1250.5", 1),
        ("The answer is 7, as 3 + 4 shows", "7", 1),
        ("So \\boxed{\\frac{1}{2}} of 8", "\\frac{1}{2}", 1),
        ("#### 72", "48 + 24 = 72\n#### 72", 1),
        ("5-3", "-3", 0),
        ("x = -3", -3, 1),
        ("0", 0, 1),
        ("142", "42", 0),
        ("", "0", 0),
        ("<think>It is 4</think> I do not know", "4", 0),
        ("Let me see.\n**Paris**.", "paris", 1),
        ("Not Paris", "Paris", 0),
        ("<answer> Yes </answer>", "yes", 1),
    ],
)
def test_exact_compares_final_answers(reply, answer, reward):
    assert exact(reply, {"Answer": answer}) == reward
