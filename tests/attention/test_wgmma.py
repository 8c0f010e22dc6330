"""Prefill on wgmma: every config against float64, and what it costs."""

import itertools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from gpurt import errors
from gpurt.backends.cuda.driver import compiler
from gpurt.backends.cuda.ops.attention import wgmma_prefill
from gpurt.backends.cuda.ops.attention.problem import AttentionProblem, HeadFormat, KvCache
from gpurt.backends.cuda.ops.attention.wgmma_prefill import WgmmaPrefill, WgmmaPrefillConfig, wgmma_kernel
from tests import emulator, support
from tests.attention import test_dense as dense
from tests.attention.caches import INT8, quantized, sliding
from tests.attention.test_configs import H100, LLAMA_8B, measured
from tests.emulator import ptxas
from tests.sass import opcodes
from tests.support import CUDA
from tests.support.attention_cases import BFLOAT16, BOTH, FLOAT16, FLOAT32, LAYOUTS, make_case, random_case
from tests.variants import for_every_candidate, forcing

pytestmark = pytest.mark.emulated

KERNEL = "attention_prefill_wgmma"


def on(variant):
    return forcing("attention", lambda candidate: candidate.variant.name == variant)


@pytest.mark.parametrize(
    ("dtype", "size", "layout"),
    [
        (FLOAT16, 128, "BNHS"),
        *(
            pytest.param(*each, marks=pytest.mark.sweep)
            for each in [(BFLOAT16, 128, "BNSH"), (FLOAT16, 64, "BNSH"), (BFLOAT16, 64, "BNHS")]
        ),
    ],
    ids=str,
)
def test_a_prompt_of_512_tokens_takes_wgmma_even_with_one_head(dtype, size, layout):
    case = make_case([515], 512, dtype=dtype, size=size, heads=(1, 1), pairs=size // 2, layout=layout)
    _, launch = measured(lambda: case.verify(CUDA))
    assert launch.name == KERNEL
    assert launch.mma_instructions == 0 < launch.wgmma_instructions


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("dtype", "size", "layout"),
    [
        (FLOAT16, 128, "BNSH"),
        (BFLOAT16, 128, "BNHS"),
        (BFLOAT16, 64, "BNSH"),
        (FLOAT16, 64, "BNHS"),
    ],
    ids=str,
)
def test_every_candidate_on_a_cache(dtype, size, layout):
    fixed = {"dtype": dtype, "size": size, "layout": layout}
    cases = [
        make_case([700], 9, capacity=777, shared=BOTH, sinks=True, pairs=16, norms=True, **fixed),
        make_case([900, 70, 640], 70, counts=[70, 33, 0], capacity=960, heads=(3, 1), **fixed),
        make_case([1000], 140, local_window_size=450, heads=(2, 1), pairs=size // 2, **fixed),
    ]
    for case in cases:
        candidates = for_every_candidate("attention", lambda: case.verify(CUDA))  # noqa: B023
        assert {each.variant.name for each in candidates} == {"wgmma", "mma"}


@pytest.mark.sweep
@pytest.mark.parametrize(("dtype", "size"), [(FLOAT16, 64), (BFLOAT16, 128)], ids=str)
@pytest.mark.parametrize("has_mask", [False, True])
def test_every_candidate_with_no_cache(dtype, size, has_mask):
    query, key, value, mask = dense.normals(
        0, dtype, (2, 2, 200, size), *[(2, 1, 701, size)] * 2, (2, 1, 1, 701)
    )
    mask[0, ..., :400] = mask[1, ..., 90:] = -np.inf
    key[1, :, 150:] = value[1, :, 150:] = np.nan
    inputs = (query, key, value, mask if has_mask else None, None, None, np.array([701, 150]))
    for_every_candidate("attention", lambda: dense.verify(CUDA, *inputs, is_causal=1))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("dtype", "size", "layout"),
    [(FLOAT16, 128, "BNHS"), (BFLOAT16, 64, "BNSH"), (FLOAT16, 80, "BNHS")],
    ids=str,
)
def test_random_calls(force, dtype, size, layout):
    taken = force(WgmmaPrefillConfig(tile_keys=64, stages=4))
    for seed in range(30):
        random_case(seed, dtype=dtype, size=size, layout=layout, longest=400).verify(CUDA)
        inputs, attributes = dense.random_call(seed, dtype, size, longest=300)
        dense.verify(CUDA, *inputs, **attributes)
    assert len(taken) > 20


