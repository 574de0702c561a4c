"""Decide whether the code in a model's folder may run: it must be the present workspace's own."""

from contextlib import suppress
from pathlib import Path

from lmkiln.errors import LmkilnError
from lmkiln.files import write_text
from lmkiln.plugins.plugin import Plugin

TRUSTED = Path(".lmkiln/trusted")  # an empty file for each version of a plugin, named by its hash


def trust(plugin: Plugin, workspace: Path) -> None:
    """Remember a plugin as the workspace's own, so that its models still load after an edit."""
    write_text(workspace / TRUSTED / plugin.digest, "")


def require_trust(plugin: Plugin, model: Path) -> None:
    """Refuse code that the workspace around the working directory neither has nor once had."""
    for root in (Path.cwd(), *Path.cwd().parents):
        # A downloaded model must not be able to bring its own workspace.
        if (root / "dvc.yaml").is_file() and not root.is_relative_to(model.resolve()):
            if (root / TRUSTED / plugin.digest).exists():
                return
            with suppress(OSError, LmkilnError):
                own = {name: (root / name).read_bytes() for name in plugin.files}
                if plugin.model_copy(update={"files": own}).digest == plugin.digest:
                    return
    raise LmkilnError(
        f"The model in {model} is Python code ({', '.join(plugin.files)}) that is not this "
        f"workspace's own, and loading it would run that code. Read it in {model / 'code'}, and "
        "if you trust it, give --trust-code, or trust_code=True in Python."
    )
