"""What the emulator believes of the driver. On a real GPU, these tests check those beliefs."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest

from .support import compile_cubin, expand, kernel, load, synchronize

runtime, driver = cupy.cuda.runtime, cupy.cuda.driver
RuntimeFailure, DriverFailure = runtime.CUDARuntimeError, driver.CUDADriverError
ADD = "KERNEL run(int* x, const int* amount) { x[threadIdx.x] += *amount; }"
STAGED = """KERNEL run(int* x, int last) {
    __shared__ int fixed[256];
    extern __shared__ int dynamic[];
    dynamic[last] = 3, fixed[*x] = 4;
    __syncthreads();
    *x = dynamic[last] + fixed[0];
}"""


def pinned_integers(count: int) -> np.ndarray:
    memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(4 * count), 0)
    return np.frombuffer(memory, np.int32, count)


@pytest.fixture
def stream():
    return cupy.cuda.Stream(non_blocking=True)


def test_cupy_computes():
    values = np.random.default_rng(0).normal(size=(5, 300)).astype("f4")
    x = cupy.from_dlpack(cupy.asarray(values))
    np.testing.assert_allclose(
        (cupy.tanh(x[:, ::2]) * 2).sum(1).get(), (np.tanh(values[:, ::2]) * 2).sum(1), atol=1e-4
    )


def test_raw_kernels_and_modules_load(tmp_path):
    (tmp_path / "add.cubin").write_bytes(compile_cubin(expand(ADD)))
    x, amount = cupy.zeros(4, "i4"), cupy.asarray(np.int32([5]))
    cupy.RawKernel(expand(ADD), "run")((1,), (4,), (x, amount))
    cupy.RawModule(path=str(tmp_path / "add.cubin")).get_function("run")((1,), (2,), (x, amount))
    assert x.get().tolist() == [10, 10, 5, 5]


def test_attributes_and_properties_agree():
    attributes, properties = cupy.cuda.Device().attributes, runtime.getDeviceProperties(0)
    spelled = {name.lower(): value for name, value in properties.items()}
    spelled.pop("cooperativemultidevicelaunch", None)  # CUDA 13 removed the property, and CuPy reports False
    common = {name: value for name, value in attributes.items() if name.lower() in spelled}
    assert len(common) > 10
    assert common == {name: spelled[name.lower()] for name in common}
    assert attributes["MaxSharedMemoryPerBlockOptin"] == properties["sharedMemPerBlockOptin"]
    assert attributes["MaxGridDimY"] == properties["maxGridSize"][1] == 65535


def test_pointers_know_where_they_live():
    on_device, pinned, pageable = cupy.empty(4), pinned_integers(4), np.empty(4)
    addresses = (pageable.ctypes.data, pinned.ctypes.data + 4, on_device.data.ptr + 8)
    assert [runtime.pointerGetAttributes(address).type for address in addresses] == [0, 1, 2]


def test_a_graph_reads_pinned_memory_at_each_replay(stream):
    x, amount, parameters, add = cupy.zeros(4, "i4"), cupy.zeros(1, "i4"), pinned_integers(1), kernel(ADD)
    synchronize()
    with stream:
        stream.begin_capture()
        runtime.memcpyAsync(amount.data.ptr, parameters.ctypes.data, 4, runtime.memcpyDefault, stream.ptr)
        add((1,), (4,), (x, amount))
        graph = stream.end_capture()
        for parameters[0] in (1, 20):
            graph.launch()
            stream.synchronize()
    assert x.get().tolist() == [21] * 4


def test_a_capture_may_fork_and_must_join(stream):
    x, amount, add, side = (
        cupy.zeros(1, "i4"),
        cupy.asarray(np.int32([2])),
        kernel(ADD),
        cupy.cuda.Stream(non_blocking=True),
    )
    synchronize()

    def fork():
        stream.begin_capture()
        side.wait_event(stream.record())
        add((1,), (1,), (x, amount), stream=side)

    fork()
    stream.wait_event(side.record())
    stream.end_capture().launch(stream)
    stream.synchronize()
    assert x.get() == 2
    fork()
    with pytest.raises(RuntimeFailure, match="cudaErrorStreamCaptureUnjoined"):
        stream.end_capture()


def test_a_kernel_writes_pinned_memory():
    flag = pinned_integers(1)
    kernel("KERNEL run(volatile int* flag) { *flag = 7; }")((3,), (40,), (np.uint64(flag.ctypes.data),))
    synchronize()
    assert flag[0] == 7


def test_pageable_memory_is_free_to_change_once_the_copy_returns(stream):
    values, x = np.int32([1, 2]), cupy.empty(2, "i4")
    runtime.memcpyAsync(x.data.ptr, values.ctypes.data, 8, runtime.memcpyDefault, stream.ptr)
    values[:] = 0
    runtime.memcpyAsync(values.ctypes.data, x.data.ptr, 8, runtime.memcpyDefault, stream.ptr)
    assert values.tolist() == [1, 2]


def test_a_pitched_copy_and_a_fill():
    x, values = cupy.empty((3, 4), "u1"), np.arange(6, dtype="u1").reshape(3, 2)
    runtime.memset(x.data.ptr, 9, 12)
    runtime.memcpy2D(x.data.ptr + 1, 4, values.ctypes.data, 2, 2, 3, runtime.memcpyHostToDevice)
    np.testing.assert_array_equal(x.get(), np.pad(values, ((0, 0), (1, 1)), constant_values=9))


def test_threads_work_at_once_on_their_own_streams():
    add = kernel(ADD)

    def work(amount):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            x, step = cupy.zeros(32, "i4"), cupy.asarray(np.int32([amount]))
            stream.begin_capture()
            add((1,), (32,), (x, step))
            graph = stream.end_capture()
            for _ in range(50):
                graph.launch()
                stream.synchronize()
            return set(x.get().tolist())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [{50 * amount} for amount in range(8)]


def test_offsets_past_two_to_the_thirty_second():
    memory, index, result = cupy.cuda.Memory(5 << 30), (1 << 32) + 3, ctypes.c_uint8()
    runtime.memset(memory.ptr, 0, memory.size)
    kernel("KERNEL run(char* x, long i) { x[i] += 5; }")((1,), (1,), (np.uint64(memory.ptr), np.int64(index)))
    runtime.memcpy(ctypes.addressof(result), memory.ptr + index, 1, runtime.memcpyDeviceToHost)
    assert result.value == 5


def test_running_out_of_memory_leaves_the_device_working():
    with pytest.raises(RuntimeFailure, match="cudaErrorMemoryAllocation"):
        cupy.cuda.Memory(1 << 40)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(1 << 40, "u1")
    assert cupy.zeros(2).get().tolist() == [0, 0]


@pytest.mark.parametrize(
    ("mode", "call"),
    [
        (runtime.streamCaptureModeGlobal, lambda stream: runtime.malloc(256)),
        (runtime.streamCaptureModeThreadLocal, lambda stream: runtime.hostAlloc(256, 0)),
        (runtime.streamCaptureModeRelaxed, lambda stream: runtime.streamSynchronize(stream.ptr)),
        (runtime.streamCaptureModeRelaxed, lambda stream: runtime.deviceSynchronize()),
    ],
)
def test_allocating_or_synchronising_spoils_a_capture(mode, call, stream):
    stream.begin_capture(mode)
    with pytest.raises(RuntimeFailure, match="cudaErrorStreamCaptureUnsupported"):
        call(stream)
    with pytest.raises(RuntimeFailure, match="cudaErrorStreamCaptureInvalidated"):
        stream.end_capture()
    assert not stream.is_capturing()


def test_a_relaxed_capture_survives_allocating_and_freeing(stream):
    stream.begin_capture()
    runtime.free(runtime.malloc(256))
    assert stream.is_capturing()
    stream.end_capture().launch(stream)
    stream.synchronize()


def test_the_default_stream_is_closed_while_a_blocking_stream_captures():
    x, blocking = cupy.empty(1, "u1"), cupy.cuda.Stream()
    blocking.begin_capture()
    with pytest.raises(RuntimeFailure, match="cudaErrorStreamCaptureImplicit"):
        runtime.memsetAsync(x.data.ptr, 0, 1, 0)
    with pytest.raises(RuntimeFailure, match="cudaErrorStreamCaptureInvalidated"):
        blocking.end_capture()


def test_more_than_48_kb_of_shared_memory_needs_the_opt_in_and_must_fit():
    run, x = kernel(STAGED), cupy.zeros(1, "i4")
    most = cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"] - 1024
    with pytest.raises(DriverFailure, match="CUDA_ERROR_INVALID_VALUE"):
        run((1,), (1,), (x, np.int32(0)), shared_mem=47 * 1024 + 4)
    with pytest.raises(DriverFailure, match="CUDA_ERROR_INVALID_VALUE"):
        driver.funcSetAttribute(run.ptr, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most + 4)
    driver.funcSetAttribute(run.ptr, driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most)
    run((1,), (1,), (x, np.int32(most // 4 - 1)), shared_mem=most)
    assert x.get() == 7


@pytest.mark.parametrize(
    ("bounds", "grid", "block"),
    [
        ("", (1, 65536), (1,)),
        ("", (2**31,), (1,)),
        ("", (1,), (33, 32)),
        ("", (1,), (1, 1, 65)),
        ("__launch_bounds__(64)", (1,), (96,)),
    ],
)
def test_an_oversized_launch_is_refused(bounds, grid, block):
    with pytest.raises(DriverFailure, match="CUDA_ERROR_INVALID_VALUE"):
        kernel(f"KERNEL {bounds} run() {{}}")(grid, block, ())


def test_a_block_that_needs_too_many_registers_is_refused():
    run = kernel("""KERNEL run(volatile float* x) {
        float held[100];
        for (int i = 0; i < 100; i++) held[i] = x[i];
        for (int i = 0; i < 100; i++) x[i] = held[99 - i];
    }""")
    with pytest.raises(DriverFailure, match="CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        run((1,), (1024,), (cupy.zeros(100, "f4"),))


def test_a_cubin_for_another_architecture_is_refused():
    other = "sm_80" if cupy.cuda.Device().compute_capability == "75" else "sm_75"
    with pytest.raises(DriverFailure, match="CUDA_ERROR_NO_BINARY_FOR_GPU"):
        load(compile_cubin(expand(ADD), other))


def test_a_foreign_file_and_an_unknown_kernel_are_refused():
    with pytest.raises(DriverFailure, match="CUDA_ERROR_INVALID_IMAGE"):
        load(b"\x01 no cubin" * 20)
    with pytest.raises(DriverFailure, match="CUDA_ERROR_NOT_FOUND"):
        kernel(ADD, "missing")


def test_a_copy_past_the_end_of_an_allocation_is_refused():
    memory, values = cupy.cuda.Memory(2 << 20), np.zeros(16, "u1")
    with pytest.raises(RuntimeFailure, match="cudaErrorInvalidValue"):
        runtime.memcpy(memory.ptr + memory.size - 8, values.ctypes.data, 16, runtime.memcpyHostToDevice)
