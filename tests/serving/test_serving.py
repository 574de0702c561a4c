"""A real server on loopback, through the official client."""

import itertools
import json
import socket
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest
import torch
import uvicorn

from lmkiln.cli.main import main
from lmkiln.cli.model import _model_name
from lmkiln.inference.decoding import Decoder
from lmkiln.inference.sampling import Sampling
from lmkiln.interop.loading import open_model
from lmkiln.serving import engine
from lmkiln.serving.app import create_app, listen
from tests.helpers import (
    Workspace,
    completed,
    plain_log_probabilities,
    random_model,
    stored,
    user,
    wait_until,
)
from tests.interop.published import publish

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # completions
HEADERS = {"Authorization": "Bearer key"}


@pytest.fixture
def model():
    return random_model("llama", 600, context=64)


@contextmanager
def served(decoder, origins=()):
    app = create_app(["m", "folder/m"], worker := engine.Engine(decoder), "key", origins)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with listen("127.0.0.1", 0, protected=True) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        (working := threading.Thread(target=worker.work)).start()
        try:
            with openai.OpenAI(base_url=address, api_key="key", max_retries=0, timeout=120) as made:
                yield made
        finally:
            server.should_exit = True
            thread.join()
            worker.close()
            working.join()


@pytest.fixture
def client(model, tokenizer):
    with served(Decoder(model, tokenizer)) as made:
        yield made


def test_a_completion_whole_and_streamed(client, model, tokenizer):
    assert [gpu.id for gpu in client.models.list()] == [client.models.retrieve("m").id] == ["m"]
    ask = {"model": "m", "prompt": "We the", "max_tokens": 80, "seed": 1, "top_p": 0.9}
    wanted = completed(model, tokenizer, "We the", 80, Sampling(top_p=0.9, seed=1))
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
    wanted = completed(model, tokenizer, transcript, 20, Sampling(0)).lstrip(" ")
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
    idle |= {"stop": "", "model": "folder/m", "n": 1, "frequency_penalty": 0}
    plain, sent = (client.chat.completions.create(**ask | more).choices for more in ({}, idle))
    assert plain == sent
    assert httpx.get(str(client.base_url.join("/health"))).json() == {"status": "ok"}


def test_a_chat_runs_to_the_end_of_the_context(tokenizer):
    with served(Decoder(random_model("llama", 600, context=400), tokenizer)) as client:
        for bound in ({}, {"max_tokens": 10**6}):
            ask = {"model": "m", "messages": [user("Hi")], "temperature": 0} | bound
            answer = client.chat.completions.create(**ask)
            assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (400, "length")


def test_n_choices_are_those_of_successive_seeds_whole_and_streamed(client):
    ask = {"model": "m", "messages": [user("Hi")], "max_tokens": 12}
    alone = [client.chat.completions.create(**ask, seed=5 + n) for n in range(3)]
    wanted = [answer.choices[0].message.content for answer in alone]
    whole = client.chat.completions.create(**ask, seed=5, n=3)
    with client.chat.completions.stream(**ask, seed=5, n=3) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for answer in (whole, streamed):
        assert [x.message.content for x in answer.choices] == wanted and len(set(wanted)) == 3
    made = sum(answer.usage.completion_tokens for answer in alone)
    assert whole.usage.total_tokens == alone[0].usage.prompt_tokens + made
    pairs = client.completions.create(model="m", prompt=["a", "b"], n=2, echo=True).choices
    assert [(x.index, x.text[0]) for x in pairs] == list(enumerate("aabb"))


def test_penalties_lower_the_logits_of_the_replys_tokens(client, model, tokenizer):
    for frequency, presence in ((0.3, 0), (0, 1.5), (-0.5, 0.2)):
        ids, start = [5, 6], 2
        for _ in range(30):
            counts = torch.tensor(ids[start:], dtype=torch.long).bincount(minlength=600)
            logits = model.logits(model(torch.tensor([ids])))[0, -1]
            ids.append(int((logits - frequency * counts - presence * (counts > 0)).argmax()))
        ask = {"model": "m", "prompt": ids[:start], "temperature": 0, "max_tokens": 30}
        penalised = client.completions.create(
            **ask, frequency_penalty=frequency, presence_penalty=presence
        )
        assert penalised.choices[0].text == tokenizer.decode(ids[start:])
        assert penalised.choices != client.completions.create(**ask).choices


