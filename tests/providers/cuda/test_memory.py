import gc

import numpy as np
import pytest
from onnx import helper

import gpurt
from tests import emulator
from tests.support import CUDA, assert_same, make_model, parse_model, session

EXPAND = parse_model("""g (float[1] x, int64[2] shape) => (float[a, b] y) {
    wide = Expand(x, shape)  y = Neg(wide)
}""")


def test_exhausted_memory_is_an_error_and_the_session_goes_on(provider):
    ours = session(EXPAND, provider)
    with pytest.raises(gpurt.Fail, match=r"out of (host|GPU) memory"):
        ours.run(None, {"x": np.float32([1]), "shape": np.array([2**18, 2**18])})
    assert_same(ours.run(None, {"x": np.float32([1]), "shape": np.array([1, 2])}), [np.float32([[-1, -1]])])


@pytest.mark.emulated
def test_running_out_of_gpu_memory_at_each_stage():
    table = np.arange(1 << 20, dtype=np.float32).reshape(-1, 256)
    feeds = {"i": np.arange(4096)}
    nodes = [helper.make_node("Gather", ["table", "i"], ["rows"]), helper.make_node("Neg", ["rows"], ["y"])]
    ours = session(make_model(nodes, feeds, ["y"], {"table": table}), CUDA)
    for room, purpose in ((1 << 20, "a weight"), (6 << 20, "intermediate results")):
        with emulator.limit_memory(room), pytest.raises(gpurt.Fail, match=f"out of GPU memory .* {purpose}"):
            ours.run(None, feeds)
    with emulator.limit_memory(1 << 20), pytest.raises(gpurt.Fail, match=r"out of GPU memory .* a tensor"):
        gpurt.OrtValue.ortvalue_from_numpy(np.zeros(1 << 30, np.uint8), "cuda")  # past any pooled block
    assert_same(ours.run(None, feeds), [-table])


@pytest.mark.emulated
def test_memory_is_freed_with_the_session_without_the_collector():
    from cupy.cuda import runtime

    feeds = {"x": np.ones((64, 4096), np.float32)}
    nodes = [helper.make_node("MatMul", ["x", "w"], ["sum"]), helper.make_node("Softmax", ["sum"], ["y"])]
    model = make_model(nodes, feeds, ["y"], {"w": np.ones((4096, 64), np.float32)})
    session(model, CUDA).run(None, feeds)  # kernels stay loaded for good
    gc.collect()
    gc.disable()
    try:
        free = runtime.memGetInfo()[0]
        ours = session(model, CUDA)
        binding = ours.io_binding()
        binding.bind_cpu_input("x", feeds["x"])
        binding.bind_output("y", "cuda")
        for _ in range(3):
            ours.run_with_iobinding(binding)
        assert runtime.memGetInfo()[0] < free - (3 << 20)
        del ours, binding
        assert runtime.memGetInfo()[0] == free
    finally:
        gc.enable()


@pytest.mark.emulated
def test_outputs_are_recycled_whichever_stream_the_caller_is_in():
    import cupy

    ours = session(EXPAND, CUDA)
    binding = ours.io_binding()
    binding.bind_cpu_input("x", np.float32([1]))
    binding.bind_cpu_input("shape", np.array([256, 256]))
    streams, allocated = [cupy.cuda.Stream() for _ in range(10)], []
    for stream in streams:
        with stream:
            binding.bind_output("y", "cuda")
            ours.run_with_iobinding(binding)
        allocated.append(emulator.allocated_bytes())
    assert allocated[-1] <= allocated[1]


def test_offsets_past_two_to_the_31():
    """A caller's 4 GB table, of which only the last rows are ever written or read."""
    rows, width = 2**21 + 2, 1024
    table = gpurt.OrtValue.ortvalue_from_shape_and_type([rows, width], np.float16, "cuda")
    tail = np.random.default_rng(0).integers(-8, 8, (2, width)).astype(np.float16)
    fill = session(parse_model("g (float16[2, w] x) => (float16[2, w] y) { y = Identity(x) }"), CUDA)
    binding = fill.io_binding()
    binding.bind_cpu_input("x", tail)
    binding.bind_output("y", "cuda", 0, np.float16, tail.shape, table.data_ptr() + 2**32)
    fill.run_with_iobinding(binding)

    ours = session(
        parse_model("""g (float16[r, w] x, int64[2] i)
        => (float16[2, w] gathered, float16[2, w] mapped, float16[2, 1] sums)
        <int64[1] start = {-2}, int64[1] end = {9000000000}, int64[1] one = {1}> {
            gathered = Gather(x, i)
            last = Slice(x, start, end)  mapped = Neg(last)  sums = ReduceSum(last, one)
        }"""),
        CUDA,
    )
    results = ours.run(None, {"x": table, "i": np.array([rows - 1, -2])})
    assert_same(results, [tail[::-1], -tail, tail.sum(1, keepdims=True, dtype=np.float32).astype(np.float16)])


