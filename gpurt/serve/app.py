"""The server's routes."""

import contextlib
import time
from collections.abc import AsyncIterator, Collection
from concurrent.futures import ThreadPoolExecutor

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from gpurt.llm import Model
from gpurt.serve.access import AccessControl
from gpurt.serve.chat import ChatApi
from gpurt.serve.completions import CompletionApi
from gpurt.serve.dispatcher import Dispatcher
from gpurt.serve.endpoint import GenerationEndpoint
from gpurt.serve.errors import ApiError, as_api_error, require_model
from gpurt.serve.limits import ServerLimits
from gpurt.serve.metrics import ServerMetrics

_WORKER_THREADS = 8  # for parsing, tokenizing and compiling grammars


def create_app(
    model: Model,
    name: str,
    *,
    api_key: str | None = None,
    allowed_hosts: Collection[str] = (),
    limits: ServerLimits | None = None,
) -> Starlette:
    """Returns an ASGI app that serves `model` as `name`. The engine's thread runs for the app's lifespan.

    Args:
        api_key: The bearer token that every route but `/health` requires.
        allowed_hosts: The names, beside localhost and IP addresses, that a server with no key answers to.
    """
    if api_key == "":
        raise ValueError("the API key is empty")
    limits = limits or ServerLimits()
    metrics = ServerMetrics(model.engine)
    dispatcher = Dispatcher(model.engine, metrics, limits.max_pending)
    workers = ThreadPoolExecutor(_WORKER_THREADS, "gpurt-serve")
    chat, completions = (
        GenerationEndpoint(api, name, dispatcher, workers, limits, metrics)
        for api in (ChatApi(model), CompletionApi(model))
    )
    card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "gpurt",
        "max_model_len": model.context_length,
    }

    @contextlib.asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        with dispatcher.running():
            yield

    async def list_models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def show_model(request: Request) -> Response:
        require_model(request.path_params["name"], name)
        return JSONResponse(card)

    async def show_health(_: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def show_metrics(_: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def show_error(_: Request, error: Exception) -> Response:
        return as_api_error(error).response()

    return Starlette(
        routes=[
            Route("/v1/chat/completions", chat, methods=["POST"]),
            Route("/v1/completions", completions, methods=["POST"]),
            Route("/v1/models", list_models),
            Route("/v1/models/{name:path}", show_model),
            Route("/health", show_health),
            Route("/metrics", show_metrics),
        ],
        middleware=[Middleware(AccessControl, api_key, allowed_hosts)],
        exception_handlers={ApiError: show_error, HTTPException: show_error},
        lifespan=lifespan,
    )
