"""The bridge between the event loop and the engine's thread, with the bound on pending replies."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Sequence

from gpurt.llm import Engine, Request, Update
from gpurt.serve.choices import Choice
from gpurt.serve.errors import ApiError
from gpurt.serve.limits import MAX_LOGPROBS_KEPT
from gpurt.serve.metrics import ServerMetrics


class Generation:
    """The choices of one HTTP request, as the event loop sees them."""

    def __init__(self) -> None:
        self.arrival_time = time.perf_counter()
        self.places = 0  # how much of `max_pending` it holds
        self.choices: Sequence[Choice] = ()
        self.unfinished = 0
        self.is_streamed = False
        self._logprob_count = 0
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    def add(self, choice: Choice, update: Update) -> None:
        choice.add(update)
        self.unfinished -= choice.finish_reason is not None
        if update.logprobs:
            self._logprob_count += sum(1 + len(each.top) for each in update.logprobs)
            if self._logprob_count > MAX_LOGPROBS_KEPT:
                cure = "lower n, max_tokens or the number of alternatives"
                message = f"the response would hold more than {MAX_LOGPROBS_KEPT} log-probabilities; {cure}"
                self.fail(ApiError(400, message, param="logprobs"))
        if self.is_streamed or not self.unfinished:
            self._changed.set()

    def fail(self, error: Exception) -> None:
        self._error = self._error or error
        self._changed.set()

    async def wait(self) -> None:
        """Waits until there is something to send: any news if streamed, or else the end."""
        await self._changed.wait()
        self._changed.clear()
        if self._error:
            raise self._error


class Dispatcher:
    """Admits requests to the engine, and brings back each step's updates in one wake-up of the event loop."""

    def __init__(self, engine: Engine, metrics: ServerMetrics, max_pending: int) -> None:
        self._engine = engine
        self._metrics = metrics
        self._max_pending = max_pending
        self._pending = 0
        self._routes: dict[Request, tuple[Generation, Choice]] = {}
        self._outbox: list[Update] = []  # the engine's thread alone touches it
        metrics.pending.set_function(lambda: self._pending)

    def running(self) -> contextlib.AbstractContextManager[object]:
        """Runs the engine's thread for the block, with updates going to the caller's event loop."""
        loop = asyncio.get_running_loop()

        def flush() -> None:
            loop.call_soon_threadsafe(self._deliver, self._outbox.copy())
            self._outbox.clear()

        return self._engine.running_in_thread(after_updates=flush)

    @contextlib.contextmanager
    def admit(self) -> Iterator[Generation]:
        """Holds a place for a request. However the block ends, the engine is left with none of its work."""
        generation = Generation()
        self.reserve(generation, 1)
        try:
            yield generation
        finally:
            self._pending -= generation.places
            for choice in generation.choices:
                del self._routes[choice.request]
                if not choice.finish_reason:
                    self._engine.cancel(choice.request)

    def reserve(self, generation: Generation, places: int) -> None:
        """Raises the request's places to one for each of its choices, or refuses it."""
        if self._pending - generation.places + places > self._max_pending:
            message = f"the server has its limit of {self._max_pending} replies in progress; try again later"
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
        self._pending += places - generation.places
        generation.places = places

    def submit(self, generation: Generation, choices: Sequence[Choice], *, is_streamed: bool) -> None:
        generation.choices, generation.unfinished, generation.is_streamed = choices, len(choices), is_streamed
        for choice in choices:
            self._routes[choice.request] = generation, choice
            self._engine.submit(choice.request, self._outbox.append)

    def _deliver(self, updates: list[Update]) -> None:
        """Adds one step's updates to their choices, on the event loop, and records their latencies."""
        now = time.perf_counter()
        for update in updates:
            if update.request not in self._routes:  # its client has left since
                continue
            generation, choice = self._routes[update.request]
            if update.error:
                generation.fail(update.error)
                continue
            if not choice.token_count:
                choice.first_token_time = now
                self._metrics.time_to_first_token.observe(now - generation.arrival_time)
            generation.add(choice, update)
            if choice.finish_reason:
                self._metrics.reply_time.observe(now - generation.arrival_time)
                if choice.token_count > 1:
                    decode_seconds = now - choice.first_token_time
                    self._metrics.time_per_token.observe(decode_seconds / (choice.token_count - 1))
