"""A real server on loopback, through the official client."""

import itertools
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest
import uvicorn

from lmkiln.cli.main import main
from lmkiln.inference import completion
from lmkiln.inference.completion import Completion
from lmkiln.inference.decoding import Sampling
from lmkiln.serving.app import create_app, listen
from lmkiln.serving.engine import QUEUE_LIMIT, Engine
from tests.helpers import Workspace, plain_log_probabilities, random_model, stored, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # completions
HEADERS = {"Authorization": "Bearer key"}


@pytest.fixture
def model():
    return random_model("llama", 600, context=64)


@contextmanager
def served(model, tokenizer, origins=()):
    server = uvicorn.Server(
        uvicorn.Config(create_app("m", model, tokenizer, "key", origins), log_level="error")
    )
    with listen("127.0.0.1", 0, protected=True) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            with openai.OpenAI(base_url=address, api_key="key", max_retries=0, timeout=120) as made:
                yield made
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def client(model, tokenizer):
    with served(model, tokenizer) as made:
        yield made


def test_a_completion_whole_and_streamed(client, model, tokenizer):
    assert [gpu.id for gpu in client.models.list()] == [client.models.retrieve("m").id] == ["m"]
    ask = {"model": "m", "prompt": "We the", "max_tokens": 80, "seed": 1, "top_p": 0.9}
    wanted = "".join(Completion(model, tokenizer, "We the", 80, Sampling(top_p=0.9, seed=1)))
    whole = client.completions.create(**ask, n=1, presence_penalty=0, logprobs=None)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (wanted, "length")
    read = len(tokenizer.encode("We the"))
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (read, read + 80)

    *chunks, last = client.completions.create(
        **ask, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == wanted and len(chunks) > 20
    assert chunks[-1].choices[0].finish_reason == "length" and last.usage == whole.usage

    stopped = client.completions.create(**ask, stop=wanted[30:36]).choices[0]
    assert (stopped.text, stopped.finish_reason) == (wanted[:30], "stop")
    unseeded = {client.completions.create(model="m", prompt="").choices[0].text for _ in range(3)}
    assert len(unseeded) > 1


def test_chat_continues_a_plain_transcript(client, model, tokenizer):
    messages = [
        {"role": "system", "content": "Be kind."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    ask = {"model": "m", "messages": messages, "max_completion_tokens": 20, "temperature": 0}
    transcript = "System: Be kind.\nUser: Hi\nAssistant:"
    wanted = "".join(Completion(model, tokenizer, transcript, 20, Sampling(0)))
    message = client.chat.completions.create(**ask).choices[0].message
    assert (message.role, message.content) == ("assistant", wanted)
    with client.chat.completions.stream(**ask) as stream:
        deltas = [event.delta for event in stream if event.type == "content.delta"]
    assert "".join(deltas) == wanted


def test_prompts_as_ids_are_echoed_with_their_log_probabilities(client, model, tokenizer):
    prompts = [tokenizer.encode(text) for text in ("We the people", "Déjà vu, 日本")]
    ask = {"model": "m", "temperature": 0, "max_tokens": 1, "logprobs": 1, "echo": True}
    choices = client.completions.create(prompt=prompts, **ask).choices
    for index, (ids, choice) in enumerate(zip(prompts, choices, strict=True)):
        first, *values, last = choice.logprobs.token_logprobs
        assert (choice.index, first) == (index, None) and choice.text.startswith(
            tokenizer.decode(ids)
        )
        assert values == pytest.approx(plain_log_probabilities(model, ids).tolist(), abs=1e-5)
        tops = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
        assert tops[-1] == last and all(map(float.__ge__, tops, values)) and tops[:-1] != values
    scored = client.completions.create(prompt="We the people", **ask | {"max_tokens": 0}).choices[0]
    assert "".join(scored.logprobs.tokens) == scored.text == "We the people"
    chunks = client.completions.create(prompt=prompts[0], stream=True, **ask)
    parts = [x.choices[0].logprobs.token_logprobs for x in chunks if x.choices[0].logprobs]
    assert list(itertools.chain(*parts)) == choices[0].logprobs.token_logprobs


def test_options_that_change_nothing_are_taken(client):
    ask = {
        "model": "m",
        "messages": [{"role": "user", "content": "Hi"}],
        "seed": 0,
        "max_tokens": 9,
    }
    idle = {"tools": [], "tool_choice": "auto", "store": False, "parallel_tool_calls": True}
    idle |= {"response_format": {"type": "text"}, "metadata": {"chat": "1"}, "logprobs": False}
    plain, sent = (client.chat.completions.create(**ask, **more).choices for more in ({}, idle))
    assert plain == sent
    with pytest.raises(openai.BadRequestError, match="tools"):
        client.chat.completions.create(
            **ask, tools=[{"type": "function", "function": {"name": "f"}}]
        )


def test_sixteen_clients_each_get_what_they_would_alone(client):
    def ask(n):
        reply = client.completions.create(model="m", prompt="We " * n, max_tokens=40, seed=n)
        return reply.choices[0].text

    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(ask, range(16)))
    assert together == list(map(ask, range(16))) and len(set(together)) == 16


def test_what_is_unsupported_or_too_large_is_refused_in_openais_shape(client):
    for options, status, param in (
        ({"n": 2}, 400, "n"),
        ({"logprobs": 21}, 400, "logprobs"),
        ({"extra_body": {"store": True}}, 400, "store"),
        ({"suffix": "x"}, 400, "suffix"),
        ({"presence_penalty": 0.5}, 400, "presence_penalty"),
        ({"logit_bias": {"5": 1}}, 400, "logit_bias"),
        ({"max_tokens": 4097}, 400, "max_tokens"),
        ({"temperature": -1}, 400, "temperature"),
        ({"prompt": ["a", 1]}, 400, "prompt"),
        ({"prompt": [600]}, 400, "prompt"),
        ({"prompt": [-1]}, 400, "prompt"),
        ({"prompt": "x " * 100}, 400, "prompt"),
        ({"model": "other"}, 404, "model"),
        ({"prompt": "x" * 2**20}, 413, None),
        ({"extra_headers": {"Authorization": "Bearer wrong"}}, 401, None),
    ):
        with pytest.raises(openai.APIStatusError) as refused:
            client.completions.create(**{"model": "m", "prompt": "x"} | options)
        assert (refused.value.status_code, refused.value.param) == (status, param)
    for path, body, status in (
        ("completions", b"{", 400),
        ("completions", b"[" * 100_000, 400),
        ("completions", b'{"model": "m", "prompt": "\\ud800"}', 400),
        ("completions", iter([b" " * 2**20, b"{}"]), 413),
        ("chat/completions", b'{"model": "m", "messages": []}', 400),
        ("embeddings", b"{}", 404),
    ):
        response = httpx.post(f"{client.base_url}{path}", content=body, headers=HEADERS)
        assert response.status_code == status and response.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_clients_that_leave_end_their_work(client, monkeypatch, stream):
    gate, steps, accepted = threading.Event(), itertools.count(), []

    def endless(*_):
        while gate.wait(120) and next(steps) >= 0:
            yield 97

    def noted(self, pieces, original=Engine.submit):
        accepted.append(reply := original(self, pieces))
        return reply

    monkeypatch.setattr(completion, "generate", endless)
    monkeypatch.setattr(Engine, "submit", noted)
    body = json.dumps({"model": "m", "max_tokens": 4096, "stream": stream})
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer key\r\n"
    head += f"Content-Length: {len(body)}"
    callers = [
        socket.create_connection(("127.0.0.1", client.base_url.port)) for _ in range(QUEUE_LIMIT)
    ]
    try:
        for caller in callers:
            caller.sendall(f"{head}\r\n\r\n{body}".encode())
        wait_until(lambda: len(accepted) == QUEUE_LIMIT, "a full queue")
        with pytest.raises(openai.RateLimitError):
            client.completions.create(model="m", prompt="")
    finally:
        for caller in callers:
            caller.close()
        client.models.list()  # the server has now had its turn at the closed connections
        gate.set()

    def has_room():
        try:
            return client.completions.create(model="m", prompt="", max_tokens=2)
        except openai.RateLimitError:
            return None

    assert wait_until(has_room, "room in the queue").choices[0].text == "aa"
    assert next(steps) < 4096


def test_another_address_needs_a_key(capsys, monkeypatch):
    monkeypatch.delenv("LMKILN_API_KEY", raising=False)
    assert main(["serve", "nowhere", "--host", "0.0.0.0"]) == 2
    assert "LMKILN_API_KEY" in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_serves_on_loopback_and_stops(model, tokenizer, tmp_path):
    stored(model, tokenizer, tmp_path / "m")
    with Workspace(tmp_path).start("lmkiln", "serve", "m", "--port", "0") as process:
        try:
            address = process.stdout.readline().split()[-1]
            assert address.startswith("http://127.0.0.1:")
            client = openai.OpenAI(base_url=address, api_key="none")
            assert client.completions.create(model="m", prompt="x", seed=0).usage.total_tokens == 17
        finally:
            process.terminate()
        assert "Traceback" not in process.stdout.read()
