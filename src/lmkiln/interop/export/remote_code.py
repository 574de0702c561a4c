"""An export that holds its own code, for a model of which transformers has no class."""

from importlib.resources import files
from pathlib import Path
from typing import Any

from torch import Tensor

from lmkiln.files import write_bytes, write_text
from lmkiln.model.custom import CustomModel
from lmkiln.model.ejected import ejected
from lmkiln.model.protocol import Model
from lmkiln.model.transformer import Transformer
from lmkiln.plugins.plugin import Plugin, module_of

MODULE = "modeling_lmkiln"
# transformers follows only relative imports within one folder. So several files travel as one.
BUNDLE = '''"""The model's source files. They are unpacked, so that they can import each other."""

import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

FILES = {{
{files}}}

folder = TemporaryDirectory()
for name, text in FILES.items():
    Path(folder.name, name).parent.mkdir(parents=True, exist_ok=True)
    Path(folder.name, name).write_bytes(text)
sys.path.insert(0, folder.name)
{name} = import_module("{module}").{name}
'''


def write_code(model: Model, folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Write a model's source. Returns the config and the weights that go with it."""
    own = ejected(model) if isinstance(model, Transformer) else model
    assert isinstance(own, CustomModel) and own.shape.plugin
    plugin, shape = own.shape.plugin, own.shape
    wrapper = files(__package__).joinpath(f"{MODULE}.py.txt").read_text(encoding="utf-8")
    write_text(folder / f"{MODULE}.py", wrapper.replace("ENTRY", plugin.entry.partition(":")[2]))
    write_bytes(folder / "network.py", _one_file(plugin))
    config = {
        "model_type": "lmkiln",
        "architectures": ["LmkilnForCausalLM"],
        "auto_map": {
            "AutoConfig": f"{MODULE}.LmkilnConfig",
            "AutoModelForCausalLM": f"{MODULE}.LmkilnForCausalLM",
        },
        "network": own.settings,
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.width,
        "num_hidden_layers": shape.layers,
        "max_position_embeddings": shape.context,
        "dtype": "float32",
    }
    tensors = own.network.state_dict() | dict(own.network.named_buffers(remove_duplicate=False))
    return config, {f"network.{name}": tensor for name, tensor in tensors.items()}


def _one_file(plugin: Plugin) -> bytes:
    if len(plugin.files) == 1:
        return next(iter(plugin.files.values()))
    listed = ""
    for name, text in plugin.files.items():
        lines = "".join(f"        {line!r}\n" for line in text.splitlines(keepends=True) or [b""])
        listed += f"    {name!r}: (\n{lines}    ),\n"
    name = plugin.entry.partition(":")[2]
    return BUNDLE.format(files=listed, name=name, module=module_of(plugin.entry)).encode()
