"""`intra_op_num_threads`, as BLAS sees it in the middle of a run."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from threadpoolctl import OpenBLASController, ThreadpoolController

import gpurt
from gpurt.backends.cpu import executable, threads
from tests.support import CPU, parse_model

BLAS = ThreadpoolController().select(user_api="blas")
PROCESS_THREADS = 4
MODEL = parse_model("g (float[2, 2] x, int64[1] i) => (y) { p = MatMul(x, x)\n y = Gather(p, i) }")
FEEDS = {"x": np.eye(2, dtype=np.float32), "i": np.int64([0])}
PATIENCE = 60


def blas_threads():
    (count,) = {library.num_threads for library in BLAS.lib_controllers}
    return count


@pytest.fixture(autouse=True)
def process_setting():
    with BLAS.limit(limits=PROCESS_THREADS):
        OpenBLASController.clear_controlling_thread()  # as if the count had come from the environment
        yield


def watched_session(limit, watch):
    """Once it is planned, it calls `watch` just before its matmul."""
    options, watchers, bind_step = gpurt.SessionOptions(), [], executable.bind_step
    options.intra_op_num_threads = limit

    def bind(node, fixed):
        step = bind_step(node, fixed)

        def watched(*operands):
            for watcher in watchers:
                watcher()
            return step(*operands)

        return watched if node.primitive.name == "matmul" else step

    session = gpurt.InferenceSession(MODEL.SerializeToString(), options, [CPU])
    with mock.patch.object(executable, "bind_step", bind):
        session.run(None, FEEDS)
    watchers.append(watch)
    return session


class Paused:
    """A run on another thread, which waits in its middle."""

    def __init__(self, pool, limit):
        self._arrived, self._released = threading.Event(), threading.Event()
        self._run = pool.submit(watched_session(limit, self._pause).run, None, FEEDS)
        assert self._arrived.wait(PATIENCE)

    def _pause(self):
        self._arrived.set()
        assert self._released.wait(PATIENCE)

    def finish(self):
        self._released.set()
        self._run.result()


@pytest.mark.parametrize(("asked", "used"), [(0, 4), (-1, 4), (1, 1), (3, 3), (64, 4)])
def test_a_run_is_held_to_its_limit_and_the_setting_is_put_back(asked, used):
    seen = []
    watched_session(asked, lambda: seen.append(blas_threads())).run(None, FEEDS)
    assert (seen, blas_threads()) == ([used], PROCESS_THREADS)


def test_a_failed_run_puts_the_setting_back():
    with pytest.raises(gpurt.errors.InvalidArgument):
        watched_session(1, blas_threads).run(None, FEEDS | {"i": np.int64([2])})
    assert blas_threads() == PROCESS_THREADS


@pytest.mark.parametrize(("first", "second"), [(1, 3), (3, 1), (2, 2), (2, 0)])
def test_the_lowest_limit_holds_while_runs_overlap(first, second):
    with ThreadPoolExecutor(2) as pool:
        earlier, later = Paused(pool, first), Paused(pool, second)
        together = blas_threads()
        earlier.finish()
        alone = blas_threads()
        later.finish()
    second = second or PROCESS_THREADS
    assert (together, alone, blas_threads()) == (min(first, second), second, PROCESS_THREADS)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forgets_the_runs_of_other_threads():
    seen = []
    session = watched_session(2, lambda: seen.append(blas_threads()))
    with ThreadPoolExecutor(1) as pool:
        paused = Paused(pool, 1)
        if not (child := os.fork()):
            try:
                session.run(None, FEEDS)
                os._exit(int((seen, blas_threads()) != ([2], PROCESS_THREADS)))
            finally:
                os._exit(2)
        paused.finish()
    assert os.waitpid(child, 0)[1] == 0


class PerThreadLibrary(threading.local):
    count = PROCESS_THREADS

    def get_num_threads(self):
        return self.count

    def set_num_threads(self, count):
        self.count = count


def test_a_library_with_a_count_for_each_thread_keeps_them_apart():
    library, seen = PerThreadLibrary(), []
    setting = threads._LocalBlasThreads(library)
    with (
        mock.patch.object(threads, "_blas_thread_counts", return_value=[setting]),
        ThreadPoolExecutor(1) as pool,
    ):
        paused = Paused(pool, 1)
        watched_session(3, lambda: seen.append(library.count)).run(None, FEEDS)
        paused.finish()
        seen += [library.count, pool.submit(library.get_num_threads).result()]
    assert seen == [3, PROCESS_THREADS, PROCESS_THREADS]
