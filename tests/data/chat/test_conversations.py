"""Conversations as people save them."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmkiln.data.chat.conversations import conversation_of, read_conversations
from lmkiln.data.chat.splits import prepare_conversations
from lmkiln.data.config import ConversationsConfig, DataConfig
from lmkiln.data.corpus.tally import Tally
from lmkiln.data.formats.documents import read_file
from lmkiln.errors import LmkilnError
from tests.data.hub import Hub, point_at
from tests.helpers import assistant, user, write_lines

ALPACA = [
    {"instruction": f"Répète {n}", "input": "déjà, vu" * (n % 2), "output": f'"Ça" fait\n{n}.'}
    for n in range(30)
]
TURNS = [
    [user("\n\n".join(filter(None, (x["instruction"], x["input"])))), assistant(x["output"])]
    for x in ALPACA
]
OPENAI = [{"messages": turns} for turns in TURNS]
SHAREGPT = [
    {
        "id": "x",
        "conversations": [
            {"from": who, "value": turn["content"]}
            for who, turn in zip(("human", "gpt"), turns, strict=True)
        ],
    }
    for turns in TURNS
]


def prepared(folder, source, **keys):
    prepare_conversations(
        ConversationsConfig(source=source, **keys), folder, folder, folder / "out"
    )
    return [list(read_conversations(folder / "out", split)) for split in ("train", "val")]


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def parquet(records):
    pq.write_table(pa.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


def spreadsheet():
    (text := io.StringIO()).write("My questions\r\n\r\nInstruction;Input;Output\r\n;;\r\n")
    csv.writer(text, delimiter=";").writerows(x.values() for x in ALPACA)
    return text.getvalue().encode("utf-8-sig")


SAVED = {
    "sharegpt.json": json.dumps(SHAREGPT, indent=1).encode(),
    "alpaca.json": json.dumps(ALPACA, ensure_ascii=False).encode("utf-16"),
    "wrapped.json": json.dumps({"name": "mine", "data": ALPACA}).encode(),
    "list.jsonl": json.dumps(ALPACA, indent=1).encode(),
    "lines.json": lines(OPENAI).encode(),
    "bare.jsonl": lines(TURNS).encode(),
    "A.JSONL.gz": gzip.compress(lines(OPENAI).replace("\n", "\r\n\r\n").encode("utf-8-sig")),
    "case.jsonl": lines(SHAREGPT).replace("from", "From").replace("gpt", "GPT").encode(),
    "rows.parquet": parquet(OPENAI),
    "sheet.csv": spreadsheet(),
    "texts.jsonl": lines(
        {"prompt": a["content"], "completion": b["content"]} for a, b in TURNS
    ).encode(),
    "turns.parquet": parquet([{"prompt": [a], "completion": [b]} for a, b in TURNS]),
    "faq.csv": spreadsheet()
    .replace(b"Instruction;Input;Output", b" Question;Context;ANSWER")
    .replace(b"My questions", b"Q"),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_layout_gives_the_same_conversations(name, tmp_path):
    write_lines(tmp_path / "clean.jsonl", OPENAI)
    (tmp_path / name).write_bytes(SAVED[name])
    train, val = prepared(tmp_path, name)
    assert [train, val] == prepared(tmp_path, "clean.jsonl") and len(val) == 3
    assert train == [turns for turns in TURNS if turns not in val]


def test_one_with_an_empty_turn_is_skipped_and_told_of(tmp_path, capsys):
    write_lines(tmp_path / "a.jsonl", [*ALPACA, {"instruction": "a", "output": " "}])
    assert sum(map(len, prepared(tmp_path, "a.jsonl"))) == len(ALPACA)
    assert "a.jsonl, line 31" in capsys.readouterr().out


def test_copies_are_held_out_together_and_some_must_be_left(tmp_path):
    write_lines(tmp_path / "twice.jsonl", OPENAI * 2)
    train, val = prepared(tmp_path, "twice.jsonl", held_out=5)
    assert (len(train), len(val)) == (50, 10) and not any(turns in train for turns in val)
    with pytest.raises(LmkilnError, match=r"chat\.held_out"):
        prepared(tmp_path, "twice.jsonl", limit=1)


@pytest.mark.parametrize(
    ("record", "said"),
    [
        ({"messages": [user("a")]}, "no turn is the assistant's"),
        ({"messages": [assistant("a")]}, "the assistant speaks first"),
        ({"messages": [user("a"), {"role": "cook", "content": "b"}]}, "turn 2 has the role 'cook'"),
        ({"messages": [user("a"), assistant(None)]}, "turn 2 has no text"),
        ({"messages": [user([{"type": "image_url"}]), assistant("b")]}, "a part of turn 1"),
        ({"messages": [user("a"), assistant("b") | {"weight": 0.5}]}, "turn 2 has a weight"),
        ({"messages": [user("a") | {"loss": True}, assistant("b")]}, "turn 1 has a loss field"),
        ({"messages": [user("a") | {"thinking": "c"}, assistant("b")]}, "turn 1 has thinking"),
        (
            {
                "messages": [
                    user("a"),
                    assistant("") | {"tool_calls": [{"name": "f", "arguments": "{"}]},
                ]
            },
            "the arguments of a call of turn 2",
        ),
        (OPENAI[0] | {"chosen": "a", "rejected": "b"}, "chosen is not the last reply"),
        (OPENAI[0] | {"label": 0}, "label is 0, which may mark a bad reply"),
        (OPENAI[0] | {"weight": 0.5}, "the record has a weight"),
        (OPENAI[0] | {"tools": [{"title": "a"}]}, "each of the tools should have"),
        ({"messages": "hello"}, "messages should be a list"),
        ({"instruction": "a", "output": [4]}, r"output is \[4\], and should be text"),
        ({"text": "a"}, "a conversation should have `messages`"),
    ],
)
def test_a_malformed_one_is_named_by_file_and_line(record, said, tmp_path):
    write_lines(tmp_path / "a.jsonl", [*OPENAI[:2], record])
    with pytest.raises(LmkilnError, match=f"a.jsonl, line 3: {said}"):
        prepared(tmp_path, "a.jsonl")
    (tmp_path / "a.json").write_text(json.dumps([*ALPACA[:2], record], indent=1))
    with pytest.raises(LmkilnError, match=rf"a.json, line 12 \(record 3\): {said}"):
        prepared(tmp_path, "a.json")


@pytest.mark.parametrize(
    "name", ["sharegpt.json", "alpaca.json", "lines.json", "rows.parquet", "sheet.csv"]
)
def test_as_data_source_they_get_a_pointer_to_chat_source(name, tmp_path):
    (tmp_path / name).write_bytes(SAVED[name])
    with pytest.raises(LmkilnError, match=r"chat\.source"):
        list(read_file(tmp_path / name, name, DataConfig(), Tally()))


def test_the_hub_sends_only_the_files_that_the_limit_reaches(tmp_path, monkeypatch):
    files = {f"data/train-0000{n}-of-00002.parquet": parquet(OPENAI[15 * n :][:15]) for n in (0, 1)}
    with Hub() as hub:
        point_at(hub.url, monkeypatch)
        hub.repositories = {"org/talk": files}
        train, val = prepared(tmp_path, "hf:org/talk", limit=12)
        assert sorted(train + val, key=TURNS.index) == TURNS[:12]
        assert {path for path, _, _ in hub.served} == {min(files)}
        with pytest.raises(LmkilnError, match=r"chat\.split .*train"):
            prepared(tmp_path, "hf:org/talk", split="test")


def dialogue(number, turns=5):
    exchanges = (
        [user(f"Ask {number}, {n}"), assistant(f"Say {number}, {n}")] for n in range(turns)
    )
    return [turn for exchange in exchanges for turn in exchange]


def replies(conversations):
    return {"".join(turn["content"].split()) for turns in conversations for turn in turns[1::2]}


LONG = "This answer is long enough that nobody gives it twice by chance, and its number is {}."
RELATED = {
    "prefixes": lambda n: [dialogue(n)[:end] for end in range(2, 11, 2)],
    "windows": lambda n: [dialogue(n, 6)[start:][:4] for start in range(0, 10, 2)],
    "branches": lambda n: [dialogue(n, 1) + dialogue((n, k), 1) for k in range(5)],
    "rewordings": lambda n: [
        [user(f"Way {k}"), assistant(LONG.format(n).replace(" ", "\n", k))] for k in range(5)
    ],
}


@pytest.mark.parametrize("related", RELATED.values(), ids=RELATED)
@pytest.mark.parametrize(("held_out", "count"), [("auto", 20), (3, 5)])
def test_related_conversations_stay_on_one_side(related, held_out, count, tmp_path):
    write_lines(tmp_path / "a.jsonl", [turns for n in range(40) for turns in related(n)])
    train, val = prepared(tmp_path, "a.jsonl", held_out=held_out)
    assert (len(train), len(val)) == (200 - count, count) and not replies(train) & replies(val)


def test_a_greeting_relates_none_and_one_dialogue_cannot_be_split(tmp_path):
    greeting = [user("Hi"), assistant("Hello")]
    write_lines(tmp_path / "a.jsonl", [greeting + dialogue(n) for n in range(30)])
    assert list(map(len, prepared(tmp_path, "a.jsonl"))) == [27, 3]
    write_lines(tmp_path / "a.jsonl", RELATED["prefixes"](0))
    with pytest.raises(LmkilnError, match=r"chat\.source .* share"):
        prepared(tmp_path, "a.jsonl")


@pytest.mark.parametrize(
    ("marks", "is_kept"),
    [
        ({"label": False}, False),
        ({"Label": "FALSE"}, False),
        ({"kto_tag": False}, False),
        ({"train": False}, False),
        ({"rejected": True}, False),
        ({"rejected": "b"}, False),
        ({"rejected": [user("a"), assistant("b")]}, False),
        ({"label": True, "rejected": False, "tools": []}, True),
        ({"label": "poetry"}, True),
        ({"rejected_response": "c"}, True),
        ({"chosen": [user("a"), assistant("b")], "rejected": [user("a"), assistant("c")]}, True),
    ],
)
def test_a_record_that_is_marked_as_bad_is_skipped(marks, is_kept, tmp_path, capsys):
    turns = [user("a") | {"train": False}, assistant("b") | {"train": True}]
    write_lines(tmp_path / "a.jsonl", [*OPENAI, {"messages": turns} | marks])
    assert sum(map(len, prepared(tmp_path, "a.jsonl"))) == len(OPENAI) + is_kept
    assert ("a.jsonl, line 31" in capsys.readouterr().out) != is_kept


def test_the_encoding_is_that_of_data_unless_a_file_is_utf8(tmp_path):
    def read(content, encoding):
        (tmp_path / "a.jsonl").write_bytes(content)
        config = ConversationsConfig(source="a.jsonl")
        prepare_conversations(config, tmp_path, tmp_path, tmp_path / "out", encoding)
        return list(read_conversations(tmp_path / "out", "train"))

    text = lines(OPENAI)
    wanted = read(text.encode(), "auto")
    assert read(text.encode("cp1252"), "cp1252") == read(text.encode(), "cp1252") == wanted
    with pytest.raises(LmkilnError, match=r"a\.jsonl, line 8: .*utf-8"):
        read(text.encode().replace(b"te 7", b"te \x92"), "auto")


def test_columns_are_named_where_they_cannot_be_guessed(tmp_path):
    (tmp_path / "a.csv").write_text(
        "id,Frage,Antwort\n" + "".join(f"{n},Was {n}?,{n}\n" for n in range(9))
    )
    with pytest.raises(LmkilnError, match=r"chat\.columns"):
        prepared(tmp_path, "a.csv")
    with pytest.raises(LmkilnError, match=r"line 2: chat\.columns has reply"):
        prepared(tmp_path, "a.csv", columns=["Frage", "reply"])
    train, val = prepared(tmp_path, "a.csv", columns=["frage", "Antwort"])
    assert [user("Was 0?"), assistant("0")] in train + val and len(train + val) == 9


@pytest.mark.parametrize(
    "flag", [{"weight": 0}, {"train": False}, {"Loss": "false"}, {"loss_mask": 0}]
)
def test_a_flag_leaves_a_reply_unscored_and_a_question_as_it_is(flag):
    turns = [user("a") | flag, assistant("b") | flag, user("c"), assistant("d") | {"weight": 1}]
    assert conversation_of(turns, "") == [
        user("a"),
        assistant("b") | {"weight": 0},
        user("c"),
        assistant("d"),
    ]
    assert conversation_of(turns[:2], "") is None


ADD = {"name": "add", "parameters": {"type": "object"}}
CALLED = {"name": "add", "arguments": {"a": 1, "b": "é"}}
AS_TEXT = CALLED | {"arguments": json.dumps(CALLED["arguments"])}
OTHER = [
    user("x"),
    assistant("") | {"tool_calls": [{"function": {"name": "f", "arguments": {"c": 2}}}]},
]


@pytest.mark.parametrize(
    ("call", "result", "offer"),
    [
        (
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"type": "function", "function": AS_TEXT}],
            },
            "tool",
            {"tools": [{"type": "function", "function": ADD}]},
        ),
        (
            {"role": "assistant", "tool_calls": [{"function": CALLED}]},
            "tool",
            {"tools": json.dumps([ADD])},
        ),
        ({"role": "assistant", "function_call": AS_TEXT}, "function", {"functions": [ADD]}),
        ({"from": "function_call", "value": json.dumps(CALLED)}, "observation", {"tools": [ADD]}),
    ],
)
def test_tools_in_every_layout_give_the_same_conversation(call, result, offer, tmp_path):
    record = {
        "messages": [user("Add"), call, {"role": result, "content": {"sum": 3}}, assistant("3")]
    }
    write_lines(tmp_path / "a.jsonl", [record | offer, {"messages": OTHER}])
    assert [
        user("Add") | {"tools": [{"type": "function", "function": ADD}]},
        assistant("") | {"tool_calls": [{"type": "function", "function": CALLED}]},
        {"role": "tool", "content": '{"sum": 3}'},
        assistant("3"),
    ] in [x for split in prepared(tmp_path, "a.jsonl") for x in split]
    assert '"a": 1,' in "".join(x.read_text() for x in (tmp_path / "out").glob("*.jsonl"))


def test_a_call_in_parquet_does_not_get_the_arguments_of_another(tmp_path):
    mine = [user("y"), assistant("") | {"tool_calls": [{"function": CALLED}]}]
    (tmp_path / "a.parquet").write_bytes(parquet([{"messages": x} for x in (mine, OTHER)]))
    calls = [
        x[1]["tool_calls"][0]["function"]
        for split in prepared(tmp_path, "a.parquet")
        for x in split
    ]
    assert CALLED in calls
