"""Make a release's fixtures with that release's own code, which comes from git's history.

    python -m tests.migrations.make_fixtures COMMIT

fixtures/COMMIT.json has the hashes of its recipes for many versions of params.yaml.
fixtures/COMMIT.tar.xz has a workspace as `finished/`, the same with a second run that was stopped
as `unfinished/`, and their remote as `storage/`.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.helpers import Workspace, conversations, live_steps, wait_until, write_lines

FIXTURES = Path(__file__).with_name("fixtures")
FIRST = "308cee8"
SHORT_PARAMS = """# Written by hand, so most keys have their defaults.
data:
  source: texts  # my own
  val_tokens: 600
tokenizer:
  vocab_size: 280
model:
  width: 16
  context: 32
train:
  tokens: 5120
  batch_tokens: 256
sample:
  max_tokens: 8
hardware: {tune_seconds: 0, precision: fp32, processes: 1}
checkpoint:
  keep: 1
"""
# What the first release lacked: a mixture, cleaning, a chat, and code and a stage of the user's.
LATER_KEYS = [
    "data.mix=[{name: a, source: texts, weight: 2}, {name: b, source: more}]",
    "data.dedup=exact",
    "data.filter=tidy.py:tidy",
    "model.layers=1",
    "model.context=64",
    "chat.source=talks.jsonl",
    "chat.epochs=1",
    "custom.count.unit=bytes",
]
COUNT_STAGE = """from pathlib import Path

from lmkiln.stage import Recipe, paths, run_stage, write_text


def main():
    size = (paths.MODEL / "model.safetensors").stat().st_size
    write_text(Path("artifacts/count.txt"), f"{size} {Recipe('count').settings['count']['unit']}")


if __name__ == "__main__":
    run_stage(main)
"""
COUNT_ENTRY = """  count:
    cmd: exec python -m stages.count
    deps: [artifacts/recipe/count.json, artifacts/model]
    outs: [artifacts/count.txt]

plots:"""
VARIANTS = [
    "{}",
    "{model: {init: 'hf:org/name'}, train: {optimizer: adamw}}",
    "{model: {init: 'hf:org/name', layers: 2, lora_rank: 4}, export: {formats: []}}",
    "{data: {source: fineweb, tokens: 1B}, tokenizer: {source: gpt2}, eval: {tasks: [lambada]}}",
]
LATER_VARIANTS = [
    "{data: {seed: 1, decontaminate: true}, eval: {tasks: [piqa], shots: 2, limit: 9}}",
    "{data: {tokens: 1M, mix: [{name: a, source: fineweb, final_weight: 3}, "
    "{name: b, source: 'hf:org/name', split: test, sampling: spread}], dedup: near}}",
    "{model: {mlp_width: 512, head_size: 32, dropout: 0.1}, train: {epochs: 2, patience: 3}}",
    "{train: {tokens: 2M, lineage: [{tokens: 1000000, data_tokens: 500000, shards: abc}]}}",
    "{tokenizer: {kind: sentencepiece}, chat: {source: demo, lr: 0.001}, sample: {questions: [a]}}",
]
PRINT_RECIPES = """
import hashlib, json, pathlib, sys
from lmkiln.pipeline{0}.params_file import load_params, preset_values, set_params
from lmkiln.pipeline{0}.recipes import recipe_texts
root, found = pathlib.Path(), dict()
params = root / "params.yaml"
for text in json.loads(sys.argv[1]) + [x.read_text() for x in sorted(root.glob("presets/*"))]:
    params.write_text(text)
    texts = recipe_texts(load_params(root), root).items()
    found[text] = dict((stage, hashlib.md5(x.encode()).hexdigest()) for stage, x in texts)
print(json.dumps(found, indent=1))
"""


def write_documents(folder, seed):
    draw = random.Random(seed)
    words = ["".join(draw.choices("aeioubdklmnst", k=draw.randint(2, 6))) for _ in range(60)]
    folder.mkdir()
    for number in range(30):
        (folder / f"{number}.txt").write_text(" ".join(draw.choices(words, k=150)) + ".\n")


def commit(workspace):
    workspace.call("git", "add", "--all", "--", ":!texts", ":!more")
    workspace.call("git", "commit", "-qm", "Record the results")


def make_workspaces(release, source, folder):
    Workspace(folder, PYTHONPATH=str(source)).lmkiln("init", "unfinished")
    old = Workspace(root := folder / "unfinished", PYTHONPATH=str(source))
    (folder / "storage/files").mkdir(parents=True)
    old.dvc("remote", "add", "--default", "storage", "../storage")
    old.dvc("remote", "modify", "storage", "verify", "true")
    (root / "params.yaml").write_text(SHORT_PARAMS)
    (root / "presets/mine.yaml").write_text("train:\n  seed: 7\n")
    write_documents(root / "texts", 0)
    if release != FIRST:
        write_documents(root / "more", 1)
        write_lines(root / "talks.jsonl", ({"messages": turns} for turns in conversations(60)))
        (root / "tidy.py").write_text("def tidy(text):\n    return text.strip()\n")
        (root / "stages/count.py").write_text(COUNT_STAGE)
        graph = root / "dvc.yaml"
        graph.write_text(graph.read_text().replace("plots:", COUNT_ENTRY))
        old.lmkiln("set", *LATER_KEYS)
    old.lmkiln("run", "--note", "before the upgrade")
    commit(old)
    shutil.copytree(root, folder / "finished")

    old.lmkiln("set", "train.tokens=51200")
    with old.start("lmkiln", "run", "train") as process:
        wait_until(lambda: process.poll() is not None or live_steps(root) > 5, "steps")
        process.terminate()
        process.communicate()
    assert 5 < live_steps(root) < 200
    commit(old)


def without_local_traces(entry):
    """Leave out caches, logs and whatever else names the machine that made the fixture."""
    local = {"__pycache__", "logs", "tmp", "progress", "hooks", "job.json"}
    entry.uname = entry.gname = ""
    return None if local & set(Path(entry.name).parts) else entry


def main(release):
    with tempfile.TemporaryDirectory() as name:
        checkout, folder = Path(name, "checkout"), Path(name, "made")
        checkout.mkdir(), folder.mkdir()
        archive = subprocess.check_output(["git", "archive", release])
        subprocess.run(["tar", "x"], input=archive, cwd=checkout, check=True)
        (config := Path(name, ".gitconfig")).write_text("[user]\nname=test\nemail=test@example.com")
        os.environ |= {"HOME": name, "GIT_CONFIG_GLOBAL": str(config)}
        make_workspaces(release, checkout / "src", folder)
        with tarfile.open(FIXTURES / f"{release}.tar.xz", "w:xz") as packed:
            for made in sorted(folder.iterdir()):
                packed.add(made, made.name, filter=without_local_traces)

        variants = VARIANTS if release == FIRST else VARIANTS + LATER_VARIANTS
        script = PRINT_RECIPES.format("" if release == FIRST else ".recipe")
        old = Workspace(checkout, PYTHONPATH=str(checkout / "src"))
        hashes = old.call("python", "-c", script, json.dumps(variants))
        (FIXTURES / f"{release}.json").write_text(hashes)


if __name__ == "__main__":
    main(sys.argv[1])
