"""Caches of more than 2^31 elements. Only the rows in use are touched, so they take little real memory."""

import itertools

import numpy as np
import pytest

from gpurt import OrtValue
from tests import support
from tests.support.attention_cases import BOTH, FLOAT16, LAYOUTS, TOLERANCES, make_case
from tests.support.attention_reference import group_query_attention

SIZE, WINDOW = 64, 100


def device_rows(buffer, layout, capacity, head, first, count):
    """Pairs of an index into [rows, SIZE] and the device array that lies there."""
    import cupy

    def run(offset, length):
        memory = cupy.cuda.UnownedMemory(buffer.data_ptr() + 2 * offset, 2 * length, buffer)
        return cupy.ndarray(length, FLOAT16, cupy.cuda.MemoryPointer(memory, 0))

    start = head * capacity * SIZE
    if layout == "BNSH":
        return [(np.s_[row], run(start + (first + row) * SIZE, SIZE)) for row in range(count)]
    return [(np.s_[:, channel], run(start + channel * capacity + first, count)) for channel in range(SIZE)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [1, 9], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    ("groups", "capacity"), [(1, 2**25 + 2**20 + 3), (3, 2**24 + 8)], ids=["one head", "three"]
)
def test_the_end_of_a_huge_cache(layout, width, groups, capacity):
    """A window makes the last rows behave as a short cache of their own."""
    held = 192 + capacity % 64
    options = {"heads": (groups, groups), "layout": layout, "shared": BOTH, "local_window_size": WINDOW}
    short = make_case([held], width, dtype=FLOAT16, capacity=held, **options)
    expected = group_query_attention(short.inputs, short.attributes)
    session = short.session(support.CUDA)
    binding, _ = short.bind(session)
    binding.bind_cpu_input("seqlens_k", np.array([capacity - 1], np.int32))
    binding.bind_cpu_input("total_sequence_length", np.array(capacity, np.int32))

    pieces = {}
    for side, order in zip(BOTH, ("BNSH", layout), strict=True):
        shape = (1, groups, capacity, SIZE) if order == "BNSH" else (1, groups, SIZE, capacity)
        buffer = OrtValue.ortvalue_from_shape_and_type(shape, FLOAT16, "cuda")
        binding.bind_ortvalue_input(f"past_{side}", buffer)
        binding.bind_ortvalue_output(f"present_{side}", buffer)
        for head in range(groups):
            pieces[side, head] = device_rows(buffer, order, capacity, head, capacity - held, held)
            for index, piece in pieces[side, head]:
                piece.set(np.ascontiguousarray(short.inputs[f"past_{side}"][0, head][index]))
    session.run_with_iobinding(binding)

    tolerance = TOLERANCES[FLOAT16]
    np.testing.assert_allclose(binding.get_outputs()[0].numpy(), expected.output, tolerance, tolerance)
    for (side, present), head in itertools.product(zip(BOTH, expected[1:3], strict=True), range(groups)):
        for index, piece in pieces[side, head]:
            np.testing.assert_array_equal(piece.get(), present[0, head][index])
