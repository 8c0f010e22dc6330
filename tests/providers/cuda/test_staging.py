"""Large copies and weights go through a few pinned chunks, while the host gets on with other things."""

import sys
import threading
import tracemalloc
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx import helper

import gpurt
from tests import emulator
from tests.support import CUDA, assert_same, make_model, parse_model, session

pytestmark = pytest.mark.emulated

NEG = parse_model("g (float[n] x) => (float[n] y) { y = Neg(x) }")
CHUNK = 4096


class Copy(NamedTuple):
    is_upload: bool
    host: int
    nbytes: int
    is_pinned: bool
    travelling: int  # earlier copies that nobody has waited for
    thread: int


@pytest.fixture
def copies(monkeypatch):
    """Those between the host and the device, in lanes with small chunks."""
    from gpurt.backends.cuda.driver import staging
    from gpurt.backends.cuda.runtime import weights
    from tests.emulator.driver import copies as driver

    made, marks, copy = [], [], driver.copy

    def noted(to, source, width, height, kind, stream, waits):
        is_upload = driver.is_device_address(to.address)
        host = source.address if is_upload else to.address
        travelling = sum(each is stream and count > each.issued - len(each.queue) for each, count in marks)
        is_pinned = driver.gpu.memory.find(host) is not None
        made.append(Copy(is_upload, host, width, is_pinned, travelling, threading.get_ident()))
        copy(to, source, width, height, kind, stream, waits)
        marks.append(stream.mark())

    monkeypatch.setattr(driver, "copy", noted)
    monkeypatch.setattr(staging, "_idle", staging.collections.defaultdict(list))
    for module in (staging, weights):
        monkeypatch.setattr(module, "CHUNK_BYTES", CHUNK)
    return made


def test_large_inputs_and_outputs_travel_in_overlapping_pinned_chunks(copies):
    ours, results = session(NEG, CUDA), []
    inputs = [np.arange(count, dtype=np.float32) + count for count in (9000, 12 * 1024, 10_001, 16_000)]
    for x in inputs:
        copies.clear()
        results += ours.run(None, {"x": x})
    assert_same(results, [-x for x in inputs])
    assert all(result.flags.owndata for result in results)
    assert all(copy.is_pinned and copy.nbytes <= CHUNK for copy in copies)
    assert len({copy.host for copy in copies}) == 4
    for is_upload in (True, False):
        one_way = [copy for copy in copies if copy.is_upload == is_upload]
        assert sum(copy.nbytes for copy in one_way) == inputs[-1].nbytes
        assert all(copy.travelling == 3 for copy in one_way[3:])


def test_values_travel_the_same_way(copies):
    x = np.arange(10_001, dtype=np.float32)
    assert_same([gpurt.OrtValue.ortvalue_from_numpy(x, "cuda").numpy()], [x])
    assert len(copies) == 20 and all(copy.is_pinned for copy in copies)


def test_memory_that_the_caller_pinned_is_not_staged(copies):
    import cupyx

    x = cupyx.empty_pinned(20_000, np.float32)
    x[:] = np.arange(x.size)
    assert_same(session(NEG, CUDA).run(None, {"x": x}), [-x])
    assert (x.ctypes.data, x.nbytes) in [(copy.host, copy.nbytes) for copy in copies]


def test_small_inputs_and_outputs_ride_in_the_graph(copies):
    ours, results = session(NEG, CUDA), []
    for step in range(4):
        copies.clear()
        with emulator.measure() as measured:
            results += ours.run(None, {"x": np.float32([step, 1])})
    assert (measured.graph_launches, copies) == (1, [])
    assert_same(results, [np.float32([-step, -1]) for step in range(4)])


