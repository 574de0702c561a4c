"""Preferences and prompts as people save them."""

import pytest

from lmkiln.data.chat.preferences import pair_of, prompt_of
from lmkiln.data.chat.splits import prepare_records
from lmkiln.data.chat.stored import read_split
from lmkiln.data.config import PreferencesConfig, PromptsConfig
from lmkiln.errors import LmkilnError
from tests.data.chat.test_conversations import parquet
from tests.data.hub import Hub, point_at
from tests.helpers import assistant, user, write_lines

Q, GOOD, BAD = user("Why?"), assistant("So."), assistant("No.")
PAIRS = [{"prompt": f"Q {n // 3}", "chosen": f"a{n}", "rejected": "b"} for n in range(30)]


def prepared(folder, config, **keys):
    prepare_records(config, folder, folder, folder / "out", **keys)
    return [list(read_split(folder / "out", split)) for split in ("train", "val")]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Why?", "chosen": "So.", "rejected": "No."},
        {"Question": "Why?", "Chosen": "So.", "Rejected": "No.", "system": ""},
        {"prompt": [Q], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": "Why?", "chosen": [Q, GOOD], "rejected": [Q, BAD]},
        {"chosen": [Q, GOOD], "rejected": [Q, BAD]},
        {
            "conversations": [{"from": "human", "value": "Why?"}],
            "chosen": {"from": "gpt", "value": "So."},
            "rejected": BAD,
        },
        {
            "chosen": "\n\nHuman: Why?\n\nAssistant: So.",
            "rejected": "\n\nHuman: Why?\n\nAssistant: No.",
        },
    ],
)
def test_every_layout_gives_the_same_pair(record):
    assert [pair_of(record)[key] for key in ("prompt", "chosen", "rejected")] == [
        [Q],
        [GOOD],
        [BAD],
    ]


def test_a_reply_within_the_prompt_is_not_scored():
    pair = pair_of({"chosen": [Q, BAD, Q, GOOD], "rejected": [Q, BAD, Q, BAD]})
    assert pair["prompt"] == [Q, BAD | {"weight": 0}, Q] and not pair["is_text"]


def test_a_file_a_table_and_the_hub_agree_and_a_prompt_stays_on_one_side(
    tmp_path, monkeypatch, capsys
):
    write_lines(tmp_path / "a.jsonl", [*PAIRS, PAIRS[0] | {"chosen": "b"}])
    rows = "".join(";".join(x.values()) + "\r\n" for x in PAIRS)
    (tmp_path / "a.csv").write_text(f"Ratings\n\nPrompt;Chosen;Rejected\n{rows}", "utf-16")
    with Hub() as hub:
        point_at(hub.url, monkeypatch)
        hub.repositories = {"org/liked": {"data/train-00000-of-00001.parquet": parquet(PAIRS)}}
        found = [
            prepared(tmp_path, PreferencesConfig(source=x))
            for x in ("a.jsonl", "a.csv", "hf:org/liked")
        ]
    train, val = ({x["prompt"][0]["content"] for x in split} for split in found[0])
    assert found[0] == found[1] == found[2] and (len(train), len(val), train & val) == (9, 1, set())
    assert (
        "replies are the same skipped: 1, the first at a.jsonl, line 31" in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("kind", "record", "said"),
    [
        (
            PreferencesConfig,
            {"prompt": "a", "chosen": "b"},
            "should have prompt, chosen and rejected",
        ),
        (PreferencesConfig, {"chosen": "a", "rejected": "b"}, "should have a prompt"),
        (
            PreferencesConfig,
            {"chosen": [Q, GOOD], "rejected": [user("How?"), BAD]},
            "to one prompt",
        ),
        (PromptsConfig, {"prompt": [Q, GOOD], "answer": 1}, "should end with a turn"),
        (PromptsConfig, {"prompt": "a", "solution": 1}, "needs an answer"),
    ],
)
def test_a_malformed_one_is_named_by_file_and_line(kind, record, said, tmp_path):
    write_lines(tmp_path / "a.jsonl", [PAIRS[0] | {"answer": 0}, record])
    with pytest.raises(LmkilnError, match=f"a.jsonl, line 2: .*{said}"):
        prepared(tmp_path, kind(source="a.jsonl"), with_answers=True)


def test_a_reward_gets_the_record_as_it_was():
    record = {"question": "Why?", "Tests": [1, {"a": None}]}
    assert prompt_of(record) == {"prompt": [Q], "record": record, "is_text": True}
