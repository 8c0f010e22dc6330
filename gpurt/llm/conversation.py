"""A chat that keeps its history and its KV cache between turns."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, Unpack

from gpurt.llm.engine.engine import Engine
from gpurt.llm.engine.request import Request
from gpurt.llm.messages import Message, plain_messages
from gpurt.llm.reply import Reply
from gpurt.llm.settings import ReplyOptions
from gpurt.llm.stream import Stream


class Conversation:
    """A chat in which each turn computes only the tokens that the last one has not."""

    def __init__(self, engine: Engine, prepare: Callable[..., Request], messages: Iterable[Message]) -> None:
        self._engine, self._prepare = engine, prepare
        self._history = plain_messages(messages)
        self._stream: Stream | None = None
        self._last_request: list[Request] = []  # a list, so that the finalizer sees it change
        weakref.finalize(self, _release_cache, engine, self._last_request)

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the chat so far, with as much of the latest reply as has been read."""
        latest = [{"role": "assistant", "content": self._stream.reply.text}] if self._stream else []
        return plain_messages(self._history) + latest

    def stream(self, text: str, **options: Unpack[ReplyOptions]) -> Stream:
        """Sends `text` as the user, and closes the last turn's stream. A refused turn changes nothing."""
        messages = [*self.messages, {"role": "user", "content": text}]
        request = self._prepare(messages, **options)
        request.keeps_cache, request.previous = True, next(iter(self._last_request), None)
        stream = Stream(self._engine, request)
        if self._stream:
            self._stream.close()
        self._history, self._stream, self._last_request[:] = messages, stream, [request]
        return stream

    def generate(self, text: str, **options: Unpack[ReplyOptions]) -> Reply:
        return self.stream(text, **options).finish()


def _release_cache(engine: Engine, requests: list[Request]) -> None:
    """Frees what an ended conversation kept. A stream that is still being read frees it when it ends."""
    for request in requests:
        request.keeps_cache = False
        if request.is_done:
            engine.cancel(request)
