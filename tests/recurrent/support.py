"""Recurrent layers with seeded operands."""

import numpy as np
from onnx import helper

from tests.control.support import normal
from tests.support import make_model, single_node

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
HIDDEN, FEATURES = 4, 3
WEIGHTS = (1, 2, 3, 7)  # among the operands


def operands(op, length, batch, directions=1, lengths=None, hidden=HIDDEN):
    size, state = GATES[op] * hidden, (directions, batch, hidden)
    w, r, b = (
        normal(directions, *shape, seed=seed)
        for seed, shape in enumerate([(size, FEATURES), (size, hidden), (2 * size,)])
    )
    extra = [normal(*state, seed=5), normal(directions, 3 * hidden, seed=6)] if op == "LSTM" else []
    lengths = None if lengths is None else np.int32(lengths)
    x, initial_h = normal(length, batch, FEATURES, seed=3), normal(*state, seed=4)
    return [x, w / 2, r / np.float32(hidden**0.5), b / 2, lengths, initial_h, *extra]


def as_type(arrays, dtype):
    return [x if x is None or x.dtype == np.int32 else x.astype(dtype) for x in arrays]


def layer(op, arrays, constant=WEIGHTS, **attributes):
    """A model of one layer, and its feeds."""
    outputs, hidden = 3 if op == "LSTM" else 2, arrays[2].shape[2]
    return single_node(
        op, *arrays, outputs=outputs, constant=constant, hidden_size=hidden, opset=22, **attributes
    )


def stacked_lstm(layers, hidden, features):
    """A model of two-way LSTMs from `x` [time, batch, features], joined as PyTorch exports them."""
    nodes, constants, x, width = [], {"joined": np.int64([0, 0, -1])}, "x", features
    for index in range(layers):
        shapes = {"w": (4 * hidden, width), "r": (4 * hidden, hidden), "b": (8 * hidden,)}
        weights = {
            f"{name}{index}": normal(2, *shape, seed=3 * index + seed) / np.float32(hidden**0.5)
            for seed, (name, shape) in enumerate(shapes.items())
        }
        constants |= weights
        nodes += [
            helper.make_node(
                "LSTM", [x, *weights], [f"y{index}"], hidden_size=hidden, direction="bidirectional"
            ),
            helper.make_node("Transpose", [f"y{index}"], [f"t{index}"], perm=[0, 2, 1, 3]),
            helper.make_node("Reshape", [f"t{index}", "joined"], [x := f"x{index}"]),
        ]
        width = 2 * hidden
    model = make_model(nodes, {"x": normal(1, 1, features)}, [x], constants)
    for dim, size in zip(model.graph.input[0].type.tensor_type.shape.dim, ("time", "batch"), strict=False):
        dim.dim_param = size
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_value = features
    return model


def chosen_kernels(session):
    """The recurrent kernel variants in the session's plans."""
    choices = (step.choice for plan in session.explain().plans for step in plan.steps if step.choice)
    return {each.chosen.partition("(")[0] for each in choices if each.problem.startswith("rnn(")}
