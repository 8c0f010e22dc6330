"""Wherever Ctrl-C lands, the session goes on working and the process's settings are as they were."""

import contextlib
import itertools
import threading

import numpy as np
import pytest
from threadpoolctl import OpenBLASController, ThreadpoolController

import gpurt
from gpurt import concurrency
from gpurt.concurrency import Prefetcher, parallel_map
from gpurt.runtime.host import run_options
from tests.robustness.interrupts import in_another_thread, interrupted
from tests.support import CPU, CUDA, assert_same, parse_model, session

MODEL = parse_model("g (float[n, 2] x) => (y) <float[2] w = {2, 3}> { y = Mul(x, w) }")
# The code that borrows, holds or sets something.
HOLDERS = ("runtime/cache", "runtime/backend", "api/", "concurrency", "runtime/context", "runtime/weights")


def check(ours, rows):
    x = np.arange(2 * rows, dtype=np.float32).reshape(rows, 2)
    assert_same(ours.run(None, {"x": x}), [x * np.float32([2, 3])])


@pytest.fixture(autouse=True)
def one_context(monkeypatch):
    """So that losing one is enough to hang."""
    monkeypatch.setattr("gpurt.backends.cuda.runtime.context.MAX_CONTEXTS", 1)


@pytest.mark.parametrize("rows", [2, pytest.param(10_000, marks=pytest.mark.sweep)], ids=["inline", "staged"])
def test_a_steady_run(provider, rows):
    ours, x = session(MODEL, provider), np.ones((rows, 2), np.float32)
    for point in itertools.count():
        in_another_thread(lambda: check(ours, rows))
        if not (_kept := interrupted(lambda: ours.run(None, {"x": x}), point)):
            break
    assert point > 50


def test_a_run_leaves_no_setting_behind():
    blas, options = ThreadpoolController().select(user_api="blas"), gpurt.SessionOptions()
    options.intra_op_num_threads = 1
    ours = gpurt.InferenceSession(MODEL.SerializeToString(), options, [CPU])
    feeds, errors = {"x": np.ones((2, 2), np.float32)}, np.geterr()
    ours.run(None, feeds)
    with blas.limit(limits=4):
        OpenBLASController.clear_controlling_thread()
        for point in itertools.count():
            if not (_kept := interrupted(lambda: ours.run(None, feeds, gpurt.RunOptions()), point)):
                break
            assert {library.num_threads for library in blas.lib_controllers} == {4}
            assert (run_options.get(), np.geterr()) == (None, errors)


@pytest.mark.filterwarnings("error:this run is not captured")
@pytest.mark.filterwarnings("ignore:Exception ignored in. <generator")  # one that was left suspended
@pytest.mark.parametrize("stage", ["planning", "capturing", "widening", "warming up"])
@pytest.mark.parametrize(
    ("step", "files"),
    [(11, HOLDERS), pytest.param(1, ("gpurt/",), marks=pytest.mark.sweep)],
    ids=["some", "all"],
)
def test_the_first_runs(provider, stage, step, files):
    x = np.ones((3 if stage == "widening" else 2, 2), np.float32)
    for point in itertools.count(0, step):
        ours = session(MODEL, provider)
        if stage in ("capturing", "widening"):
            check(ours, 2)

        def action(ours=ours):
            return ours.warm_up({"n": 2}) if stage == "warming up" else ours.run(None, {"x": x})

        if not (_kept := interrupted(action, point, files)):
            break
        in_another_thread(lambda ours=ours: [check(ours, rows) for rows in (2, 2, 3)])
    assert point > 0


def test_a_run_that_is_queued():
    ours, feeds = session(MODEL, CPU), {"x": np.ones((2, 2), np.float32)}
    for point in itertools.count():
        if not (_kept := interrupted(lambda: ours.run_async(None, feeds, lambda *_: None, None), point)):
            break
        done = threading.Event()
        in_another_thread(lambda done=done: ours.run_async(None, feeds, lambda *_: done.set(), None))
        assert done.wait(60)


def test_loading():
    for point in itertools.count(0, 13):
        if not (_kept := interrupted(lambda: session(MODEL, CUDA), point, ("providers/", "api/"))):
            break
        in_another_thread(lambda: session(MODEL, CUDA))


def test_a_parallel_map_keeps_the_order_and_raises_a_helpers_failure():
    assert parallel_map(lambda n: n * n, range(50), workers=3) == [n * n for n in range(50)]
    began = threading.Event()
    with pytest.raises(ZeroDivisionError):
        parallel_map(lambda n: began.set() or 1 / n, [0], meanwhile=began.wait)


def test_a_prefetcher_gives_results_and_failures_and_stops_waiting_in_time():
    go = threading.Event()
    with contextlib.closing(Prefetcher(lambda n: go.wait() and 1 / n)) as prefetcher:
        prefetcher.start([0, 4])
        assert not prefetcher.wait([4], 0.01)
        go.set()
        assert prefetcher.wait([0, 4, 5], 60)
        assert (prefetcher.result(4), prefetcher.result(8)) == (0.25, 0.125)
        with pytest.raises(ZeroDivisionError):
            prefetcher.result(0)


def test_an_interrupted_prefetcher_never_holds_up_the_exit():
    def use():
        with contextlib.closing(Prefetcher(abs)) as prefetcher:
            prefetcher.start([-1, -2])
            prefetcher.result(-2)

    before = set(threading.enumerate())
    for point in itertools.count():
        if interrupted(use, point, ["gpurt/concurrency.py"]) is None:
            break
    assert all(thread.daemon for thread in set(threading.enumerate()) - before)
    assert in_another_thread(concurrency._await_prefetchers) is None
