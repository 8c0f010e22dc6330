"""Large plans, which split their steps among worker threads."""

import _thread
import contextvars
import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import OpenBLASController, ThreadpoolController

import gpurt
from gpurt.backends.cpu import workers
from gpurt.backends.cpu.thread_choice import ThreadChoice
from gpurt.prims import parallel
from tests.support import CPU, assert_matches_onnxruntime, assert_same, parse_model, session, single_node
from tests.support.attention_cases import BOTH, make_case

BLAS = ThreadpoolController().select(user_api="blas")
THREADS = 3
PATIENCE = 60
LAYER = "g (float[N, 256] x, float[256, 256] w) => (y) { p = MatMul(x, w) a = Gelu(p) y = Softmax(a) }"


def noise(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


FEEDS = {"x": noise(1024, 256), "w": noise(256, 256) / 16}


def blas_threads():
    (count,) = {library.num_threads for library in BLAS.lib_controllers}
    return count


@pytest.fixture(autouse=True)
def cores(monkeypatch):
    """The process seems to have enough cores, and BLAS to have started with THREADS."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    with BLAS.limit(limits=THREADS):
        OpenBLASController.clear_controlling_thread()
        yield


@pytest.fixture
def handoffs(monkeypatch):
    """The threads that each split step asked for, and BLAS's count at the time."""
    seen, parallel_map = [], parallel.parallel_map

    def watched(*arguments, workers, start):
        seen.append((workers, blas_threads()))
        return parallel_map(*arguments, workers=workers, start=start)

    monkeypatch.setattr(parallel, "parallel_map", watched)
    return seen


def on_each_thread(task):
    """Calls `task` once on each thread of a team."""
    together = threading.Barrier(THREADS, timeout=PATIENCE)

    def meet_and_call(_):
        together.wait()
        task()

    workers.call_with_workers(0, parallel.for_each, meet_and_call, range(THREADS), THREADS)


def is_worker():
    return threading.current_thread().name == "gpurt CPU worker"


@pytest.mark.parametrize(
    ("asked", "blas", "affinity", "used"),
    [(0, 3, 64, 3), (2, 3, 64, 2), (64, 3, 64, 3), (0, 3, 2, 2), (1, 3, 64, 1), (0, 1, 64, 1), (0, 3, 1, 1)],
)
def test_the_lowest_limit_sets_the_threads(monkeypatch, handoffs, asked, blas, affinity, used):
    options = gpurt.SessionOptions()
    options.intra_op_num_threads = asked
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(affinity))
    with BLAS.limit(limits=blas):
        gpurt.InferenceSession(parse_model(LAYER).SerializeToString(), options, [CPU]).run(None, FEEDS)
        assert blas_threads() == blas
    assert handoffs == ([(used, 1)] * 3 if used > 1 else [])


def test_a_gemv_is_left_to_blas(handoffs):
    model, feeds = single_node("MatMul", noise(1, 1024), noise(1024, 1024), constant=(1,))
    assert_matches_onnxruntime(model, feeds, CPU, atol=1e-3)
    assert not handoffs


def test_concurrent_runs_repeat_the_same_bits():
    ours = session(parse_model(LAYER), CPU)
    expected = ours.run(None, FEEDS)
    with ThreadPoolExecutor(4) as pool:
        for outputs in pool.map(lambda _: ours.run(None, FEEDS), range(12)):
            assert_same(outputs, expected, rtol=0, atol=0)
    assert blas_threads() == THREADS


def test_tasks_see_the_callers_context_and_do_not_nest():
    variable, seen = contextvars.ContextVar("variable"), []
    variable.set("the caller's")
    with np.errstate(over="ignore"):
        on_each_thread(lambda: seen.append((variable.get(), np.geterr()["over"], parallel.threads_for(1e9))))
    assert seen == [("the caller's", "ignore", 1)] * THREADS


def test_a_workers_error_is_raised_and_the_worker_lives_on():
    def fail():
        if is_worker():
            raise MemoryError("in a worker")

    for _ in range(2):
        with pytest.raises(MemoryError, match="in a worker"):
            on_each_thread(fail)


def test_ctrl_c_waits_for_the_tasks_in_progress():
    interrupted, ended = threading.Event(), []

    def task():
        if is_worker():
            ended.append(interrupted.wait(PATIENCE))
            return
        try:
            _thread.interrupt_main()
            threading.Event().wait(0.01)
        finally:
            interrupted.set()

    with pytest.raises(KeyboardInterrupt):
        on_each_thread(task)
    assert (ended, blas_threads(), parallel.current_team.get()) == ([True] * (THREADS - 1), THREADS, None)


def test_idle_workers_hold_no_arrays():
    array = noise(4)
    reference = weakref.ref(array)
    on_each_thread(array.sum)
    on_each_thread(int)
    del array
    gc.collect()
    assert reference() is None


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_during_runs_starts_its_own_workers():
    ours, stop = session(parse_model(LAYER), CPU), threading.Event()
    expected = ours.run(None, FEEDS)

    def keep_running():
        while not stop.is_set():
            ours.run(None, FEEDS)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(keep_running)
        if not (child := os.fork()):
            try:
                on_each_thread(int)
                os._exit(int(not np.array_equal(ours.run(None, FEEDS), expected)))
            finally:
                os._exit(2)
        stop.set()
        running.result()
    assert os.waitpid(child, 0)[1] == 0


