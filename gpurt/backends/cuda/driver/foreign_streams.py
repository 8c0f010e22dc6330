"""Tracks other libraries' streams, which may still be reading an array that they have dropped.

A pool must not hand such memory to a run that does not follow that stream. The stream may be destroyed by
then, so the wait is for the whole device, as `cudaFree`'s would be.
"""

import collections
from collections.abc import Callable

LEGACY_STREAM = 1  # as DLPack numbers it

# By device and stream. Each drop leaves a new token, so that one during a wait is not forgotten.
_unfinished: collections.defaultdict[int, dict[int, object]] = collections.defaultdict(dict)


class StreamLoan:
    """Keeps an array alive for a library that uses it on `stream`, and notes the stream when dropped."""

    def __init__(self, array: object, device_id: int, stream: int) -> None:
        self._array, self._streams, self._stream = array, _unfinished[device_id], stream

    def __del__(self) -> None:
        self._streams[self._stream] = object()


def await_readers(device_id: int, followed: int, synchronize: Callable[[], None]) -> None:
    """Calls `synchronize` if a stream other than `followed` may still be reading freed memory."""
    streams = _unfinished[device_id]
    if len(streams) > (followed in streams):
        awaited = streams.copy()
        synchronize()
        for stream, token in awaited.items():
            if streams.get(stream) is token:
                streams.pop(stream, None)
