"""The calls of `cupy_backends.cuda.api.runtime` that the emulator models, under CuPy's names."""

from dataclasses import dataclass

from cupy_backends.cuda.api import runtime

from .. import faults, hardware
from . import copies, pools
from .copies import PitchedPointer
from .device import gpu
from .errors import DriverError, Status, Violation
from .streams import RELAXED_MODE, Event, Stream, Work

_NON_BLOCKING = 1
_UNREGISTERED, _HOST, _DEVICE = range(3)


@dataclass
class Graph:
    device: int
    nodes: list[Work]


# Devices


def driverGetVersion():
    return gpu.machine.driver.cuda_version


def runtimeGetVersion():
    return hardware.RUNTIME_VERSION


def getDeviceCount():
    return len(gpu.start())


def getDevice():
    pools.watch_this_thread()
    return gpu.thread.device


def setDevice(device):
    gpu.card(device)
    gpu.thread.context = gpu.thread.selected = device
    gpu.bind_context()


def _ensure_context():
    gpu.bind_context()


def deviceGetAttribute(attribute, device):
    card = gpu.card(device)
    for number, _, value in card.hardware.describe(card.bus):
        if number == attribute:
            return value
    raise DriverError(Status.INVALID_VALUE, f"the emulator does not know device attribute {attribute}")


def getDeviceProperties(device):
    card = gpu.card(device)
    return {name: value for _, name, value in card.hardware.describe(card.bus) if name} | {
        "name": card.hardware.name.encode(),
        "uuid": card.uuid.bytes,
        "totalGlobalMem": gpu.memory.capacity[device],
        "maxThreadsDim": hardware.MAX_BLOCK,
        "maxGridSize": hardware.MAX_GRID,
    }


def deviceGetPCIBusId(device):
    return f"0000:{gpu.card(device).bus:02X}:00.0"


def deviceCanAccessPeer(device, peerDevice):
    """As on most desktop machines: copies go from one device to another, but no kernel reaches across."""
    gpu.card(device)
    gpu.card(peerDevice)
    return 0


def deviceEnablePeerAccess(peerDevice):
    gpu.card(peerDevice)
    raise DriverError(Status.PEER_ACCESS_UNSUPPORTED, "the devices are not peers")


def deviceSynchronize():
    gpu.counters.count(synchronizations=1)
    gpu.streams.synchronize_device(gpu.thread.device)


# Memory


def memGetInfo():
    device = gpu.thread.device
    return gpu.memory.free_bytes(device), gpu.memory.capacity[device]


def malloc(size):
    return _allocate(size, gpu.thread.device)


def hostAlloc(size, flags):
    gpu.start()
    return _allocate(size, None)


def free(ptr):
    _free(ptr, on_device=True)


def freeHost(ptr):
    _free(ptr, on_device=False)


def _allocate(nbytes, device):
    gpu.streams.check_unsafe_call("allocating")
    if not nbytes:
        return 0
    address = gpu.memory.allocate(nbytes, device).begin
    gpu.counters.count(allocations=1)
    return address


def _free(address, on_device):
    gpu.streams.check_unsafe_call("freeing")
    if not address:
        return
    allocation = gpu.memory.find(address)
    if not allocation or (allocation.begin, allocation.on_device) != (address, on_device):
        raise DriverError(Status.INVALID_VALUE, f"{address:#x} is not the start of such an allocation")
    gpu.streams.finish_all()  # freeing waits for the device
    gpu.memory.free(allocation)


def pointerGetMemoryType(ptr):
    allocation = gpu.memory.find(ptr)
    return _UNREGISTERED if not allocation else _DEVICE if allocation.on_device else _HOST


def pointerGetAttributes(ptr):
    kind = pointerGetMemoryType(ptr)
    if kind == _UNREGISTERED:
        return runtime.PointerAttributes(-2, 0, ptr, kind)
    if kind == _HOST:
        return runtime.PointerAttributes(gpu.thread.device, ptr, ptr, kind)
    return runtime.PointerAttributes(gpu.memory.find(ptr).device, ptr, 0, kind)


def memcpy(dst, src, size, kind):
    copies.copy(PitchedPointer(dst), PitchedPointer(src), size, 1, kind, gpu.stream(0), waits=True)


def memcpyAsync(dst, src, size, kind, stream):
    copies.copy(PitchedPointer(dst), PitchedPointer(src), size, 1, kind, gpu.stream(stream), waits=False)


def memcpyPeer(dst, dstDevice, src, srcDevice, size):
    """It follows all earlier work on the devices concerned, and comes before all later work."""
    for device in (gpu.thread.device, dstDevice, srcDevice):
        gpu.streams.finish_all(device)
    memcpyPeerAsync(dst, dstDevice, src, srcDevice, size, 0)
    gpu.streams.finish(gpu.stream(0).mark())


