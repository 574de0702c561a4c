"""Small models and workspaces that many tests share."""

import contextlib
import json
import os
import random
import re
import shutil
import socket
import subprocess
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import psutil
import torch

from lmkiln.data.corpus.demo import demo_documents
from lmkiln.data.tokenizer.chatml import with_chatml
from lmkiln.data.tokenizer.tokenizers import CHAT_TOKENS
from lmkiln.inference.batch import Generation
from lmkiln.inference.completion import Completion, Settings
from lmkiln.inference.decoding import Decoder
from lmkiln.model.adapters import with_tokens
from lmkiln.model.config import ModelConfig
from lmkiln.model.ejected import model_source
from lmkiln.model.store import fill, save_model, stored_weights
from lmkiln.model.transformer import Transformer
from lmkiln.pipeline.recipes import start_run
from lmkiln.recipe.params_file import parse_assignments, set_params
from lmkiln.runner.workspaces import create_workspace
from lmkiln.workspace.dvc import environment

ARCHS = ["modern", "gpt2", "llama", "speedrun", "lfm2", "speedrun2", "speedrun3"]
TINY = [
    "data.tokens=60K",
    "data.val_tokens=1K",
    "tokenizer.vocab_size=300",
    "model.layers=1",
    "model.width=32",
    "model.context=32",
    "train.batch_tokens=256",
    "train.tokens=5120",
    "sample.max_tokens=8",
    "hardware.tune_seconds=0",
    "hardware.precision=fp32",  # so that tolerances hold on every CPU
]
# The quickest ways to prepare data, for tests that are about something else.
QUICK_DATA = [
    "data.sampling=head",
    "data.dedup=none",
    "tokenizer.train_pattern=gpt2",
    "tokenizer.chat_tokens=false",
    "sample.prompts=[The state of our Union is, We must]",
]
_PORTS = cycle(random.SystemRandom().sample(range(12_000, 32_000, 10), 2000))


def random_model(arch, vocab_size=300, **keys):
    """Every weight is disturbed, since a zero projection would hide what lies before it."""
    keys = {"layers": 2, "heads": 4, "width": 64, "context": 32} | keys
    model = Transformer(ModelConfig(arch=arch, **keys).shape(vocab_size))
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1)
    return model


def ejected_source(arch):
    return model_source(ModelConfig(arch=arch, copy_start=True).shape(1))


def attention_on(device):
    """A fused kernel that takes fp32 and any mask there."""
    return {"cpu": "flash", "cuda": "efficient"}.get(device.type, "math")


