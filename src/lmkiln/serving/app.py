"""The server: OpenAI's routes, and a chat page."""

import asyncio
import base64
import hashlib
import ipaddress
import re
import secrets
import socket
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse, JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from lmkiln.console import say
from lmkiln.data.tokenizer.template import ChatTemplate
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.inference.completion import Completion, reply
from lmkiln.inference.decoding import Sampling
from lmkiln.model.protocol import Model
from lmkiln.serving.answers import Answer
from lmkiln.serving.engine import Engine, Reply
from lmkiln.serving.protocol import BODY_LIMIT, ApiError, ChatOptions, Options, TextOptions

CONNECTION_LIMIT = 512


def create_app(
    name: str, model: Model, tokenizer: Tokenizer, api_key: str | None, origins: Sequence[str] = ()
) -> FastAPI:
    """Make the server. Pages at `origins` may call it from a browser."""
    template, engine = ChatTemplate(tokenizer), Engine()
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "lmkiln"}
    watchers: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        engine.close()

    async def authorise(request: Request) -> None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if api_key and not secrets.compare_digest(given, f"Bearer {api_key}".encode()):
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    def require_model(asked: str) -> None:
        if asked != name:
            raise ApiError(404, f"This server has only {name}.", "model", "model_not_found")

    async def respond(request: Request, kind: type[Options]) -> Response:
        require_model((options := kind.parse(await _body(request))).model)
        answer = Answer(options, await asyncio.to_thread(_completions, options, model, template))
        pieces = engine.submit(answer.pieces())
        watchers.add(watcher := asyncio.create_task(_abandon_on_disconnect(request, pieces)))
        watcher.add_done_callback(watchers.discard)
        if options.stream:
            return StreamingResponse(answer.events(pieces), media_type="text/event-stream")
        return JSONResponse(await answer.whole(pieces))

    app = FastAPI(openapi_url=None, lifespan=lifespan, dependencies=[Depends(authorise)])
    if origins:
        app.add_middleware(CORSMiddleware, origins, ["GET", "POST"], allow_headers=["*"])
    # A plain route, which needs no key: the page has no data, and prompts for the key.
    app.add_route("/", _chat_page)

    @app.exception_handler(ApiError)
    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: ApiError | HTTPException) -> Response:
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
        return await respond(request, TextOptions)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await respond(request, ChatOptions)

    return app


def _completions(options: Options, model: Model, template: ChatTemplate) -> list[Completion]:
    """Tokenize a request's prompts, and refuse any that the model cannot read."""
    seed = secrets.randbits(63) if options.seed is None else options.seed
    sampling = Sampling(options.temperature, max(0, options.top_k), options.top_p, seed)
    tokenizer, settings = template.tokenizer, (options.length(), sampling, options.stop)
    if isinstance(options, ChatOptions):
        try:
            param, found = "messages", [reply(model, template, options.conversation(), *settings)]
        except LmkilnError as error:
            raise ApiError(400, str(error), "messages") from None
    else:
        assert isinstance(options, TextOptions)
        param = "prompt"
        found = [Completion(model, tokenizer, prompt, *settings) for prompt in options.prompts()]
    for completion in found:
        if (length := len(completion.prompt_ids)) > model.shape.context:
            message = f"The prompt has {length} tokens, and the context {model.shape.context}."
            raise ApiError(400, message, param, "context_length_exceeded")
        if (largest := max(completion.prompt_ids)) >= tokenizer.vocab_size:
            raise ApiError(400, f"The model has no token {largest}.", param)
    return found


def _chat_page(_: Request) -> Response:
    """Send the page, with a policy that allows only its own script and style."""
    page = Path(__file__).with_name("chat.html").read_text(encoding="utf-8")
    policy = "default-src 'none'; connect-src 'self'; frame-ancestors 'none'"
    for tag, source in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        policy += f"; {tag}-src 'sha256-{digest}'"
    return HTMLResponse(page, headers={"Content-Security-Policy": policy})


async def _body(request: Request) -> bytes:
    too_large = ApiError(413, f"The body may have at most {BODY_LIMIT} bytes.")
    if int(request.headers.get("content-length", 0)) > BODY_LIMIT:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > BODY_LIMIT:
                raise too_large
    except ClientDisconnect:
        raise ApiError(400, "The body was cut short.") from None
    return bytes(body)


async def _abandon_on_disconnect(request: Request, pieces: Reply[Any]) -> None:
    """Mark the reply abandoned when the client disconnects, as it also does after the answer."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    pieces.abandoned = True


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


def run(app: FastAPI, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    say(f"Serving at {address}/v1")
    say(f"Chat in a browser at {address}/")
    config = uvicorn.Config(
        app, log_level="warning", limit_concurrency=CONNECTION_LIMIT, timeout_graceful_shutdown=2
    )
    uvicorn.Server(config).run([listener])