def test_a_chats_log_probabilities_are_those_of_its_transcript(client):
    ask = {"model": "m", "seed": 2, "max_tokens": 9}
    plain = client.completions.create(**ask, prompt="User: Hi\nAssistant:", logprobs=0).choices[0]
    ask |= {"messages": [user("Hi")], "logprobs": True, "top_logprobs": 3}
    (choice,) = client.chat.completions.create(**ask).choices
    entries = choice.logprobs.content
    assert [x.logprob for x in entries] == pytest.approx(plain.logprobs.token_logprobs, abs=1e-5)
    assert bytes(n for x in entries for n in x.bytes).decode(errors="replace") == plain.text
    assert all(len(x.top_logprobs) == 3 and x.top_logprobs[0].logprob >= x.logprob for x in entries)
    parts = (x.choices[0].logprobs for x in client.chat.completions.create(**ask, stream=True))
    assert [x.token for part in parts if part for x in part.content] == [x.token for x in entries]


def test_a_response_is_a_chat_whole_and_streamed(client):
    system, ask = {"role": "system", "content": "Be kind."}, {"model": "m", "temperature": 0}
    chat = client.chat.completions.create(**ask, messages=[system, user("Hi")], max_tokens=9)
    ask |= {"instructions": "Be kind.", "max_output_tokens": 9}
    whole = client.responses.create(**ask, input="Hi")
    with client.responses.stream(
        **ask, input=[user([{"type": "input_text", "text": "Hi"}])]
    ) as stream:
        events = list(stream)
    deltas = "".join(x.delta for x in events if x.type == "response.output_text.delta")
    assert (
        whole.output_text
        == deltas
        == events[-1].response.output_text
        == chat.choices[0].message.content
    )
    assert (whole.status, whole.usage.total_tokens) == ("incomplete", chat.usage.total_tokens)
    assert client.responses.create(**ask, input=[user("Hi"), *whole.output, user("So")]).output_text
    for option in ({"previous_response_id": "resp_1"}, {"store": True}):
        with pytest.raises(
            openai.BadRequestError, match=f"{next(iter(option))}: It is not supported"
        ):
            client.responses.create(**ask, input="Hi", **option)


def test_under_load_each_client_gets_what_it_would_alone(model, tokenizer):
    """Lengths are mixed, the cache holds four of them, and every third client hangs up."""
    decoder = Decoder(model, tokenizer, cache_bytes=4 * 64 * 1024)

    def ask(n):
        options = {"prompt": "We " * n, "max_tokens": 10 + 7 * n, "seed": n, "stream": True}
        with client.completions.create(model="m", **options) as chunks:
            read = itertools.islice(chunks, None if n % 3 else 1)
            return "".join(chunk.choices[0].text for chunk in read)

    with served(decoder) as client, ThreadPoolExecutor(24) as pool:
        together = list(pool.map(ask, range(24)))
        assert together == list(map(ask, range(24))) and len(set(together)) > 16
        assert decoder.scheduler.rows.count == 4
        wait_until(lambda: not decoder.scheduler.waiting, "the decoder to be idle")


def test_after_a_failure_the_next_request_is_served(client, model):
    hook = model.blocks[1].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
        client.completions.create(model="m", prompt="We the")
    hook.remove()
    assert client.completions.create(model="m", prompt="We the", seed=0).choices[0].text


