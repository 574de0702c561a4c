"""The real download code and the real hub client, against a stand-in on loopback."""

import gzip
import io
import json
import lzma
import shutil
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmkiln.data.config import DataConfig
from lmkiln.data.corpus.splits import read_manifest
from lmkiln.data.download import download
from lmkiln.data.hub import failures, transfer
from lmkiln.data.shards.format import open_stream, write_shards
from lmkiln.errors import LmkilnError, Transient
from tests.data.hub import COMMIT, Hub, point_at
from tests.helpers import Workspace, corpus_documents, free_port

FINEWEB = "HuggingFaceFW/fineweb"


def parquet(texts, group=50, column="text", **options):
    """In FineWeb's manner: snappy, and other columns beside the text."""
    noise = [np.random.default_rng(n).bytes(150).hex() for n in range(len(texts))]
    file = io.BytesIO()
    pq.write_table(pa.table({column: texts, "url": noise}), file, row_group_size=group, **options)
    return file.getvalue()


def both(splits):
    return sorted(splits[0] + splits[1])


@pytest.fixture
def hub(web_pages, monkeypatch):
    with Hub() as server:
        point_at(server.url, monkeypatch)
        parts = {f"sample/10BT/{n:03}_00000.parquet": web_pages[n * 200 :][:200] for n in range(5)}
        parts["sample/100BT/000_00000.parquet"] = web_pages[1000:1100]
        server.repositories[FINEWEB] = {
            path: parquet(texts, write_page_checksum=True) for path, texts in parts.items()
        }
        yield server


@pytest.fixture
def get(tmp_path):
    def run(source="fineweb", **keys):
        config = DataConfig(source=source, **{"val_tokens": 20_000, "sampling": "head"} | keys)
        download(config, tmp_path / "text", downloads=tmp_path / "downloads")
        return [corpus_documents(tmp_path / "text", split) for split in ("val", "train")]

    return run


def test_only_what_is_needed_is_fetched_and_a_larger_budget_reuses_it(
    hub, get, web_pages, tmp_path
):
    val, train = get(tokens=100_000)
    assert len("".join(train).encode()) >= 600_000 and hub.moved < 1_200_000
    assert read_manifest(tmp_path / "text")["revision"] == COMMIT

    more_val, more_train = get()
    assert more_val == val and more_train[: len(train)] == train
    assert sorted(val + more_train) == sorted(web_pages[:1000])
    sizes = {path: len(content) for path, content in hub.repositories[FINEWEB].items()}
    spans = sorted(part for part in hub.served if part[2] != sizes[part[0]])  # not the footers
    assert len(spans) <= 7, "of 20 row groups"
    assert all(a[0] != b[0] or a[2] <= b[1] for a, b in pairwise(spans))
    assert both(get(subset="sample-100BT")) == sorted(web_pages[1000:1100])


@pytest.mark.slow
def test_10m_tokens_of_fineweb_move_under_60_mb(hub, get, web_pages):
    texts = [f"{copy} {page[:6000]}" for copy in range(12) for page in web_pages]
    hub.repositories[FINEWEB] = {"sample/10BT/000_00000.parquet": parquet(texts, group=1000)}
    _, train = get(tokens=10_000_000, val_tokens=100_000)
    assert len("".join(train).encode()) >= 60e6
    assert hub.moved < 60e6 < len(hub.repositories[FINEWEB]["sample/10BT/000_00000.parquet"])


def once(kind, wanted):
    """A fault for the first request that `wanted` accepts, and a record of that request."""

    def fault(path, start, end):
        if not struck and wanted(path, start, end):
            struck.append((path, start, end))
            return kind
        return None

    struck = []
    return fault, struck


@pytest.mark.parametrize("kind", ["cut", "ignore", "flip", 429, 502, 403])
def test_a_faulty_part_is_fetched_again_and_nothing_else_is(kind, hub, get, web_pages):
    hub.fault, struck = once(kind, lambda path, start, end: "002" in path and start == 4)
    assert both(get()) == sorted(web_pages[:1000])
    starts = Counter(path for path, start, end in hub.served if end - start > 2**16)
    again = [path for path, times in starts.items() if times > 1]
    assert struck and again == ([struck[0][0]] if kind in ("cut", "flip") else [])


