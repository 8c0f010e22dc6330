"""Each recurrent kernel against onnxruntime and float64."""

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from gpurt.backends.cuda.ops import rnn
from gpurt.prims.notes import NoteKind
from tests.emulator.processes import run_on
from tests.recurrent.support import GATES, WEIGHTS, as_type, chosen_kernels, layer, operands
from tests.support import CUDA, assert_same, note_kinds, oracle_session, session
from tests.variants import for_every_candidate, forcing

SEQUENCE, MMA, GEMV = KERNELS = "rnn_sequence", "rnn_step_mma", "rnn_step_gemv"
BOTH = {"direction": "bidirectional"}
CELLS = [("RNN", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {})]
# A result is rounded once. So is bfloat16's projected input, and float16's if cuBLASLt makes it.
TOLERANCES = {np.float32: (1e-4, 1e-5), np.float16: (1e-3, 2e-3), ml_dtypes.bfloat16: (8e-3, 2e-2)}


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def using(kernel):
    return forcing("rnn", lambda candidate: candidate.variant.name == kernel)


def check_on_cuda(op, arrays, dtype=np.float32, constant=WEIGHTS, **attributes):
    """Compares with onnxruntime's float32 on the same rounded operands. Returns the session."""
    arrays = as_type(arrays, dtype)
    model, feeds = layer(op, as_type(arrays, np.float32), **attributes)
    expected = oracle_session(model).run(None, feeds)
    model, feeds = layer(op, arrays, constant, **attributes)
    ours = session(model, CUDA)
    assert_same(ours.run(None, feeds), as_type(expected, dtype), *TOLERANCES[dtype])
    return ours


@pytest.mark.parametrize(
    ("kernel", "op", "attributes"),
    [
        (kernel, *cell) if (kernel, cell) in ((GEMV, CELLS[1]), (MMA, CELLS[3])) else sweep(kernel, *cell)
        for kernel in KERNELS
        for cell in CELLS
    ],
)
def test_ragged_sequences_in_both_directions(kernel, op, attributes):
    arrays = operands(op, 11, 19, 2, np.arange(19) % 12, hidden=20)
    with using(kernel):
        assert chosen_kernels(check_on_cuda(op, arrays, **BOTH, **attributes)) == {kernel}


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("cell", "hidden"), list(zip(CELLS, (7, 50, 12, 136), strict=True)))
def test_every_candidate(dtype, cell, hidden):
    op, attributes = cell
    arrays = operands(op, 4, 5, 2, [4, 0, 1, 3, 4], hidden)
    offered = for_every_candidate("rnn", lambda: check_on_cuda(op, arrays, dtype, **BOTH, **attributes))
    assert {each.variant.name for each in offered} == set(KERNELS)


@pytest.mark.sweep
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_weights_that_are_inputs_and_no_initial_state(kernel, dtype):
    with using(kernel):
        check_on_cuda("LSTM", operands("LSTM", 3, 2, hidden=9)[:3], dtype, constant=(), direction="reverse")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("op", "dtype", "hidden", "batch", "tile"),
    [
        ("LSTM", np.float32, 640, 1, "rnn_step_gemv(rows=1, units=4)"),
        ("GRU", np.float16, 300, 3, "rnn_step_gemv(rows=4, units=4)"),
        ("LSTM", np.float32, 1000, 7, "rnn_step_gemv(rows=8, units=16)"),
        ("GRU", np.float32, 260, 33, "rnn_step_mma(rows=32, units=8)"),
        ("LSTM", np.float16, 516, 40, "rnn_step_mma(rows=32, units=16)"),
        ("LSTM", np.float32, 256, 100, "rnn_step_mma(rows=32, units=16)"),
        ("LSTM", np.float32, 128, 2, "rnn_sequence(lanes=2, held=12)"),
    ],
)
@pytest.mark.emulated
def test_large_layers(op, dtype, hidden, batch, tile):
    ours = check_on_cuda(op, operands(op, 3, batch, 2, hidden=hidden), dtype, **BOTH)
    assert tile in str(ours.explain())


@pytest.mark.sweep
def test_more_sequences_than_blocks():
    with using(SEQUENCE):
        check_on_cuda("GRU", operands("GRU", 2, 2500, 1, np.arange(2500) % 3))


@pytest.mark.sweep
@pytest.mark.parametrize("kernel", [SEQUENCE, GEMV])
@pytest.mark.parametrize("op", GATES)
def test_float64(kernel, op):
    model, feeds = layer(op, as_type(operands(op, 9, 3, hidden=10), np.float64))
    with using(kernel):
        actual = session(model, CUDA).run(None, feeds)
    assert_same(actual, ReferenceEvaluator(model).run(None, feeds), 1e-12, 1e-13)


@pytest.mark.sweep
@pytest.mark.parametrize(("dtype", "value"), [(np.float32, 1e30), (np.float32, np.inf), (np.float16, np.inf)])
def test_tensor_cores_take_a_huge_state(dtype, value):
    arrays = operands("RNN", 2, 3, hidden=8)
    arrays[5][0, 1, 2] = value
    with using(MMA):
        check_on_cuda("RNN", arrays, dtype)


@pytest.mark.sweep
@pytest.mark.parametrize(("op", "attributes"), CELLS[1:])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_large_step_runs_on_the_gemm_family(monkeypatch, op, attributes, dtype):
    monkeypatch.setattr(rnn, "_MOST_TENSOR_CORE_FLOP", 1 << 20)
    monkeypatch.setattr(rnn, "_MOST_CUDA_CORE_FLOP", 1 << 20)
    arrays = operands(op, 18, 12, 2, np.arange(12) * 5 % 19, hidden=320)
    ours = check_on_cuda(op, arrays, dtype, **BOTH, **attributes)
    assert NoteKind.DECOMPOSED in note_kinds(ours)
    assert not chosen_kernels(ours)


@pytest.mark.sweep
@pytest.mark.emulated
@pytest.mark.parametrize("architecture", ["sm_75", "sm_120"])
def test_the_oldest_and_the_newest_gpu(architecture):
    code = f"""
from {__name__} import *
for dtype, hidden, batch in [(np.float32, 128, 2), (np.float16, 200, 9), (ml_dtypes.bfloat16, 200, 9)]:
    check_on_cuda("LSTM", operands("LSTM", 3, batch, hidden=hidden), dtype)
"""
    result = run_on(f"--arch {architecture}", code)
    assert result.returncode == 0, result.stderr