def memcpyPeerAsync(dst, dstDevice, src, srcDevice, size, stream):
    for address, device in ((dst, dstDevice), (src, srcDevice)):
        gpu.card(device)
        if (allocation := gpu.memory.find(address)) and allocation.device != device:
            raise Violation(f"a copy between devices takes {address:#x} for memory of device {device}")
    memcpyAsync(dst, src, size, runtime.memcpyDeviceToDevice, stream)


def memcpy2D(dst, dpitch, src, spitch, width, height, kind):
    copies.copy(
        PitchedPointer(dst, dpitch),
        PitchedPointer(src, spitch),
        width,
        height,
        kind,
        gpu.stream(0),
        waits=True,
    )


def memcpy2DAsync(dst, dpitch, src, spitch, width, height, kind, stream):
    copies.copy(
        PitchedPointer(dst, dpitch),
        PitchedPointer(src, spitch),
        width,
        height,
        kind,
        gpu.stream(stream),
        waits=False,
    )


def memset(ptr, value, size):
    copies.set_bytes(ptr, value, size, gpu.stream(0))


def memsetAsync(ptr, value, size, stream):
    copies.set_bytes(ptr, value, size, gpu.stream(stream))


# Streams and events


def streamCreate():
    return streamCreateWithPriority(0, 0)


def streamCreateWithFlags(flags):
    return streamCreateWithPriority(flags, 0)


def streamCreateWithPriority(flags, priority):
    return gpu.new_handle(Stream(gpu.thread.device, blocking=not flags & _NON_BLOCKING, priority=priority))


def streamGetFlags(stream):
    return 0 if gpu.stream(stream).blocking else _NON_BLOCKING


def streamGetPriority(stream):
    return gpu.stream(stream).priority


def streamDestroy(stream):
    gpu.release(stream, Stream)


def streamSynchronize(stream):
    gpu.counters.count(synchronizations=1)
    gpu.streams.synchronize(gpu.stream(stream))


def streamQuery(stream):
    if not gpu.stream(stream).capture and not gpu.streams.poll(gpu.stream(stream).mark()):
        return int(Status.NOT_READY)
    streamSynchronize(stream)
    return 0


def streamWaitEvent(stream, event, flags=0):
    if flags:
        raise Violation("waiting for an external event is not modelled")
    gpu.streams.wait_for(gpu.stream(stream), gpu.resolve(event, Event))


def eventCreate():
    return gpu.new_handle(Event(gpu.thread.device))


def eventCreateWithFlags(flags):
    return eventCreate()


def eventDestroy(event):
    gpu.release(event, Event)


def eventRecord(event, stream):
    gpu.streams.record(gpu.resolve(event, Event), gpu.stream(stream))


def eventQuery(event):
    event = gpu.resolve(event, Event)
    gpu.streams.check_uncaptured(event)
    return 0 if not event.mark or gpu.streams.poll(event.mark) else int(Status.NOT_READY)


def eventSynchronize(event):
    gpu.counters.count(synchronizations=1)
    event = gpu.resolve(event, Event)
    gpu.streams.check_uncaptured(event)
    if event.mark:
        gpu.streams.finish(event.mark)
    faults.raise_deferred()


def eventElapsedTime(start, end):
    start, end = gpu.resolve(start, Event), gpu.resolve(end, Event)
    if start.device != end.device:
        raise DriverError(Status.INVALID_HANDLE, "the events are of different devices")
    if not (start.mark and end.mark):
        raise DriverError(Status.INVALID_HANDLE, "an event was never recorded")
    if not (gpu.streams.poll(start.mark) and gpu.streams.poll(end.mark)):
        raise DriverError(Status.NOT_READY, "an event has not happened yet")
    return (end.time - start.time) * 1000


# Graphs


def streamBeginCapture(stream, mode=RELAXED_MODE):
    gpu.streams.begin_capture(gpu.stream(stream), mode)


def streamIsCapturing(stream):
    return gpu.stream(stream).capture is not None


def streamEndCapture(stream):
    graph = Graph(gpu.stream(stream).device, gpu.streams.end_capture(gpu.stream(stream)))
    gpu.counters.count(graph_captures=1)
    return gpu.new_handle(graph)


def graphInstantiate(graph):
    return gpu.new_handle(gpu.resolve(graph, Graph))


def graphDestroy(graph):
    gpu.release(graph, Graph)


def graphExecDestroy(graph):
    gpu.release(graph, Graph)


def graphUpload(graph, stream):
    gpu.resolve(graph, Graph)
    gpu.stream(stream)


def graphLaunch(graph, stream):
    graph, stream = gpu.resolve(graph, Graph), gpu.stream(stream)
    if stream.capture:
        raise Violation("launching a graph during a capture is not modelled")
    if graph.device != stream.device:
        raise Violation(f"a graph of device {graph.device} is launched on a stream of device {stream.device}")

    def replay():
        for node in graph.nodes:
            node()

    gpu.streams.issue_alone(stream, replay)
    gpu.counters.count(graph_launches=1)
