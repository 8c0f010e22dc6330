"""Work on GPU 1 makes no CUDA context on GPU 0, and leaves each thread's current device as it was."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpurt
from tests import emulator
from tests.compiled.support import X, assert_is_the_layer, layer
from tests.emulator.processes import run_on
from tests.support import CUDA, move_caches, parse_model

pytestmark = pytest.mark.emulated


def in_new_thread(function, *arguments):
    """Such a thread has no context, as a program's main thread has none at first."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def on_second_gpu(model=None, options=None, **more):
    source = (model or layer()).SerializeToString()
    return gpurt.InferenceSession(source, options, [(CUDA, {"device_id": 1, **more})])


def replayed(options=None, **more):
    session = on_second_gpu(options=options, **more)
    for _ in range(3):
        in_new_thread(assert_is_the_layer, session)
    return session


def tuned():
    return replayed(tuning=1)


def profiled():
    options = gpurt.SessionOptions()
    options.enable_profiling = True
    session = replayed(options)
    session.end_profiling()
    return session


def on_a_stream():
    stream = [each for each in gpurt.get_ep_devices() if each.ep_name == CUDA][1].create_sync_stream()
    stream.synchronize()
    return replayed(user_compute_stream=stream.get_handle()), stream


def bound():
    session, x = on_second_gpu(), gpurt.OrtValue.ortvalue_from_numpy(X, "cuda", 1)
    large = gpurt.OrtValue.ortvalue_from_shape_and_type([1 << 20], np.float32, "cuda", 1)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", gpurt.OrtValue.from_dlpack(x))
    binding.bind_output("y", "cuda", 1)
    for _ in range(3):
        session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    return binding.copy_outputs_to_cpu(), binding.get_outputs(), large, session


def with_a_library_call():
    model = parse_model("g (double[40, 40] x) => (double[40, 40] y) { y = MatMul(x, x) }")
    session = on_second_gpu(model)
    session.warm_up({})
    np.testing.assert_array_equal(session.run(None, {"x": np.eye(40)})[0], np.eye(40))
    return session


def with_custom_kernels():
    registry, options = gpurt.CustomRegistry(), gpurt.SessionOptions()

    @registry.operator("my", "Head", cuda=True, shape_inferrer=lambda node: [(None, 64)])
    def head(x, *, rows: np.ndarray):
        return x[: int(rows)]

    registry.operator("my", "Same", cuda=True)(lambda x: x.copy())
    options.register_custom_registry(registry)
    body = "h = my.Head<rows = int64 {2}>(x)  y = my.Same(h)"
    session = on_second_gpu(parse_model(f"g (float[3, 64] x) => (y) {{ {body} }}"), options)
    for _ in range(3):
        np.testing.assert_array_equal(session.run(None, {"x": X})[0], X[:2])
    return session


@pytest.mark.parametrize(
    "use", [replayed, tuned, profiled, on_a_stream, bound, with_a_library_call, with_custom_kernels]
)
def test_the_first_gpu_is_left_alone(use, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    move_caches(monkeypatch, tmp_path, "tuning")
    gc.collect()
    with emulator.contexts_used() as devices:
        kept = [in_new_thread(use)]
        in_new_thread(lambda: (kept.clear(), gc.collect()))
    assert devices == {1}


def test_a_thread_keeps_its_current_device():
    from cupy.cuda import driver, runtime

    def state_after_a_run(chosen):
        if chosen is not None:
            runtime.setDevice(chosen)
        before = driver.ctxGetCurrent()
        assert_is_the_layer(on_second_gpu())
        return runtime.getDevice(), driver.ctxGetCurrent() == before

    assert [in_new_thread(state_after_a_run, each) for each in (None, 0, 1)] == [(0, 1), (0, 1), (1, 1)]


def test_the_emulator_sees_a_context_that_a_finalizer_makes():
    import cupy

    with cupy.cuda.Device(1):
        kept = [cupy.cuda.Memory(256)]
    with emulator.contexts_used() as devices:
        in_new_thread(kept.clear)
    assert devices == {0}


@pytest.mark.sweep
def test_the_self_test_leaves_the_first_gpu_alone():
    code = """if True:
        import io, pickle, sys
        from gpurt.backends.cuda import target
        from gpurt.backends.cuda.autotune import self_test_models
        from tests import emulator
        sys.stdin = io.TextIOWrapper(io.BytesIO(pickle.dumps((target.target_of_device(1), 1))))
        with emulator.contexts_used() as devices:
            self_test_models.main()
        assert devices == {1}, devices
    """
    result = run_on("--gpus 2", code)
    assert result.returncode == 0, result.stderr
