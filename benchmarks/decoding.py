"""Generating and serving on this machine, beside transformers and llama.cpp's server.

Each pair has the same precision, prompts and number of tokens. llama-server is run if it is on
PATH. transformers imports torch first, so both have OpenMP's own default for waiting threads.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import httpx
from tenacity import retry, stop_after_delay, wait_fixed
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmkiln
from lmkiln.console import say, table
from lmkiln.hardware.host import cores
from lmkiln.hardware.process import DTYPES

TOPICS = ("a lighthouse", "two foxes", "the first train", "a lost key", "winter", "a baker")
ROUNDS = 3


def prompts(count: int, words: int = 0) -> list[str]:
    """Different from their first token, so that none shares work with another."""
    return [
        f"{n}. {'The road went on. ' * (words // 4)}A long story about {TOPICS[n % 6]}. Once upon"
        for n in range(count)
    ]


def fastest(*works: Callable[[], int]) -> list[float]:
    """Run them in turns, and return each one's best tokens/s. Each returns its tokens."""
    best = [0.0] * len(works)
    for _ in range(ROUNDS):
        for n, work in enumerate(works):
            started, tokens = time.perf_counter(), work()
            best[n] = max(best[n], tokens / (time.perf_counter() - started))
    return best


def beside_transformers(name: str, precision: Any, tokens: int) -> Iterator[list[str]]:
    ours = lmkiln.load(name if Path(name).is_dir() else f"hf:{name}", precision=precision)
    peer: Any = AutoModelForCausalLM.from_pretrained(name, dtype=DTYPES[precision])
    peer.to(ours.module.device)
    tokenizer: Any = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token, texts = tokenizer.eos_token, {}

    def counted(who: str, made: list[str]) -> int:
        texts[who] = made
        return sum(len(ours.tokenizer.encode(text)) for text in made)

    def mine(asked: list[str]) -> int:
        ours.generate(["Forget the prompts."] * len(asked), max_tokens=1)  # or they would be reused
        return counted("ours", ours.generate(asked, max_tokens=tokens, temperature=0))

    def theirs(asked: list[str]) -> int:
        given = tokenizer(asked, return_tensors="pt", padding=True).to(peer.device)
        made = peer.generate(**given, max_new_tokens=tokens, do_sample=False)
        made = made[:, given.input_ids.size(1) :]
        return counted("theirs", tokenizer.batch_decode(made, skip_special_tokens=True))

    for rows, words in ((1, 0), (1, 800), (32, 0)):
        asked = prompts(rows, words)
        rate, other = fastest(partial(mine, asked), partial(theirs, asked))
        same = sum(a == b for a, b in zip(*texts.values(), strict=True))
        case = f"{rows} x {len(ours.tokenizer.encode(asked[0]))} tokens"
        yield [precision, case, f"{rate:.0f}", f"{other:.0f}", f"{rate / other:.2f}", str(same)]


@contextmanager
def serving(command: list[str]) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    # Importing lmkiln sets this, and each server should have its own default.
    env = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}
    with (
        subprocess.Popen(
            command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as api,
    ):
        try:
            patient = retry(stop=stop_after_delay(120), wait=wait_fixed(0.5))
            patient(lambda: api.get("/health").raise_for_status())()
            yield api
        finally:
            server.terminate()


def served(api: httpx.Client, clients: int, tokens: int) -> int:
    """Stream a sampled reply to each client, and count the tokens."""

    def ask(prompt: str) -> int:
        body = {"prompt": prompt, "max_tokens": tokens, "seed": 0, "temperature": 0.8, "top_k": 50}
        body |= {"top_p": 1, "min_p": 0, "stream": True, "stream_options": {"include_usage": True}}
        with api.stream("POST", "/v1/completions", json=body) as response:
            *_, last = (line for line in response.iter_lines() if "completion_tokens" in line)
        return int(json.loads(last.removeprefix("data: "))["usage"]["completion_tokens"])

    with ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(ask, prompts(clients)))


def servers(name: str, precision: str, tokens: int) -> Iterator[list[str]]:
    ours = [sys.executable, "-m", "lmkiln", "serve", f"hf:{name}", "--precision", precision]
    commands = {f"lmkiln, {precision}": ours}
    with tempfile.TemporaryDirectory() as folder:
        if shutil.which("llama-server"):
            kind: Any = "none" if precision == "fp32" else "f16"
            out = lmkiln.load(f"hf:{name}").export("gguf", Path(folder, "out"), quantize=kind)
            options = f"--parallel 8 --ctx-size 8192 --threads {cores()} --offline".split()
            peer = ["llama-server", "-m", str(out / "model.gguf"), *options]
            commands[f"llama-server, {'fp32' if kind == 'none' else 'fp16'}"] = peer
        for server, command in commands.items():
            with serving(command) as api:
                one, eight = fastest(*(partial(served, api, n, tokens) for n in (1, 8)))
            yield [server, f"{one:.0f}", f"{eight:.0f}", f"{eight / one:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", action="append", choices=["fp32", "bf16", "fp16"])
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()
    cases = [(options.model, each, options.tokens) for each in options.precision or ["fp32"]]
    greedy = [row for case in cases for row in beside_transformers(*case)]
    loaded = [row for case in cases for row in servers(*case)]
    table([["", "prompts", "tokens/s", "transformers", "ratio", "same texts"], *greedy])
    say()
    table([["server", "1 client", "8 clients", "ratio"], *loaded])


if __name__ == "__main__":
    main()
