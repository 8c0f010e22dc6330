"""The engine as its clients see it, from any number of threads."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from gpurt.forking import fork_safe_lock
from gpurt.llm.engine.cache_sizing import CacheSizer
from gpurt.llm.engine.loop import StepLoop
from gpurt.llm.engine.request import Request, Update
from gpurt.llm.engine.runner import ModelRunner

# The most tokens in a step. It bounds the activations' memory, and how long a prompt stalls other replies.
TOKEN_BUDGET = {"cuda": 2048, "cpu": 512}
_TAKEOVER_SECONDS = 0.005  # how often a waiting thread checks that another is still stepping


@dataclass(frozen=True)
class EngineStats:
    """The engine's present load, and its totals since the model was loaded."""

    running: int
    waiting: int
    used_blocks: int
    total_blocks: int
    block_size: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    steps: int
    preemptions: int


class _ThreadState(threading.local):
    is_stepping = False  # a forked child forgets it for the threads that it lacks


class Engine:
    """Generates the replies to many requests together. They join and leave at any step.

    Nothing runs until a thread calls `step`: the one of `running_in_thread`, or any that waits for a reply.
    """

    def __init__(self, runner: ModelRunner, sizer: CacheSizer, max_batch_size: int) -> None:
        self._loop = StepLoop(runner, sizer, max_batch_size, TOKEN_BUDGET[runner.decoder.device])
        self._sizer = sizer
        self._lock = fork_safe_lock()  # held for a step
        self._thread = _ThreadState()
        self._wakeups: SimpleQueue[None] = SimpleQueue()  # unlike an Event, it is safe in a finalizer

    def submit(self, request: Request, on_update: Callable[[Update], object]) -> None:
        """Queues a request, and returns at once. The stepping thread calls `on_update` as the reply grows."""
        if request.is_submitted:
            raise ValueError("this request has been submitted already; fork it or prepare another")
        if not request.is_done:
            request.is_submitted, request.on_update, request.clock = True, on_update, time.perf_counter()
            self._loop.commands.append((True, request))
            self._wake()

    def cancel(self, request: Request) -> None:
        """Ends a request with no further update, and frees its blocks. It never waits for a step."""
        self._loop.end(request)
        self._wake()

    def step(self) -> bool:
        """Computes one batch of tokens. Returns False if there was nothing to do."""
        if self._thread.is_stepping:
            raise RuntimeError("on_update cannot step the engine or wait for a reply")
        with self._lock:
            try:
                self._thread.is_stepping = True
                return self._loop.step()
            finally:
                self._thread.is_stepping = False

    def wait_for(self, updates: SimpleQueue[Update]) -> Update:
        """Returns the next of `updates`. Until there is one it steps, unless another thread is doing that."""
        while updates.empty():
            if not self._call_if_unlocked(self.step):
                with suppress(Empty):
                    return updates.get(timeout=_TAKEOVER_SECONDS)
        return updates.get()

    @contextmanager
    def running_in_thread(self, after_updates: Callable[[], object] | None = None) -> Iterator[None]:
        """Reserves the KV cache for serving, and has a thread step whenever there is work.

        That thread calls `after_updates` after each series of `on_update` calls.
        """
        with self._lock:
            self._sizer.reserve(self._loop.scheduler.max_batch_size)
        is_stopping = threading.Event()

        def step_until_stopped() -> None:
            while not is_stopping.is_set():
                if not self.step():
                    self._wakeups.get()

        thread = threading.Thread(target=step_until_stopped, name="gpurt engine", daemon=True)
        self._loop.after_updates = after_updates
        thread.start()
        try:
            yield
        finally:
            is_stopping.set()
            self._wakeups.put(None)
            thread.join()
            self._loop.after_updates = None

    def stats(self) -> EngineStats:
        """Returns the counters, without waiting for a running step."""
        loop, scheduler, blocks = self._loop, self._loop.scheduler, self._loop.scheduler.blocks
        if not self._thread.is_stepping:
            self._call_if_unlocked(self._apply_commands)
        return EngineStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + sum(arrives for arrives, _ in loop.commands.copy()),
            used_blocks=blocks.total_blocks - blocks.free_blocks,
            total_blocks=blocks.total_blocks,
            block_size=blocks.block_size,
            prompt_tokens=loop.prompt_tokens,
            cached_tokens=loop.cached_tokens,
            generated_tokens=loop.generated_tokens,
            drafted_tokens=loop.drafted_tokens,
            accepted_tokens=loop.accepted_tokens,
            steps=loop.steps,
            preemptions=scheduler.preemptions,
        )

    def _apply_commands(self) -> bool:
        self._loop.apply_commands()
        return True

    def _call_if_unlocked(self, action: Callable[[], bool]) -> bool:
        """Calls `action` under the lock if that is free, and otherwise returns False."""
        try:
            return self._lock.acquire(blocking=False) and action()
        finally:
            try:  # noqa: SIM105 (`suppress` costs a microsecond a step)
                self._lock.release()  # whether or not Ctrl-C has hidden the result of `acquire`
            except RuntimeError:
                pass

    def _wake(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)
