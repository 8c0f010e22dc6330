"""Who may use the server: the API key, or without one, any program but a web page in a browser."""

import hmac
import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from gpurt.serve.errors import ApiError


class AccessControl:
    """ASGI middleware that checks the API key, or the Host header if there is no key.

    A page on another origin cannot post JSON without a CORS preflight, which this server never grants. Its
    other way in is to point its own domain at this machine (DNS rebinding), and then Host names that domain.
    """

    def __init__(self, app: ASGIApp, api_key: str | None, allowed_hosts: Collection[str]) -> None:
        self._app = app
        self._api_key = api_key
        self._allowed_hosts = {"localhost", *map(str.lower, allowed_hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_guarded = (
            scope["type"] == "http" and scope["path"].removeprefix(scope.get("root_path", "")) != "/health"
        )
        refusal = self._refusal(Headers(scope=scope)) if is_guarded else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        if self._api_key is None:
            if self._is_allowed_host(headers.get("host", "")):
                return None
            message = (
                "without an API key, the server answers only to localhost, IP addresses and allowed hosts"
            )
            return ApiError(403, message, code="host_not_allowed")
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(key.encode("latin-1"), self._api_key.encode()):
            return None
        challenge = {"WWW-Authenticate": "Bearer"}
        return ApiError(401, "the API key is missing or wrong", code="invalid_api_key", headers=challenge)

    def _is_allowed_host(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._allowed_hosts or bool(ipaddress.ip_address(name))
        except ValueError:
            return False
