"""llama.cpp's server and Ollama, on loopback."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import httpx
import pytest

from tests.helpers import free_port, wait_until

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-server"), reason="`make test-all` fetches llama.cpp"
)
needs_ollama = pytest.mark.skipif(
    not shutil.which("ollama"), reason="`make test-all` fetches Ollama"
)
GREEDY = {"temperature": 0, "repeat_penalty": 1, "num_thread": 1}


@contextmanager
def _serving(command, port, health, env=None):
    with (
        subprocess.Popen(command, env=env) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as api,
    ):

        def ready():
            assert server.poll() is None
            try:
                return api.get(health).is_success
            except httpx.TransportError:
                return False

        try:
            wait_until(ready, command[0])
            yield api
        finally:
            server.terminate()


def llama_cpp(file):
    exact = "--cache-type-k f32 --cache-type-v f32 --flash-attn off --threads 1 --offline"
    options = f"--host 127.0.0.1 --port {(port := free_port())} {exact}"
    return _serving(["llama-server", "-m", file, *options.split()], port, "/health")


def ollama_server(home):
    """Return the environment in which `ollama` finds the server, and the server."""
    env = os.environ | {"OLLAMA_HOST": f"127.0.0.1:{(port := free_port())}", "HOME": str(home)}
    env |= {"OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}
    return env, _serving(["ollama", "serve"], port, "/api/tags", env)


@contextmanager
def ollama(folder, home):
    """Serve the folder's Modelfile as `mine`. Yields a client, and a way to run the command."""
    env, server = ollama_server(home)

    def command(*words):
        options = {"env": env, "cwd": folder, "stdin": subprocess.DEVNULL, "text": True}
        return subprocess.check_output(["ollama", *words], **options)

    with server as api:
        command("create", "mine")
        yield api, command
