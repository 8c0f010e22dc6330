"""float32 prefill on tensor cores by 3xTF32, beside the kernel on CUDA cores."""

import itertools

import numpy as np
import pytest

from gpurt.backends.cuda.driver import compiler
from gpurt.backends.cuda.ops.attention import FAMILY
from gpurt.backends.cuda.ops.attention.problem import AttentionProblem, HeadFormat, KvCache
from gpurt.backends.cuda.ops.attention.warp_prefill import LARGE, MEDIUM, SMALL, SplitTf32Prefill
from tests import support
from tests.attention import test_dense as dense
from tests.attention.caches import INT8, quantized, sliding
from tests.attention.test_configs import measured
from tests.builds import target_of
from tests.emulator import processes, ptxas
from tests.support import CUDA
from tests.support.attention_cases import BOTH, FLOAT32, LAYOUTS, make_case, random_case
from tests.variants import for_every_candidate, forcing

pytestmark = pytest.mark.emulated


def run_on(variant, config, *inputs, **attributes):
    model, feeds = dense.attention(*inputs, **attributes)
    with forcing("attention", lambda each: (each.variant.name, each.config) == (variant, config)) as taken:
        (output,) = support.session(model, CUDA).run(None, feeds)
    assert taken
    return output.astype(float)


def error_ratio(size, keys, kind, config):
    """The root mean square error against float64, over that of CUDA cores."""
    query, key, value = dense.normals(keys, FLOAT32, (1, 1, 32, size), *[(1, 1, keys, size)] * 2)
    if kind == "positive":  # truncation then always errs in one direction
        query, key, value = abs(query), abs(key), abs(value)
    elif kind == "sharp":
        query *= 8
    expected = dense.reference(query, key, value)
    split, simt = (run_on(each, config, query, key, value) - expected for each in ("split_tf32", "simt"))
    return np.linalg.norm(split) / np.linalg.norm(simt)


def test_512_tokens_take_tensor_cores_by_default():
    inputs = dense.normals(0, FLOAT32, *[(1, 1, 512, 64)] * 3)
    (launch,) = measured(lambda: dense.verify(CUDA, *inputs, is_causal=1, tolerance=2e-6))
    assert launch.mma_instructions


@pytest.mark.parametrize(
    ("architecture", "first"), [(75, "simt"), (80, "split_tf32"), (89, "simt"), (90, "split_tf32")]
)
def test_it_is_the_default_where_tf32_is_fast(architecture, first):
    for size, cache in itertools.product(range(8, 193, 8), KvCache):
        problem = AttentionProblem(HeadFormat(FLOAT32, size, cache), 1, 1, 1, 512, 512, 512)
        names = [each.variant.name for each in FAMILY.candidates(problem, target_of(architecture))]
        assert names[0] == first
        assert ("split_tf32" in names) == (architecture >= 80)


@pytest.mark.sweep
@pytest.mark.parametrize("size", [8, 16, 64, 128])
@pytest.mark.parametrize("config", [LARGE, MEDIUM], ids=["whole", "split-KV"])
def test_the_error_is_within_twice_that_of_cuda_cores(record_property, size, config):
    cases = itertools.product([16, 512, 16384], ["normal", "positive", "sharp"])
    ratios = {(keys, kind): error_ratio(size, keys, kind, config) for keys, kind in cases}
    record_property("worst error over CUDA cores'", max(ratios.values()))
    assert max(ratios.values()) <= 2, ratios


@pytest.mark.sweep
def test_the_error_where_tensor_cores_truncate_twice():
    code = """if True:
        from tests.attention.test_split_tf32 import LARGE, MEDIUM, error_ratio
        for size, config in [(8, MEDIUM), (16, MEDIUM), (64, MEDIUM), (128, LARGE)]:
            ratios = [error_ratio(size, keys, kind, config)
                      for keys in (16, 512, 16384) for kind in ("normal", "positive", "sharp")]
            assert max(ratios) <= 2, (size, ratios)
    """
    result = processes.run_on("--arch sm_80", code)
    assert result.returncode == 0, result.stderr


@pytest.mark.sweep
@pytest.mark.parametrize("config", [LARGE, pytest.param(MEDIUM, marks=pytest.mark.sample), SMALL], ids=repr)
@pytest.mark.parametrize("attributes", [{}, {"softcap": 3.0}], ids=str)
def test_infinities_nan_and_the_ends_of_the_range_are_as_on_cuda_cores(config, attributes):
    query, key, value = dense.normals(0, FLOAT32, (1, 10, 40, 64), *[(1, 10, 400, 64)] * 2)
    query[0, 0, 3, 1], key[0, 1, 350, 2], value[0, 2, 77, 5] = np.nan, np.nan, np.nan
    query[0, 3, 4, 0], key[0, 4, 200, 9], value[0, 5, 399, :2] = np.inf, np.inf, (np.inf, -np.inf)
    query[0, 6] *= 2.0**-110
    key[0, 6] *= 2.0**110
    query[0, 7], key[0, 7] = -abs(query[0, 7]) * 2.0**50, abs(key[0, 7]) * 2.0**50  # huge, negative scores
    value[0, 8] *= 2.0**115
    value[0, 9] *= 2.0**-122
    split, simt = (run_on(each, config, query, key, value, **attributes) for each in ("split_tf32", "simt"))
    assert np.isfinite(simt[0, 6:]).all()
    scales = np.array([1] * 8 + [2.0**115, 2.0**-122])[:, None, None]
    np.testing.assert_allclose(split / scales, simt / scales, rtol=0, atol=3e-6)


@pytest.mark.sweep
@pytest.mark.parametrize(("size", "layout"), [(64, "BNHS"), (128, "BNSH"), (40, "BNSH"), (192, "BNHS")])
def test_every_candidate(size, layout):
    case = make_case([900, 70], 70, counts=[70, 9], capacity=961, size=size, layout=layout, sinks=True)
    assert {each.variant.name for each in for_every_candidate("attention", lambda: case.verify(CUDA))} == {
        "split_tf32",
        "simt",
    }
    inputs = dense.normals(0, FLOAT32, (2, 2, 70, size), *[(2, 1, 333, size)] * 2, (2, 1, 70, 333))
    for_every_candidate("attention", lambda: dense.verify(CUDA, *inputs, is_causal=1))


@pytest.mark.sweep
@pytest.mark.parametrize("layout", LAYOUTS)
def test_random_calls(force, layout):
    taken = force(LARGE, "split_tf32")
    for seed in range(20):
        random_case(seed, size=64, layout=layout).verify(CUDA)
    case = make_case([1500], 30, capacity=1500, shared=BOTH, layout=layout)
    quantized(sliding(case, 700, 690), INT8).verify(CUDA)
    assert len(taken) > 5


@pytest.mark.sweep
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("size", [32, 64, 96, 128, 192])
def test_no_spills(architecture, size):
    formats = [(KvCache.NONE, False, True), (KvCache.FULL, False, False), (KvCache.SLIDING, True, True)]
    for heads in (HeadFormat(FLOAT32, size, *each) for each in formats):
        configs = [LARGE, MEDIUM, *[SMALL] * (heads.cache == KvCache.NONE)]
        kernels = {SplitTf32Prefill().kernel(heads, target_of(architecture), each) for each in configs}
        for tiled in filter(None, kernels):
            log = compiler.compile_source(tiled.kernel.source, architecture).log
            assert ptxas.performance_warnings(log) == [], tiled.kernel.source
