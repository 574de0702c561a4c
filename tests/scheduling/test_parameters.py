"""Each kind of malformed parameter gets a plain message."""

import pytest

from lmkiln.errors import LmkilnError
from lmkiln.scheduling.parameters import check_in_workspace, check_values


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"overrides": []}, r"overrides is \[\], and should be keys"),
        ({"overrides": "train.lr=1"}, 'overrides is "train.lr=1", and should be keys'),
        ({"overrides": {"train": 1}}, "overrides: train is a section"),
        ({"overrides": {"train": {"lr": {"a": 1}}}}, "overrides: train.lr.a is not a key"),
        ({"overrides": {"train.tokens": [1]}}, r"overrides: train.tokens is \[1\]"),
        ({"preset": ["demo"]}, r'preset is \["demo"\], and should be text'),
        ({"target": 1}, "target is 1, and should be text"),
        ({"note": {}}, "note is {}, and should be text"),
    ],
)
def test_what_is_wrong_anywhere_is_refused(parameters, message):
    with pytest.raises(LmkilnError, match=message):
        check_values(parameters)


@pytest.mark.parametrize(
    ("preset", "overrides", "target", "message"),
    [
        ("dem", {}, None, "Did you mean demo"),
        (None, {}, "trian", "Did you mean train"),
        (None, {"data.source": "absent/"}, None, "absent"),
        (None, {"data.mix.web.weight": 1}, None, "no source named web"),
    ],
)
def test_what_does_not_fit_the_workspace_is_refused(workspace, preset, overrides, target, message):
    with pytest.raises(LmkilnError, match=message):
        check_in_workspace(workspace.root, preset, overrides, target)


def test_the_check_leaves_params_alone(workspace):
    before = (workspace.root / "params.yaml").read_bytes()
    check_in_workspace(workspace.root, "demo", {"train": {"lr": 0.005}}, "train")
    assert (workspace.root / "params.yaml").read_bytes() == before