def test_what_is_unsupported_or_too_large_is_refused_in_openais_shape(client):
    for options, status, param in (
        ({"n": 0}, 400, "n"),
        ({"n": 200, "prompt": ["a", "b"]}, 400, "prompt"),
        ({"logprobs": 21}, 400, "logprobs"),
        ({"extra_body": {"store": True}}, 400, "store"),
        ({"suffix": "x"}, 400, "suffix"),
        ({"presence_penalty": 2.5}, 400, "presence_penalty"),
        ({"logit_bias": {"5": 1}}, 400, "logit_bias"),
        ({"max_tokens": -1}, 400, "max_tokens"),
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
        assert ("not supported" in refused.value.message) == (
            param in ("store", "suffix", "logit_bias")
        )
    for headers, status in ((HEADERS, 413), ({}, 401)):  # urllib sends it all before it reads
        large = urllib.request.Request(
            f"{client.base_url}completions", b" " * 20 * 2**20, headers | {"Connection": "close"}
        )
        with pytest.raises(urllib.error.HTTPError, match=str(status)) as refused:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(large)
        refused.value.close()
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
def test_a_full_queue_refuses_and_clients_that_leave_end_their_work(
    model, tokenizer, monkeypatch, stream
):
    gate, accepted, submit = threading.Event(), [], engine.Engine.submit

    def noted(self, reply):
        submit(self, reply)
        accepted.append(reply)

    monkeypatch.setattr(engine, "QUEUE_LIMIT", 8)
    monkeypatch.setattr(engine.Engine, "submit", noted)
    model.register_forward_pre_hook(lambda *_: None if gate.wait(120) else 1 / 0)
    body = json.dumps({"model": "m", "max_tokens": 4096, "temperature": 0, "stream": stream})
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer key\r\n"
    head += f"Content-Length: {len(body)}"
    with served(Decoder(model, tokenizer)) as client:
        callers = [socket.create_connection(("127.0.0.1", client.base_url.port)) for _ in range(8)]
        try:
            for caller in callers:
                caller.sendall(f"{head}\r\n\r\n{body}".encode())
            wait_until(lambda: len(accepted) == 8, "a full queue")
            with pytest.raises(openai.RateLimitError):
                client.completions.create(model="m", prompt="")
        finally:
            for caller in callers:
                caller.close()
            wait_until(lambda: all(x.abandoned for x in accepted), "the server to notice")
            gate.set()
        wait_until(lambda: all(x.is_done for x in accepted), "room in the queue")
        assert max(len(x.choices[0].completion.generation.tokens) for x in accepted) <= 1
        assert client.completions.create(model="m", prompt="", seed=0).usage.completion_tokens == 16


def test_a_model_is_named_after_its_workspace_folder_or_repository():
    paths = ["/a/poems/artifacts/model", "/a/poems/artifacts/chat/model/", "~/tiny/", "hf:org/name"]
    assert list(map(_model_name, paths)) == ["poems", "poems-chat", "tiny", "org/name"]


def test_another_address_needs_a_key(capsys, monkeypatch):
    monkeypatch.delenv("LMKILN_API_KEY", raising=False)
    assert main(["serve", "nowhere", "--host", "0.0.0.0"]) == 2
    assert "LMKILN_API_KEY" in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_serves_on_loopback_and_stops(model, tokenizer, tmp_path):
    stored(model, tokenizer, tmp_path / "m")
    with Workspace(tmp_path).start(
        "lmkiln", "serve", "m", "--port", "0", "--name", "mine"
    ) as process:
        try:
            address = process.stdout.readline().split()[-1]
            assert address.startswith("http://127.0.0.1:")
            client = openai.OpenAI(base_url=address, api_key="none")
            assert [x.id for x in client.models.list()] == ["mine"]
            assert client.completions.create(model="m", prompt="x", seed=0).usage.total_tokens == 17
        finally:
            process.terminate()
        assert "Traceback" not in process.stdout.read()


def test_a_model_on_transformers_code_gives_its_replies_to_several_clients(pieces, tmp_path):
    peer, theirs = publish(tmp_path, pieces, "gemma3", vocab_size=602)
    talks = [[user("We the people " * n)] for n in (1, 6, 3)]
    with served(Decoder(*open_model(str(tmp_path)))) as client, ThreadPoolExecutor() as pool:
        options = {"model": "m", "temperature": 0, "max_tokens": 12}
        asked = [pool.submit(client.chat.completions.create, messages=x, **options) for x in talks]
        replies = [x.result().choices[0].message.content for x in asked]
    for talk, reply in zip(talks, replies, strict=True):
        prompt = theirs.apply_chat_template(talk, add_generation_prompt=True, return_tensors="pt")
        ids = peer.generate(**prompt, max_new_tokens=12)[0, prompt.input_ids.size(1) :]
        assert reply.strip() == theirs.decode(ids).strip() != ""
