"""`lmkiln scale`: the ladder and its fit on losses of a known law, and once on real runs."""

import json
import re

import numpy as np
import pytest

from lmkiln.cli.main import main
from lmkiln.errors import LmkilnError
from lmkiln.experiments.scaling import Ladder
from lmkiln.experiments.scaling_law import by_budget, fit, store_fit, stored_fit
from lmkiln.experiments.scaling_page import summarise, write_page
from lmkiln.experiments.sizing import Size, matmul_parameters, usual_tokens
from lmkiln.experiments.sizing import ladder as sizes
from lmkiln.recipe.params import Params
from lmkiln.recipe.params_file import load_params, with_values
from lmkiln.runner.workspaces import create_workspace
from tests.helpers import Workspace, stages_run

PARAMS = Params(model={"arch": "lfm2"})
BUDGETS = [1e16, 3e16, 1e17, 3e17]


def shape_of(size):
    return size.of(PARAMS.model).shape(4096)


def chinchilla(size, tokens):
    return 1.69 + 406.4 / matmul_parameters(shape_of(size)) ** 0.34 + 410.7 / tokens**0.28


def climb(gain=lambda flops: 0, seed=0, tokens=1e12):
    noise = np.random.default_rng(seed)

    def loss(point):
        size, tokens = Size(point["model.width"], point["model.layers"]), point["train.tokens"]
        flops = tokens * shape_of(size).flops_per_token
        return chinchilla(size, tokens) - gain(flops) + noise.normal(0, 0.002)

    ladder = Ladder(PARAMS, {}, shape_of, {"": tokens})
    return fit(ladder.climb(BUDGETS, lambda points: [("run", loss(x)) for x in points]))


@pytest.fixture(scope="module")
def found():
    return climb()


def test_the_fit_predicts_the_loss_and_size_at_four_times_the_top_rung(found):
    losses = {size: chinchilla(size, 1.2e18 / shape_of(size).flops_per_token) for size in sizes()}
    best, predicted = min(losses, key=losses.get), found.law.at(1.2e18)
    low, high = found.bounds(1.2e18)
    assert predicted.loss == pytest.approx(losses[best], abs=0.05)
    assert low < losses[best] < high < low + 0.15
    assert predicted.parameters == pytest.approx(matmul_parameters(shape_of(best)), rel=0.4)
    for budget, runs in by_budget(found.runs).items():
        assert all(
            r.tokens * shape_of(Size(r.width, r.layers)).flops_per_token
            == pytest.approx(budget, rel=0.01)
            for r in runs
        )
        assert min(runs, key=lambda run: run.loss) in runs[1:-1]


@pytest.mark.parametrize(
    ("gain", "said"),
    [
        (lambda flops: 0.15, "better"),
        (lambda flops: 0.15 * (1e16 / flops), "not clearly different"),
    ],
)
def test_two_recipes_show_whether_a_gain_lasts(gain, said, found, tmp_path):
    fits = {"params.yaml": found, "<b>idea</b> $x^$": climb(gain, seed=1)}
    assert summarise(fits, 6e17)[-1].endswith(f"There it is {said}.")
    write_page(fits, 6e17, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert page.count('src="data:image/svg+xml') == 4 and "<b>idea" not in page


def test_sizing_takes_the_fit_only_for_the_recipe_that_it_is_of(found, tmp_path, capsys):
    assert stored_fit(PARAMS, tmp_path) is None
    store_fit(found, PARAMS, tmp_path)
    (rule, loss), best = (
        stored_fit(with_values(PARAMS, {"model.layers": 9}), tmp_path),
        found.law.at(1e17),
    )
    assert rule(best.parameters) == pytest.approx(best.tokens)
    assert loss(best.parameters, 1e17) == best.loss < loss(2 * best.parameters, 1e17) - 0.01
    assert np.isnan(loss(best.parameters, 1e20))
    assert best.tokens > 1.5 * usual_tokens(best.parameters)
    assert rule(4e9) / rule(1e9) == pytest.approx(4)  # far beyond it, the usual slope
    assert stored_fit(with_values(PARAMS, {"model.arch": "gpt2"}), tmp_path) is None
    assert "is not used" in capsys.readouterr().out


def test_a_ladder_that_cannot_be_run_is_refused_before_any_run(tmp_path, monkeypatch, capsys):
    with pytest.raises(LmkilnError, match=r"epochs\. Lower --flops"):
        climb(tokens=1e7)
    create_workspace(tmp_path / "w", "fineweb-124m")
    monkeypatch.chdir(tmp_path / "w")
    for flags, said in (
        ("--against model.width=64", "the ladder decides"),
        ("--flops 1e15,2e15", "3 budgets or more"),
        ("--flops 1e6,2e6,3e6", "fewer than 10 steps"),
    ):
        assert main(["scale", *flags.split()]) == 2 and said in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.long
def test_the_command_runs_a_ladder_once(tmp_path):
    workspace = Workspace.create(tmp_path / "w")
    before, command = load_params(workspace.root), ("scale", "--flops", "5e8,1e9,2e9")
    assert re.search(r"At 8e\+09 FLOPs it predicts \d\.\d+ \(", workspace.lmkiln(*command))
    assert len(json.loads((workspace.root / "scaling.json").read_text())["runs"]) >= 9
    assert not stages_run(workspace.lmkiln(*command)) and load_params(workspace.root) == before
    assert "Iso-FLOP curves" in (workspace.root / "scaling.html").read_text()


def test_a_fit_of_an_earlier_release_or_from_before_a_key_is_used(found, tmp_path):
    old = Params(
        data={"sampling": "head", "dedup": "none"},
        tokenizer={"train_pattern": "gpt2", "chat_tokens": False},
        model={"arch": "modern"},
    )
    store_fit(found, old, tmp_path)
    stored = json.loads((file := tmp_path / "scaling.json").read_text())
    del stored["subject"]["data.seed"]
    for content in (stored, stored | {"version": 1, "subject": "3289aa5c0c541714"}):
        file.write_text(json.dumps(content))
        assert stored_fit(old, tmp_path) and not stored_fit(Params(), tmp_path)
