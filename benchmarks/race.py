"""The race of docs/performance.md as a workspace, for the benchmarks that run it."""

import argparse
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from lmkiln.pipeline import dvc
from lmkiln.pipeline.params_file import parse_assignments, set_params
from lmkiln.pipeline.workspace import create_workspace


def race_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("keys", metavar="KEY=VALUE", nargs="*")
    parser.add_argument("--shards", type=Path, help="a folder; a .tiktoken file in it is used")
    return parser


@contextmanager
def race_workspace(options: argparse.Namespace) -> Iterator[Path]:
    values: dict[str, object] = {"train.tokens": 1_536_000}
    if options.shards:
        ranks = next(options.shards.resolve().glob("*.tiktoken"), "gpt2")
        values |= {"data.source": str(options.shards.resolve()), "tokenizer.source": str(ranks)}
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, dvc.environment()):
        create_workspace(root := Path(folder, "race"), "demo")
        set_params(root, values | parse_assignments(options.keys))
        yield root


def run_stage(root: Path, stage: str) -> None:
    subprocess.run([*dvc.DVC, "repro", stage], cwd=root, check=True)