@pytest.fixture
def table_model(tmp_path):
    """Its 2 MB weight is the transpose of two merged ones, cast to another type."""
    a, b = np.random.default_rng(0).standard_normal((2, 256, 1024)).astype(np.float16)
    nodes = [
        helper.make_node("Concat", ["a", "b"], ["merged"], axis=1),
        helper.make_node("Transpose", ["merged"], ["turned"]),
        helper.make_node("Cast", ["turned"], ["table"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Gather", ["table", "i"], ["y"]),
    ]
    feeds = {"i": np.array([0, 1, 1023, 1024, 2047])}
    onnx.save(
        make_model(nodes, feeds, ["y"], {"a": a, "b": b}), tmp_path / "m.onnx", save_as_external_data=True
    )
    return tmp_path / "m.onnx", feeds, [np.hstack([a, b]).T.astype(np.float32)[feeds["i"]]]


def test_a_weight_is_never_whole_on_the_host(table_model, monkeypatch):
    from gpurt.backends.cuda.runtime import weights

    path, feeds, expected = table_model
    session(path, CUDA).run(None, feeds)  # loading a kernel takes memory too
    monkeypatch.setattr(weights, "CHUNK_BYTES", 1 << 16)
    ours = session(path, CUDA)
    tracemalloc.start()
    try:
        results = ours.run(None, feeds)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_same(results, expected)
    assert peak < 1 << 19


def test_weights_travel_while_kernels_compile(table_model, copies, monkeypatch):
    from gpurt.backends.cuda.driver import modules, staging

    path, feeds, expected = table_model
    load, upload = modules.load, staging.StagingRing.upload_in_c_order
    both = threading.Barrier(2, timeout=120)
    waiting = [both]

    def upload_in_company(*arguments):
        if waiting:
            waiting.pop().wait()
        upload(*arguments)

    monkeypatch.setattr(modules, "load", lambda *arguments: (both.wait(), load(*arguments))[1])
    monkeypatch.setattr(staging.StagingRing, "upload_in_c_order", upload_in_company)
    assert_same(session(path, CUDA).run(None, feeds), expected)
    elsewhere = [copy for copy in copies if copy.thread != threading.get_ident()]
    assert sum(copy.nbytes for copy in elsewhere) == 2 << 20
    assert all(copy.is_pinned for copy in copies) and len({copy.host for copy in elsewhere}) == 4


@pytest.mark.parametrize("shape", [(3, 5000), (700, 9), (2, 3, 40, 50)])
def test_an_array_of_any_strides_arrives_in_c_order(copies, shape):
    import cupy

    from gpurt.backends.cuda.driver.staging import borrow_staging_ring

    whole = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    for array in (whole, whole.T, whole[::-1, ::2], np.broadcast_to(whole[:1], shape)):
        target = cupy.empty(array.shape, array.dtype)
        with borrow_staging_ring(0) as ring:
            ring.upload_in_c_order(target.data.ptr, array)
            ring.stream.synchronize()
        assert_same([target.get()], [array])


def test_kernels_compile_side_by_side_and_outside_the_interpreter_lock(monkeypatch):
    """With forced switches of thread turned off, the second can start only if NVRTC lets go of the lock."""
    from cuda.bindings import nvrtc

    from gpurt.backends.cuda.driver import compiler
    from gpurt.backends.cuda.target import CudaTarget

    compile_program, both, order = nvrtc.nvrtcCompileProgram, threading.Barrier(2, timeout=120), []

    def noted(*arguments):
        both.wait()
        order.append("start")
        for _ in range(100):  # on a busy machine the other thread may be slow to take its chance
            result = compile_program(*arguments)
            if len(order) > 1:
                break
        order.append("end")
        return result

    monkeypatch.setattr(nvrtc, "nvrtcCompileProgram", noted)
    sources = [f'extern "C" __global__ void k(int* y) {{ *y = {n}; }}' for n in range(2)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        compiler.cubins_for(sources, CudaTarget("any", 90, 1, 0, is_private=True))
    finally:
        sys.setswitchinterval(interval)
    assert order == ["start", "start", "end", "end"]
