import numpy as np
import onnx
import pytest

from tests.support import MICROSOFT, assert_same, oracle_session, session, zoo

pytestmark = pytest.mark.models


def feeds(ids, lengths):
    mask = (np.arange(ids.shape[1]) < np.array(lengths)[:, None]).astype(ids.dtype)
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


@pytest.mark.sample
def test_minilm(provider):
    ours, oracle = session(zoo.minilm(), provider), oracle_session(zoo.minilm())
    (hidden,) = ours.run(None, feeds(np.array([[101, 7592, 2088, 102]]), [4]))
    pooled = hidden[0].mean(0)
    np.testing.assert_allclose(
        (pooled / np.linalg.norm(pooled))[:4], [-0.034477, 0.031023, 0.006735, 0.026109], atol=2e-6
    )

    rng = np.random.default_rng(0)
    for lengths in ([70], [33, 9, 20], [33, 33, 5], [33, 1, 2], [40, 7]):
        inputs = feeds(rng.integers(1000, 20000, (len(lengths), lengths[0])), lengths)
        assert_same(ours.run(None, inputs), oracle.run(None, inputs), rtol=0, atol=1e-4)


def hidden_states(path, provider):
    """gpurt's and onnxruntime's, for a few padded batches through one session."""
    ours, oracle, rng = session(path, provider), oracle_session(path), np.random.default_rng(0)
    index_type = oracle.get_inputs()[0].type.removeprefix("tensor(").removesuffix(")")
    for lengths in ([4], [11, 3, 7], [18, 5]):
        inputs = feeds(rng.integers(1000, 20000, (len(lengths), lengths[0]), index_type), lengths)
        yield ours.run(None, inputs)[0], oracle.run(None, inputs)[0]


@pytest.mark.parametrize(
    ("build", "atol"),
    [
        pytest.param(lambda: zoo.optimized_by_session("minilm", zoo.minilm()), 1e-4, id="session"),
        pytest.param(
            lambda: zoo.optimized_by_tool("minilm", zoo.minilm(), "bert"),
            1e-4,
            id="tool",
            marks=pytest.mark.sample,
        ),
        pytest.param(
            lambda: zoo.optimized_by_tool("minilm", zoo.minilm(), "bert", half=True), 0.03, id="tool-fp16"
        ),
    ],
)
def test_after_onnxruntimes_optimizer(provider, build, atol):
    assert any(node.domain == MICROSOFT for node in onnx.load(build()).graph.node)
    for actual, expected in hidden_states(build(), provider):
        assert_same([actual], [expected], rtol=0, atol=atol)


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(zoo.quantized_minilm, id="as-published", marks=pytest.mark.sample),
        pytest.param(
            lambda: zoo.optimized_by_session("quantized-minilm", zoo.quantized_minilm()), id="optimized"
        ),
    ],
)
def test_quantized(provider, build):
    """An activation near a tie may take the other code, and later layers spread that.

    onnxruntime differs from itself by a mean of 0.018 that way, with and without its optimiser. Quantizing
    at all costs 0.06. Where nothing is near a tie, the results are the same.
    """
    gaps = [abs(actual - expected).mean() for actual, expected in hidden_states(build(), provider)]
    assert max(gaps) < 0.03 and min(gaps) < 1e-5
