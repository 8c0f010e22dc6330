"""GroupQueryAttention with quantized and sliding caches, against float64 arithmetic."""

from dataclasses import replace

import numpy as np
import pytest

from gpurt import errors
from gpurt.prims.notes import NoteKind
from tests import support
from tests.attention.caches import FLOAT8, INT4, INT8, quantized, random_cache_case, sliding
from tests.support import note_kinds
from tests.support.attention_cases import BFLOAT16, BOTH, FLOAT16, FLOAT32, make_case
from tests.support.attention_reference import dequantized, group_query_attention, resident_rows

PLAIN = {"bias": None, "softcap": 0.0}
SWEEP = pytest.mark.sweep


@pytest.mark.parametrize(
    ("cache_dtype", "slides"), [(None, True), (INT8, False), (INT8, True), (INT4, True)], ids=str
)
def test_the_reference_agrees_with_onnxruntime(cache_dtype, slides):
    for seed in range(25):
        fixed = {"size": 32, "longest": 30, "norms": False, "shared": (), "same_kinds": True}
        case = random_cache_case(seed, cache_dtype, slides, **fixed)
        print(seed, case)  # shown if it fails
        case.check(case.run(support.oracle_session(case.model())))


@pytest.mark.parametrize(
    ("cache_dtype", "slides", "dtype", "size", "layout", "features"),
    [
        (INT8, True, FLOAT16, 64, "BNHS", PLAIN),
        pytest.param(None, True, FLOAT16, 64, "BNHS", PLAIN, marks=SWEEP),
        pytest.param(None, True, FLOAT32, 40, "BNSH", {"bias": (True, False)}, marks=SWEEP),
        pytest.param(INT8, False, FLOAT16, 128, "BNSH", PLAIN, marks=[SWEEP, pytest.mark.sample]),
        pytest.param(INT4, False, FLOAT32, 32, "BNSH", PLAIN, marks=SWEEP),
        pytest.param(INT4, True, BFLOAT16, 96, "BNSH", {"bias": (False, True)}, marks=SWEEP),
        pytest.param(FLOAT8, False, FLOAT32, 48, "BNHS", PLAIN, marks=SWEEP),
    ],
    ids=lambda value: "" if isinstance(value, dict) else str(value),
)
def test_random_cases(provider, cache_dtype, slides, dtype, size, layout, features):
    for seed in range(size, size + 10):
        case = random_cache_case(seed, cache_dtype, slides, dtype=dtype, size=size, layout=layout, **features)
        print(seed, case)
        session = case.session(provider)
        case.check(case.run(session))
        assert NoteKind.DECOMPOSED not in note_kinds(session)


@SWEEP
@pytest.mark.parametrize(
    ("cache_dtype", "slides", "layout"), [(INT4, True, "BNSH"), (FLOAT8, False, "BNHS")], ids=str
)
def test_the_decomposition(decompose, cache_dtype, slides, layout):
    decompose()
    for seed in range(2):
        case = random_cache_case(
            seed, cache_dtype, slides, size=16, longest=12, layout=layout, bias=(False, True)
        )
        case.verify(support.CUDA)


@pytest.mark.parametrize("cache_dtype", [INT8, INT4, FLOAT8], ids=str)
def test_output_qk(cache_dtype):
    for seed in range(6):
        random_cache_case(seed, cache_dtype, False, size=16, longest=20, qk_output=1 + seed % 2).verify(
            support.CPU
        )


def small(held, width=1, **options):
    return make_case(held, width, dtype=FLOAT16, layout="BNHS", **options)


@pytest.mark.parametrize("capacity", [70, 80, 133])
def test_a_sliding_cache_is_the_same_however_the_tokens_come(provider, capacity):
    """Decoding in place, between chunks of which one is longer than the cache."""
    window, widths = 70, [66, *[1] * 17, 140, 1, 1, 9, 33, 1]
    whole = small([sum(widths)], sum(widths), pairs=16)
    whole = quantized(sliding(whole, capacity, window), INT8)
    expected = group_query_attention(whole.inputs, whole.attributes)
    step, session = replace(whole, shared=BOTH), whole.session(provider)
    for end, width in zip(np.cumsum(widths, dtype=np.int32), widths, strict=True):
        rows = {name: whole.inputs[name][:, end - width : end] for name in ("query", *BOTH)}
        step = step.changed(**rows, seqlens_k=np.array([end - 1]), total_sequence_length=np.array(end))
        output, key, value = step.run(session)
        np.testing.assert_allclose(output, expected.output[:, end - width : end], atol=3e-3)
        step = step.changed(past_key=key, past_value=value)
    live = resident_rows(sum(widths), capacity, window)
    got = dequantized(value, whole.inputs["v_scale"])
    np.testing.assert_array_equal(got[:, :, :live], expected.present_value[:, :, :live])