@pytest.mark.emulated
def test_the_emulator_sees_an_overrun_inside_the_arena(monkeypatch):
    from gpurt.backends.cuda.builder import StepBuilder

    launch = StepBuilder.launch

    def one_row_too_many(self, kernel, grid, block, arguments, has_vectors):
        *pointers, rows, length = arguments
        launch(self, kernel, grid, block, (*pointers, rows + 1, length), has_vectors)

    monkeypatch.setattr(StepBuilder, "launch", one_row_too_many)
    ours = session(parse_model("g (float[2, 4] x) => (float[2, 4] y) { y = Softmax(x) }"), CUDA)
    with emulator.expect_fault("softmax"):
        ours.run(None, {"x": np.ones((2, 4), np.float32)})


def test_gpu_mem_limit_is_enforced():
    limited = [(CUDA, {"gpu_mem_limit": 3 << 20})]
    ours = gpurt.InferenceSession(EXPAND.SerializeToString(), providers=limited)
    binding = ours.io_binding()
    binding.bind_cpu_input("x", np.float32([1]))
    binding.bind_output("y", "cuda")

    def run_with(rows):
        binding.bind_cpu_input("shape", np.array([rows, 1024]))
        ours.run_with_iobinding(binding)
        return binding.get_outputs()[0]

    with pytest.raises(gpurt.Fail, match=r"intermediate results, with a gpu_mem_limit of 3,145,728"):
        ours.run(None, {"x": np.float32([1]), "shape": np.array([1024, 1024])})
    kept = run_with(512)
    with pytest.raises(gpurt.Fail, match=r"a tensor, with a gpu_mem_limit"):
        run_with(512)
    del kept
    assert (run_with(600).numpy() == -1).all()  # the pool gives up its free block to make room
    with pytest.raises(gpurt.InvalidArgument, match="gpu_mem_limit"):
        gpurt.InferenceSession(EXPAND.SerializeToString(), providers=[(CUDA, {"gpu_mem_limit": "2GB"})])


@pytest.mark.emulated
def test_sessions_on_two_gpus_keep_their_memory_apart():
    import cupy

    def used():
        return np.array(
            [total - free for free, total in (cupy.cuda.Device(each).mem_info for each in (0, 1))]
        )

    weights = np.random.default_rng(0).standard_normal((512, 512)).astype(np.float32)
    x = weights[:64].copy()
    model = make_model([helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": x}, ["y"], {"w": weights})
    sessions = [
        gpurt.InferenceSession(model.SerializeToString(), providers=[(CUDA, {"device_id": n})])
        for n in (0, 1)
    ]
    for own, ours in enumerate(sessions):
        before = used()
        for _ in range(3):
            assert_same(ours.run(None, {"x": x}), [x @ weights], rtol=1e-4, atol=1e-3)
        grown = used() - before
        assert grown[own] > weights.nbytes and grown[1 - own] <= 0
    assert cupy.cuda.Device().id == 0

    # Buffers on the other GPU are copied, and never touched by a kernel.
    binding = sessions[1].io_binding()
    binding.bind_ortvalue_input("x", gpurt.OrtValue.ortvalue_from_numpy(x, "cuda", 0))
    binding.bind_output("y", "cuda", 0)
    for _ in range(3):
        sessions[1].run_with_iobinding(binding)
        assert_same(binding.copy_outputs_to_cpu(), [x @ weights], rtol=1e-4, atol=1e-3)


def test_a_run_that_fits_only_at_its_exact_size_still_runs():
    ours = gpurt.InferenceSession(EXPAND.SerializeToString(), providers=[(CUDA, {"gpu_mem_limit": 3 << 20})])
    for shape in ([600, 610], [620, 700], [530, 640], [620, 700]):  # the bounds would need 4 MB
        results = ours.run(None, {"x": np.float32([2]), "shape": np.array(shape)})
        assert_same(results, [np.full(shape, -2, np.float32)])
