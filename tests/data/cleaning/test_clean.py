import json
import random

import numpy as np
import pytest

from lmkiln.data import clean as stage
from lmkiln.data.cleaning import hashing
from lmkiln.data.cleaning.hashing import signatures
from lmkiln.data.config import DataConfig
from lmkiln.data.corpus import splits
from lmkiln.data.corpus.edits import REASONS, Verdict, clean_groups, read_summary
from lmkiln.data.download import download
from lmkiln.data.shards.encoding import divide_held_out
from lmkiln.data.task_items import Choice, Task
from lmkiln.data.tokenizer.fast_encoder import GroupEncoder
from lmkiln.errors import LmkilnError
from lmkiln.plugins.plugin import Plugin, explaining_errors

WORDS = [f"w{n}" for n in range(5000)]
PAGES = [" ".join(random.Random(n).choices(WORDS, k=300)) for n in range(200)]


def edited(page, share, separator=" "):
    words = page.split(separator) if separator else list(page)
    for place in random.Random(page).sample(range(len(words)), round(share * len(words))):
        words[place] = "other" if separator else "別"
    return separator.join(words)


@pytest.fixture
def cleaned(tmp_path):
    def run(train, val=("held out",), code=None, tasks=None, workers=1, **keys):
        for name, documents in (("a.jsonl", train), ("b.jsonl", val)):
            (tmp_path / name).write_text("\n".join(map(json.dumps, documents)))
        own = {"val_source": "b.jsonl" if val else "none", "sampling": "head", "dedup": "none"}
        plugin = Plugin(entry="f.py:f", files={"f.py": (code or "").encode()}, custom={"n": 3})
        config = DataConfig(source="a.jsonl", filter="f.py:f" if code else "none", **own | keys)
        text, edits = tmp_path / "text", tmp_path / "edits"
        download(config, text, tmp_path)
        with explaining_errors():
            stage.clean(config, text, edits, tasks, {plugin.entry: plugin}, workers)
        return [document for group in clean_groups(text, edits, "train") for document in group]

    return run


def test_runs_of_words_ignore_case_marks_and_where_slices_fall(monkeypatch):
    documents = [
        "One, two;\nTHREE élan",
        "",
        "a b",
        "one two three Élan!",
        "हिन्दी भाषा में",
        "日本語だ",
    ]
    runs = hashing.ngrams(hashing.words_of(documents), 3)
    assert np.diff(runs.offsets).tolist() == [2, 0, 0, 2, 1, 2]
    assert runs.hashes[:2].tolist() == runs.hashes[2:4].tolist() and len(set(runs.hashes)) == 5
    whole = hashing.words_of(PAGES)
    monkeypatch.setattr(hashing, "SLICE", 100)
    assert np.array_equal(hashing.words_of(PAGES).hashes, whole.hashes)


def test_signatures_are_fixed_and_estimate_jaccard_similarity():
    def runs(page):
        words = page.split()
        return {tuple(words[n : n + 5]) for n in range(len(words) - 4)}

    copies = [edited(page, 0.04) for page in PAGES]
    ours, theirs = (
        signatures(hashing.words_of(x), np.zeros(200, np.uint64)) for x in (PAGES, copies)
    )
    exact = [
        len(runs(a) & runs(b)) / len(runs(a) | runs(b)) for a, b in zip(PAGES, copies, strict=True)
    ]
    errors = (ours.view("<u2") == theirs.view("<u2")).mean(axis=1) - exact
    assert abs(errors.mean()) < 0.01 and errors.std() < 0.05
    assert int(ours[0, 0]) == 1933971922187865


def test_each_kind_of_deduplication_keeps_the_first_and_drops_what_it_names(cleaned, tmp_path):
    near = [edited(page, 0.015).upper() for page in PAGES[:100]]
    halves = [a[:900] + b[900:] for a, b in zip(PAGES[:50], PAGES[50:], strict=False)]
    train = [*PAGES, "yes", "no", *halves, *near, *PAGES[:7], "yes"]
    assert cleaned(train) == train
    assert cleaned(train, dedup="exact") == train[:-8]
    assert cleaned(train, dedup="near") == train[:-108]
    dropped = read_summary(tmp_path / "edits")["dropped"]
    assert {why: item["documents"] for why, item in dropped.items()} == {
        "as duplicates": 8,
        "as near duplicates": 100,
    }


