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


def test_padding_to_a_whole_frame_copies_once():
    graph = Graph()
    x = graph.input("x", "B", 2, "S")
    missing = graph.Mod(0 - x.size(2), 4).unsqueeze(0)
    padded = graph.Pad(x, graph.Concat([0, 0, 2, 0, 0], missing, axis=0), mode="reflect")
    model = Checked(graph.model(padded), CUDA)
    assert model.run_each(((2, 9), (3, 12), (3, 13)))[1:] == [{"map": 1, "gather": 1}] * 2


@pytest.mark.sweep
@pytest.mark.sample
def test_a_norm_over_time_between_convolutions_is_an_instance_norm():
    graph = Graph()
    x = graph.Conv(graph.input("x", "B", 8, "S"), graph.weight(8, 8, 3), pads=[1, 1])
    centered = x - x.mean()
    normed = centered / graph.Sqrt((centered * centered).mean() + 1e-5)
    model = Checked(graph.model(graph.Conv(normed, graph.weight(8, 8, 3, scale=0.2), pads=[1, 1])), CUDA)
    for steps in model.run_each(((2, 5), (3, 19))):
        assert (steps["group_statistics"], steps["normalize"]) == (1, 0)


@pytest.mark.sweep
@pytest.mark.parametrize("length", [5, 20])
def test_a_short_stft_is_one_matmul_with_a_real_first_bin(length):
    graph = Graph()
    model = Checked(graph.model(graph.STFT(graph.input("x", "B", "S", 1), 3, None, length)), CUDA, 1e-4)
    for steps in model.run_each(((2, 40), (1, 31))):
        assert steps.total() <= 8
        assert not model.outputs[0][:, :, 0, 1].any()
