"""The state of the emulated devices, which are known by their ordinals. Every call is made in `with gpu:`."""

import atexit
import gc
import itertools
import os
import threading
import time
from collections.abc import Iterable

from .. import faults, played_machine
from ..accounting import Counters
from ..hardware import MEMORY_BYTES, RUNTIME_VERSION, Hardware
from ..machine import Card, Machine
from .errors import DriverError, Status
from .memory import POISON, Confinement, Memory, Permissions, fill
from .streams import DEFAULT_HANDLES, PER_THREAD_HANDLE, Stream, Streams


class _ThreadState(threading.local):
    def __init__(self, devices: int):
        self.confinements: dict[int, Confinement] = {}  # the latest for each arena
        self.streams = [Stream(device, blocking=True) for device in range(devices)]
        self.context: int | None = None  # the device whose primary context is current
        self.selected = 0  # by cudaSetDevice, which counts while no context is current

    @property
    def device(self) -> int:
        """The current device. Most calls read it, so this is where they fail if CUDA cannot start."""
        if self.context is None:
            gpu.start()
            return self.selected
        return self.context


class Gpus:
    """All the emulated devices of a process. As a context manager, it is the lock around each call."""

    def __init__(self, machine: Machine):
        self.machine = machine
        self.memory = Memory(machine.gpus, MEMORY_BYTES)
        self.streams = Streams(machine.gpus)
        self.counters = Counters()
        self.contexts: set[int] = set()  # the devices whose primary context has been made or used
        self._cards: list[Card] = []
        self._handles: dict[int, object] = {}
        self._next_handle = itertools.count(0x1000, 0x10)
        self.thread = _ThreadState(machine.gpus)
        self._lock = threading.RLock()
        self._depth = 0
        self._was_collecting, self._entered = False, 0.0
        self.is_inherited = False  # by a fork, after CUDA had started
        os.register_at_fork(after_in_child=self._note_fork)

    def __enter__(self) -> "Gpus":
        self._lock.acquire()
        if not self._depth:
            self._was_collecting = gc.isenabled()
            gc.disable()  # a finalizer would call back in, halfway through this call
            self._entered = time.perf_counter()
        self._depth += 1
        return self

    def __exit__(self, kind, error, traceback) -> None:
        self._depth -= 1
        if not self._depth:
            for measurement in self.counters.measurements:
                measurement.seconds += time.perf_counter() - self._entered
            if self._was_collecting:
                gc.enable()
        self._lock.release()

    def _note_fork(self) -> None:
        self.is_inherited = bool(self._cards)

    def start(self) -> list[Card]:
        """Initialises CUDA if needed, which fixes the visible GPUs, and returns them."""
        if self._cards:
            return self._cards
        driver = self.machine.driver
        if driver.cuda_version < RUNTIME_VERSION:
            raise DriverError(Status.INSUFFICIENT_DRIVER, f"the driver is {driver.version or 'missing'}")
        if not driver.starts:
            raise DriverError(Status.SYSTEM_DRIVER_MISMATCH, "the kernel module is of another version")
        cards = self.machine.visible_cards(os.environ.get("CUDA_VISIBLE_DEVICES"))
        if not cards:
            raise DriverError(Status.NO_DEVICE, "no device is visible")
        if len(set(cards)) < len(cards):
            raise DriverError(Status.INVALID_DEVICE, "CUDA_VISIBLE_DEVICES names a device twice")
        self._cards = cards
        return cards

    def bind_context(self) -> None:
        """Makes the device's primary context current, as the CUDA runtime does before most calls."""
        self.thread.context = self.thread.device
        self.contexts.add(self.thread.context)

    def card(self, device: int) -> Card:
        cards = self._cards or self.start()
        if not 0 <= device < len(cards):
            raise DriverError(Status.INVALID_DEVICE, f"there is no device {device}")
        return cards[device]

    @property
    def hardware(self) -> Hardware:
        """The current device's limits."""
        return self.card(self.thread.device).hardware

    def new_handle(self, thing: object) -> int:
        handle = next(self._next_handle)
        self._handles[handle] = thing
        return handle

    def resolve(self, handle: int, kind: type):
        if not isinstance(thing := self._handles.get(handle), kind):
            raise DriverError(Status.INVALID_HANDLE, f"{handle:#x} is not a live {kind.__name__}")
        return thing

    def release(self, handle: int, kind: type):
        self.resolve(handle, kind)
        return self._handles.pop(handle)

    def stream(self, handle: int) -> Stream:
        if handle in DEFAULT_HANDLES:
            return self.streams.defaults[self.thread.device]
        if handle == PER_THREAD_HANDLE:
            return self.thread.streams[self.thread.device]
        return self.resolve(handle, Stream)

    def stream_for_launch(self, handle: int) -> Stream:
        """Resolves a kernel's stream, which unlike a copy's must be of the current device."""
        stream = self.stream(handle)
        if stream.device != self.thread.device:
            raise self.not_current("the stream", stream.device)
        return stream

    def not_current(self, what: str, device: int) -> DriverError:
        """Returns the error for an object that belongs to another device than the current one."""
        reason = f"{what} belongs to device {device}, and device {self.thread.device} is current"
        return DriverError(Status.INVALID_HANDLE, reason)

    def confine(self, address: int, nbytes: int, ranges: Iterable[tuple[int, int, bool]]) -> None:
        spans = tuple((begin, begin + size, bool(writable)) for begin, size, writable in ranges)
        self.thread.confinements[address] = Confinement(address, address + nbytes, spans)

    def take_permissions(self) -> Permissions:
        """Returns what this thread's next launch may touch, and clears its confinements."""
        thread = self.thread
        confinements, thread.confinements = thread.confinements, {}
        return Permissions(thread.device, tuple(confinements.values()), self.memory.pool_serial)

    def poison(self, address: int, nbytes: int, handle: int) -> None:
        stream = self.stream(handle)

        def work():
            window = self.memory.window(address, nbytes, True, Permissions(stream.device))
            fill(window.host_address(address), nbytes, POISON)

        if nbytes:
            self.streams.issue(stream, work)


gpu = Gpus(played_machine())


@atexit.register
def _finish_abandoned_work() -> None:
    if gpu.is_inherited:
        return
    with gpu:
        gpu.streams.finish_all()
    faults.print_deferred()