@pytest.mark.parametrize("dedup", ["exact", "near"])
def test_no_near_copy_of_validation_text_is_trained_on(dedup, cleaned):
    chinese = "".join(chr(0x4E00 + n) for n in random.Random(0).choices(range(3000), k=400))
    copies = [*(edited(page, 0.03) for page in PAGES[:50]), edited(chinese, 0.02, "")]
    assert cleaned([*copies, *PAGES[50:]], [*PAGES[:50], chinese], dedup=dedup) == PAGES[50:]
    with pytest.raises(LmkilnError, match=r"drops every training document.*near copies"):
        cleaned(copies[:50], PAGES[:50], dedup=dedup)


def test_held_out_text_returns_to_training_only_if_it_is_like_no_other(
    cleaned, tokenizer, tmp_path
):
    pairs = [f"{mark} {page}" for page in PAGES[:100] for mark in "ab"]
    train = cleaned(pairs, (), dedup="exact", sampling="spread", val_tokens=30_000)
    val, spare = divide_held_out(tmp_path / "text", tmp_path / "edits", GroupEncoder(tokenizer))
    assert spare and not {x[2:] for x in val} & {x[2:] for x in train + spare}


def test_a_template_leaves_validation_and_is_still_trained_on(cleaned, tmp_path, capsys):
    logs, keys = [f"{PAGES[0]} {n}" for n in range(100)], {"dedup": "exact", "sampling": "spread"}
    train = cleaned(logs + PAGES[1:], (), val_tokens=5000, **keys)
    (val,) = clean_groups(tmp_path / "text", tmp_path / "edits", "val")
    assert len(set(train) & set(logs)) > 80 and val and not set(val) & set(logs)
    assert REASONS[Verdict.TEMPLATE] in read_summary(tmp_path / "edits")["dropped"]
    assert "warning" not in capsys.readouterr().out
    assert len(cleaned(logs, (), val_tokens=2000, **keys)) > 80
    assert "warning" in capsys.readouterr().out


def test_thirteen_words_of_a_task_drop_a_document_and_twelve_do_not(cleaned):
    words = PAGES[0].split()
    item = Choice(query=" ".join(words[:8]), choices=["no", " ".join(words[8:20])], gold=1)
    tasks = {"quiz": Task(choices=[item]), "last": Task(passages=[PAGES[1]])}
    kept = [f"x {' '.join(words[2:14])} y", " ".join(words[:7]), " ".join(words[7:19]), PAGES[2]]
    dropped = ["So: " + ",\n".join(words[2:15]).upper(), PAGES[3] + PAGES[1][-200:]]
    assert cleaned(dropped + kept, tasks=tasks, decontaminate=True) == kept


FILTER = """
def f(text, config):
    if text.startswith("w1"):
        return None
    return text[:config.custom["n"] * 100] if text.startswith("w2") else not text.startswith("w3")
"""


@pytest.mark.parametrize("workers", [1, 2])
def test_a_filter_keeps_drops_and_rewrites_before_the_rest(workers, cleaned, monkeypatch):
    monkeypatch.setattr(splits, "ROW_GROUP_BYTES", 20_000)
    twin = next(page for page in PAGES if page.startswith("w2"))[:300] + " and another end"
    wanted = [x[:300] if x[1] == "2" else x for x in PAGES if x[1] not in "13"]
    assert cleaned([*PAGES, twin], ["w1 stays"], FILTER, workers=workers, dedup="exact") == wanted


@pytest.mark.parametrize(
    ("body", "workers", "message"),
    [
        ("return 1 / 0", 2, r"f\.py, line 1: ZeroDivisionError"),
        ("import os; os._exit(1)", 2, "has died"),
        ("return [text]", 1, r"f\.py:f returned \["),
        ("return False", 1, r"drops every training document of a\.jsonl \(by the filter"),
    ],
)
def test_a_faulty_filter_is_named(body, workers, message, cleaned, tmp_path):
    with pytest.raises(LmkilnError, match=message):
        cleaned(PAGES, code=f"def f(text): {body}", workers=workers)
    assert not (tmp_path / "edits").exists()
