"""What the `finetune-gpt2` preset gains on a text, and the memory that its adapters save."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from lmkiln.console import say
from lmkiln.data.shards.format import open_stream
from lmkiln.evaluation.validation import score
from lmkiln.interop.loading import open_model
from lmkiln.recipe.params_file import set_params
from lmkiln.runner.workspaces import create_workspace
from lmkiln.workspace import paths


def run(root: Path, settings: dict[str, Any]) -> Any:
    set_params(root, settings)
    subprocess.run([sys.executable, "-m", "lmkiln", "run"], cwd=root, check=True)
    return json.loads((root / paths.TRAIN / "metrics.json").read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    text = parser.parse_args().text.resolve()
    with tempfile.TemporaryDirectory() as folder:
        create_workspace(root := Path(folder, "w"), "finetune-gpt2")
        started = time.perf_counter()
        training = run(root, {"data.source": str(text), "data.sampling": "head"})
        seconds = time.perf_counter() - started
        after = json.loads((root / paths.EVAL_METRICS).read_bytes())["val_loss"]
        base, tokenizer = open_model(str(root / paths.BASE))
        before = score(base, open_stream(root / paths.VAL_SHARDS, tokenizer.hash))["val_loss"]
        del base

        pins = {"train.tokens": 4096, "hardware.micro_batch": 1, "hardware.compile": False}
        peaks = [run(root, pins | {"model.lora_rank": n})["peak_memory_gb"] for n in (16, 0)]
    say(f"validation loss: {before:.3f} before, {after:.3f} after")
    say(f"time: {training['seconds']} s in steps, {seconds:.0f} s in all")
    say(f"peak memory at micro-batch 1: {peaks[0]:.2f} GB with adapters, {peaks[1]:.2f} GB without")


if __name__ == "__main__":
    main()
