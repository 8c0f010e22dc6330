"""Reads request bodies and writes responses, within the limits on their size and on a client's patience."""

import asyncio

from starlette.requests import ClientDisconnect, Request
from starlette.types import Send

from gpurt.serve.errors import ApiError
from gpurt.serve.limits import ServerLimits

_PIECE_BYTES = 64 << 10


async def read_json_body(request: Request, limits: ServerLimits) -> bytes:
    # This also keeps web pages out: a browser sends any other type across origins without asking first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "the Content-Type must be application/json")
    body = bytearray()
    try:
        async with asyncio.timeout(limits.client_timeout):
            async for piece in request.stream():
                body += piece
                if len(body) > limits.max_body_bytes:
                    raise ApiError(413, f"the body is larger than {limits.max_body_bytes} bytes")
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {limits.client_timeout:g} seconds") from None
    return bytes(body)


class ResponseWriter:
    """Sends a successful response no faster than the client reads it, and gives up on one that stops."""

    def __init__(self, send: Send, timeout: float) -> None:
        self._send = send
        self._timeout = timeout
        self.has_started = False

    async def start(self, content_type: str) -> None:
        headers = [(b"content-type", content_type.encode()), (b"cache-control", b"no-store")]
        self.has_started = True
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, text: str, *, is_last: bool = False) -> None:
        # The HTTP server buffers whatever one call gives it, and waits for the client only between calls.
        body = text.encode()
        try:
            for start in range(0, len(body), _PIECE_BYTES):
                end = start + _PIECE_BYTES
                has_more = end < len(body) or not is_last
                async with asyncio.timeout(self._timeout):
                    await self._send(
                        {"type": "http.response.body", "body": body[start:end], "more_body": has_more}
                    )
        except OSError:  # a timeout is one too
            raise ClientDisconnect from None
