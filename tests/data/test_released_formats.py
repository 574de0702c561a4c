"""What the releases stored still opens. The files are built here, as those releases wrote them."""

import base64
import hashlib
import json
import struct

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmkiln.data.chat.conversations import read_conversations
from lmkiln.data.shards.encoding import tokenize
from lmkiln.data.shards.format import open_stream, open_streams, stored_lengths
from lmkiln.data.task_items import Choice, Task, read_tasks
from lmkiln.data.tokenizer.tokenizers import load_tokenizer

HASH = "0bfee9feaf6a127675246f38bc74dfae4270c803b8f1fe794136602fb4df539e"


def store(path, version, **content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": version, **content}))


@pytest.fixture
def first_tokenizer(tmp_path):
    pieces = [*(bytes([n]) for n in range(256)), b"ab"]
    ranks = "".join(f"{base64.b64encode(x).decode()} {n}\n" for n, x in enumerate(pieces))
    (tmp_path / "tokenizer.tiktoken").write_text(ranks)
    info = {"file": "tokenizer.tiktoken", "setting": {"pattern": "(?s).+"}, "hash": HASH}
    store(tmp_path / "tokenizer_info.json", 1, vocab_size=258, end_of_text=257, **info)
    return load_tokenizer(tmp_path)


def test_a_tokenizer_of_version_1_keeps_its_hash_when_saved_again(first_tokenizer, tmp_path):
    assert first_tokenizer.encode_document("abc").tolist() == [257, 256, 99]
    first_tokenizer.save(tmp_path / "new")
    assert load_tokenizer(tmp_path / "new").hash == HASH


def test_a_sentencepiece_tokenizer_of_version_2(pieces, tmp_path):
    (tmp_path / "tokenizer.model.base64").write_text(pieces.definition)
    digest = hashlib.sha256(f"<|endoftext|>\n{pieces.definition}".encode()).hexdigest()
    info = {"file": "tokenizer.model.base64", "setting": {"end_of_text": "<|endoftext|>"}}
    store(tmp_path / "tokenizer_info.json", 2, vocab_size=600, end_of_text=1, hash=digest, **info)
    assert load_tokenizer(tmp_path).encode("We the people") == pieces.encode("We the people")


def test_text_of_version_1_is_tokenized(first_tokenizer, tmp_path):
    sizes = {"documents": 1, "bytes": 3}
    store(tmp_path / "text/manifest.json", 1, source="demo", kind="text", train=sizes, val=sizes)
    for split, text, ids in (("val", "cab", [257, 99, 256]), ("train", "abd", [257, 256, 100])):
        pq.write_table(pa.table({"text": [text]}), tmp_path / f"text/{split}.parquet")
        tokenize(tmp_path / "text", split, first_tokenizer, tmp_path / split)
        assert open_stream(tmp_path / split, HASH).read(0, 9).tolist() == ids


def test_shards_of_version_1_in_a_mixture_of_version_2(tmp_path):
    shards = {"web_000000.bin": {"tokens": 3, "sha256": ""}}
    store(tmp_path / "manifest.json", 2, sources=["web"])
    store(tmp_path / "web/manifest.json", 1, tokenizer=HASH, text_bytes=2, shards=shards)
    header = struct.pack("<256i", 20240520, 1, 3, *[0] * 253)
    (tmp_path / "web/web_000000.bin").write_bytes(header + struct.pack("<3H", 257, 97, 98))
    stream = open_streams(tmp_path, HASH)["web"]
    assert (stream.read(0, 9).tolist(), stream.text_bytes) == ([257, 97, 98], 2)
    assert stored_lengths(tmp_path) == {"web": 3}


def test_tasks_and_conversations_of_version_1(tmp_path):
    item = {"query": "Who?", "choices": ["We", "They"], "gold": 0}
    tasks = {"quiz": {"choices": [item], "passages": [], "texts": []}}
    store(tmp_path / "tasks.json", 1, tasks=tasks)
    assert read_tasks(tmp_path / "tasks.json") == {"quiz": Task(choices=[Choice(**item)])}

    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    store(tmp_path / "manifest.json", 1, train=1, val=0)
    (tmp_path / "train.jsonl").write_text(json.dumps({"messages": turns}) + "\n")
    assert list(read_conversations(tmp_path, "train")) == [turns]
