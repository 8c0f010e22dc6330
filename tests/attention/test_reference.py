"""The float64 reference agrees with onnxruntime, so that it can be the oracle for everything else."""

import numpy as np
import pytest

from tests import support
from tests.support.attention_cases import FLOAT32, LAYOUTS, TOLERANCES, make_case, random_case
from tests.support.attention_reference import group_query_attention


def assert_agrees(case, expected):
    results = case.run(support.oracle_session(case.model(), case.config))
    close = {"rtol": TOLERANCES[FLOAT32], "atol": TOLERANCES[FLOAT32]}
    assert [array.shape for array in results[:3]] == [array.shape for array in expected[:3]]
    for entry, count in enumerate(expected.counts):  # onnxruntime promises nothing of padding
        np.testing.assert_allclose(results[0][entry, :count], expected.output[entry, :count], **close)
        if expected.output_qk is not None:
            np.testing.assert_allclose(
                results[3][entry, :, :count], expected.output_qk[entry, :, :count], **close
            )
    for got, wanted in zip(results[1:3], expected[1:3], strict=True):
        np.testing.assert_allclose(got, np.nan_to_num(wanted), **close)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("qk_output", [0, 1, 2])
def test_random_cases(layout, qk_output):
    for seed in range(100 * qk_output, 100 * qk_output + 60):
        # Its CPU provider has no norms.
        fixed = {"layout": layout, "shared": (), "norms": False, "qk_output": qk_output}
        case = random_case(seed, size=(24, 32, 64)[seed % 3], longest=40, **fixed)
        assert_agrees(case, group_query_attention(case.inputs, case.attributes))


def test_norms_are_those_of_a_separate_operator():
    case = make_case([9], 4, pairs=16, norms=True, qk_norm_epsilon=0.25, k_norm_epsilon=0.5)
    normalized = {}
    for name, weight, epsilon in [("query", "q_norm_weight", 0.25), ("key", "k_norm_weight", 0.5)]:
        heads = case.inputs[name].reshape(-1, 64)
        model, feeds = support.single_node(
            "SimplifiedLayerNormalization", heads, case.inputs[weight], epsilon=epsilon
        )
        normalized[name] = support.oracle_session(model).run(None, feeds)[0].reshape(case.inputs[name].shape)
    plain = case.changed(**normalized, q_norm_weight=None, k_norm_weight=None)
    assert_agrees(plain, group_query_attention(case.inputs, case.attributes))
