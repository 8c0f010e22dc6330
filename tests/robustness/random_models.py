"""Seeded models over many operators and types, with feeds of several shapes."""

import contextlib
import random

import numpy as np
from onnx import helper

from tests.robustness.tracked_graphs import TrackedGraph, Unsuitable

FLOATS = ["float32", "float32", "float16", "float64"]
INTEGERS = ["int32", "int64", "int64", "int8", "uint8"]
_SIZES = [1, 2, 2, 3, 3, 4, 5, 7, 8, 17, 33]
_UNARY = ["Abs", "Neg", "Relu", "Sigmoid", "Tanh", "Exp", "Sin", "Cos", "Atan", "Sqrt"]
_ACTIVATIONS = ["Softplus", "Softsign", "Elu", "Selu", "LeakyRelu", "HardSwish", "Gelu"]


def random_model(seed, steps=12):
    """The model, its feeds, and the `Value` of each output. Most outputs are read by other nodes too."""
    rng = random.Random(seed)
    graph = TrackedGraph(_feeds(rng, np.random.default_rng(seed)), np.random.default_rng(seed))
    grower = _Grower(graph, rng)
    while len(grower.values) < len(graph.inputs) + steps:
        with contextlib.suppress(Unsuitable):
            grower.grow()
    made = grower.values[len(graph.inputs) :]
    outputs = [
        each for each in grower.values if rng.random() < 0.15 or (each in made and each not in grower.read)
    ]
    return graph.model(outputs), graph.feeds, outputs


def _feeds(rng, numbers):
    """Small multiples of a quarter, so that many results are exact. The last size is the same in all."""
    dtype, integer, width = rng.choice(FLOATS), rng.choice(INTEGERS), rng.choice([1, 3, 8, 16, 32])
    specials = rng.choice([[], [], [], [np.nan], [np.inf, -np.inf], [np.nan, np.inf]])
    sizes = [*_SIZES, 0, 0] if rng.random() < 0.3 else _SIZES

    def array(shape, dtype):
        x = np.asarray(numbers.integers(-8, 9, shape) / (4 if dtype in FLOATS else 1))
        if dtype in FLOATS and x.size > 8:
            x.flat[numbers.integers(x.size, size=len(specials))] = specials
        x = (x if dtype in FLOATS else x.astype(np.int64)).astype(dtype)
        if x.ndim and rng.random() < 0.5:
            x = np.repeat(x.T[::-1], 2, axis=0)[::-2].T  # the same elements, with odd strides
        x.flags.writeable = False
        return x

    feeds = []
    for _ in range(4):
        a, b = rng.choice(sizes), rng.choice(sizes)
        shapes = {"x": (a, b, width), "row": (b, width), "column": (a, 1, 1), "scalar": ()}
        feeds.append(
            {name: array(shape, dtype) for name, shape in shapes.items()} | {"n": array((a, b, 1), integer)}
        )
    return feeds


