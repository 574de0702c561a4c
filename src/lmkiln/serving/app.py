"""The routes."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse, JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from lmkiln.data.tokenizer.template import ChatTemplate
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.inference.completion import Completion, reply
from lmkiln.inference.decoding import Sampling
from lmkiln.model.build import Model
from lmkiln.serving.answers import Answer
from lmkiln.serving.engine import Engine, Reply
from lmkiln.serving.page import PAGE, POLICY
from lmkiln.serving.protocol import BODY_LIMIT, Ask, ChatAsk, Refusal, TextAsk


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
            raise Refusal(401, "The API key is missing or wrong.", code="invalid_api_key")

    def require_model(asked: str) -> None:
        if asked != name:
            raise Refusal(
                404, f"This server has only the model {name}.", "model", "model_not_found"
            )

    def completions_of(ask: Ask) -> list[Completion]:
        require_model(ask.model)
        seed = secrets.randbits(63) if ask.seed is None else ask.seed
        options = (ask.length(), Sampling(ask.temperature, max(0, ask.top_k), ask.top_p, seed))
        if isinstance(ask, ChatAsk):
            try:
                return [reply(model, template, ask.conversation(), *options, ask.stop)]
            except LmkilnError as error:
                raise Refusal(400, str(error), "messages") from None
        assert isinstance(ask, TextAsk)
        return [Completion(model, tokenizer, x, *options, ask.stop) for x in ask.prompts()]

    def prepare(ask: Ask) -> Answer:
        param = "messages" if isinstance(ask, ChatAsk) else "prompt"
        for completion in (completions := completions_of(ask)):
            if (length := len(completion.prompt_ids)) > model.shape.context:
                message = f"The prompt has {length} tokens, and the context {model.shape.context}."
                raise Refusal(400, message, param, "context_length_exceeded")
            if (largest := max(completion.prompt_ids)) >= tokenizer.vocab_size:
                raise Refusal(400, f"The model has no token {largest}.", param)
        return Answer(ask, completions)

    async def answer(request: Request, kind: type[Ask]) -> Response:
        shaped = await asyncio.to_thread(prepare, kind.parse(await _body(request)))
        made = engine.submit(shaped.pieces())
        watchers.add(watcher := asyncio.create_task(_abandon_on_disconnect(request, made)))
        watcher.add_done_callback(watchers.discard)
        if shaped.ask.stream:
            return StreamingResponse(shaped.events(made), media_type="text/event-stream")
        return JSONResponse(await shaped.whole(made))

    app = FastAPI(openapi_url=None, lifespan=lifespan, dependencies=[Depends(authorise)])
    if origins:
        app.add_middleware(CORSMiddleware, origins, ["GET", "POST"], allow_headers=["*"])
    # A plain route, which needs no key: the page holds nothing, and asks for one.
    app.add_route("/", lambda _: HTMLResponse(PAGE, headers={"Content-Security-Policy": POLICY}))

    @app.exception_handler(Refusal)
    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: Refusal | HTTPException) -> Response:
        refusal = error if isinstance(error, Refusal) else Refusal(error.status_code, error.detail)
        return JSONResponse(refusal.body, refusal.status)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{asked:path}")
    async def one_model(asked: str) -> Response:
        require_model(asked)
        return JSONResponse(card)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await answer(request, TextAsk)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, ChatAsk)

    return app


async def _body(request: Request) -> bytes:
    too_large = Refusal(413, f"The body may have at most {BODY_LIMIT} bytes.")
    if int(request.headers.get("content-length", 0)) > BODY_LIMIT:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > BODY_LIMIT:
                raise too_large
    except ClientDisconnect:
        raise Refusal(400, "The body was cut short.") from None
    return bytes(body)


async def _abandon_on_disconnect(request: Request, made: Reply[Any]) -> None:
    """Mark the reply abandoned when the client disconnects, as it also does after the answer."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    made.abandoned = True
