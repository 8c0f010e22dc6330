"""RNN, GRU and LSTM as operators, on both providers."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from gpurt import errors
from gpurt.prims.recurrent import reference
from tests.control.support import check
from tests.recurrent.support import GATES, HIDDEN, WEIGHTS, as_type, layer, operands
from tests.support import CPU, CUDA, assert_same, oracle_session, run, session

# Each layer is a kernel to compile.
swept_on_cuda = pytest.mark.parametrize("provider", [CPU, pytest.param(CUDA, marks=pytest.mark.sweep)])


def check_layer(provider, op, cases, constant=WEIGHTS, **attributes):
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    built = [
        layer(op, operands(op, t, n, directions, *rest), constant, **attributes) for t, n, *rest in cases
    ]
    return check(built[0][0], provider, *(feeds for _, feeds in built), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("op", GATES)
def test_both_directions_with_sequence_lengths(provider, op):
    cases = [(3, 2, [3, 1]), (19, 2, [0, 17]), (1, 3, [1, 1, 0])]
    check_layer(provider, op, cases, direction="bidirectional")


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse"])
@swept_on_cuda
def test_weights_that_are_inputs(provider, op, direction):
    check_layer(provider, op, [(2, 1), (21, 2), (35, 3)], constant=(), direction=direction)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("LSTM", {"input_forget": 1}),
        ("LSTM", {"clip": 0.4}),
        ("GRU", {"clip": 0.4}),
        ("GRU", {"clip": 0.4, "linear_before_reset": 1, "direction": "bidirectional"}),
        ("RNN", {"clip": 0.4, "activations": ["Relu"]}),
        ("GRU", {"activations": ["HardSigmoid", "LeakyRelu"]}),
        ("GRU", {"activations": ["Softplus", "Elu"], "activation_alpha": [0.7]}),
        ("GRU", {"activations": ["Softsign", "ThresholdedRelu"], "activation_alpha": [0.2]}),
        (
            "LSTM",
            {
                "direction": "bidirectional",
                "activations": ["Sigmoid", "ScaledTanh", "Affine", "HardSigmoid", "Tanh", "LeakyRelu"],
                "activation_alpha": [0.5, 0.6, 0.3, 0.2],
                "activation_beta": [1.5, 0.1, 0.4],
            },
        ),
    ],
)
@swept_on_cuda
def test_attributes(monkeypatch, provider, op, attributes):
    monkeypatch.setattr(reference, "_FEWEST_RECORDED_STEPS", 4)  # so numpy runs both ways
    check_layer(provider, op, [(3, 2), (4, 2)], **attributes)


@pytest.mark.parametrize("op", GATES)
@swept_on_cuda
def test_the_batch_first_layout(provider, op):
    """onnxruntime has only the default layout, so its inputs and results are transposed."""
    arrays = operands(op, 18, 3, 2, [18, 2, 9])
    model, feeds = layer(op, arrays, direction="bidirectional")
    y, *states = oracle_session(model).run(None, feeds)
    swapped = [x.swapaxes(0, 1) if index in (0, 5, 6) else x for index, x in enumerate(arrays)]
    results = run(*layer(op, swapped, direction="bidirectional", layout=1), provider)
    assert_same(results, [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)], 1e-4, 1e-5)


def test_half_precision_is_rounded_once():
    halves = as_type(operands("LSTM", 40, 2), np.float16)
    model, feeds = layer("LSTM", as_type(halves, np.float64))
    expected = [each.astype(np.float16) for each in ReferenceEvaluator(model).run(None, feeds)]
    assert_same(run(*layer("LSTM", halves), CPU), expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("op", GATES)
def test_float64_on_the_cpu(op):
    model, feeds = layer(op, as_type(operands(op, 9, 3), np.float64))
    assert_same(run(model, feeds, CPU), ReferenceEvaluator(model).run(None, feeds), 1e-12, 1e-13)


def test_a_long_sequence_makes_no_long_plan():
    short, long = (check_layer(CPU, "LSTM", [(length, 2)]).explain().plans for length in (32, 640))
    assert [len(plan.steps) for plan in short] == [len(plan.steps) for plan in long]


@pytest.mark.parametrize("lengths", [[2, 9, 0], [9, 1, 4, 0, 8, 9]])
def test_large_directions_on_the_cpu(lengths):
    arrays = operands("LSTM", 9, len(lengths), 2, lengths, hidden=200)
    model, feeds = layer("LSTM", arrays, direction="bidirectional")
    check(model, CPU, feeds, rtol=1e-4, atol=1e-5)


@swept_on_cuda
@pytest.mark.parametrize("lengths", [[3, 3], [2, 2], [0, 0]])
def test_sequences_of_one_length(provider, lengths):
    check_layer(provider, "LSTM", [(3, 2, lengths)], direction="bidirectional")


@swept_on_cuda
def test_only_the_last_state_is_wanted(provider):
    model, feeds = layer("GRU", operands("GRU", 20, 2)[:3])
    model.graph.node[0].output[0] = ""
    del model.graph.output[0]
    check(model, provider, feeds, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("length", "batch"), [(0, 2), (2, 0), (20, 0)])
def test_empty_inputs(provider, length, batch):
    y, h = run(*layer("RNN", operands("RNN", length, batch)[:4]), provider)
    assert_same(
        [y, h], [np.zeros((length, 1, batch, HIDDEN), np.float32), np.zeros((1, batch, HIDDEN), np.float32)]
    )


@pytest.mark.parametrize("lengths", [[4, 1], [-1, 1]])
def test_a_length_outside_the_input_is_refused(provider, lengths):
    model, feeds = layer("RNN", operands("RNN", 3, 2, lengths=lengths))
    with pytest.raises(errors.InvalidArgument, match="sequence_lens is out of range"):
        session(model, provider).run(None, feeds)


@pytest.mark.parametrize(
    "attributes",
    [{"direction": "up"}, {"activations": ["Gelu"]}, {"layout": 2}, {"direction": "bidirectional"}],
)
def test_bad_attributes_are_refused(attributes):
    with pytest.raises((errors.InvalidGraph, errors.InvalidArgument), match="RNN node"):
        run(*layer("RNN", operands("RNN", 2, 2), **attributes), CPU)
