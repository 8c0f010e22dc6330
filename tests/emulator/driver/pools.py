"""Watches CuPy's memory pools, so that a kernel is held to the size that its array asked for."""

import threading

from .device import gpu

_thread = threading.local()
_watcher_type = None


def start_watching(cupy) -> None:
    global _watcher_type

    class PoolWatcher(cupy.cuda.MemoryHook):
        name = "emulated GPU"

        def malloc_postprocess(self, size, mem_size, mem_ptr, **_):
            if mem_ptr:
                with gpu:
                    gpu.memory.note_pool_block(mem_ptr, size, mem_size)

    _watcher_type = PoolWatcher


def watch_this_thread() -> None:
    """Installs the memory hook on this thread, once.

    CuPy keeps its hooks by thread. A pool asks for the current device first, which leads here.
    """
    if _watcher_type and not hasattr(_thread, "watcher"):
        _thread.watcher = _watcher_type().__enter__()
