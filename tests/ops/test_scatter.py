"""The scatter operators, with repeated, negative and bad indices."""

import numpy as np
import pytest

import gpurt
from gpurt.errors import InvalidArgument
from gpurt.prims.notes import NoteKind
from tests.ops.single_nodes import assert_runs_match, normal, swept
from tests.support import CPU, assert_same, note_kinds, run, session, single_node


def nd_runs(rng):
    for shape, count in [((4, 3, 2), 30), ((2, 5, 4), 7), ((7, 2, 3), 1), ((3, 3, 5), 60), ((3, 3, 5), 0)]:
        indices = np.stack([rng.integers(-extent, extent, count) for extent in shape[:2]], -1)
        yield normal(rng, *shape), indices, normal(rng, count, shape[2])


def test_the_last_of_repeated_indices_wins(provider):
    def in_order(x, indices, updates):
        x = x.copy()
        for index, update in zip(indices, updates, strict=True):
            x[tuple(index)] = update
        return x

    runs = list(nd_runs(np.random.default_rng(0)))
    runs.append((runs[0][0], runs[0][1][::-1], runs[0][2][::-1]))
    assert_runs_match(provider, "ScatterND", runs, in_order)


@swept
@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_reductions(provider, reduction):
    rng = np.random.default_rng(1)
    assert_runs_match(provider, "ScatterND", nd_runs(rng), reduction=reduction)
    runs = [
        (normal(rng, *shape), rng.integers(-shape[1], shape[1], smaller), normal(rng, *smaller))
        for shape, smaller in [((3, 4), (2, 9)), ((5, 2), (5, 5)), ((6, 7), (3, 2))]
    ]
    assert_runs_match(provider, "ScatterElements", runs, axis=-1, reduction=reduction)


@swept
def test_an_integer_mean_is_exact_and_rounds_down(provider):
    x = np.array([2**63 - 1, -(2**63), -3, 5])
    indices, updates = np.array([0, 0, 1, 2, 1]), np.array([2**63 - 2, 2**63 - 7, 1 - 2**63, 0, -(2**63)])
    groups = [[int(old), *updates[indices == row].tolist()] for row, old in enumerate(x)]
    actual = run(*single_node("ScatterElements", x, indices, updates, opset=29, reduction="mean"), provider)
    assert_same(actual, [np.array([sum(group) // len(group) for group in groups])])


@swept
def test_many_half_precision_updates_add_up(provider):
    inputs = np.zeros(2, np.float16), np.zeros((4096, 1), np.int64), np.ones(4096, np.float16)
    actual = run(*single_node("ScatterND", *inputs, reduction="add"), provider)
    assert_same(actual, [np.array([4096, 0], np.float16)])


def test_an_empty_index_tuple_addresses_everything():
    x, updates = np.ones((2, 3), np.float32), np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    actual = run(*single_node("ScatterND", x, np.zeros((2, 0), np.int64), updates, reduction="add"), CPU)
    assert_same(actual, [x + updates.sum(0)])


@pytest.mark.parametrize("index", [3, -4, 2**62])
def test_an_index_out_of_range_fails_the_run(provider, index):
    x, updates = np.zeros((3, 3, 2), np.float32), np.ones((2, 2), np.float32)
    with pytest.raises(InvalidArgument, match=f"out of range.*{index}"):
        run(*single_node("ScatterND", x, np.array([[0, 1], [index, 0]]), updates), provider)


@swept
@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_tensor_scatter(provider, mode):
    rng = np.random.default_rng(2)
    runs = []
    for batch, capacity, length in [(2, 6, 3), (3, 9, 1), (3, 7, 7), (4, 8, 2)]:
        first = rng.integers(0, capacity - length + 1 if mode == "linear" else 3 * capacity, batch)
        runs.append((normal(rng, batch, 2, capacity, 4), normal(rng, batch, 2, length, 4), first))
    assert_runs_match(provider, "TensorScatter", runs, opset=24, mode=mode)


@swept
def test_tensor_scatter_updates_a_bound_cache_in_place(provider, device):
    cache, update = np.zeros((1, 2, 4, 4), np.float32), np.ones((1, 2, 1, 4), np.float32)
    model = session(single_node("TensorScatter", cache, update, np.array([0]), opset=24)[0], provider)
    value, binding = gpurt.OrtValue.ortvalue_from_numpy(cache.copy(), device), model.io_binding()
    binding.bind_ortvalue_input("x0", value)
    binding.bind_ortvalue_output("y0", value)

    def write(position):
        binding.bind_cpu_input("x1", update * (position + 1))
        binding.bind_cpu_input("x2", np.array([position]))
        model.run_with_iobinding(binding)

    for position in range(3):
        write(position)
        cache[:, :, position] = position + 1
    with pytest.raises(InvalidArgument, match="outside the cache"):
        write(4)
    assert_same([value.numpy()], [cache])
    assert NoteKind.NOT_IN_PLACE not in note_kinds(model)


def test_an_output_that_is_no_update_of_its_buffer_is_copied_over_it(provider, device):
    x = np.arange(9, dtype=np.float32).reshape(3, 3)
    model = session(single_node("Transpose", x)[0], provider)
    value, binding = gpurt.OrtValue.ortvalue_from_numpy(x.copy(), device), model.io_binding()
    binding.bind_ortvalue_input("x0", value)
    binding.bind_ortvalue_output("y0", value)
    model.run_with_iobinding(binding)
    assert_same([value.numpy()], [x.T])
    assert NoteKind.NOT_IN_PLACE in note_kinds(model)
