"""The order of work between streams. The emulator runs queued work only when something waits for it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpurt
from tests.support import CUDA, assert_same, parse_model, session

pytestmark = pytest.mark.emulated

NEG = parse_model("g (float[n] x) => (float[n] y) { y = Neg(x) }")
RESHAPE = parse_model("g (float[n] x, int64[2] s) => (float[r, c] y) { m = Neg(x)  y = Reshape(m, s) }")
X = np.arange(8, dtype=np.float32)


@pytest.fixture
def cupy():
    import cupy

    yield cupy
    cupy.cuda.Device().synchronize()


def queued_on(handle):
    from tests.emulator.driver.device import gpu

    return gpu.stream(handle)


def being_written(cupy, stream, old, new):
    array = cupy.asarray(old)
    cupy.cuda.Device().synchronize()
    array.set(new, stream)
    assert queued_on(stream.ptr).queue
    return array


def warm(ours, feeds):
    """Planning may free memory, which waits for the whole device and would hide a missing wait."""
    for _ in range(3):
        ours.run(None, feeds)
    return ours


def on_stream(model, stream, **options):
    providers = [(CUDA, {"user_compute_stream": str(stream), **options})]
    return gpurt.InferenceSession(model.SerializeToString(), providers=providers)


def test_a_feed_that_another_stream_is_still_writing(cupy, provider):
    ours = warm(session(NEG, provider), {"x": cupy.asarray(X)})
    with cupy.cuda.Stream(non_blocking=True) as stream:
        assert_same(ours.run(None, {"x": being_written(cupy, stream, X * 0, X)}), [-X])


def test_without_the_wait_that_feed_is_stale(cupy, monkeypatch):
    from gpurt.backends.cuda.driver import transfers

    ours = warm(session(NEG, CUDA), {"x": cupy.asarray(X)})
    monkeypatch.setattr(transfers, "export_when_ready", lambda export, device_id: export(-1))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = being_written(cupy, stream, X * 0, X)
        assert not ours.run(None, {"x": x})[0].any()


def test_a_bound_array_that_the_default_stream_is_still_writing(cupy):
    ours, x = session(NEG, CUDA), cupy.asarray(X)
    value, binding = gpurt.OrtValue.from_dlpack(x), ours.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_output("y")
    for step in range(4):
        x.set(X + step)
        ours.run_with_iobinding(binding)
        assert_same(binding.copy_outputs_to_cpu(), [-X - step])
    x.set(X * 2)
    assert_same([value.numpy()], [X * 2])


def test_runs_follow_the_user_compute_stream_and_use_it(cupy):
    stream = cupy.cuda.Stream(non_blocking=True)
    ours = on_stream(RESHAPE, stream.ptr, has_user_compute_stream="1")
    warm(ours, {"x": cupy.asarray(X), "s": cupy.asarray([2, 4])})
    for sizes in ([2, 4], [4, 2]):  # the host reads these before any kernel starts
        x, s = cupy.asarray(X * 0), being_written(cupy, stream, np.array([8, 1]), np.array(sizes))
        x.set(X, stream)
        issued = queued_on(stream.ptr).issued
        assert_same(ours.run(None, {"x": x, "s": s}), [-X.reshape(sizes)])
        assert queued_on(stream.ptr).issued > issued
    assert ours.get_provider_options()[CUDA]["user_compute_stream"] == str(stream.ptr)
    del ours
    stream.synchronize()  # it is still the caller's


def test_the_options_for_a_user_compute_stream():
    assert_same(on_stream(NEG, 0, has_user_compute_stream="1").run(None, {"x": X}), [-X])
    for bad in ("-1", "0x1g", str(2**64)):
        with pytest.raises(gpurt.InvalidArgument, match="user_compute_stream must be"):
            on_stream(NEG, bad)
    with pytest.raises(gpurt.InvalidArgument, match="no user_compute_stream"):
        gpurt.InferenceSession(NEG.SerializeToString(), providers=[(CUDA, {"has_user_compute_stream": 1})])


def test_a_run_in_flight_holds_up_no_other_thread(cupy, monkeypatch):
    from gpurt.backends.cuda.runtime.context import ExecutionContext

    model = parse_model("""g (float[n] x) => (float[n] y, float[8] z) <float[8] w = {1,2,3,4,5,6,7,8}> {
        y = Neg(x)  z = Add(x, w)
    }""")
    ours, launch = session(model, CUDA), ExecutionContext.launch
    launched, may_end, streams = threading.Event(), threading.Event(), []

    def launch_and_linger(self, *arguments):
        launch(self, *arguments)
        streams.append(queued_on(self.stream.ptr))
        if not launched.is_set():
            launched.set()
            may_end.wait()

    monkeypatch.setattr(ExecutionContext, "launch", launch_and_linger)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(ours.run, ["y"], {"x": X})
        try:
            assert launched.wait(120)
            # A new plan with its weight, a capture, a replay, and copies each way.
            binding = ours.io_binding()
            binding.bind_output("z", "cuda")
            for _ in range(3):
                binding.bind_ortvalue_input("x", gpurt.OrtValue.ortvalue_from_numpy(X, "cuda"))
                ours.run_with_iobinding(binding)
                assert_same(binding.copy_outputs_to_cpu(), [2 * X + 1])
            assert streams[0].queue and streams[0] not in streams[1:]
        finally:
            may_end.set()
        assert_same(first.result(), [-X])


@pytest.mark.parametrize("is_followed", [False, True])
def test_a_dropped_output_is_not_reused_while_another_library_reads_it(cupy, is_followed):
    stream, kept = cupy.cuda.Stream(non_blocking=True), cupy.empty(8, "f4")
    ours = on_stream(NEG, stream.ptr if is_followed else 0)

    def output_for(x):
        binding = ours.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_output("y", "cuda")
        ours.run_with_iobinding(binding)
        return binding.get_outputs()[0]

    address, *_ = [output_for(X).data_ptr() for _ in range(3)]
    with stream:
        kept.data.copy_from_device_async(cupy.from_dlpack(output_for(X)).data, X.nbytes, stream)
    assert queued_on(stream.ptr).queue
    assert output_for(X + 100).data_ptr() == address
    stream.synchronize()
    assert_same([kept.get()], [-X])