@pytest.mark.parametrize("capacity", [192, 208, 201])
@pytest.mark.parametrize("shared", [BOTH, ("value",)], ids="-".join)
def test_a_cache_the_size_of_its_window_shifts_on_every_step(provider, capacity, shared):
    case = small([500, capacity + 1, capacity, 9], capacity=500, shared=shared)
    quantized(sliding(case, capacity, capacity), INT8).verify(provider)


@SWEEP
def test_a_sliding_cache_of_a_very_large_group(provider):
    case = small([90, 20], heads=(70, 1), capacity=90, shared=BOTH)
    quantized(sliding(case, 72, 72), INT8).verify(provider)


def test_positions_near_the_limit_of_int32(provider):
    case = quantized(sliding(small([90], capacity=90, shared=BOTH), 72, 72), INT8)
    last = np.array([2**31 - 2], np.int32)
    far = case.changed(seqlens_k=last, total_sequence_length=np.array(last[0] + 1))
    case.check(far.run(case.session(provider)))


def test_keys_are_encoded_after_their_norm_and_rotation(provider):
    exact = small([40], 40, pairs=32, norms=True)
    tables = {name: exact.inputs[name] for name in ("cos_cache", "sin_cache")}
    case = quantized(sliding(exact, 40, 40), INT8).changed(**tables)
    stored, scales = case.run(case.session(provider))[1], case.inputs["k_scale"]
    ratios = group_query_attention(exact.inputs, exact.attributes).present_key / scales
    np.testing.assert_allclose(stored, ratios.clip(-128, 127), atol=0.5 + 128 * 2.0**-10)


def test_ties_limits_and_a_scale_of_zero(provider):
    case = quantized(sliding(small([1]), 8, 8), INT8, ["PER_TENSOR"] * 2)
    value = np.resize(np.array([0.5, 1.5, -2.5, 127.5, -129, np.inf, -np.inf, np.nan], FLOAT16), (1, 1, 128))
    output, _, stored = case.changed(value=value, v_scale=np.zeros(1, FLOAT32)).run(case.session(provider))
    assert stored[0, 0, 0, :8].tolist() == [0, 2, -2, 127, -128, 127, -128, 0]
    assert not output.any()


@SWEEP
def test_heads_too_narrow_for_whole_copies_are_decomposed():
    case = quantized(make_case([9], size=8), INT8)
    session = case.session(support.CUDA)
    case.check(case.run(session))
    assert "multiples of 16" in str(session.explain())


QUANTIZED = quantized(make_case([9], size=16), INT8)
SLIDING = sliding(make_case([9], size=16), 6, 4)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (QUANTIZED.changed(k_scale=None), "needs k_scale"),
        (QUANTIZED.changed(v_scale=np.ones(1, FLOAT32)), "PER_CHANNEL takes 32 scales"),
        (QUANTIZED.changed(v_quant_type="NONE"), "both caches or neither"),
        (QUANTIZED.changed(k_quant_type="PER_ROW"), "k_quant_type must be"),
        (QUANTIZED.changed(kv_cache_bit_width=None), "must be 4 or 8"),
        (QUANTIZED.changed(kv_cache_bit_width=4), "a cache of 4 bits is"),
        (QUANTIZED.changed(past_key=None, past_value=None), "needs past_key"),
        (QUANTIZED.changed(k_quant_type=None, v_quant_type=None), "one type"),
        (SLIDING.changed(local_window_size=None), "needs a local_window_size"),
        (SLIDING.changed(local_window_size=7), "cannot hold a window of 7"),
        (SLIDING.changed(**dict.fromkeys(BOTH, np.zeros((1, 0, 32), FLOAT32))), "not a borrowed cache"),
        (SLIDING.changed(qk_output=1), "qk_output does not go with"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_nodes(case, message):
    with pytest.raises((errors.InvalidArgument, errors.NotImplemented), match=message):
        case.run(case.session(support.CPU))


@pytest.mark.parametrize("width", [1, 5])
def test_a_bad_length_leaves_a_sliding_cache_alone(provider, width):
    case = quantized(sliding(small([30, 20], width, counts=[1, 1], capacity=40, shared=BOTH), 8, 8), INT8)
    case = case.changed(seqlens_k=np.array([29, -(2**31)], np.int32))
    session = case.session(provider)
    binding, buffers = case.bind(session)
    with pytest.raises(errors.InvalidArgument, match="seqlens_k"):
        session.run_with_iobinding(binding)
    for side, buffer in buffers.items():
        np.testing.assert_array_equal(buffer.numpy(), case.feeds()[f"past_{side}"])
