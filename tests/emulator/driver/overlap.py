"""Which of a stream's kernels may still be running when a dependent launch starts."""

from collections.abc import Iterable

from ..core import abi

_SPAN = abi.SPAN.size


class Footprint:
    """The bytes of device memory that a kernel touched. `read` and `written` are packed spans, in order."""

    def __init__(self, kernel: str, read: bytes, written: bytes):
        self._fields = abi.Footprint(
            kernel.encode(), read, written, len(read) // _SPAN, len(written) // _SPAN
        )
        self.packed = bytes(self._fields)  # its pointers last as long as `_fields`

    @classmethod
    def of_launch(cls, kernel: str, launch: abi.Launch) -> "Footprint":
        read = launch.read_spans[: launch.read_count * _SPAN]
        return cls(kernel, read, launch.written_spans[: launch.written_count * _SPAN])

    @classmethod
    def of_ranges(cls, kernel: str, read: Iterable[tuple[int, int]], written: Iterable[tuple[int, int]]):
        """Builds a footprint from `(address, nbytes)` pairs."""
        return cls(kernel, _pack(read), _pack(written))


class RunningKernels:
    """The kernels that may still be running, since the last copy, memset, synchronisation or graph launch."""

    def __init__(self):
        self.clear()

    def clear(self) -> None:
        self.running: list[Footprint] = []  # oldest first
        self.outlasting = 0  # how many of them may run on after the last has ended

    def add(self, kernel: Footprint, has_waited: bool = True, has_signalled_early: bool = False) -> None:
        """Adds a kernel, and drops those that must have ended before the next can start.

        A kernel's wait is for the one before it, and so tells nothing of those that outlast that one.
        """
        if not has_waited:
            self.outlasting = len(self.running)
        if not has_signalled_early:
            del self.running[self.outlasting :]
        self.running.append(kernel)


def _pack(ranges: Iterable[tuple[int, int]]) -> bytes:
    spans: list[list[int]] = []
    for address, nbytes in sorted(each for each in ranges if each[1]):
        if spans and address <= spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], address + nbytes)
        else:
            spans.append([address, address + nbytes])
    return b"".join(abi.SPAN.pack(*span) for span in spans)
