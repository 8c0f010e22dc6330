"""Errors in the form of OpenAI's API."""

import logging
from collections.abc import Mapping
from typing import Any

import pydantic
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from gpurt.llm import ContextLengthError
from gpurt.llm.errors import GrammarError

_MAX_MESSAGE_LENGTH = 1000  # a message may quote the request
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
}


class ApiError(Exception):
    """A failed request: its HTTP status, and the `error` object that the client gets."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self._headers = headers
        self.body: dict[str, Any] = {
            "error": {
                "message": message[:_MAX_MESSAGE_LENGTH],
                "type": _ERROR_TYPES.get(status, "invalid_request_error"),
                "param": param,
                "code": code,
            }
        }

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, self._headers)


def require_model(asked: str, served: str) -> None:
    if asked != served:
        message = f"this server has the model {served!r}, not {asked!r}"
        raise ApiError(404, message, code="model_not_found", param="model")


def as_api_error(error: Exception) -> ApiError:
    """Returns what the client is told of `error`. The server's own faults are logged instead."""
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers)
        case pydantic.ValidationError():
            return _from_validation_error(error)
        case ContextLengthError():
            return ApiError(400, str(error), code="context_length_exceeded")
        case GrammarError():  # the client never sees the grammar that the server wrote for it
            return ApiError(400, f"the schema, regex or choices cannot be enforced: {error.reason}")
        case ValueError():
            return ApiError(400, str(error))
    logging.getLogger("gpurt.serve").error("A request failed", exc_info=error)
    return ApiError(500, "the server failed on this request; its log says why")


def _from_validation_error(error: pydantic.ValidationError) -> ApiError:
    problem = error.errors(include_input=False, include_url=False)[0]
    param = str(problem["loc"][0]) if problem["loc"] else None
    # Drops the tags of union members, such as `[list]`.
    path = ".".join(str(part) for part in problem["loc"] if "[" not in str(part)) or "the request"
    if problem["type"] == "extra_forbidden":
        return ApiError(400, f"{path} is not supported", code="unsupported_parameter", param=param)
    is_not_object = problem["type"] in ("model_type", "dict_type")
    reason = "Input should be an object" if is_not_object else problem["msg"].removeprefix("Value error, ")
    return ApiError(400, f"{path}: {reason}", param=param)
