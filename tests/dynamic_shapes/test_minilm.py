"""What serving the real MiniLM costs, once it is warmed up."""

import re

import numpy as np
import pytest

from gpurt import dims
from tests import emulator
from tests.models.test_minilm import feeds
from tests.spatial.networks import constant
from tests.support import CUDA, assert_same, oracle_session, session, zoo

pytestmark = [pytest.mark.models, pytest.mark.emulated, pytest.mark.filterwarnings("error")]

LAYERS, WIDTH, HIDDEN = 6, 384, 1536
MULTIPLY_ADDS_PER_TOKEN = LAYERS * (4 * WIDTH * WIDTH + 2 * WIDTH * HIDDEN)


@pytest.fixture
def gemm_work(monkeypatch):
    """The multiply-adds that each run asks of cuBLASLt, and of gpurt's own GEMMs in whole tiles of rows."""
    from gpurt.backends.cuda.runtime.executable import CudaExecutable
    from gpurt.backends.cuda.steps import LibraryCall

    work, tiled, run = [], {}, CudaExecutable.run

    def counted(self, inputs, targets, symbol_values):
        calls = (step for step in self._steps if isinstance(step, LibraryCall))
        work.append(sum(dims.evaluate(dims.product(call.arguments[:4]), symbol_values) for call in calls))
        if self not in tiled:
            gemms = [step for step in self._steps if step.name in ("wgmma_gemm", "implicit_gemm")]
            sizes = (re.search(r" n=(\d+), k=(\d+)", step.source.choice.problem).groups() for step in gemms)
            tiled[self] = [
                (int(constant(step, "TILE_M")), int(n) * int(k))
                for step, (n, k) in zip(gemms, sizes, strict=True)
            ]
        work[-1] += sum(dims.round_up(inputs[0].size, tile) * weights for tile, weights in tiled[self])
        return run(self, inputs, targets, symbol_values)

    monkeypatch.setattr(CudaExecutable, "run", counted)
    return work


@pytest.mark.sample
def test_a_thousand_requests_of_random_sizes(gemm_work, record_property):
    ours, rng = session(zoo.minilm(), CUDA), np.random.default_rng(0)
    with emulator.measure() as warming:
        ours.warm_up({"batch_size": (1, 32), "sequence_length": (8, 512)})
    plans = len(ours.explain().plans)

    shapes = rng.integers((1, 8), (33, 513), (1000, 2))
    with emulator.measure() as serving, emulator.paused():  # executing them would take the emulator days
        for batch, length in shapes:
            ours.run(None, feeds(np.ones((batch, length), np.int64), [length] * batch))
    assert len(ours.explain().plans) == plans
    assert (serving.module_loads, serving.graph_captures, serving.graph_launches) == (0, 0, len(shapes))
    padding = sum(gemm_work) / (shapes.prod(1).sum() * MULTIPLY_ADDS_PER_TOKEN)
    assert 1 <= padding <= 1.3
    for name, figure in {"plans": plans, "graphs": warming.graph_captures, "padding": padding}.items():
        record_property(name, figure)

    oracle = oracle_session(zoo.minilm())
    with emulator.measure() as executing:
        for lengths in ([8], [67], [9, 4, 9], [21, 21, 2, 13, 7]):
            inputs = feeds(rng.integers(1000, 20000, (len(lengths), lengths[0])), lengths)
            assert_same(ours.run(None, inputs), oracle.run(None, inputs), rtol=0, atol=1e-4)
    assert (executing.graph_captures, executing.graph_launches) == (0, 4)
