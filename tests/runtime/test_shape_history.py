"""What a session gives for a shape does not depend on the shapes that it ran before."""

import numpy as np
import pytest

from gpurt import errors
from tests.exports.graphs import Graph
from tests.runtime.sequence_models import CHANNELS, sequence_model
from tests.support import CPU, CUDA, assert_same, session

TOLERANCES = {np.float32: 1e-4, np.float16: 2e-2}


def random_sizes(seed, count):
    """The first two make both sizes symbols. Small sizes then come both to old plans and to new ones."""
    rng = np.random.default_rng(seed)
    batches, lengths = [0, 1, 2, 2, 3, 3, 4, 5], [0, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 13, 16]
    return [(6, 11), (7, 15), *((int(rng.choice(batches)), int(rng.choice(lengths))) for _ in range(count))]


def outcome(ours, x):
    """None if the model does not take that shape. Any other error is a fault."""
    try:
        return ours.run(None, {"x": x})
    except errors.InvalidArgument:
        return None


def check(model, provider, sizes, dtype=np.float32):
    veteran, rng = session(model, provider), np.random.default_rng(0)
    for batch, length in sizes:
        print(f"batch {batch}, length {length}")
        x = rng.standard_normal((batch, CHANNELS, length)).astype(dtype)
        got, expected = outcome(veteran, x), outcome(session(model, provider), x)
        assert (got is None) == (expected is None)
        assert_same(got or [], expected or [], TOLERANCES[dtype], TOLERANCES[dtype])


def check_seed(seed, provider, runs):
    dtype = np.float16 if seed % 4 == 3 else np.float32
    check(sequence_model(seed, dtype=dtype), provider, random_sizes(seed, runs), dtype)


@pytest.mark.parametrize(("provider", "seed"), [*((CPU, seed) for seed in range(8)), (CUDA, 0)])
def test_random_models(provider, seed):
    check_seed(seed, provider, runs=16)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(100, 400))
def test_many_random_models(provider, seed):
    check_seed(seed, provider, runs=16)


@pytest.mark.parametrize("sizes", [[(2, 4), (2, 2)], [(2, 4), (3, 33), (2, 2)]], ids=str)
def test_matmuls_after_a_stride_down_to_one(sizes):
    g = Graph()
    x = g.input("x", "batch", CHANNELS, "length")
    y = g.Conv(x, g.weight(CHANNELS, CHANNELS, 3), pads=[1, 1], strides=[2])
    check(g.model(y @ g.Tanh(y.transpose(0, 2, 1) @ y)), CUDA, sizes)