class _Grower:
    def __init__(self, graph, rng):
        self.op, self.rng = graph.op, rng
        self.values, self.read = list(graph.inputs), set()

    def grow(self):
        rng = self.rng
        x = self.values[-1] if rng.random() < 0.5 else rng.choice([self.values[0], *self.values])
        steps = {
            "f": [
                self.smooth,
                self.smooth,
                self.arithmetic,
                self.arithmetic,
                self.layer,
                self.layer,
                self.reduce,
                self.compare,
            ],
            "b": [self.logic, self.logic, self.select],
        }.get(x.dtype.kind, [self.arithmetic, self.integer, self.integer, self.reduce, self.compare])
        result = rng.choice([*steps, self.view, self.view, self.rearrange, self.cast, self.by_shape])(x)
        self.values.append(result)
        self.read.add(x)

    def axis(self, x):
        if not x.shape:
            raise Unsuitable
        return self.rng.randrange(-len(x.shape), len(x.shape))

    def weight(self, x, *shape):
        numbers = np.random.default_rng(self.rng.getrandbits(32)).integers(-4, 5, shape)
        return np.asarray(numbers / 4 if x.dtype.kind == "f" else numbers).astype(x.dtype)

    def partner(self, x):
        """Another value of its type, or a weight, which may be one that changes nothing."""
        others = [each for each in self.values if each.dtype == x.dtype]
        weights = [
            self.weight(x),
            self.weight(x, *x.shape[-1:]),
            np.ones((1,), x.dtype),
            np.zeros((), x.dtype),
        ]
        return self.rng.choice(others if self.rng.random() < 0.7 else weights)

    def smooth(self, x):
        return self.op(self.rng.choice(_UNARY + _ACTIVATIONS), x)

    def arithmetic(self, x):
        op, rng = self.op, self.rng
        operands = rng.sample([x, self.partner(x)], 2)
        if x.dtype.kind == "f" and rng.random() < 0.3:
            one = np.ones((), x.dtype)
            return rng.choice(
                [
                    lambda: op("Div", operands[0], op("Add", op("Abs", operands[1]), one)),
                    lambda: op("Pow", x, one * rng.choice([1, 2, 3])),
                    lambda: op("Clip", x, -one, one),
                    lambda: op(rng.choice(["Floor", "Ceil", "Round"]), x),
                ]
            )()
        return op(rng.choice(["Add", "Sub", "Mul", "Mul", "Max", "Min"]), *operands)

    def integer(self, x):
        name = self.rng.choice(["Div", "Mod", "BitwiseAnd", "BitwiseXor", "Mul"])
        large = 2**53 + 1 if x.dtype == np.int64 and name in ("Mul", "BitwiseXor") else 100
        return self.op(name, x, np.array(self.rng.choice([3, -7, large])).astype(x.dtype))

    def compare(self, x):
        return self.op(self.rng.choice(["Less", "Greater", "Equal", "LessOrEqual"]), x, self.partner(x))

    def logic(self, x):
        if self.rng.random() < 0.3:
            return self.op(self.rng.choice(["And", "Or", "Xor"]), self.op("Not", x), self.partner(x))
        chosen = self.rng.choice([each for each in self.values if each.dtype != bool])
        return self.op("Where", x, chosen, self.partner(chosen))

    def select(self, x):
        """Its size depends on data."""
        flags = self.op("Reshape", x, [-1])
        if self.rng.random() < 0.5:
            return self.op("NonZero", flags)
        data = self.op("Reshape", self.op("Expand", self.rng.choice(self.values), self.op("Shape", x)), [-1])
        return self.op("Compress", data, flags, axis=0)

    def cast(self, x):
        dtype = np.dtype(self.rng.choice([*FLOATS, *FLOATS, "int32", "int64", "bool"]))
        if dtype.kind == "i" and not all(np.isfinite(each).all() for each in x.arrays):
            raise Unsuitable
        return self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))

    def reduce(self, x):
        op, rng, axis = self.op, self.rng, self.axis(x)
        names = ["ReduceMax", "ReduceMin", "ReduceSum", "CumSum", "ArgMax", "TopK"]
        name = rng.choice(names + ["ReduceMean", "ReduceL2", "Softmax"] * 2 * (x.dtype.kind == "f"))
        if name in ("ArgMax", "TopK") and any(np.isnan(each).any() for each in x.arrays):
            raise Unsuitable  # ONNX does not say where NaN ranks
        if name in ("ReduceSum", "CumSum", "TopK") and x.dtype.itemsize == 1:
            raise Unsuitable
        if name == "TopK":
            if any(each.shape[axis] < 2 for each in x.arrays):
                raise Unsuitable
            return op(name, x, [2], axis=axis, outputs=2)
        if name == "CumSum":
            return op(name, x, np.int64(axis), reverse=rng.randrange(2))
        if name in ("ArgMax", "Softmax"):
            return op(name, x, axis=axis)
        axes = sorted({axis % len(x.shape), self.axis(x) % len(x.shape)})
        return op(name, x, axes, keepdims=int(rng.random() < 0.7))

    def layer(self, x):
        """What providers fuse: matmuls, and the norms and elementwise steps around them."""
        op, rng = self.op, self.rng
        if len(x.shape) < 2 or len({each.shape[-1] for each in x.arrays}) > 1 or not x.shape[-1]:
            raise Unsuitable
        width, columns = x.shape[-1], rng.choice([x.shape[-1], 5, 16])
        if rng.random() < 0.4:
            x = op(
                rng.choice(["LayerNormalization", "RMSNormalization"]),
                x,
                self.weight(x, width),
                epsilon=0.5,
                stash_type=1,
            )
        match rng.randrange(5):
            case 0:
                axes = [*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2]
                return op("MatMul", x, op("Transpose", x, perm=axes))
            case 1:
                gate = op("Sigmoid", op("MatMul", x, self.weight(x, width, columns)))
                return op("Mul", gate, op("MatMul", x, self.weight(x, width, columns)))
            case 2 if len(x.shape) == 3:
                channels = op("Transpose", x, perm=[0, 2, 1])
                return op("Conv", channels, self.weight(x, 4, width, 3), self.weight(x, 4), pads=[1, 1])
            case 3:
                return op(
                    "Gemm",
                    op("Flatten", x, axis=-1),
                    self.weight(x, columns, width),
                    self.weight(x, columns),
                    transB=1,
                )
        return op("MatMul", x, self.weight(x, width, columns))

    def view(self, x):
        op, rng = self.op, self.rng
        match rng.randrange(6):
            case 0:
                return op("Unsqueeze", x, [rng.randrange(len(x.shape) + 1)])
            case 1:
                return op("Identity", x)
            case 2 if x.shape:
                return op("Transpose", x, perm=rng.sample(range(len(x.shape)), len(x.shape)))
            case 3:
                return op("Flatten", x, axis=self.axis(x))
        start, end, step = rng.choice(
            [(-1, -(2**62), -1), (-1, -(2**62), -2), (1, 2**62, 1), (0, 2**62, 2), (0, 1, 1)]
        )
        return op("Slice", x, [start], [end], [self.axis(x)], [step])

    def rearrange(self, x):
        op, rng, axis = self.op, self.rng, self.axis(x)
        match rng.randrange(5):
            case 0:
                other = rng.choice(
                    [
                        each
                        for each in self.values
                        if each.dtype == x.dtype and len(each.shape) == len(x.shape)
                    ]
                )
                return op("Concat", x, other, axis=axis)
            case 1 if all(each.size for each in x.arrays):
                return op("Gather", x, rng.choice([0, -1, [0, -1, 0], [[-1], [0]]]), axis=axis)
            case 2 if all(each.size for each in x.arrays):
                pads = [rng.randrange(2) for _ in x.shape * 2]
                return op("Pad", x, pads, mode=rng.choice(["constant", "edge", "wrap"]))
            case 3 if len(x.shape) > 1:
                return op("Trilu", x, np.int64(rng.randrange(-1, 2)), upper=rng.randrange(2))
        return op("Tile", x, [rng.choice([1, 1, 2]) for _ in x.shape])

    def by_shape(self, x):
        op, rng = self.op, self.rng
        size = op("Gather", op("Shape", x), [self.axis(x)])
        match rng.randrange(5):
            case 0:
                return op("Expand", rng.choice(self.values), op("Shape", x))
            case 1:
                return op("Range", np.int64(0), op("Squeeze", op("Add", size, [1])), np.int64(1))
            case 2:
                return op("Slice", x, op("Div", size, [2]), [2**62], [self.axis(x)])
            case 3 if all(each.size for each in x.arrays):
                return op("Reshape", x, op("Concat", [-1], size, axis=0))
        return size
