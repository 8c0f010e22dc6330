"""What the CUDA kernels cost, by the emulator's counts and the compiler's report."""

import functools
import itertools
import re

import pytest

from gpurt.backends.cuda.driver import compiler
from gpurt.backends.cuda.ops.attention import fallback_prefill
from gpurt.backends.cuda.ops.attention.decode import decode_kernel
from gpurt.backends.cuda.ops.attention.prefill import append_kernel
from gpurt.backends.cuda.ops.attention.problem import HeadFormat, KvCache
from gpurt.backends.cuda.ops.attention.warp_prefill import LARGE, MEDIUM, SMALL
from gpurt.backends.cuda.target import CudaTarget
from tests import emulator, support
from tests.attention.caches import FLOAT8, INT4, INT8, quantized, sliding
from tests.support.attention_cases import BFLOAT16, BOTH, FLOAT16, FLOAT32, LAYOUTS, make_case

LLAMA_8B = {"dtype": FLOAT16, "heads": (32, 8), "size": 128, "pairs": 64, "packed": True}
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def launches_of(case):
    session = case.session(support.CUDA)
    with emulator.measure() as measured:
        results = case.run(session)
    case.check(results)
    return measured.launches


def live_bytes(case):
    _, groups, _, size = case.inputs["past_key"].shape
    return 2 * int((case.inputs["seqlens_k"] + 1).sum()) * groups * size * case.inputs["query"].itemsize


@pytest.mark.emulated
@pytest.mark.parametrize(("layout", "capacity"), [("BNSH", 4608), ("BNHS", 4608), ("BNHS", 4099)])
def test_decode_reads_the_cache_once_in_many_blocks(record_property, layout, capacity):
    case = make_case([4096], capacity=capacity, shared=BOTH, layout=layout, **LLAMA_8B)
    (launch,) = launches_of(case)
    assert launch.bytes_loaded <= 1.2 * live_bytes(case)
    assert launch.bytes_read <= 1.05 * live_bytes(case)
    # Every working block publishes four heads' float32 results, and nothing else of size is written.
    result_bytes = 4 * (128 + 2) * 4
    other_bytes = (32 + 2 * 8) * 128 * 2 + 8 * 4
    blocks = 132 - 132 % 8  # one to a multiprocessor, as many for each KV head. On an H100, more are slower
    assert (launch.bytes_written - other_bytes) / result_bytes == blocks
    record_property("loaded over the live cache", launch.bytes_loaded / live_bytes(case))


def test_a_large_group_merges_its_blocks_results_in_several_rounds():
    case = make_case([4000], capacity=4096, shared=BOTH, dtype=FLOAT16, heads=(13, 1), size=64)
    case.check(case.run(case.session(support.CUDA)))


@pytest.mark.emulated
@each_layout
def test_a_growing_cache_is_carried_by_the_same_read(layout):
    case = make_case([1024], layout=layout, **LLAMA_8B)
    (launch,) = launches_of(case)
    assert launch.bytes_loaded <= 1.3 * live_bytes(case)
    assert launch.bytes_written <= 1.1 * live_bytes(case)


@pytest.mark.emulated
@each_layout
@pytest.mark.parametrize("width", [1, 40])
def test_cost_does_not_follow_the_capacity(layout, width):
    def traffic(capacity):
        launches = launches_of(
            make_case([200], width, dtype=FLOAT16, capacity=capacity, shared=BOTH, layout=layout)
        )
        return [(launch.bytes_read, launch.bytes_written, launch.mma_instructions) for launch in launches]

    assert traffic(256) == traffic(32768)


@pytest.mark.emulated
def test_decode_reads_only_the_window():
    case = make_case([4000], dtype=FLOAT16, capacity=4096, shared=BOTH, local_window_size=400)
    (launch,) = launches_of(case)
    assert launch.bytes_read <= 0.15 * live_bytes(case)


@pytest.mark.emulated
@each_layout
@pytest.mark.parametrize(("window", "visible_share"), [(-1, 1 / 2), (128, 1 / 8)])
def test_prefill_skips_masked_tiles_and_needs_no_scratch(force, layout, window, visible_share):
    length, heads, size = 1024, 2, 64
    force(LARGE, "mma")
    case = make_case(
        [length], length, dtype=FLOAT16, heads=(heads, 1), layout=layout, local_window_size=window
    )
    append, prefill = launches_of(case)
    unmasked = 2 * heads * length * length * size / (16 * 8 * 16)
    assert 0.9 * visible_share <= prefill.mma_instructions / unmasked <= visible_share + 1 / 16
    assert append.bytes_written == live_bytes(case)
    assert prefill.bytes_written == case.inputs["query"].nbytes


def cache_bytes(case):
    return case.inputs["past_key"].nbytes + case.inputs["past_value"].nbytes


@pytest.mark.emulated
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("stored", "size", "dtype", "layout"),
    [(INT8, 128, FLOAT16, "BNSH"), (INT4, 32, FLOAT32, "BNSH"), (FLOAT8, 48, FLOAT32, "BNHS")],
    ids=str,
)
def test_decode_reads_only_the_live_quantized_rows(record_property, stored, size, dtype, layout):
    case = quantized(
        make_case([2048], capacity=8192, shared=BOTH, size=size, dtype=dtype, layout=layout), stored
    )
    (launch,) = launches_of(case)
    live = cache_bytes(case) / 4
    assert live <= launch.bytes_read <= 1.15 * live
    assert launch.bytes_written <= 0.15 * live
    record_property("read over the live cache", launch.bytes_read / live)


