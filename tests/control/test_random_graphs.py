"""Seeded graphs in which branches, loops, sequences and reads of data nest, and capture any earlier value."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.control.support import check, normal
from tests.runtime.random_graphs import Builder
from tests.support import CPU, CUDA, declare, make_model

SHAPES = [(2, 3, 4), (2, 3, 4), (3, 2, 5), (1, 4, 2), (4, 4, 4), (3, 5, 2)]


class NestingBuilder(Builder):
    def __init__(self, seed):
        super().__init__(seed)
        self._names = (f"n{number}" for number in itertools.count())

    def op(self, op_type, *inputs, **attributes):
        super().op(op_type, *inputs, **attributes)
        self.nodes[-1].output[0] = name = next(self._names)
        return name

    def steps(self, visible, count, depth):
        visible = list(visible)
        for _ in range(count):
            visible.append(self.nested_step(visible, depth))
        return visible

    def subgraph(self, inputs, build):
        outer, self.nodes = self.nodes, []
        outputs = [onnx.ValueInfoProto(name=self.op("Identity", each)) for each in build()]
        graph = helper.make_graph(self.nodes, "inner", inputs, outputs)
        self.nodes = outer
        return graph

    def nested_step(self, visible, depth):
        op, rng, x = self.op, self.rng, visible[-1]
        axis, other = int(rng.integers(3)), str(rng.choice(visible))
        # Read from the input, since a comparison of computed floats may fall either way.
        line = op("Reshape", op("Slice", "x", [0, 0], [1, 1], [a for a in range(3) if a != axis]), [-1])
        peak = op("ArgMax", line)
        match int(rng.integers(8 if depth else 5)):
            case 0:
                return op("Slice", x, [0], op("Add", peak, [1]), [axis])
            case 1:
                positions = op(
                    "NonZero", op("Greater", op("Concat", line, np.float32([1]), axis=0), np.float32(0))
                )
                return op(
                    "Gather", x, op("Mod", op("Reshape", positions, [-1]), self.size(x, axis)), axis=axis
                )
            case 2:
                parts = op("SplitToSequence", x, axis=axis)
                longer = op("SequenceInsert", parts, op("Neg", op("SequenceAt", parts, -1)), 0)
                return op("ConcatFromSequence", longer, axis=axis)
            case 3:
                return op("Add", x, op("ReduceMean", other))
            case 4:
                return self.step(x)
            case 5 | 6 as kind:
                condition = op("Greater", peak if kind == 5 else self.size(other, axis), [kind - 4])
                branches = [
                    self.subgraph([], lambda: self.steps(visible, 2, depth - 1)[-1:]) for _ in range(2)
                ]
                return op("If", condition, then_branch=branches[0], else_branch=branches[1])
        index, flag, state = itertools.islice(self._names, 3)
        inputs = [
            declare(index, np.int64, []),
            declare(flag, bool, []),
            declare(state, np.float32, [None] * 3),
        ]

        def body():
            following = self.steps([*visible, state], 2, depth - 1)[-1]
            return flag, op("Slice", following, [0, 0, 0], [4, 4, 4])

        return op("Loop", op("Squeeze", op("Min", peak, [2])), np.True_, x, body=self.subgraph(inputs, body))


def swept(seeds, provider):
    return [pytest.param(seed, provider, marks=pytest.mark.sweep) for seed in seeds]


@pytest.mark.parametrize(
    ("seed", "runs_on"),
    [*((seed, CPU) for seed in range(4)), *swept(range(4, 60), CPU), *swept(range(3), CUDA)],
)
def test_nested_graphs_at_changing_shapes_and_values(seed, runs_on):
    builder = NestingBuilder(seed)
    values = builder.steps(["x"], 4, depth=2)
    model = make_model(builder.nodes, {"x": normal(1, 1, 1)}, [values[-1], values[2]], builder.constants)
    feeds = [{"x": normal(*shape, seed=index)} for index, shape in enumerate(SHAPES)]
    check(model, runs_on, *feeds, rtol=1e-4, atol=1e-4)
