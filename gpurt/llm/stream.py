"""The clients that wait for replies: one piece by piece, or several whole."""

import time
import weakref
from collections.abc import Iterator, Sequence
from queue import SimpleQueue
from typing import Self

from gpurt.llm.engine.engine import Engine
from gpurt.llm.engine.request import Request, Update
from gpurt.llm.reply import Reply


class Stream(Iterator[str]):
    """A reply's text, piece by piece. The model runs for it only while it is being read."""

    def __init__(self, engine: Engine, request: Request) -> None:
        if request.settings.n > 1:
            raise ValueError("a stream is one reply; `generate_batch` takes n")
        self.reply = request.reply
        self._engine, self._request = engine, request
        self._inbox = _Inbox(takes_pieces=True)
        self._cancel = weakref.finalize(self, engine.cancel, request)
        request.is_paused = True
        engine.submit(request, self._inbox.deliver)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while self._cancel.alive:
            if text := self._read():
                return text
        raise StopIteration

    def finish(self) -> Reply:
        """Reads the rest, and returns the whole reply."""
        self._inbox.takes_pieces = False
        for _ in self:
            pass
        return self.reply

    def close(self) -> None:
        """Ends the stream where it is. `reply` keeps what was read."""
        self._cancel()

    def _read(self) -> str:
        """Waits for an update, and returns all the text that has come."""
        updates = self._inbox.updates
        try:
            if updates.empty():
                self._request.clock, self._request.is_paused = time.perf_counter(), False
            update = self._engine.wait_for(updates)
            text = update.text
            while not updates.empty():
                update = updates.get()
                text += update.text
            if update.error:
                raise update.error
        except BaseException:
            self.close()
            raise
        if update.finish_reason:
            self.close()
        return text


class _Inbox:
    """Passes updates to a reader's thread: each reply's last, and if it `takes_pieces`, any with text."""

    def __init__(self, takes_pieces: bool) -> None:
        self.takes_pieces = takes_pieces
        self.updates: SimpleQueue[Update] = SimpleQueue()

    def deliver(self, update: Update) -> None:
        if update.finish_reason or update.error or (self.takes_pieces and update.text):
            update.request.is_paused = True
            self.updates.put(update)


def generate_all(engine: Engine, requests: Sequence[Request]) -> list[Reply]:
    """Runs requests together to their ends. The first error cancels the others, and is raised."""
    inbox = _Inbox(takes_pieces=False)
    try:
        for request in requests:
            engine.submit(request, inbox.deliver)
        for _ in requests:
            if error := engine.wait_for(inbox.updates).error:
                raise error
    except BaseException:
        for request in requests:
            engine.cancel(request)
        raise
    return [request.reply for request in requests]