def sliding_case(held, width, capacity, window):
    case = make_case([held], width, dtype=FLOAT16, capacity=held, shared=BOTH, layout="BNHS")
    return quantized(sliding(case, capacity, window), INT8)


@pytest.mark.emulated
def test_a_full_sliding_cache_is_shifted_by_the_same_read_in_many_blocks():
    case = sliding_case(3000, 1, 1024, 1024)
    (launch,) = launches_of(case)
    assert launch.bytes_loaded <= 1.25 * cache_bytes(case)
    # Two heads' partial results for each working block, and an edge of 128 bytes for each of 2 * 17 tiles.
    blocks = (launch.bytes_written - cache_bytes(case) - 34 * 128 - 512) / (2 * 66 * 4)
    assert 16 <= blocks <= launch.grid[0] + 1


@pytest.mark.emulated
@pytest.mark.parametrize("width", [1, 40])
def test_a_sliding_cache_with_room_costs_only_its_window(width):
    def traffic(held, capacity):
        launches = launches_of(sliding_case(held, width, capacity, 100))
        return [(launch.bytes_read, launch.bytes_written) for launch in launches]

    near = traffic(200, 256)
    assert near == traffic(200 + 1024, 8192)
    assert len(near) == (1 if width == 1 else 2)


def kernels_for(
    architecture,
    dtype,
    size,
    transposed,
    adjusts_scores,
    group_sizes,
    cache=KvCache.FULL,
    quantized=None,
    every=True,
):
    """Unless `every` one is wanted, those that are short of registers."""
    hardware = emulator.ARCHITECTURES[f"sm_{architecture}"]
    device = CudaTarget(
        hardware.name, architecture, hardware.multiprocessors, hardware.shared_bytes_per_block
    )
    heads = HeadFormat(dtype, size, cache, transposed, adjusts_scores, quantized=quantized)
    prefill = functools.partial(fallback_prefill(heads, device).kernel, heads, device)
    kernels = [prefill(LARGE), *(decode_kernel(heads, device, each) for each in group_sizes)]
    if every:
        small = prefill(SMALL) if cache == KvCache.NONE else None
        kernels += [append_kernel(heads, device), prefill(MEDIUM), *[small] * bool(small)]
    return kernels


def assert_builds(architecture, *variant, every=True):
    for tiling in kernels_for(architecture, *variant, every=every):
        log = compiler.compile_source(tiling.kernel.source, architecture).log
        assert "warning" not in log
        if architecture in (80, 90):
            local_bytes = re.findall(r"(\d+) bytes (?:stack frame|spill)", log)
            assert set(local_bytes) == {"0"}, log


ARCHITECTURES = [75, 80, 86, 89, 90, 100, 120]
SAMPLED = [pytest.mark.sweep, pytest.mark.sample]


@pytest.mark.parametrize(
    "architecture", [pytest.param(each, marks=[] if each == 90 else SAMPLED) for each in ARCHITECTURES]
)
def test_builds_everywhere(architecture):
    assert_builds(architecture, FLOAT16, 128, architecture in (75, 86, 90, 120), False, [4], every=False)


@pytest.mark.sweep
@pytest.mark.parametrize("architecture", [each for each in ARCHITECTURES if each not in (80, 90)])
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, BFLOAT16], ids=str)
def test_every_type_builds_everywhere(architecture, dtype):
    assert_builds(architecture, dtype, 256, True, True, [64])
    assert_builds(architecture, dtype, 40, False, False, [1])


@pytest.mark.sweep
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("size", [32, 64, 88, 96, 120, 128, 192, 248, 256])
def test_no_variant_spills(architecture, dtype, size):
    """Registers grow with the head size, so these are mostly the largest sizes of each tiling."""
    for transposed, adjusts_scores in itertools.product([False, True], repeat=2):
        assert_builds(architecture, dtype, size, transposed, adjusts_scores, [4, 64], every=False)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("architecture", "variant"),
    [
        (75, (FLOAT16, 128, True, False, [8], KvCache.SLIDING, FLOAT8)),
        (80, (FLOAT16, 128, False, True, [1], KvCache.NONE)),
        (90, (FLOAT16, 256, True, False, [4], KvCache.SLIDING)),
        (120, (BFLOAT16, 64, False, False, [4], KvCache.FULL, INT4)),
        (75, (FLOAT16, 64, False, False, [4], KvCache.PAGED, INT8)),
        (80, (BFLOAT16, 128, False, False, [4], KvCache.PAGED)),
        (90, (FLOAT16, 256, False, True, [2], KvCache.PAGED)),
    ],
)
def test_the_other_caches_build(architecture, variant):
    assert_builds(architecture, *variant)


def test_every_shape_has_a_tiling_that_fits():
    variants = itertools.product(ARCHITECTURES, [FLOAT32, FLOAT16, BFLOAT16], range(8, 257, 8), [False, True])
    for architecture, *variant in variants:
        for tiling in kernels_for(architecture, *variant, False, [1, 16, 17, 200]):
            assert tiling.shared_bytes < (64 if architecture == 75 else 99) * 1024
            assert tiling.resident_blocks >= 1


@pytest.mark.emulated
def test_kernels_do_not_depend_on_lengths_or_on_the_batch():
    for width in (1, 5):
        make_case([5], width, dtype=FLOAT16).verify(support.CUDA)
    with emulator.measure() as measured:
        make_case([300, 7, 90], dtype=FLOAT16, capacity=333, shared=BOTH).verify(support.CUDA)
        make_case([150, 20], 150, dtype=FLOAT16, capacity=160).verify(support.CUDA)
    assert measured.module_loads == 0
