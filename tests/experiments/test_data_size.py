"""The data's tokens, as `lmkiln plan` estimates them before anything has run."""

import gzip
import json
import re
from itertools import islice

import pytest

from lmkiln.cli.main import main
from lmkiln.data.corpus.demo import demo_documents
from lmkiln.data.download import download
from lmkiln.data.shards.encoding import tokenize
from lmkiln.data.shards.format import stored_lengths
from lmkiln.data.tokenizer.sources import build_tokenizer
from lmkiln.data.tokenizer.tokenizers import load_tokenizer
from lmkiln.recipe.params_file import load_params
from lmkiln.runner.workspaces import create_workspace


def one_small_file(root):
    (root / "a.txt").write_text(" ".join(islice(demo_documents(), 9))[:45_000])
    return "a.txt"


def packed_records(root):
    words = " ".join(islice(demo_documents(), 15)).split()
    texts = (" ".join(words[n : n + 50]) for n in range(0, len(words), 50))
    rows = "".join(json.dumps({"text": text, "about": "x" * 900}) + "\n" for text in texts)
    (root / "a.jsonl.gz").write_bytes(gzip.compress(rows.encode()))
    return "a.jsonl.gz"


@pytest.mark.parametrize(("write", "vocab_size"), [(one_small_file, 512), (packed_records, 2048)])
def test_plan_gives_the_epochs_within_a_tenth(write, vocab_size, tmp_path, monkeypatch, capsys):
    create_workspace(root := tmp_path / "w", "demo")
    monkeypatch.chdir(root)
    keys = [f"data.source={write(root)}", f"tokenizer.vocab_size={vocab_size}", "train.tokens=1M"]
    assert main(["set", *keys, "train.max_epochs=none"]) == main(["plan", "--for", "t4"]) == 0
    said, params = capsys.readouterr().out, load_params(root)

    download(params.data, text := tmp_path / "text", root)
    build_tokenizer(params.tokenizer, text, tmp_path / "tokenizer")
    for split in ("train", "val"):
        tokenize(text, split, load_tokenizer(tmp_path / "tokenizer"), tmp_path / split)
    train, val = (stored_lengths(tmp_path / split)[""] for split in ("train", "val"))
    assert float(re.search(r"epochs +(\S+)", said)[1]) == pytest.approx(1e6 / train, rel=0.1)
    assert "likely to memorise" in said and 0.04 < val / train < 0.13

    assert main(["set", "train.max_epochs=4"]) == main(["plan", "--for", "t4"]) == 0
    assert "shortens the run" in (said := capsys.readouterr().out) and "memorise" not in said
    assert main(["set", "train.epochs=2"]) == main(["set", "train.tokens=10K"]) == 0
    assert load_params(root).train.epochs == "none"
