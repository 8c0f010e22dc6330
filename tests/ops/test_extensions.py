"""The small operators of onnxruntime's own, against it where its CPU provider has them."""

import numpy as np
import pytest

from tests.ops.single_nodes import assert_runs_match, normal, swept
from tests.support import CPU, MICROSOFT

SHAPES = [(2, 3, 4), (1, 5, 2), (4, 2, 7), (3, 6, 3)]


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("Affine", {"alpha": 2.0, "beta": 0.5}),
        ("Scale", {"scale": 3.0}),
        ("ScaledTanh", {"alpha": 2.0, "beta": 0.5}),
        ("ParametricSoftplus", {"alpha": 2.0, "beta": 0.5}),
        ("ImageScaler", {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
        ("Crop", {"border": [1, 2, 0, 1]}),
        ("Crop", {"border": [2, 1, 0, 0], "scale": [3, 2]}),
        ("MemcpyToHost", {}),
        ("ScaledSiLU", {"alpha": 1.5, "domain": MICROSOFT}),
    ],
)
def test_operators_on_one_image(op_type, attributes):
    rng = np.random.default_rng(0)
    runs = [(normal(rng, batch, 3, height + 3, width + 3),) for batch, height, width in SHAPES]
    assert_runs_match(CPU, op_type, runs, opset=8, **attributes)


def test_dynamic_slice():
    x = normal(np.random.default_rng(1), 4, 5)
    runs = [
        (x, np.array([start]), np.array([end]), np.array([1])) for start, end in [(1, 3), (-2, 99), (0, -1)]
    ]
    assert_runs_match(CPU, "DynamicSlice", runs, opset=9)


@swept
def test_distances_between_close_points(provider):
    def expect(a, b):
        return np.linalg.norm(a[:, None].astype(np.float64) - b, axis=-1).astype(np.float32)

    rng = np.random.default_rng(2)
    runs = [(normal(rng, m, k) + 1000, normal(rng, n, k) + 1000) for m, n, k in SHAPES]
    assert_runs_match(provider, "CDist", runs, expect, domain=MICROSOFT, metric="euclidean")


@pytest.mark.parametrize("packed", [False, True])
def test_clamped_swi_glu(packed):
    def expect(*halves):
        gate, up = np.split(np.concatenate(halves, -1).astype(np.float64), 2, -1)
        gate = np.minimum(gate, 0.75)
        return (gate / (1 + np.exp(-1.5 * gate)) * (up.clip(-0.75, 0.75) + 1)).astype(np.float32)

    rng = np.random.default_rng(3)
    runs = [(normal(rng, *shape), normal(rng, *shape)) for shape in SHAPES]
    runs = [(np.concatenate(halves, -1),) for halves in runs] if packed else runs
    attributes = {"limit": 0.75, "activation_alpha": 1.5, "activation_beta": 1.0}
    assert_runs_match(CPU, "SwiGLU", runs, expect, domain=MICROSOFT, **attributes)


@swept
@pytest.mark.parametrize("inner", [0, 1])
def test_bias_softmax(provider, inner):
    def expect(x, bias):
        weights = np.exp(x.astype(np.float64) + bias)
        return (weights / weights.sum(-1, keepdims=True)).astype(np.float32)

    rng = np.random.default_rng(6)
    runs = [(normal(rng, a, b, n), normal(rng, *((a, 1) if inner else (1, b)), n)) for a, b, n in SHAPES]
    assert_runs_match(
        provider, "BiasSoftmax", runs, expect, domain=MICROSOFT, axis=2, is_inner_broadcast=inner
    )


def test_bias_dropout_for_inference():
    rng = np.random.default_rng(7)
    runs = [(normal(rng, *shape), normal(rng, shape[-1]), normal(rng, *shape)) for shape in SHAPES]
    assert_runs_match(CPU, "BiasDropout", runs, lambda x, bias, skip: x + bias + skip, domain=MICROSOFT)
