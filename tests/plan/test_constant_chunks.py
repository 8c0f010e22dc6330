from unittest import mock

import numpy as np
import pytest

from gpurt import prims as p
from gpurt.prims import tape
from gpurt.prims.constant_chunks import evaluate_in_chunks
from gpurt.prims.tensor import LazyConstant


def random_constant(rng, depth):
    """A lazy constant, and its value as numpy computes it."""
    if not depth:
        value = rng.integers(-9, 9, (12, 20, 24)).astype(np.float32)
        return tape.literal_from_array(value), value
    tensor, value = random_constant(rng, depth - 1)
    axis = int(rng.integers(value.ndim))
    match rng.integers(7):
        case 0:
            axes = tuple(map(int, rng.permutation(value.ndim)))
            return p.permute(tensor, axes), value.transpose(axes)
        case 1:
            return p.concat([tensor, -tensor], axis), np.concatenate([value, -value], axis)
        case 2:
            shape = [(-1,), (1, -1, 8), (5, 3, -1), (-1, 2, 6, 4), (12, -1)][rng.integers(5)]
            return p.reshape(tensor, value.reshape(shape).shape), value.reshape(shape)
        case 3:
            scale = rng.integers(1, 4, (value.shape[axis], *[1] * (value.ndim - axis - 1))).astype(
                value.dtype
            )
            return tensor * tape.literal_from_array(scale), value * scale
        case 4:
            return p.cast(tensor, np.dtype(np.int32)), value.astype(np.int32)
        case 5:
            stacked = -p.concat([tensor, -tensor, tensor], axis)
            return p.narrow(stacked, axis, value.shape[axis], value.shape[axis]), value
    return p.where(tensor > 0, tensor, tensor + tensor), np.where(value > 0, value, value + value)


@pytest.mark.parametrize("seed", range(4))
def test_chunks_make_up_the_value(seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        tensor, value = random_constant(rng, int(rng.integers(1, 6)))
        parts = list(evaluate_in_chunks(tensor.constant, value.shape, int(rng.integers(300, 3000))))
        assert len(parts) > 1 and {part.dtype for part in parts} == {value.dtype}
        np.testing.assert_array_equal(np.concatenate([part.ravel() for part in parts]), value.ravel())


def computed_elements(work):
    sizes, compute = [], LazyConstant._compute

    def counting(constant, values):
        result = compute(constant, values)
        sizes.append(0 if constant.primitive is None or constant.primitive.is_view else result.size)
        return result

    with mock.patch.object(LazyConstant, "_compute", counting):
        work()
    return sum(sizes)


@pytest.mark.parametrize("is_kept", [True, False], ids=["as the CPU keeps them", "as they are uploaded"])
def test_stacked_weights_are_cast_once(is_kept):
    stacked = p.cast(tape.literal_from_array(np.ones((8, 40, 40), np.float16)), np.dtype(np.float32))
    layers = [p.reshape(p.narrow(stacked, 0, index, 1), (40, 40)) for index in range(8)]

    def take(layer):
        return (
            layer.constant.evaluate()
            if is_kept
            else len(list(evaluate_in_chunks(layer.constant, layer.shape, 10**6)))
        )

    assert computed_elements(lambda: list(map(take, layers))) == stacked.size
