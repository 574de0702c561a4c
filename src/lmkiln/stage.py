"""What a module in a workspace's stages/ imports. docs/extending.md describes each name.

A name's module is imported on first use, so a stage pays only for what it needs.
"""

import ast
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lmkiln.config import Config as Config
    from lmkiln.console import say as say
    from lmkiln.data.chat.conversations import read_conversations as read_conversations
    from lmkiln.data.chat.splits import prepare_conversations as prepare_conversations
    from lmkiln.data.clean import clean as clean
    from lmkiln.data.config import ConversationsConfig as ConversationsConfig
    from lmkiln.data.corpus.edits import clean_groups as clean_groups
    from lmkiln.data.corpus.splits import read_groups as read_groups
    from lmkiln.data.description import describe as describe
    from lmkiln.data.description import write_description as write_description
    from lmkiln.data.download import download as download
    from lmkiln.data.shards.encoding import tokenize as tokenize
    from lmkiln.data.task_items import read_tasks as read_tasks
    from lmkiln.data.tasks import load_task as load_task
    from lmkiln.data.tasks import load_tasks as load_tasks
    from lmkiln.data.tasks import prepare_tasks as prepare_tasks
    from lmkiln.data.tokenizer.sources import build_tokenizer as build_tokenizer
    from lmkiln.data.tokenizer.tokenizers import load_tokenizer as load_tokenizer
    from lmkiln.errors import LmkilnError as LmkilnError
    from lmkiln.evaluation.stage import evaluate as evaluate
    from lmkiln.files import write_text as write_text
    from lmkiln.files import write_versioned as write_versioned
    from lmkiln.hardware.host import cores as cores
    from lmkiln.hardware.probe import write_probe as write_probe
    from lmkiln.inference.samples import sample as sample
    from lmkiln.interop.export.formats import export as export
    from lmkiln.interop.loading import open_model as open_model
    from lmkiln.interop.loading import store_base as store_base
    from lmkiln.model.shape import trained_tokens as trained_tokens
    from lmkiln.pipeline.chat import tune_chat as tune_chat
    from lmkiln.pipeline.recipes import start_run as start_run
    from lmkiln.pipeline.stage import run_built_in as run_built_in
    from lmkiln.pipeline.stage import run_stage as run_stage
    from lmkiln.pipeline.train import train as train
    from lmkiln.pipeline.tune import run as choose_plan  # noqa: F401
    from lmkiln.recipe.opened import watch_stage as watch_stage
    from lmkiln.recipe.recipe import Recipe as Recipe
    from lmkiln.report.reproducing import with_code as with_code
    from lmkiln.report.summary import write_summary as write_summary
    from lmkiln.report.writing import write_report as write_report
    from lmkiln.storage.earlier_parts import EarlierParts as EarlierParts
    from lmkiln.workspace import paths as paths
    from lmkiln.workspace.lockfile import present_run_name as present_run_name
else:

    def __getattr__(name):
        if name not in origins():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module, original = origins()[name]
        return getattr(__import__(module, fromlist=[original]), original)


@cache
def origins() -> dict[str, tuple[str, str]]:
    """Return the module that each name above comes from, and its name there."""
    block = next(n for n in ast.parse(Path(__file__).read_bytes()).body if isinstance(n, ast.If))
    imports = (node for node in block.body if isinstance(node, ast.ImportFrom))
    return {x.asname or x.name: (str(node.module), x.name) for node in imports for x in node.names}
