"""What exported recommenders are made of: many small lookups, and weighted sums."""

import numpy as np
import pytest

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
def test_a_weighted_sum_stores_no_products():
    graph = Graph()
    products = graph.input("x", "B", "S", 8) * graph.input("weights", "B", "S", 1)
    model = Checked(graph.model(graph.ReduceSum(products, [1])), CUDA)
    assert [steps.total() for steps in model.run_each()] == [1] * 4