@pytest.mark.parametrize("where", ["/revision/", "/tree/", "cursor", "/resolve/", "/cdn/"])
@pytest.mark.parametrize("status", [429, 502])
def test_a_busy_hub_is_waited_for_aloud_at_every_step(where, status, hub, get, monkeypatch, capsys):
    waits, refusals = [], [(status, {"RateLimit": '"resolvers";r=0;t=200'})] * 2
    monkeypatch.setattr(time, "sleep", waits.append)
    hub.refuse = lambda path: refusals.pop() if where in path and refusals else None
    assert all(get(tokens=1000)) and len(waits) == 2
    assert capsys.readouterr().out.count("Trying again in") == 2
    assert status != 429 or min(waits) >= 200


@pytest.mark.parametrize(
    ("status", "token", "message"),
    [
        (401, "hf_dummy", "accept HF_TOKEN"),
        (401, None, "private.*HF_TOKEN"),
        (402, None, "402.*quota"),
        (403, "hf_dummy", "403.*HF_TOKEN"),
    ],
)
@pytest.mark.parametrize("where", ["/revision/", "/resolve/"])
def test_a_refusal_names_its_cause_and_is_not_retried(
    status, token, message, where, hub, get, monkeypatch
):
    monkeypatch.setattr(failures, "get_token", lambda: token)
    monkeypatch.setenv("HF_TOKEN", token or "")
    monkeypatch.setattr(time, "sleep", pytest.fail)
    hub.refuse = lambda path: (status, {"X_Error_Code": "No"}) if where in path else None
    with pytest.raises(LmkilnError, match=message) as error:
        get()
    assert not isinstance(error.value, Transient)


def test_a_loading_script_gives_way_to_the_conversion_or_is_refused(hub, get, web_pages, capsys):
    hub.repositories["org/books"] = {"books.py": b"", "data/train_files.txt": b"1.txt\n" * 99}
    with pytest.raises(LmkilnError, match=r"org/books .* books\.py"):
        get("hf:org/books")
    hub.repositories["org/books@parquet"] = {
        "default/partial-train/0000.parquet": parquet(web_pages[:50]),
        "default/partial-test/0000.parquet": parquet(web_pages[50:60]),
    }
    assert both(get("hf:org/books")) == sorted(web_pages[:50])
    assert "warning" in capsys.readouterr().out


def test_other_layouts_on_the_hub_are_read_as_local_ones_are(hub, get, web_pages, tmp_path):
    import datasets

    datasets.Dataset.from_dict({"text": web_pages[:50]}).save_to_disk(tmp_path / "saved")
    archive = shutil.make_archive(tmp_path / "data", "zip", tmp_path / "saved")
    for files in (
        {f"train/{path.name}": path.read_bytes() for path in (tmp_path / "saved").iterdir()},
        {"data.zip": Path(archive).read_bytes()},
        {"a.jsonl.xz": lzma.compress("\n".join(map(json.dumps, web_pages[:50])).encode())},
    ):
        hub.repositories["org/set"] = files
        assert both(get("hf:org/set", sampling="spread")) == sorted(web_pages[:50])


