import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from lmkiln.errors import LmkilnError
from lmkiln.model.store import load_model, save_model
from tests.helpers import ARCHS, random_model

CPU = torch.device("cpu")


@pytest.mark.parametrize("arch", ARCHS)
def test_a_model_comes_back_the_same_without_its_padding(arch, tmp_path):
    model, tokens = random_model(arch), torch.randint(300, (1, 32))
    save_model(model, "hash", tmp_path)
    loaded = load_model(tmp_path, "hash", CPU)
    assert torch.equal(loaded.logits(loaded(tokens)), model.logits(model(tokens)))
    assert len(load_file(tmp_path / "model.safetensors")["embedding"]) == 300


def test_what_does_not_match_is_refused(tmp_path):
    save_model(random_model("modern"), "hash", tmp_path)
    path, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    with pytest.raises(LmkilnError, match="another tokenizer"):
        load_model(tmp_path, "other", CPU)

    save_file({name: w.clone() for name, w in load_file(path).items() if name != "head"}, path)
    with pytest.raises(LmkilnError, match=r"does not match config\.json in: head"):
        load_model(tmp_path, "hash", CPU)

    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(LmkilnError, match="Cannot read"):
        load_model(tmp_path, "hash", CPU)

    config.write_text(config.read_text().replace('"version": 4', '"version": 99'))
    with pytest.raises(LmkilnError, match="format version 99"):
        load_model(tmp_path, "hash", CPU)


@pytest.mark.parametrize(("version", "arch"), [(1, "modern"), (2, "lfm2")])
def test_a_folder_of_an_earlier_version_loads(version, arch, tmp_path):
    model, tokens = random_model(arch, rotary_base=32), torch.randint(300, (1, 32))
    save_model(model, "hash", tmp_path)
    sizes = {"layers": 2, "heads": 4, "kv_heads": 4, "width": 64, "context": 32, "vocab_size": 300}
    shape = sizes | {"arch": arch, "mlp_width": model.shape.mlp_width, "rotary_base": 32.0}
    config = {"version": version, "shape": shape, "tokenizer": "hash"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert torch.equal(load_model(tmp_path, "hash", CPU)(tokens), model(tokens))
