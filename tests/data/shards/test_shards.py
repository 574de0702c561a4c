import struct

import numpy as np
import pytest

from lmkiln.data.shards.format import open_shard, open_stream, write_shards
from lmkiln.errors import LmkilnError


@pytest.mark.parametrize(
    ("vocab_size", "header", "code"), [(65_536, (20240520, 1), "H"), (70_001, (20240801, 7), "I")]
)
def test_shards_are_llm_cs_and_as_wide_as_the_vocabulary_needs(vocab_size, header, code, tmp_path):
    ids = [0, 7, vocab_size - 1]
    write_shards([np.array(ids)], tmp_path / "val", vocab_size, "hash")
    wanted = struct.pack(f"<256i3{code}", *header, 3, *[0] * 253, *ids)
    assert (tmp_path / "val/val_000000.bin").read_bytes() == wanted


def test_a_stream_reads_across_shards(tmp_path):
    write_shards(
        np.array_split(np.arange(100), 7), tmp_path / "train", 100, "hash", shard_tokens=30
    )
    stream = open_stream(tmp_path / "train", "hash")
    assert [len(shard) for shard in stream.shards] == [30, 30, 30, 10]
    for start in range(100):
        assert stream.read(start, 65).tolist() == list(range(start, min(100, start + 65)))


def test_damaged_and_foreign_shards_are_refused(tmp_path):
    write_shards([np.arange(100)], tmp_path / "val", 100, "hash")
    with pytest.raises(LmkilnError, match="tokenizer"):
        open_stream(tmp_path / "val", "other")
    path = tmp_path / "val/val_000000.bin"
    whole = path.read_bytes()
    for content, cause in (
        (whole[:-2], "holds 99"),
        (b"x" + whole, "not an llm.c"),
        (b"", "short"),
    ):
        path.write_bytes(content)
        with pytest.raises(LmkilnError, match=cause):
            open_shard(path)
