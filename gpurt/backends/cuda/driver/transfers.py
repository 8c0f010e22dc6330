"""CUDA's implementations of the provider interface for copies, streams and events."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from gpurt.backends.cuda.driver.device_guard import Event, GuardedStream
from gpurt.backends.cuda.driver.memory import copy_bytes, queued_streams, using_device
from gpurt.backends.cuda.driver.staging import borrow_staging_ring
from gpurt.ep import Array, DeviceArray, span_of
from gpurt.ep.resources import DataTransfer, SyncNotification, SyncStream

Result = TypeVar("Result")


class CudaTransfer(DataTransfer):
    def copy_tensors(
        self, sources: Sequence[Array], targets: Sequence[Array], stream: SyncStream | None
    ) -> None:
        for source, target in zip(sources, targets, strict=True):
            on_device = target if isinstance(target, DeviceArray) else source
            assert isinstance(on_device, DeviceArray)
            device_id, to, origin = on_device.memory.info.device_id, span_of(target), span_of(source)
            with using_device(device_id, "copying a tensor"):
                if stream is not None:
                    copy_bytes(to.address, origin.address, to.nbytes, stream.get_handle())
                    continue
                queued = queued_streams.get().get(device_id)
                if queued is not None and to.location == origin.location:
                    copy_bytes(to.address, origin.address, to.nbytes, queued.ptr)
                    continue
                with borrow_staging_ring(device_id) as ring:
                    ordered_on = queued or ring.stream
                    try:
                        if on_device is target:
                            ring.upload(to.address, origin, ordered_on)
                        else:
                            ring.download([(to, origin.address)], ordered_on)
                    finally:
                        ordered_on.synchronize()


def export_when_ready(export: Callable[[int], Result], device_id: int) -> Result:
    """Calls a DLPack export with a stream, and waits until the producer's work on the array is done."""
    with (
        using_device(device_id, "waiting for another library's array"),
        borrow_staging_ring(device_id) as ring,
    ):
        result = export(ring.stream.ptr)
        ring.stream.synchronize()
        return result


class CudaStream(SyncStream):
    def __init__(self, device_id: int, callers_stream: Any = None) -> None:
        self.device_id = device_id
        with using_device(device_id, "creating a stream"):
            self.stream = callers_stream or GuardedStream(non_blocking=False)

    def get_handle(self) -> int:
        return int(self.stream.ptr)

    def create_notification(self) -> SyncNotification:
        return _EventNotification(self)


class _EventNotification(SyncNotification):
    def __init__(self, owner: CudaStream) -> None:
        self._owner = owner
        self._event: Any = None

    def activate(self) -> None:
        with using_device(self._owner.device_id, "recording an event"):
            self._event = self._owner.stream.record(Event())

    def wait_on_host(self) -> None:
        with using_device(self._owner.device_id, "waiting for a stream"):
            self._event.synchronize()

    def wait_on_device(self, stream: SyncStream) -> None:
        assert isinstance(stream, CudaStream)
        with using_device(stream.device_id, "ordering two streams"):
            stream.stream.wait_event(self._event)
