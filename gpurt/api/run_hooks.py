"""Calls the providers' hooks around each run, and serializes runs for providers that need it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from gpurt.forking import fork_safe_lock
from gpurt.options import RunOptions
from gpurt.providers.instance import SessionProvider

Result = TypeVar("Result")


class RunHooks:
    def __init__(self, providers: Sequence[SessionProvider]) -> None:
        self._providers = providers
        is_serial = not all(provider.ep.call("is_concurrent_run_supported") for provider in providers)
        self._turn = fork_safe_lock() if is_serial else contextlib.nullcontext()
        streams = (provider.resources.sync_stream for provider in providers)
        self._streams = [each.hooks for each in streams if each and each.hooks.offers("on_session_run_end")]
        is_told = any(each.ep.offers(hook) for each in providers for hook in ("on_run_start", "on_run_end"))
        self.are_needed = bool(is_serial or is_told or self._streams)

    def around(self, run: Callable[[], Result], options: RunOptions) -> Result:
        """Calls `run` between the providers' start and end hooks. The end hooks run even if it fails."""
        with self._turn, contextlib.ExitStack() as ends:
            for provider in self._providers:
                provider.ep.call("on_run_start", options)
                ends.callback(provider.ep.call, "on_run_end", options)
            for stream in self._streams:
                ends.callback(stream.call, "on_session_run_end")
            return run()
