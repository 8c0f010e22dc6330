"""Each tuned family's own list, walked: every variant agrees with float64, and none is left out."""

import numpy as np
import pytest

from gpurt.backends.cuda.ops import attention, conv, gemm
from gpurt.backends.cuda.ops.gemm import int8
from tests.gemm.layers import F16, F32, Layer
from tests.spatial.test_wgmma import ConvLayer
from tests.support import CUDA, session, single_node
from tests.support.attention_cases import make_case
from tests.variants import for_every_candidate

pytestmark = [pytest.mark.sweep, pytest.mark.emulated]


def layer(rows, *form, **options):
    each = Layer(*form, **options)
    return lambda: each.check(session(each.model(), CUDA), rows)


def convolution(*form, **options):
    each = ConvLayer(*form, **options)
    return lambda: each.check(session(each.model, CUDA), 2, 5, 7)


def cached_attention(tokens, dtype):
    case = make_case([150], tokens, dtype=np.dtype(dtype), size=64)
    return lambda: case.verify(CUDA)


def matmul(op_type, dtype, constant=()):
    """At two sizes, so that the second plan's are symbols. Small whole numbers multiply exactly."""

    def check():
        random, ours = np.random.default_rng(0), None
        for rows, k in ((5, 32), (7, 32 if constant else 48)):
            a, b = (
                random.integers(4, size=(rows, k)).astype(dtype),
                np.indices((k, 9)).sum(0).astype(dtype) % 5,
            )
            model, feeds = single_node(op_type, a, b, constant=constant)
            ours = ours or session(model, CUDA)
            np.testing.assert_array_equal(ours.run(None, feeds)[0], a.astype(np.float64) @ b)

    return check


CHECKS = {
    gemm.FAMILY: [
        layer(1, F16, 1024, 40, bias=True),
        layer(40, F16, 128, 40, 4, residual=True),
        layer(40, F32, 128, 40, bias=True),
        matmul("MatMul", np.float16),
        matmul("MatMul", np.int32),
    ],
    conv.FAMILY: [
        convolution(F16, 16, 24, (3, 3), pads=[1] * 4),
        convolution(F32, 16, 24, (3, 3)),
        convolution(F16, 1, 1, (3, 3), group=16),
    ],
    attention.FAMILY: [cached_attention(1, F16), cached_attention(70, F16), cached_attention(70, F32)],
    int8.FAMILY: [matmul("MatMulInteger", np.uint8, constant=[1])],
}


@pytest.mark.parametrize("family", CHECKS, ids=lambda family: family.name)
def test_every_variant_is_right(family):
    tried = {each.variant for check in CHECKS[family] for each in for_every_candidate(family.name, check)}
    assert tried == set(family.variants)
