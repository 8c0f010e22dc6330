"""What exported speech and time series models are made of: derived lengths, and norms between transposes."""

import pytest

from tests.exports.graphs import Checked, Graph
from tests.support import CUDA

pytestmark = pytest.mark.emulated


def test_a_reshape_to_another_formula_for_the_same_length_is_a_view():
    graph = Graph()
    x = graph.input("x", "B", "S", 8)
    strided = graph.Slice(graph.Slice(x, [0], [999], [1], [2]), [0], [999], [1], [2])
    length = graph.Div(x.size(1) + 3, 4).unsqueeze(0)
    heads = graph.Reshape(strided, graph.Concat([0], length, [-1, 4], axis=0))
    model = Checked(graph.model(graph.Neg(heads)), CUDA)
    assert model.run_each(((2, 21), (3, 30), (3, 27))) == [{"map": 1}] * 3


def test_a_chain_between_transposes_needs_no_copy():
    graph = Graph()
    channels_first = graph.input("x", "B", "S", 8).transpose(0, 2, 1)
    y = (channels_first * graph.weight(8, 1)).transpose(0, 2, 1)
    assert Checked(graph.model(y), CUDA).run_each() == [{"map": 1}] * 4
