"""What a recurrent model costs on CUDA, in kernels, plans and CUDA graphs."""

import pytest

from gpurt.backends.cuda.driver import compiler
from gpurt.backends.cuda.ops import rnn
from gpurt.prims.notes import NoteKind
from tests import emulator
from tests.compiled.support import embedded, load
from tests.control.support import normal
from tests.recurrent.support import chosen_kernels, layer, operands, stacked_lstm
from tests.support import CUDA, assert_same, note_kinds, oracle_session, session

pytestmark = pytest.mark.emulated

FEATURES = 8
TOO_LARGE = 200  # a hidden size whose float32 LSTM weights do not fit a thread block


def check_runs(ours, model, *shapes):
    oracle = oracle_session(model)
    for shape in shapes:
        feeds = {"x": normal(*shape, FEATURES)}
        assert_same(ours.run(None, feeds), oracle.run(None, feeds), rtol=1e-4, atol=1e-5)


def test_a_two_layer_two_way_lstm_is_one_graph_launch(record_property):
    model = stacked_lstm(2, 40, FEATURES)
    ours = session(model, CUDA)
    check_runs(ours, model, (150, 1), (150, 1))
    with emulator.measure() as measured:
        check_runs(ours, model, (150, 1))
    record_property("kernels", measured.kernel_launches)
    assert (measured.graph_launches, measured.graph_captures) == (1, 0)
    assert measured.kernel_launches <= 6  # for each layer: a GEMM, perhaps its bias, and the recurrence


def test_one_step_is_spread_over_the_gpu():
    model, feeds = layer("LSTM", operands("LSTM", 1, 1, hidden=128)[:7])
    ours = session(model, CUDA)
    with emulator.measure() as measured:
        assert_same(ours.run(None, feeds), oracle_session(model).run(None, feeds), rtol=1e-4, atol=1e-5)
    assert (measured.kernel_launches, chosen_kernels(ours)) == (2, {"rnn_step_gemv"})


@pytest.mark.sweep
@pytest.mark.sample
def test_large_weights_take_one_kernel_a_step():
    model = stacked_lstm(1, TOO_LARGE, FEATURES)
    ours = session(model, CUDA)
    check_runs(ours, model, (20, 1), (20, 1))
    with emulator.measure() as measured:
        check_runs(ours, model, (20, 1))
    assert measured.graph_launches == 1
    assert 20 < measured.kernel_launches <= 23
    assert measured.dependent_launches >= 19
    assert "rnn_sequence declines: 625 KB of weights do not fit" in str(ours.explain())


@pytest.mark.sweep
@pytest.mark.parametrize("hidden", [12, TOO_LARGE])
def test_a_changing_length_takes_few_plans_and_no_new_kernel(hidden):
    model = stacked_lstm(1, hidden, FEATURES)
    ours = session(model, CUDA)
    check_runs(ours, model, (33, 2), (40, 2), (64, 2))
    with emulator.measure() as measured:
        check_runs(ours, model, *((length, 2) for length in (34, 63, 41, 48, 47, 35, 57)))
    assert measured.module_loads == 0
    assert len(ours.explain().plans) == 2


@pytest.mark.sweep
@pytest.mark.parametrize("hidden", [12, TOO_LARGE])
def test_warm_up_leaves_nothing_to_the_runs(hidden):
    model = stacked_lstm(1, hidden, FEATURES)
    ours = session(model, CUDA)
    ours.warm_up({"time": (1, 30), "batch": (1, 3)})
    with emulator.measure() as measured:
        check_runs(ours, model, (1, 1), (2, 3), (9, 1), (17, 2), (30, 3))
    assert (measured.graph_launches, measured.graph_captures, measured.module_loads) == (5, 0, 0)


@pytest.mark.sweep
@pytest.mark.parametrize("hidden", [12, TOO_LARGE])
def test_a_compiled_model_has_the_kernels_for_every_size(monkeypatch, hidden):
    model = stacked_lstm(1, hidden, FEATURES)
    compiled = embedded(model)
    monkeypatch.setattr(compiler, "cached_cubin", lambda *_: pytest.fail("a kernel is missing"))
    ours = load(compiled)
    check_runs(ours, model, (1, 1), (5, 1), (1, 6), (7, 3), (3, 20), (2, 70))


@pytest.mark.sweep
def test_too_many_steps_for_one_graph_are_replayed_in_pieces(monkeypatch):
    monkeypatch.setattr(rnn, "_MOST_LAUNCHED_STEPS", 16)
    model = stacked_lstm(1, TOO_LARGE, FEATURES)
    ours = session(model, CUDA)
    check_runs(ours, model, (9, 1), (16, 1))
    assert NoteKind.DECOMPOSED not in note_kinds(ours)
    check_runs(ours, model, (35, 1))
    assert NoteKind.DECOMPOSED in note_kinds(ours)
