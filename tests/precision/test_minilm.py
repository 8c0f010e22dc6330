"""The error that each precision option costs the real MiniLM, against onnxruntime's float32."""

import numpy as np
import pytest

import gpurt
from tests.models.test_minilm import feeds
from tests.support import CUDA, oracle_session, zoo

pytestmark = pytest.mark.models


def embeddings(hidden, mask):
    pooled = (hidden * mask[..., None]).sum(1, dtype=np.float64)
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


@pytest.mark.parametrize("option", ["use_tf32", pytest.param("use_float16", marks=pytest.mark.sample)])
def test_the_error(option, record_property):
    inputs = feeds(np.random.default_rng(0).integers(1000, 20000, (4, 48)), [48, 9, 30, 17])
    (actual,) = gpurt.InferenceSession(zoo.minilm(), providers=[(CUDA, {option: "1"})]).run(None, inputs)
    (expected,) = oracle_session(zoo.minilm()).run(None, inputs)
    ours, theirs = (embeddings(each, inputs["attention_mask"]) for each in (actual, expected))
    errors = {"largest": abs(actual - expected).max(), "mean": abs(actual - expected).mean()}
    errors["embedding"] = np.linalg.norm(ours - theirs, axis=1).max()
    assert 1e-4 < errors["largest"] < 0.02 and errors["mean"] < 1e-3 and errors["embedding"] < 3e-3
    for name, error in errors.items():
        record_property(f"{name} error in thousandths", float(error) * 1000)
