"""Seeded graphs that mix views, shape arithmetic and kernels, and are valid at any input size."""

import numpy as np
from onnx import helper

from tests.support import make_model


class Builder:
    """Every value has rank 3, and each step keeps that."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.constants = [], {}

    def op(self, op_type, *inputs, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(op_type, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        self.constants[f"c{len(self.constants)}"] = np.asarray(value)
        return f"c{len(self.constants) - 1}"

    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), [axis])

    def step(self, x):
        op, rng = self.op, self.rng
        axis = int(rng.integers(3))
        match int(rng.integers(13)):
            case 0:
                return op("Transpose", x, perm=rng.permutation(3).tolist())
            case 1:
                return op("Slice", x, [-1], [-(2**62)], [axis], [-int(rng.integers(1, 3))])
            case 2:  # the second half, rounded up
                return op("Slice", x, op("Div", self.size(x, axis), [2]), [2**62], [axis])
            case 3:
                return op("Concat", x, op("Neg", x), axis=axis)
            case 4:
                return op("Reshape", x, op("Concat", [1], [-1], self.size(x, axis), axis=0))
            case 5:
                reduced = op(rng.choice(["ReduceMax", "ReduceMean"]), x, sorted({axis, int(rng.integers(3))}))
                return op("Sub", x, reduced)
            case 6:
                return op("Softmax", x, axis=axis)
            case 7:
                return op("Tanh", op("Mul", op("Add", x, np.float32(0.5)), x))
            case 8:
                return op("Div", x, op("Sqrt", op("Cast", self.size(x, axis), to=1)))
            case 9:
                steps = op("Range", 0, op("Squeeze", self.size(x, 2)), 1)
                return op("Add", x, op("Sin", op("Cast", steps, to=1)))
            case 10:
                return op("Gather", x, [0, -1, 0], axis=axis)
            case 11:
                return op("Tanh", op("MatMul", x, op("Transpose", x, perm=[0, 2, 1])))
        return op("Expand", op("ReduceMin", x, [axis]), op("Shape", x))


def random_graph(seed, steps=6):
    """A model from the float32 input `x`, of rank 3, to its last value and one on the way."""
    builder = Builder(seed)
    values = ["x"]
    for _ in range(steps):
        values.append(builder.step(values[-1]))
    outputs = [values[-1], values[steps // 2]]
    return make_model(builder.nodes, {"x": np.zeros((1, 1, 1), np.float32)}, outputs, builder.constants)
