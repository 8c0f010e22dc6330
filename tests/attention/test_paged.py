"""PagedAttention: its results on both providers, its errors, and how the kernels share out a ragged step."""

import ml_dtypes
import numpy as np
import pytest

import gpurt
from gpurt.backends.cuda.ops.attention.warp_prefill import LARGE_SPLIT, MEDIUM
from gpurt.backends.cuda.ops.attention.wgmma_prefill import WgmmaPrefillConfig
from gpurt.prims.notes import NoteKind
from tests import emulator
from tests.support import CPU, CUDA, note_kinds
from tests.support.attention_cases import BFLOAT16, FLOAT16, FLOAT32
from tests.support.attention_paging import make_paged_case, random_paged_case

DECODE = [(700, 1), (0, 1), (31, 1), (32, 1)]
MIXED = [(40, 1), (0, 70), (650, 3), (15, 1), (100, 33)]
STEPS = pytest.mark.parametrize("sequences", [DECODE, MIXED], ids=["decode", "mixed"])
EVERYTHING = {"packed": True, "pairs": 16, "sinks": True, "norms": True}


@STEPS
@pytest.mark.parametrize("window", [{}, {"local_window_size": 37}], ids=["full", "window"])
def test_a_step(provider, sequences, window):
    make_paged_case(sequences, dtype=FLOAT16, **EVERYTHING, **window).verify(provider)


@pytest.mark.parametrize("seed", range(24))
def test_random_steps_on_the_cpu(seed):
    block_size = {"block_size": 3} if seed % 4 == 0 else {}
    random_paged_case(seed, size=32, dtype=(FLOAT32, FLOAT16, BFLOAT16)[seed % 3], **block_size).verify(CPU)


@pytest.mark.parametrize("seed", range(8))
def test_one_token_of_one_sequence_on_the_cpu(seed):
    features = {
        "shuffled": seed & 1,
        "norms": seed & 2,
        "in_place": seed != 7,
        "rotary_interleaved": seed & 1,
    }
    window = {"local_window_size": 20, "dtype": FLOAT16} if seed & 4 else {}
    make_paged_case([(47 + seed % 3, 1)], pairs=16, **features, **window).verify(CPU)


@pytest.mark.emulated
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("dtype", "size"), [(FLOAT16, 128), (FLOAT32, 16), (FLOAT32, 256), (BFLOAT16, 40), (FLOAT16, 32)], ids=str
)
def test_random_steps_on_cuda(dtype, size):
    for seed in range(12):
        random_paged_case(seed, dtype=dtype, size=size).verify(CUDA)


@pytest.mark.sweep
@STEPS
@pytest.mark.parametrize("stored", [np.int8, np.uint8, ml_dtypes.float8_e4m3fn])
def test_a_quantized_cache(provider, sequences, stored):
    make_paged_case(sequences, dtype=FLOAT16, stored=stored, local_window_size=300).verify(provider)


@pytest.mark.emulated
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("config", "size"),
    [
        (LARGE_SPLIT, 64),
        (MEDIUM, 64),
        pytest.param(WgmmaPrefillConfig(), 128, marks=pytest.mark.sample),
        (WgmmaPrefillConfig(consumers=3, stages=3), 64),
        (WgmmaPrefillConfig(consumers=1, ping_pong=False), 80),
        (WgmmaPrefillConfig(tile_keys=64, stages=4), 48),
    ],
    ids=repr,
)
def test_each_prefill_kernel(force, config, size):
    if isinstance(config, WgmmaPrefillConfig) and emulator.played_hardware().capability != 90:
        pytest.skip("only Hopper has wgmma")
    taken, fixed = force(config), {"dtype": FLOAT16, "size": size}
    make_paged_case([*MIXED, (0, 32), (7, 200)], **fixed, **EVERYTHING).verify(CUDA)
    make_paged_case([(300, 150)], block_size=256, local_window_size=140, **fixed).verify(CUDA)
    make_paged_case([(90, 2), (200, 90)], heads=(6, 1), local_window_size=20, **fixed).verify(CUDA)
    assert taken


