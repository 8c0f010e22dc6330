"""What exported recommenders are made of: many small lookups, and weighted sums."""

import numpy as np
import pytest

from gpurt import errors
from tests.exports.graphs import Checked, Graph
from tests.support import CUDA


@pytest.mark.emulated
def test_a_lookup_reads_its_column_of_the_ids_in_place():
    graph = Graph()
    ids = graph.input("ids", "B", 3, dtype=np.int64)
    rows = [graph.Gather(graph.weight(9, 4), graph.Gather(ids, field, axis=1)) for field in range(3)]
    model = Checked(graph.model(graph.Concat(*rows, axis=1)), CUDA)
    for batch in 5, 2:
        steps = model.run({"ids": np.random.default_rng(0).integers(-9, 9, (batch, 3))})
        assert steps == {"gather": 3, "concat": 1}


@pytest.mark.emulated
@pytest.mark.parametrize("is_stacked", [True, False])
def test_lookups_in_many_tables_are_one_gather(is_stacked):
    graph, lengths = Graph(), np.array([3, 9, 4, 7, 5])
    ids = graph.input("ids", "B", len(lengths), dtype=np.int64)
    rows = [graph.Gather(graph.weight(n, 4), graph.Gather(ids, i, axis=1)) for i, n in enumerate(lengths)]
    parts = [each.unsqueeze(1) for each in rows] if is_stacked else [*rows, ids.to(np.float32)]
    model = Checked(graph.model(graph.Concat(*parts, axis=1)), CUDA)
    for batch in 5, 2, 1:
        feeds = {"ids": np.random.default_rng(0).integers(-lengths, lengths, (batch, len(lengths)))}
        steps = model.run(feeds)
        assert (steps["gather"], steps.total()) == (1, 2 if is_stacked else 4)
    for beyond in 3, -4:  # which the joined table would have
        with pytest.raises(errors.InvalidArgument, match=rf"out of range \(found {beyond}\)"):
            model.session.run(None, {"ids": np.array([[0, 0, 0, 0, 0], [beyond, 0, 0, 0, 0]])})


@pytest.mark.emulated
def test_a_weighted_sum_stores_no_products():
    graph = Graph()
    products = graph.input("x", "B", "S", 8) * graph.input("weights", "B", "S", 1)
    model = Checked(graph.model(graph.ReduceSum(products, [1])), CUDA)
    assert [steps.total() for steps in model.run_each()] == [1] * 4


@pytest.mark.emulated
@pytest.mark.parametrize("heads", [pytest.param(1, marks=pytest.mark.sweep), 2])
def test_multihead_attention_with_the_sequence_first_needs_no_copies(heads):
    """As `torch.nn.MultiheadAttention(batch_first=True)` is exported."""
    graph, width = Graph(), 8 * heads
    x = graph.input("x", "B", "S", width)
    batch, length = (x.size(axis).unsqueeze(0) for axis in (0, 1))

    def split_heads(part):
        merged = part.reshape(0, -1, 8).transpose(1, 0, 2)
        return graph.Reshape(merged, graph.Concat(batch, [heads], length, [8], axis=0))

    packed = x.transpose(1, 0, 2) @ graph.weight(width, 3 * width, scale=0.3) + graph.weight(3 * width)
    q, k, v = map(split_heads, graph.Split(packed, axis=2, outputs=3))
    attended = graph.Softmax(q @ k.transpose(0, 1, 3, 2), axis=-1) @ v
    rows = graph.Gemm(
        attended.transpose(2, 0, 1, 3).reshape(-1, width), graph.weight(width, width, scale=0.3)
    )
    y = graph.Reshape(rows, graph.Concat(length, batch, [width], axis=0)).transpose(1, 0, 2)
    steps = Checked(graph.model(y), CUDA).run_each()
    assert [each.total() for each in steps[:2]] == [3, 3]
