import numpy as np
import pytest

from gpurt.backends.cuda.runtime import arena
from gpurt.dtypes import INT64
from gpurt.plan.bindings import MemorySpan, analyse_buffers
from gpurt.plan.views import Buffer, StridedView


def read(view, memory):
    indices = np.indices(view.shape, sparse=True)
    offsets = view.offset + sum(index * stride for index, stride in zip(indices, view.strides, strict=True))
    return np.broadcast_to(memory[offsets], view.shape)


@pytest.mark.parametrize("seed", range(5))
def test_views_index_as_numpy_does(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        array = memory = np.arange(48)
        view = StridedView.whole(Buffer(48 * 8), INT64, (48,))
        for _ in range(6):
            action, axis = rng.integers(4), int(rng.integers(array.ndim))
            if action == 0:
                shape = [array.size]
                for factor in rng.choice([1, 2, 3], 3).tolist():
                    if shape[0] % factor == 0:
                        shape[:1] = [shape[0] // factor, factor]
                reshaped = view.reshape(shape)
                assert (reshaped is not None) == np.shares_memory(array.reshape(shape), memory)
                view, array = (view, array) if reshaped is None else (reshaped, array.reshape(shape))
            elif action == 1:
                axes = rng.permutation(array.ndim).tolist()
                view, array = view.permute(axes), array.transpose(axes)
            elif action == 2:
                step, start = int(rng.choice([-2, -1, 1, 2])), int(rng.integers(array.shape[axis]))
                array = array[(slice(None),) * axis + (slice(start, None, step),)]
                view = view.slice(axis, start, array.shape[axis], step)
            else:
                array = np.broadcast_to(array, (2, *(3 if size == 1 else size for size in array.shape)))
                view = view.broadcast(array.shape)
            np.testing.assert_array_equal(read(view, memory), array)


def test_buffers_that_are_live_together_never_overlap():
    rng = np.random.default_rng(0)
    buffers = [Buffer(int(size)) for size in rng.integers(0, 5000, 200)]
    steps = [[buffers[i] for i in rng.integers(max(step - 8, 0), step + 1, 3)] for step in range(200)]
    offsets, end = arena.assign_offsets(steps, start=100)
    uses = {buffer: [i for i, step in enumerate(steps) if buffer in step] for buffer in offsets}
    for index in range(len(steps)):
        live = sorted(
            (offsets[b], offsets[b] + b.nbytes) for b, at in uses.items() if at[0] <= index <= at[-1]
        )
        assert live[0][0] >= 100 and live[-1][1] <= end
        assert all(live[i][1] <= live[i + 1][0] for i in range(len(live) - 1))
    assert end < sum(buffer.nbytes for buffer in buffers) / 8


def test_only_an_exact_and_lone_overlap_is_shared():
    a, b, c = (MemorySpan("cuda:0", address, 64) for address in (256, 512, 1024))
    bindings = analyse_buffers(
        (a, b, c, c, "cpu"), (a, b._replace(address=528), c, a._replace(location="cpu"), "cpu", None)
    )
    assert bindings.aliased == ((0, 0),)
    assert bindings.overlapping == {0, 1, 2}
    assert bindings.bound == (0, 1, 2, 3)
