"""Tasks from the stand-in hub, in the layouts that their repositories' cards declare."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq

from lmkiln.data.task_items import REVISIONS, read_tasks
from lmkiln.data.tasks import prepare_tasks
from tests.data.hub import Hub, point_at


def parquet(**row):
    pq.write_table(pa.Table.from_pylist([row]), file := io.BytesIO())
    return file.getvalue()


def card(**subsets):
    configs = [
        {"config_name": name, "data_files": [{"split": "test", "path": pattern}]}
        for name, pattern in subsets.items()
    ]
    return {"configs": configs}


def test_each_task_is_fetched_from_its_subset_and_split(tmp_path, monkeypatch):
    arc = {"choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "B"}
    swag = {"activity_label": "Tea", "ctx_a": "Boil.", "ctx_b": "he", "endings": ["x", "y"]}
    with Hub() as hub:
        point_at(hub.url, monkeypatch)
        hub.repositories = {
            "allenai/ai2_arc": {
                f"ARC-{n}/test-0.parquet": parquet(question=n, **arc) for n in ("Easy", "Challenge")
            },
            "Rowan/hellaswag": {
                f"data/{split}-00000-of-00001.parquet": parquet(**swag, label=label)
                for split, label in (("validation", "1"), ("test", ""))
            },
            "EleutherAI/lambada_openai": {
                f"data/{language}.jsonl": json.dumps({"text": text}).encode()
                for language, text in (("en", "good day"), ("de", "guten Tag"))
            },
        }
        hub.cards = {
            "allenai/ai2_arc": card(
                **{f"ARC-{n}": f"ARC-{n}/test-*" for n in ("Challenge", "Easy")}
            ),
            "EleutherAI/lambada_openai": card(de="data/de.jsonl", default="data/en.jsonl"),
        }
        names = dict.fromkeys(("arc_easy", "hellaswag", "lambada"))
        prepare_tasks(names, tmp_path, tmp_path / "downloads", tmp_path / "tasks.json")
    assert len(set(hub.revisions) & set(REVISIONS.values())) == 3
    tasks = read_tasks(tmp_path / "tasks.json")
    assert [item.query for item in tasks["arc_easy"].choices] == ["Question: Easy\nAnswer:"]
    assert [(item.query, item.gold) for item in tasks["hellaswag"].choices] == [
        ("Tea: Boil. He", 1)
    ]
    assert tasks["lambada"].passages == ["good day"]
