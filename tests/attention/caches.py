"""Turns a GroupQueryAttention case into one with a quantized cache, a sliding one, or both."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from tests.support.attention_cases import BOTH, TOLERANCES, Case, random_case
from tests.support.attention_reference import dequantized, group_query_attention, resident_rows

INT8, INT4, FLOAT8 = map(np.dtype, (np.int8, np.uint8, ml_dtypes.float8_e4m3fn))
# About these scales, a quantized normal variable saturates now and then.
SCALES = {INT8: 1 / 50, INT4: 1 / 3, FLOAT8: 1 / 180}


@dataclass(frozen=True)
class CacheCase(Case):
    def check(self, results):
        """Only the live rows of the caches are specified."""
        expected = group_query_attention(self.inputs, self.attributes)
        dtype, tolerance = self.inputs["query"].dtype, TOLERANCES[self.inputs["query"].dtype]
        assert results[0].dtype == dtype
        for entry, count in enumerate(expected.counts):
            got, right = results[0][entry, :count].astype(np.float64), expected.output[entry, :count]
            np.testing.assert_allclose(got, right, tolerance, tolerance)
            assert np.linalg.norm(got - right) <= tolerance / 2 * np.linalg.norm(right)
            if expected.output_qk is not None:
                got, right = results[3][entry, :, :count], expected.output_qk[entry, :, :count]
                np.testing.assert_allclose(got.astype(np.float64), right, tolerance, tolerance)
        for side, got, right in zip(BOTH, results[1:3], expected[1:3], strict=True):
            assert got.dtype == self.inputs[f"past_{side}"].dtype
            scales = self.inputs.get(f"{side[0]}_scale")
            with np.errstate(invalid="ignore"):  # the other rows may hold signalling NaNs
                got = got.astype(np.float64) if scales is None else dequantized(got, scales)
            assert got.shape == right.shape
            live, close = ~np.isnan(right), tolerance if side == "key" and scales is None else 0
            np.testing.assert_allclose(got[live], right[live], close, close, err_msg=side)


def quantized(case, cache_dtype, kinds=("PER_CHANNEL", "PER_CHANNEL"), seed=0):
    """Rotations become quarter turns, which are exact, so that no key lies near a tie by chance."""
    rng, changes = np.random.default_rng(seed), {"kv_cache_bit_width": 4 if cache_dtype == INT4 else 8}
    for side, kind in zip(BOTH, kinds, strict=True):
        past = case.inputs[f"past_{side}"].astype(np.float32)
        shape = (1,) if kind == "PER_TENSOR" else (1, past.shape[1], 1, past.shape[3])
        scales = (SCALES[cache_dtype] * rng.uniform(0.7, 1.4, shape)).astype(np.float32)
        if cache_dtype == FLOAT8:
            stored = (past / scales).clip(-448, 448).astype(cache_dtype)
        elif cache_dtype == INT8:
            stored = np.nan_to_num(past / scales, nan=127).clip(-128, 127).astype(cache_dtype)
        else:
            nibbles = (np.nan_to_num(past / scales, nan=7) + 8.5).clip(0, 15).astype(cache_dtype)
            stored = nibbles[..., ::2] | nibbles[..., 1::2] << 4
        changes |= {f"past_{side}": stored, f"{side[0]}_scale": scales, f"{side[0]}_quant_type": kind}
    if "cos_cache" in case.inputs:
        table = case.inputs["cos_cache"]
        turns = np.array([1, 1j, -1, -1j])[rng.integers(0, 4, table.shape)]
        changes |= {"cos_cache": turns.real.astype(table.dtype), "sin_cache": turns.imag.astype(table.dtype)}
    return CacheCase(**vars(case.changed(**changes)))


def sliding(case, capacity, window):
    ends, width = case.inputs["seqlens_k"] + 1, case.inputs["query"].shape[1]
    starts = ends - case.inputs.get("query_seqlens", np.minimum(ends, width))
    changes = {"sliding_window_cache": 1, "local_window_size": window, "causal": None}
    for name in ("past_key", "past_value"):
        full = case.inputs[name]
        changes[name] = past = np.full((*full.shape[:2], capacity, full.shape[3]), np.nan, full.dtype)
        for entry, start in enumerate(starts):
            rows = resident_rows(start, capacity, window)
            past[entry, :, :rows] = full[entry, :, start - rows : start]
    return CacheCase(**vars(case.changed(**changes)))


def random_cache_case(seed, cache_dtype, slides, *, longest=200, same_kinds=False, **fixed):
    rng = np.random.default_rng([seed, 1])
    fixed |= {"norms": False} if cache_dtype else {}
    case = random_case(seed, longest=longest, **fixed | ({"borrowed": False} if slides else {}))
    if slides:
        window = int(rng.integers(1, 2 * longest // 3))
        spare = rng.choice([0, 0, 1, -window % 16, rng.integers(longest)])
        case = sliding(case, window + int(spare), window)
        if "shared" not in fixed:
            case = replace(case, shared=[(), BOTH, BOTH, ("key",), ("value",)][rng.integers(5)])
    if cache_dtype:
        kinds = rng.choice(["PER_TENSOR", "PER_CHANNEL"], 2).tolist()
        case = quantized(case, cache_dtype, kinds[:1] * 2 if same_kinds else kinds, seed)
    return case
