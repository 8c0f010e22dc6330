"""GEMMs run on rounded row counts, so that one graph serves many sizes."""

import numpy as np
import pytest
from onnx import helper

import gpurt
from gpurt.backends.cuda.passes.row_buckets import bucket
from gpurt.prims.notes import NoteKind
from tests import emulator
from tests.support import CUDA, assert_same, make_model, note_kinds, oracle_session, session
from tests.variants import forcing

RNG = np.random.default_rng(0)
WIDTH = 8


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def model_of(*nodes, **constants):
    nodes = [helper.make_node(op, inputs.split(), [output], **more) for output, op, inputs, more in nodes]
    weights = {"w": normal(WIDTH, WIDTH), "bias": normal(WIDTH)}
    return make_model(nodes, {"x": normal(1, 1, WIDTH)}, ["y"], weights | constants)


RESIDUAL = model_of(
    ("p", "MatMul", "x w", {}),
    ("q", "Add", "p bias", {}),
    ("r", "MatMul", "q w", {}),
    ("y", "Add", "r x", {}),
)


def test_a_bucket_wastes_little_and_there_are_few():
    assert all(rows <= bucket(rows) <= max(rows * 1.125, rows + 7) for rows in range(1, 20000))
    assert len({bucket(rows) for rows in range(1, 16385)}) == 72


@pytest.mark.emulated
def test_sizes_in_one_bucket_share_a_graph_and_see_no_stale_rows():
    ours, oracle = session(RESIDUAL, CUDA), oracle_session(RESIDUAL)
    for shape in ((2, 9), (15, 16), (15, 16), (9, 14), (9, 14)):
        ours.run(None, {"x": np.full((*shape, WIDTH), np.nan, np.float32)})
    with emulator.measure() as measured:
        for shape in ((11, 11), (9, 14), (14, 9), (15, 15)):
            feeds = {"x": normal(*shape, WIDTH)}
            assert_same(ours.run(None, feeds), oracle.run(None, feeds), atol=1e-5)
    assert (measured.graph_captures, measured.graph_launches) == (0, 4)
    assert "rounded up to a bucket" in str(ours.explain())


@pytest.mark.emulated
@pytest.mark.parametrize("on_device", ["x", "y", "xy"])
@pytest.mark.parametrize("uses_library", [False, True])
def test_a_callers_buffer_needs_no_graph_for_each_size(on_device, uses_library):
    """The emulator faults on any access past an allocation."""
    ours, oracle = session(RESIDUAL, CUDA), oracle_session(RESIDUAL)
    place = {name: "cuda" if name in on_device else "cpu" for name in "xy"}

    def check(length):
        x, binding = normal(1, length, WIDTH), ours.io_binding()
        binding.bind_ortvalue_input("x", gpurt.OrtValue.ortvalue_from_numpy(x, place["x"]))
        binding.bind_output("y", place["y"])
        with emulator.measure() as measured:
            ours.run_with_iobinding(binding)
        assert_same(binding.copy_outputs_to_cpu(), oracle.run(None, {"x": x}), atol=1e-5)
        return measured.graph_captures, measured.graph_launches

    with forcing("gemm", lambda candidate: uses_library and candidate.variant.name == "cublaslt"):
        for length in (17, 35, 35):
            check(length)
        assert [check(length) for length in (33, 40, 37)] == [(0, 1)] * 3
    assert NoteKind.GRAPH_PER_SIZE not in note_kinds(ours)


@pytest.mark.sweep
@pytest.mark.parametrize("limits", [(1, 1000), (0, -3), (2, -2), (-20, 1000)])
@pytest.mark.parametrize("batch", [1, 3])
def test_rows_that_are_part_of_a_buffer(limits, batch):
    start, end = (np.array([each]) for each in limits)
    model = model_of(
        ("p", "MatMul", "x w", {}),
        ("part", "Slice", "p start end axis", {}),
        ("q", "MatMul", "part w", {}),
        ("y", "Concat", "p q", {"axis": 1}),
        start=start,
        end=end,
        axis=np.array([1]),
    )
    ours, oracle = session(model, CUDA), oracle_session(model)
    for length in (21, 64, 63, 61, 61, 59, 33):
        feeds = {"x": normal(batch, length, WIDTH)}
        assert_same(ours.run(None, feeds), oracle.run(None, feeds), atol=1e-5)
