"""The server: OpenAI's routes, and a chat page."""

import asyncio
import base64
import hashlib
import ipaddress
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse, JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from lmkiln.console import say
from lmkiln.errors import LmkilnError
from lmkiln.serving.answers import Answer
from lmkiln.serving.choices import Choice, Chooser
from lmkiln.serving.engine import Engine, Reply
from lmkiln.serving.protocol import BODY_LIMIT, ApiError, ChatOptions, Options, TextOptions
from lmkiln.serving.responses import ResponseAnswer, ResponseOptions

CONNECTION_LIMIT = 512
KEPT_CHATS = 8  # the cache keeps at least this many conversations, if it has the memory
DISCARD_SECONDS = 10  # for the rest of a body that is refused

Asked = TypeVar("Asked", bound=Options)


def create_app(
    names: Sequence[str], engine: Engine, api_key: str | None, origins: Sequence[str] = ()
) -> FastAPI:
    """Make the server. The first name is the model's id. Pages at `origins` may call it."""
    name, chooser, tokenizer = names[0], Chooser(engine.decoder), engine.decoder.tokenizer
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "lmkiln"}
    card["max_model_len"] = engine.decoder.context  # as vLLM names it
    watchers: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly

    async def authorise(request: Request) -> None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if api_key and not secrets.compare_digest(given, f"Bearer {api_key}".encode()):
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    def require_model(asked: str | None) -> None:
        if asked and asked not in names:
            raise ApiError(404, f"This server has only {name}.", "model", "model_not_found")

    async def submit(
        request: Request, kind: type[Asked], choose: Callable[[Asked], list[Choice]]
    ) -> tuple[Asked, Reply]:
        require_model((options := kind.parse(await _body(request))).model)
        choices = await asyncio.to_thread(choose, options)
        engine.submit(reply := Reply(choices, is_streamed=options.stream))
        watchers.add(watcher := asyncio.create_task(_abandon_on_disconnect(request, reply)))
        watcher.add_done_callback(watchers.discard)
        return options, reply

    app = FastAPI(openapi_url=None, dependencies=[Depends(authorise)])
    if origins:
        app.add_middleware(CORSMiddleware, origins, ["GET", "POST"], allow_headers=["*"])
    # Plain routes, which need no key: they have no data, and the page prompts for the key.
    app.add_route("/", _chat_page)
    app.add_route("/health", lambda _: JSONResponse({"status": "ok"}))

    @app.exception_handler(ApiError)
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: ApiError | HTTPException) -> Response:
        await _discard_body(request)
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, error.detail)
        return JSONResponse(error.body, error.status)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{asked:path}")
    async def one_model(asked: str) -> Response:
        require_model(asked)
        return JSONResponse(card)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        options, reply = await submit(request, TextOptions, chooser.for_text)
        return await _send(Answer(options, name, tokenizer, reply))

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        options, reply = await submit(request, ChatOptions, chooser.for_chat)
        return await _send(Answer(options, name, tokenizer, reply))

    @app.post("/v1/responses")
    async def respond(request: Request) -> Response:
        options, reply = await submit(
            request, ResponseOptions, lambda x: chooser.for_chat(x.as_chat())
        )
        return await _send(ResponseAnswer(options, name, reply))

    return app


async def _send(answer: Answer | ResponseAnswer) -> Response:
    if answer.reply.is_streamed:
        return StreamingResponse(answer.events(), media_type="text/event-stream")
    return JSONResponse(await answer.whole())


def _chat_page(_: Request) -> Response:
    """Send the page, with a policy that allows only its own script and style."""
    page = Path(__file__).with_name("chat.html").read_text(encoding="utf-8")
    policy = "default-src 'none'; connect-src 'self'; frame-ancestors 'none'"
    for tag, source in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        policy += f"; {tag}-src 'sha256-{digest}'"
    return HTMLResponse(page, headers={"Content-Security-Policy": policy})


async def _body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > BODY_LIMIT:
                raise ApiError(413, f"The body may have at most {BODY_LIMIT} bytes.")
    except ClientDisconnect:
        raise ApiError(400, "The body was cut short.") from None
    return bytes(body)


async def _discard_body(request: Request) -> None:
    """Read the rest of a body. A client that is still sending would get a reset, not the error."""
    with suppress(ClientDisconnect, TimeoutError, RuntimeError):  # the last: it has been read
        async with asyncio.timeout(DISCARD_SECONDS):
            async for _ in request.stream():
                pass


async def _abandon_on_disconnect(request: Request, reply: Reply) -> None:
    """Mark the reply abandoned when the client disconnects, as it also does after the answer."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    reply.abandoned = True


def listen(host: str, port: int, *, protected: bool) -> socket.socket:
    if not protected and not _is_loopback(host):
        raise LmkilnError(
            f"--host {host} can be reached from other machines, so it needs an API key. "
            "Set LMKILN_API_KEY, or give --api-key."
        )
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise LmkilnError(f"Cannot listen on --host {host}, --port {port}: {error}") from None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def run(app: FastAPI, engine: Engine, listener: socket.socket, about: str) -> None:
    host, port = listener.getsockname()[:2]
    address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    say(f"Serving at {address}/v1")
    say(f"Chat in a browser at {address}/")
    say(about)
    config = uvicorn.Config(app, log_level="warning", limit_concurrency=CONNECTION_LIMIT)

    def answer() -> None:
        try:
            uvicorn.Server(config).run([listener])
        finally:
            engine.close()

    threading.Thread(target=answer, daemon=True).start()  # nothing is stored, so it may be cut off
    engine.work()