@pytest.mark.sweep
@pytest.mark.parametrize("size", [40, 96, 120])
def test_other_heads_are_padded(size):
    launch = measured(lambda: dense.verify(CUDA, *dense.normals(0, FLOAT16, *[(1, 1, 300, size)] * 3)))
    assert launch[0].name == KERNEL


@pytest.mark.sweep
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("held", [300, 1500])
def test_a_sliding_cache(layout, held):
    case = make_case([held], 290, dtype=FLOAT16, capacity=held, shared=BOTH, layout=layout, pairs=32)
    assert KERNEL in [each.name for each in measured(lambda: sliding(case, 701, 690).verify(CUDA))]


@pytest.mark.sweep
@pytest.mark.sample
@pytest.mark.parametrize("layout", LAYOUTS)
def test_blocks_take_many_tasks_and_leave_the_counter_ready(layout):
    """Some entries have no real rows, and some tasks one tile, so that the producer runs far ahead."""
    counts = [150, 0, 33, 0, 0, 97] * 12
    held = [count + 1 + 7 * entry for entry, count in enumerate(counts)]
    case = make_case(held, 150, counts=counts, dtype=FLOAT16, capacity=701, layout=layout, pairs=32)
    with on("wgmma") as taken:
        session = case.session(CUDA)
        first, second = case.run(session), case.run(session)
    case.check(first)
    assert taken
    assert np.array_equal(first[0], second[0])


@pytest.mark.sweep
def test_heads_that_outgrow_l2_go_in_sections():
    """Sections of two heads, and one left over."""
    case = make_case([20000], 70, dtype=FLOAT16, size=128, heads=(10, 5), local_window_size=200)
    with on("wgmma") as taken:
        case.verify(CUDA)
    assert taken


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_it_is_as_accurate_as_mma_and_spreads_nan_alike(dtype):
    """The keys grow, so that the row max rises again and again."""
    query, key, value = dense.normals(0, FLOAT32, (1, 4, 130, 128), *[(1, 4, 2000, 128)] * 2)
    key *= np.linspace(0.1, 6, 2000, dtype=FLOAT32)[:, None]
    query[0, 1, 5, 3], key[0, 2, 700, 0], value[0, 3, 1500, :2] = np.nan, np.inf, (np.inf, np.nan)
    inputs = [x.astype(dtype) for x in (query, key, value)]
    model, feeds = dense.attention(*inputs)
    results = {}
    for variant in ("wgmma", "mma"):
        with on(variant):
            results[variant] = support.session(model, CUDA).run(None, feeds)[0].astype(float)
    expected = dense.reference(*(x[:, :1] for x in inputs))
    error = {name: np.linalg.norm(result[:, :1] - expected) for name, result in results.items()}
    assert error["wgmma"] <= 1.1 * error["mma"]
    assert np.array_equal(*(np.isfinite(result) for result in results.values()))
    assert np.array_equal(*(np.isnan(result[:, :3]) for result in results.values()))


@pytest.mark.sweep
@pytest.mark.parametrize("scale", [-0.3, 1e-30, 30.0])
def test_any_scale(scale):
    query, key, value = dense.normals(1, FLOAT32, (1, 1, 300, 64), (1, 1, 320, 64), (1, 1, 640, 64))
    inputs = (np.round(2 * query), np.tile(np.round(2 * key), (2, 1)), value)
    (launch,) = measured(lambda: dense.verify(CUDA, *(x.astype(FLOAT16) for x in inputs), scale=scale))
    assert launch.name == KERNEL


@pytest.mark.sweep
@pytest.mark.parametrize("layout", LAYOUTS)
def test_masked_tiles_are_skipped_and_only_the_output_is_written(force, layout):
    force(WgmmaPrefillConfig())

    def launch(**attributes):
        case = make_case([1024], 1024, layout=layout, **LLAMA_8B | {"heads": (4, 1)}, **attributes)
        return measured(lambda: case.verify(CUDA))[-1]

    full, causal, window = launch(causal=0), launch(), launch(local_window_size=97)
    assert causal.wgmma_instructions == full.wgmma_instructions * (1 / 2 + 1 / 16)
    assert window.wgmma_instructions < full.wgmma_instructions / 4
    assert causal.bytes_written <= 4 * 1024 * 128 * 2 + 4  # and the counter
    assert not full.conflicts