def test_the_interpreter_exits_with_idle_workers_and_after_a_run_at_exit():
    script = """if True:
        import atexit, os, threadpoolctl
        from gpurt.backends.cpu.workers import call_with_workers
        from gpurt.prims.parallel import for_each
        os.sched_getaffinity = lambda _: range(4)
        threadpoolctl.threadpool_limits(4)
        done = []
        call_with_workers(2, for_each, done.append, range(2), 2)
        atexit.register(lambda: call_with_workers(4, for_each, done.append, range(4), 4) or print(len(done)))
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=PATIENCE)
    assert (result.returncode, result.stdout, result.stderr) == (0, "6\n", "")


def test_the_caller_does_everything_if_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    expected = session(parse_model(LAYER), CPU).run(None, FEEDS)
    monkeypatch.setattr(workers, "_pool", workers._WorkerPool())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert_same(session(parse_model(LAYER), CPU).run(None, FEEDS), expected, rtol=0, atol=0)


SPLIT_STEPS = {
    "rows": ("MatMul", [(2, 301, 130), (130, 140)], {}),
    "columns": ("MatMul", [(50, 130), (130, 2003)], {}),
    "split-K": ("MatMul", [(20, 1001), (1001, 700)], {}),
    "a batch": ("MatMul", [(6, 100, 130), (6, 130, 140)], {}),
    "an uneven, broadcast batch": ("MatMul", [(2, 1, 200, 130), (2, 130, 140)], {}),
    "pointwise": ("Conv", [(2, 40, 50, 51), (60, 20, 1, 1), (60,)], {"group": 2}),
    "row bands": ("Conv", [(1, 16, 70, 66), (24, 16, 3, 3)], {"pads": [9, 0, 40, 1], "strides": [2, 1]}),
    "few pixels": ("Conv", [(1, 128, 7, 7), (200, 128, 3, 3), (200,)], {"pads": [1, 1, 1, 1]}),
    "depthwise": ("Conv", [(1, 50, 60, 61), (50, 1, 3, 3), (50,)], {"group": 50, "pads": [1, 1, 1, 1]}),
    "one dimension": ("Conv", [(1, 16, 9000), (16, 16, 5)], {"dilations": [3], "pads": [6, 6]}),
    "transposed": ("ConvTranspose", [(1, 32, 60, 61), (32, 16, 3, 3), (16,)], {"strides": [2, 2]}),
    "transposed tiles": ("ConvTranspose", [(2, 32, 60, 61), (32, 8, 2, 2)], {"strides": [2, 2], "group": 2}),
    "pool": ("MaxPool", [(1, 80, 60, 61)], {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
    "norm": ("LayerNormalization", [(7, 101, 300), (300,), (300,)], {}),
    "broadcasts": ("Add", [(2, 1, 400), (1, 301, 1)], {}),
}  # fmt: skip


@pytest.mark.parametrize(("op", "shapes", "attributes"), SPLIT_STEPS.values(), ids=SPLIT_STEPS)
def test_each_kind_of_split(handoffs, op, shapes, attributes):
    model, feeds = single_node(op, *(noise(*shape) for shape in shapes), **attributes)
    assert_matches_onnxruntime(model, feeds, CPU, atol=2e-4)
    assert handoffs


@pytest.mark.parametrize(("batch", "groups"), [(4, 4), (1, 2), (1, 1)])
@pytest.mark.parametrize("is_causal", [0, 1])
def test_attention_splits_by_entry_head_and_row(handoffs, batch, groups, is_causal):
    query, keys = noise(batch, 4, 301, 32), noise(batch, groups, 301, 32)
    operands = query, keys, keys[..., ::-1].copy(), noise(1, 4, 301, 301)
    model, feeds = single_node("Attention", *operands, is_causal=is_causal, opset=23)
    assert_matches_onnxruntime(model, feeds, CPU, atol=1e-5)
    assert handoffs


@pytest.mark.parametrize(
    ("held", "width", "features"),
    [
        ([300], 129, {"heads": (6, 3), "bias": (False, True), "sinks": True}),
        ([300], 71, {"heads": (4, 2), "local_window_size": 250}),
        ([900, 1500, 1200], 1, {"heads": (8, 4), "capacity": 1500, "shared": BOTH}),
    ],
    ids=["by group", "by row", "by sequence"],
)
def test_cached_attention_splits(monkeypatch, handoffs, held, width, features):
    monkeypatch.setattr(ThreadChoice, "uses_workers", lambda *_: True)  # as the layers around it would
    make_case(held, width, **features).verify(CPU)
    assert handoffs


def test_one_plan_chooses_its_threads_for_each_run(handoffs):
    weights = noise(700, 700)
    model, _ = single_node("MatMul", noise(2, 700), weights, constant=(1,))
    ours, used = session(model, CPU), []
    for rows in (60, 64, 2, 30, 8):
        handoffs.clear()
        x = noise(rows, 700)
        np.testing.assert_allclose(ours.run(None, {"x0": x})[0], x.astype(float) @ weights, atol=2e-4)
        used.append(bool(handoffs))
    assert (used, len(ours.explain().plans)) == ([True, True, False, True, False], 2)


@pytest.mark.parametrize("leading", [(1, 1), (70, 1), (1, 4), (70, 4)])
def test_small_attention_entries_are_taken_together(handoffs, leading):
    query, keys = noise(70, 4, 20, 16), noise(70, 2, 30, 16)
    operands = query, keys, keys[..., :8].copy(), noise(*leading, 20, 30)
    model, feeds = single_node("Attention", *operands, opset=23)
    assert_matches_onnxruntime(model, feeds, CPU, atol=1e-5)
    assert handoffs