def read_log(root):
    lines = (root / "artifacts/train/log.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def wait_until(condition, what, seconds=180, every=0.02):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(every)
    return result


def require_success(processes, seconds=400):
    """Wait for processes that depend on each other. If one fails, end the others."""

    def are_over():
        codes = [process.poll() for process in processes]
        return any(codes) or None not in codes

    try:
        wait_until(are_over, "the processes to end", seconds)
        assert [process.returncode for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.terminate()
            process.wait()


class Workspace:
    """A real workspace, driven through the real commands, here or on a `host` of the test's."""

    def __init__(self, root, host=None, **variables):
        self.root, self.host, self.variables = root, host, variables

    @classmethod
    def create(cls, root, *assignments, **variables):
        create_workspace(root, "demo")
        workspace = cls(root, **variables)
        pinned = "hardware.matmul=default"  # or each probe would choose
        unlimited = "train.max_epochs=none"  # runs that are to be interrupted must last
        workspace.set(*TINY, *QUICK_DATA, pinned, unlimited, *assignments)
        return workspace

    def set(self, *assignments):
        set_params(self.root, parse_assignments(assignments))

    def start(self, program, *arguments, **options):
        # lmkiln must work unactivated; plain dvc needs this environment's python on PATH.
        variables = os.environ | self.variables | (environment() if program == "dvc" else {})
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
        within = self.host.within(self.root) if self.host else ()
        return subprocess.Popen(
            [*within, shutil.which(program, path=environment()["PATH"]), *arguments],
            cwd=self.root,
            env=variables,
            **options,
        )

    def call(self, program, *arguments, code=0):
        with self.start(program, *arguments) as process:
            output = process.communicate()[0]
        assert process.returncode == code, output
        return output

    def lmkiln(self, *arguments, code=0):
        return self.call("lmkiln", *arguments, code=code)

    def dvc(self, *arguments, code=0):
        return self.call("dvc", *arguments, code=code)

    def read(self, name):
        return json.loads((self.root / "artifacts" / name).read_bytes())

    def weights(self):
        return (self.root / "artifacts/model/model.safetensors").read_bytes()


def stages_run(output):
    """The stages that DVC executed, apart from the two that always run."""
    started = (line for line in output.splitlines() if line.startswith("Running stage '"))
    timed = re.findall(r"^(\S+) +(?:done in|failed after|stopped after) \d", output, re.MULTILINE)
    return {*(line.split("'")[1] for line in started), *timed} - {"recipe", "probe"}


def stale_stages(workspace):
    """Why each stale stage is so, as `lmkiln status` tells it."""
    lines = workspace.lmkiln("status").splitlines()
    assert any(line.startswith("train ") for line in lines)
    return dict(map(str.strip, line.split("stale:")) for line in lines if "stale:" in line)


def write_recipes(root):
    with contextlib.chdir(root):
        start_run(Path())


def live_steps(root):
    """How far the workspace's running job has got."""
    logs = (root / ".lmkiln/checkpoints").glob("*/log.jsonl")
    newest = max(logs, key=lambda path: path.stat().st_mtime, default=None)
    return newest.read_text().count("\n") if newest else 0


def family(process):
    """A command's descendants, by the module that each runs."""
    found = {}
    for child in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error, ValueError):
            words = child.cmdline()
            found.setdefault(words[words.index("-m") + 1], []).append(child)
    return found


def free_port():
    """One below those that the system gives to outgoing connections, which might take it first."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port := next(_PORTS)))
            return port


def corpus_documents(folder, split):
    from lmkiln.data.corpus.splits import read_groups

    return [document for group in read_groups(folder, split) for document in group]


def stored(model, tokenizer, folder):
    folder.mkdir(parents=True, exist_ok=True)
    save_model(model, tokenizer.hash, folder)
    tokenizer.save(folder)
    return folder


def plain_log_probabilities(model, ids):
    """Of each token after the first, from one forward pass."""
    ids = torch.tensor(ids)
    with torch.no_grad():
        return model.logits(model(ids[None, :-1]))[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def conversations(count, seed=0):
    """Short ones, of one or two rounds, whose replies repeat a word of the question."""
    draw, words, result = (
        random.Random(seed),
        ["the", "of", "and", "to", "in", "that", "our", "for"],
        [],
    )
    for _ in range(count):
        result.append([])
        for _ in range(draw.choice((1, 1, 2))):
            said = draw.choices(words, k=draw.randint(1, 4))
            reply = " ".join(said[:1] * draw.randint(1, 3)) + "."
            result[-1] += [user(" ".join(said) + "?"), assistant(reply)]
    return result


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def write_texts(folder):
    folder.mkdir()
    for number, document in enumerate(islice(demo_documents(), 60, 66)):
        (folder / f"{number}.txt").write_text(document)
    return folder


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def generated(model, tokenizer, prompt, tokens, sampling):
    return Decoder(model, tokenizer).run([Generation(prompt, tokens, sampling)])[0]


def completed(model, tokenizer, prompt, tokens, sampling):
    return "".join(Completion(Decoder(model, tokenizer), prompt, Settings(tokens, sampling)))


def scripted(monkeypatch, script):
    """Make every model say `script(prompt)`, through the real decoder. Returns the prompts."""
    prompts, add = [], Decoder.add

    def forced(decoder, generation):
        prompts.append(generation.prompt)
        ids = [*script(generation.prompt), decoder.tokenizer.end_of_text]

        def bias(tokens):
            return np.float32(1e4) * (np.arange(decoder.vocab_size) == ids[len(tokens)])

        generation.biases.append(bias)
        add(decoder, generation)

    monkeypatch.setattr(Decoder, "add", forced)
    return prompts


def with_template(model, tokenizer):
    """The model and its tokenizer with ChatML, as tuning starts from them."""
    chatml = with_chatml(tokenizer)
    return grown(
        model, chatml.vocab_size, [chatml.special_ids[x] for x in CHAT_TOKENS], chatml.end_of_text
    ), chatml


@torch.no_grad()
def grown(model, vocab_size, new, like):
    shape, tables = with_tokens(
        model.shape, weights := stored_weights(model), vocab_size, new, like
    )
    fill(stored_weights(model := Transformer(shape)), weights | tables, Path())
    return model