@pytest.mark.sweep
def test_bad_lengths_fail_the_run_and_the_next_is_right():
    case = make_case([300, 300], 300, dtype=FLOAT16, capacity=300)
    session = case.session(CUDA)
    with pytest.raises(errors.InvalidArgument, match="seqlens_k"):
        case.changed(seqlens_k=np.array([299, 5000], np.int32)).run(session)
    case.check(case.run(session))


@pytest.mark.sweep
def test_an_expired_wait_fails_the_run_and_does_not_hang():
    def with_a_missing_arrival(heads, config):
        tiled = wgmma_kernel(heads, config)
        source = tiled.kernel.whole_source.replace(
            "value_ring.init(WARPGROUP", "value_ring.init(1 + WARPGROUP"
        )
        return replace(tiled, kernel=replace(tiled.kernel, source=source))

    inputs = dense.normals(0, FLOAT16, (1, 30, 600, 64), *[(1, 1, 600, 64)] * 2)
    with (
        mock.patch.object(wgmma_prefill, "wgmma_kernel", with_a_missing_arrival),
        emulator.expiring_waits(),
        pytest.raises(Exception, match="timed out"),
    ):
        dense.verify(CUDA, *inputs)


@pytest.mark.sweep
def test_what_it_declines_is_explained():
    case = quantized(make_case([300], 300, dtype=FLOAT16, capacity=304, shared=BOTH), INT8)
    session = case.session(CUDA)
    case.check(case.run(session))
    (choice,) = {step.choice.declined["wgmma"] for step in session.explain().plans[0].steps if step.choice}
    assert "quantized cache" in choice


def every_kernel(heads):
    problem = AttentionProblem(heads, 8, 4, 1, 4096, 4096, 4096 * 32)
    return [wgmma_kernel(heads, config) for config in WgmmaPrefill().configs(problem, H100)]


@pytest.mark.parametrize(("tokens", "consumers"), [(256, 1), (512, 2)])
def test_the_estimate_is_the_smallest_blocks_that_run_in_one_wave(tokens, consumers):
    problem = AttentionProblem(HeadFormat(FLOAT16, 128, KvCache.FULL), 8, 4, 1, tokens, tokens, tokens * 32)
    assert WgmmaPrefill().configs(problem, H100)[0].consumers == consumers


def assert_builds(tiled):
    log = compiler.compile_source(tiled.kernel.source, 90).log
    assert ptxas.performance_warnings(log) == [], tiled.kernel.source
    assert "warning" not in log
    assert tiled.shared_bytes + 1024 <= H100.max_shared_bytes


def test_the_default_for_a_long_prompt_has_no_spills_and_no_serialisation():
    assert_builds(every_kernel(HeadFormat(FLOAT16, 128, KvCache.FULL))[0])


@pytest.mark.sweep
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize(
    ("dtype", "cache", "transposed"),
    [
        (FLOAT16, KvCache.NONE, False),
        (BFLOAT16, KvCache.FULL, False),
        (FLOAT16, KvCache.FULL, True),
        (BFLOAT16, KvCache.SLIDING, True),
    ],
    ids=str,
)
def test_no_config_spills_or_is_serialised(size, dtype, cache, transposed):
    """A bias or a soft cap leaves the fewest registers in the first config."""
    for adjustments in itertools.product([False, True], repeat=2):
        kernels = every_kernel(HeadFormat(dtype, size, cache, transposed, *adjustments))
        for tiled in kernels[: 1 if any(adjustments) else None]:
            assert_builds(tiled)


@pytest.mark.sweep
def test_the_machine_code_overlaps_the_softmax_with_pv():
    sass = opcodes(every_kernel(HeadFormat(FLOAT16, 128, KvCache.FULL))[0].kernel.source, 90)
    waits = [index for index, each in enumerate(sass) if each.startswith("WARPGROUP.DEPBAR")]
    assert len(waits) == 4  # the first QK^T, the loop's two GEMMs, and the last PV
    assert sum(each.startswith("HGMMA.64x128x16") for each in sass[waits[0] : waits[1]]) == 16
    assert sum(each == "FMNMX" for each in sass[waits[1] : waits[2]]) >= 64
    copies = [each for each in sass if each.startswith("LDGSTS")]
    assert copies and all(".128" in each for each in copies)
