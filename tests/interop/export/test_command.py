"""`lmkiln export`: quantizing, llama2.c's layout, and what is refused."""

import re
import struct
from itertools import pairwise

import gguf
import numpy as np
import pytest
import torch

from lmkiln.cli.main import main
from lmkiln.interop.export.gguf_file import NAMES
from lmkiln.interop.hf_weights import renamed
from lmkiln.interop.loading import open_model
from lmkiln.model.transformer import Transformer
from tests.helpers import plain_log_probabilities, random_model, stored

TEXT = "We must keep the peace, and we must keep it together."


def export(model, tokenizer, folder, flags):
    stored(model, tokenizer, folder / "model")
    return main(["export", str(folder / "model"), "--out", str(folder / "out"), *flags.split()])


@pytest.mark.parametrize(("kind", "share"), [("f16", 0.52), ("q8_0", 0.3), ("q4_0", 0.24)])
@pytest.mark.parametrize("arch", ["lfm2", "gpt2"])
def test_the_reported_loss_is_that_of_the_weights_in_the_file(
    arch, kind, share, tokenizer, tmp_path, capsys
):
    model = random_model(arch, 600, width=128)
    (tmp_path / "text.txt").write_text(TEXT)
    assert (
        export(
            model,
            tokenizer,
            tmp_path,
            f"--format gguf --quantize {kind} --text {tmp_path}/text.txt",
        )
        == 0
    )
    said, ids = capsys.readouterr().out, tokenizer.encode_document(TEXT).tolist()
    read = Transformer(model.shape.model_copy(update={"embedding_norm": False}))
    views, tensors = (
        renamed(read, NAMES[arch]),
        gguf.GGUFReader(tmp_path / "out/model.gguf").tensors,
    )
    for tensor in tensors:
        views[tensor.name].copy_(torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)))
    wanted = [-float(plain_log_probabilities(m, ids).mean()) for m in (model, read)]
    found = re.search(r"from (\S+) to (\S+) ", said).groups()
    assert list(map(float, found)) == pytest.approx(wanted, abs=1e-4)
    assert re.search(r"model\.gguf +[\d.]+ [KM]B", said)
    assert sum(tensor.n_bytes for tensor in tensors) < 1.1 * share * 4 * model.shape.parameters


def test_transformers_gets_half_precision(tokenizer, tmp_path):
    model = random_model("llama", 600)
    assert export(model, tokenizer, tmp_path, "--format hf --quantize f16") == 0
    assert open_model(str(tmp_path / "out"))[0].head[:600].equal(model.head[:600].half().float())


def run_c(file, ids):
    """The last logits, computed from the file's bytes by the layout and constants of run.c."""
    width, hidden, layers, heads, kv_heads, vocab, context = struct.unpack("<7i", file[:28])
    values, size = np.frombuffer(file, "<f4", offset=28), width // heads
    block = [(width,), (width, width), *[(kv_heads * size, width)] * 2, (width, width)]
    block += [(width,), (hidden, width), (width, hidden), (hidden, width)]
    shapes = [(abs(vocab), width), *((layers, *x) for x in block), (width,), (context, size)]
    shapes += [(-vocab, width)] * (vocab < 0)
    parts = np.split(values, np.cumsum([np.prod(shape) for shape in shapes])[:-1])
    table, *blocks, final, _, head = [p.reshape(s) for p, s in zip(parts, shapes, strict=True)] + [
        parts[0].reshape(-1, width)
    ] * (vocab > 0)
    turns = np.exp(1j * np.arange(len(ids))[:, None] / 1e4 ** (np.arange(0, size, 2) / size))

    def norm(x, gain):
        return gain * x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5)

    def by_head(x):
        return np.repeat(x := x.reshape(len(ids), -1, size), heads // x.shape[1], 1).swapaxes(0, 1)

    x = table[ids].astype(np.float64)
    for gain, wq, wk, wv, wo, mlp_gain, w1, w2, w3 in zip(*blocks, strict=True):
        q, k, v = (by_head(norm(x, gain) @ w.T).copy() for w in (wq, wk, wv))
        q, k = ((y.view(complex) * turns).view(float) for y in (q, k))
        weights = np.tril(np.exp(q @ k.swapaxes(1, 2) / size**0.5))
        x = x + np.hstack(weights / weights.sum(-1, keepdims=True) @ v) @ wo.T
        gate = (y := norm(x, mlp_gain)) @ w1.T
        x = x + (gate / (1 + np.exp(-gate)) * (y @ w3.T)) @ w2.T
    return norm(x[-1], final) @ head.T


@pytest.mark.parametrize(
    "changes", [{}, {"tied_head": True}, {"tied_head": True, "norm_eps": 1e-3}], ids=str
)
def test_llama2c_gets_its_layout(changes, pieces, tmp_path):
    weights = random_model("llama", 600, kv_heads=2, tied_head=bool(changes))
    (model := Transformer(weights.shape.model_copy(update=changes))).load_state_dict(
        weights.state_dict()
    )
    assert export(model, pieces, tmp_path, "--format llama2c") == 0
    ids = pieces.encode_document(TEXT).tolist()
    wanted = model.logits(model(torch.tensor([ids])))[0, -1].detach()
    np.testing.assert_allclose(
        run_c((tmp_path / "out/model.bin").read_bytes(), ids), wanted, atol=1e-4
    )

    with (tmp_path / "out/tokenizer.bin").open("rb") as file:
        (longest,), scores = struct.unpack("<i", file.read(4)), {}
        while head := file.read(8):
            score, length = struct.unpack("<fi", head)
            scores[file.read(length).decode()] = score
    texts, parts = list(scores), list(f" {TEXT}")
    assert (len(texts), texts[3], max(len(x.encode()) for x in texts)) == (600, "<0x00>", longest)
    while pairs := [
        (-scores[a + b], n) for n, (a, b) in enumerate(pairwise(parts)) if a + b in scores
    ]:
        n = min(pairs)[1]
        parts[n : n + 2] = [parts[n] + parts[n + 1]]
    assert [1, *map(texts.index, parts)] == ids


@pytest.mark.parametrize(
    ("arch", "flags", "said"),
    [
        ("llama", "--format llama2c", "tokenizer.kind=sentencepiece"),
        ("lfm2", "--format llama2c", "It can be written as [hf, gguf, mlx]"),
        ("speedrun", "--format mlx", "It can be written as [hf]"),
        ("llama", "--format hf --quantize q4_0", "--quantize is q4_0, which needs gguf"),
        ("llama", "--format gguf --quantize q4_0 --text nowhere.txt", "nowhere.txt"),
    ],
)
def test_what_cannot_be_written_is_refused(arch, flags, said, tokenizer, tmp_path, capsys):
    assert export(random_model(arch, 600), tokenizer, tmp_path, flags) == 2
    assert said in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_folder_that_has_files_is_left_alone(tokenizer, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").write_text("mine")
    assert export(random_model("llama", 600), tokenizer, tmp_path, "--format hf") == 2
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["notes.txt"]
