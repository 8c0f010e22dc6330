"""The life of a generation request: admitted, read, prepared, run and sent, or dropped at any point."""

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from gpurt.llm import ModelError
from gpurt.serve.chat import ChatApi
from gpurt.serve.choices import Choice
from gpurt.serve.completions import CompletionApi
from gpurt.serve.dispatcher import Dispatcher, Generation
from gpurt.serve.errors import ApiError, as_api_error, require_model
from gpurt.serve.limits import MAX_CHOICES, ServerLimits
from gpurt.serve.metrics import ServerMetrics
from gpurt.serve.protocol import GenerationParams
from gpurt.serve.transport import ResponseWriter, read_json_body

_CLIENT_LEFT = 499  # nginx's status for it, which only the metrics see

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@dataclass
class GenerationEndpoint:
    """The ASGI app of `/v1/chat/completions` or `/v1/completions`."""

    api: ChatApi | CompletionApi
    model_name: str
    dispatcher: Dispatcher
    workers: Executor
    limits: ServerLimits
    metrics: ServerMetrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer, status = ResponseWriter(send, self.limits.client_timeout), 200
        try:
            with self.dispatcher.admit() as generation:
                await self._serve(Request(scope, receive), generation, writer)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except asyncio.CancelledError:  # how Ray Serve reports a client that left
            status = _CLIENT_LEFT
            raise
        except Exception as error:
            failure = as_api_error(error)
            status = failure.status
            if writer.has_started:
                with contextlib.suppress(ClientDisconnect):
                    await writer.write(_event(failure.body), is_last=True)
            else:
                await failure.response()(scope, receive, send)
        finally:
            self.metrics.responses.labels(status).inc()

    async def _serve(self, request: Request, generation: Generation, writer: ResponseWriter) -> None:
        run_in_worker = asyncio.get_running_loop().run_in_executor
        body = await read_json_body(request, self.limits)
        params: Any = await run_in_worker(self.workers, self.api.params_type.from_json, body)
        require_model(params.model or self.model_name, self.model_name)
        count, most = self.api.count_choices(params), min(MAX_CHOICES, self.limits.max_pending)
        if count > most:
            raise ApiError(400, f"the request asks for {count} choices, and the limit is {most}", param="n")
        self.dispatcher.reserve(generation, count)
        try:
            choices = await run_in_worker(self.workers, self.api.prepare, params)
        except ModelError as error:  # the chat template failed on these messages
            raise ApiError(400, str(error)) from error

        self.dispatcher.submit(generation, choices, is_streamed=params.stream)
        watcher = asyncio.create_task(_fail_on_disconnect(request.receive, generation))
        try:
            await (self._send_events if params.stream else self._send_whole)(generation, params, writer)
        finally:
            watcher.cancel()

    async def _send_whole(
        self, generation: Generation, params: GenerationParams, writer: ResponseWriter
    ) -> None:
        def encode() -> str:
            choices = [choice.take(as_chunk=False) for choice in generation.choices]
            usage = _usage(generation.choices, params.n)
            return _to_json(self._envelope(self.api.response_object) | {"choices": choices, "usage": usage})

        await generation.wait()
        text = await asyncio.get_running_loop().run_in_executor(self.workers, encode)
        await writer.start("application/json")
        await writer.write(text, is_last=True)

    async def _send_events(
        self, generation: Generation, params: GenerationParams, writer: ResponseWriter
    ) -> None:
        options, choices = params.stream_options, generation.choices
        envelope = self._envelope(self.api.chunk_object) | ({"usage": None} if options.include_usage else {})
        await generation.wait()  # a request that fails before its first token still gets its own status
        await writer.start("text/event-stream")
        while True:
            if options.continuous_usage_stats:
                envelope["usage"] = _usage(choices, params.n)
            deltas = [choice.take(as_chunk=True) for choice in choices if choice.has_news]
            events = "".join(_event(envelope | {"choices": [delta]}) for delta in deltas if delta)
            if not generation.unfinished:
                break
            await writer.write(events)
            await generation.wait()
        if options.include_usage:
            events += _event(envelope | {"choices": [], "usage": _usage(choices, params.n)})
        await writer.write(events + "data: [DONE]\n\n", is_last=True)

    def _envelope(self, kind: str) -> dict[str, Any]:
        """Returns the fields that a response and each of its chunks start with."""
        identifier = f"{self.api.id_prefix}-{secrets.token_hex(12)}"
        return {"id": identifier, "object": kind, "created": int(time.time()), "model": self.model_name}


async def _fail_on_disconnect(receive: Receive, generation: Generation) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    generation.fail(ClientDisconnect())


def _event(data: dict[str, Any]) -> str:
    return f"data: {_to_json(data)}\n\n"


def _usage(choices: Sequence[Choice], n: int) -> dict[str, Any]:
    """Returns the API's `usage` object, in which a prompt counts once for its `n` choices."""
    replies = [choice.request.reply for choice in choices[::n]]
    prompt = sum(len(reply.prompt_tokens) for reply in replies)
    completion = sum(choice.token_count for choice in choices)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(reply.reused_tokens for reply in replies)},
    }
