"""A session on the CPU works in a child, whatever the parent's other threads were doing at the fork."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

from tests.robustness.interrupts import PATIENCE
from tests.support import CPU, assert_same, parse_model, session

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

MODEL = parse_model("g (float[n, 2] x, float[2] w) => (y) <float[2] w = {2, 3}> { y = Mul(x, w) }")
X = np.ones((3, 2), np.float32)


def use(ours):
    """Takes every lock that a session has."""
    for each in (ours, session(MODEL, CPU)):
        assert_same(each.run(None, {"x": X}), [X * np.float32([2, 3])])
        assert_same(each.run(None, {"x": X, "w": X[0] * 5}), [X * 5])
    binding = ours.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    for _ in range(3):
        ours.run_with_iobinding(binding)


@pytest.mark.parametrize(
    "function",
    [
        "PlanCache._make_entry",
        "LazyConstant.evaluate",
        "SessionProvider.__init__",
        "LoadedModel._compile",
        "BoundInputs._fixed_spans",
    ],
)
def test_a_fork_while_another_thread_holds_a_lock(function):
    ours, arrived, released = session(MODEL, CPU), threading.Event(), threading.Event()

    def pause(frame, event, _):
        if event == "call" and frame.f_code.co_qualname == function:
            arrived.set()
            released.wait(PATIENCE)

    thread = threading.Thread(target=lambda: sys.setprofile(pause) or use(ours))
    thread.start()
    try:
        assert arrived.wait(PATIENCE)
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(PATIENCE)
                use(ours)
                os._exit(0)
            finally:
                os._exit(1)
    finally:
        released.set()
        thread.join()
    assert os.waitpid(child, 0)[1] == 0


FORKING_AMID_MATMULS = """
import os, threading, time
import numpy as np
from tests.support import CPU, parse_model, session

ours = session(parse_model("g (float[n, n] x) => (y) { y = MatMul(x, x) }"), CPU)

def run():
    assert (ours.run(None, {"x": np.ones((600, 600), np.float32)})[0] == 600).all()

def run_until_done():
    while not done:
        run()

done = False
run()
thread = threading.Thread(target=run_until_done)
thread.start()
for _ in range(5):
    time.sleep(0.02)
    if not (child := os.fork()):
        run()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0 and thread.is_alive()
done = True
"""


def test_a_fork_while_the_threads_of_blas_are_at_work(request):
    subprocess.run(
        [sys.executable, "-c", FORKING_AMID_MATMULS],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "2"},
        cwd=request.config.rootpath,
        timeout=PATIENCE,
        check=True,
    )
