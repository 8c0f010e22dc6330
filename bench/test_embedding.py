"""A float32 MiniLM on the CPU."""

import numpy as np
import pytest

from tests.support import assert_same, oracle_session, zoo


@pytest.mark.benchmark(group="MiniLM")
@pytest.mark.parametrize(
    ("batch", "tokens", "warm_up", "limit"), [(1, 16, 10, None), (8, 128, 2, 1.35)], ids=["1x16", "8x128"]
)
def test_minilm(compare_runs, batch, tokens, warm_up, limit):
    path = zoo.minilm()
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, tokens))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    results = compare_runs(path, feeds, warm_up, limit)
    assert_same(results, oracle_session(path).run(None, feeds), rtol=0, atol=1e-4)