@pytest.mark.emulated
@pytest.mark.sweep
@STEPS
@pytest.mark.parametrize("features", [{"local_window_size": 37, **EVERYTHING}, {"stored": np.uint8}])
def test_other_block_sizes_run_unfused(sequences, features):
    case = make_paged_case(sequences, block_size=24, **features)
    session = case.session(CUDA)
    case.check(case.run(session))
    assert NoteKind.DECOMPOSED in note_kinds(session)


def with_entry(array, index, value):
    changed = array.copy()
    changed[index] = value
    return changed


@STEPS
@pytest.mark.parametrize("block_size", [16, pytest.param(24, marks=pytest.mark.sweep)])
def test_a_bad_step_raises_and_leaves_the_caches(provider, sequences, block_size):
    good = make_paged_case(sequences, dtype=FLOAT16, block_size=block_size, **EVERYTHING)
    session, blocks = good.session(provider), len(good.inputs["key_cache"])
    faults = [
        *(("block_table", (2, 0), block, "names no block") for block in (-1, blocks, 2**31 - 1, -(2**31))),
        ("past_seqlens", 1, 400, "names no block"),
        *(("past_seqlens", 3, past, "past sequence length") for past in (-1, 701, 2**31 - 1, -(2**31))),
        *(("cumulative_sequence_length", at, 2**31 - 1, "must rise|outgrows") for at in (0, 2, -1)),
        *(("cumulative_sequence_length", 1, start, "must rise") for start in (0, -(2**31))),
    ]
    for name, index, value, message in faults:
        binding, caches = good.changed(**{name: with_entry(good.inputs[name], index, value)}).bind(session)
        with pytest.raises(gpurt.InvalidArgument, match=message):
            session.run_with_iobinding(binding)
        for cache, past in zip(caches, ("key_cache", "value_cache"), strict=True):
            assert cache.numpy().tobytes() == good.inputs[past].tobytes()
    good.check(good.run(session))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"slot_mapping": np.zeros(4, np.int32)}, gpurt.errors.NotImplemented, "slot_mapping"),
        ({"kv_cache_layout": "LATENT"}, gpurt.errors.NotImplemented, "latent"),
        ({"qk_rotation": "HADAMARD"}, gpurt.errors.NotImplemented, "Hadamard"),
        ({"k_quant_type": "PER_TOKEN"}, gpurt.errors.NotImplemented, "per-token"),
        ({"k_cache_dtype": "int8"}, gpurt.InvalidArgument, "holds float32, but declares 'int8'"),
        ({"past_seqlens": np.zeros(3, np.int32)}, gpurt.InvalidArgument, "cumulative_sequence_length has"),
        ({"block_table": np.zeros((3, 9), np.int32)}, gpurt.InvalidArgument, "block_table has shape"),
        ({"value_cache": np.zeros((1, 16, 2, 64), np.float32)}, gpurt.InvalidArgument, "value_cache has"),
    ],
)
def test_what_is_refused(changes, error, message):
    with pytest.raises(error, match=message):
        make_paged_case(DECODE).changed(**changes).verify(CPU)


@pytest.mark.emulated
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("new_tokens", "others"),
    [(1, [(20, 1)] * 40), (4, [*[(20, 1)] * 40, (0, 60)]), (4, [(20, 1), (0, 300)])],
    ids=["decode", "beside a chunk", "beside a long chunk"],
)
def test_a_ragged_step_has_no_padding_and_splits_its_long_sequence(new_tokens, others):
    def attention_launches(past):
        case = make_paged_case([(past, new_tokens), *others], dtype=FLOAT16, heads=(4, 1))
        session = case.session(CUDA)
        with emulator.measure() as step:
            results = case.run(session)
        case.check(results)
        return step.launches[1:]

    short, long = attention_launches(20), attention_launches(4000)
    tokens = new_tokens + sum(count for _, count in others)
    assert all(each.grid[0] <= 2 * (1 + len(others) + tokens * 4 // 64) for each in short)
    # Each thread block of a split publishes a float32 result for every query row.
    published = sum(each.bytes_written for each in long) - sum(each.bytes_written for each in short)
    assert published >= 8 * 4 * new_tokens * 64 * 4