def test_spreading_reaches_every_file_in_few_requests(hub, get):
    files = {
        f"sample/10BT/{n}.parquet": [f"{n} {row:04} " + "text " * 40 for row in range(2000)]
        for n in range(4)
    }
    hub.repositories[FINEWEB] = {path: parquet(x, group=10) for path, x in files.items()}
    val, train = get(sampling="spread", tokens=20_000, val_tokens=1000)
    for documents in (val, train):
        assert {document[0] for document in documents} == set("0123")
        assert {int(document[2:6]) // 500 for document in documents} == {0, 1, 2, 3}
    more_val, more_train = get(sampling="spread", val_tokens=1000)
    assert more_val == val and more_train[: len(train)] == train
    assert sorted(val + more_train) == sorted(x for texts in files.values() for x in texts)
    assert len(hub.served) < 800 / 3, "of 800 row groups"


def test_a_server_that_never_honours_ranges_still_gives_the_text(hub, get, web_pages):
    hub.repositories[FINEWEB] = {"sample/10BT/0.parquet": parquet(web_pages[:100])}
    hub.fault = lambda *_: "ignore"
    assert both(get()) == sorted(web_pages[:100])


def test_without_page_checksums_reading_twice_catches_a_flipped_bit(hub, get, web_pages):
    hub.repositories[FINEWEB] = {
        "sample/10BT/0.parquet": parquet(web_pages[:100], compression="none")
    }
    hub.fault, struck = once("flip", lambda path, start, end: start == 4)
    assert both(get(read_twice=True)) == sorted(web_pages[:100]) and struck


def test_an_interrupted_download_leaves_no_corpus_and_resumes(hub, get, tmp_path):
    hub.fault = lambda path, *_: 403 if "004" in path else None
    with pytest.raises(LmkilnError, match="403") as error:
        get()
    assert "secret" not in str(error.value) and not (tmp_path / "text").exists()
    hub.fault, hub.served = lambda *_: None, []
    get()
    assert not [part for part in hub.served if "000_" in part[0] and part[1] == 4]


def test_any_data_set_by_subset_split_and_column_with_a_token(hub, get, web_pages, monkeypatch):
    lines = "".join(json.dumps({"page": page, "id": 1}) + "\n" for page in web_pages[:60])
    hub.repositories["org/set"] = {
        "README.md": b"# A card",
        "en/train-0.jsonl.gz": gzip.compress(lines.encode()),
        "en/test-0.jsonl": json.dumps({"page": "x" * 100}).encode(),
        "fr/train-0.parquet": parquet(web_pages[60:120], column="page"),
    }
    hub.cards["org/set"] = {"configs": [{"config_name": n, "data_dir": n} for n in ("en", "fr")]}
    hub.tokens["org/set"] = "hf_dummy"
    monkeypatch.setattr(transfer, "PART_BYTES", 20_000)
    with pytest.raises(LmkilnError, match=r"private.*HF_TOKEN"):
        get("hf:org/set")
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    for keys, cause in (
        ({}, "data.subset is auto, and hf:org/set has: en, fr"),
        ({"subset": "en", "split": "tests"}, "Did you mean test"),
        ({"subset": "fr"}, "Set data.text_column to one of: 'page', 'url'"),
        ({"subset": "fr", "revision": "v9"}, "no such revision"),
    ):
        with pytest.raises(LmkilnError, match=cause):
            get("hf:org/set", **keys)

    hub.fault, struck = once("flip", lambda path, start, end: start == 20_000)
    val, train = get("hf:org/set", subset="en", text_column="page")
    assert sorted(val + train) == sorted(web_pages[:60]) and struck
    assert Counter(hub.served)["en/train-0.jsonl.gz", 40_000, 60_000] == 1
    val, train = get("hf:org/set", subset="en", split="test", text_column="page", val_tokens=5)
    assert (val, train) == (["x" * 20], ["x" * 80])


def test_ready_shards_are_fetched_only_as_far_as_needed(hub, tmp_path):
    write_shards([np.arange(4000)], tmp_path / "all", 50_257, "", shard_tokens=1000)
    names = ["fineweb_val_000000.bin", *(f"fineweb_train_00000{n}.bin" for n in (1, 2, 3))]
    contents = [path.read_bytes() for path in sorted((tmp_path / "all").glob("*.bin"))]
    hub.repositories["kjj0/fineweb10B-gpt2"] = dict(zip(names, contents, strict=True))
    config = DataConfig(source="fineweb-gpt2", tokens=1500, val_tokens=300)
    download(config, tmp_path / "text", downloads=tmp_path / "downloads")
    val, train = (open_stream(tmp_path / "text" / split, "unknown") for split in ("val", "train"))
    assert val.read(0, 9999).tolist() == list(range(300))
    assert train.read(0, 9999).tolist() == list(range(1000, 2500))
    assert [path for path, *_ in hub.served] == names[:3]


def test_a_full_disk_is_refused_before_any_download(hub, get, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    with pytest.raises(LmkilnError, match=r"data\.tokens"):
        get()
    assert not hub.served


def test_with_no_network_the_error_names_the_demo(get, monkeypatch):
    point_at(f"http://127.0.0.1:{free_port()}", monkeypatch)
    with pytest.raises(LmkilnError, match="lmkiln preset demo"):
        get()


@pytest.mark.slow
def test_the_stages_honour_hf_endpoint(hub, web_pages, tmp_path):
    hub.repositories["roneneldan/TinyStories"] = {
        "data/train-00000-of-00001.parquet": parquet(web_pages[:100]),
        "data/validation-00000-of-00001.parquet": b"not read",
    }
    workspace = Workspace.create(tmp_path / "w", "data.source=tinystories", HF_ENDPOINT=hub.url)
    assert "train: 60,000 tokens" in workspace.lmkiln("run", "tokenize", "--verbose")
