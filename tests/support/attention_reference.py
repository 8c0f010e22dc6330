"""GroupQueryAttention in float64, from the operator's definition. It shares no code with gpurt."""

from typing import NamedTuple

import numpy as np


class Expected(NamedTuple):
    output: np.ndarray  # [B, S, N * H]; padding rows are zero
    present_key: np.ndarray  # [B, G, rows, H]; NaN wherever nothing is kept or appended
    present_value: np.ndarray
    output_qk: np.ndarray | None
    counts: list[int]  # each entry's real query rows


def group_query_attention(inputs, attributes):
    """`inputs` maps the operator's input names to arrays, with the value cache as BNSH."""
    if attributes.get("sliding_window_cache"):
        return _with_sliding_cache(inputs, attributes)
    x = {name: a if a.dtype.kind == "i" else a.astype(np.float64) for name, a in inputs.items()}
    for side in ("key", "value"):
        if f"{side[0]}_scale" in x:
            x[f"past_{side}"] = dequantized(inputs[f"past_{side}"], inputs[f"{side[0]}_scale"])
    heads, groups = attributes["num_heads"], attributes["kv_num_heads"]
    query, key, value = _split_heads(x, heads, groups)
    batch, width, _, size = query.shape
    total = x["total_sequence_length"].item()
    rows = max(total, x["past_key"].shape[2] if "past_key" in x else 0)

    output = np.zeros(query.shape)
    keys, values = np.full((2, batch, groups, rows, size), np.nan)
    qk = np.zeros((batch, heads, width, total)) if attributes.get("qk_output") else None
    counts = []
    for b in range(batch):
        end = int(x["seqlens_k"].reshape(batch)[b]) + 1
        count = int(x["query_seqlens"].reshape(batch)[b]) if "query_seqlens" in x else min(width, end)
        start = end - count
        counts.append(count)
        kept = start if key.shape[1] else end
        if kept:
            keys[b, :, :kept], values[b, :, :kept] = x["past_key"][b, :, :kept], x["past_value"][b, :, :kept]
        positions = _rotary_positions(x, b, start, width, total)
        for s in range(min(key.shape[1], count if "query_seqlens" in x else width)):
            keys[b, :, start + s] = _stored(
                _prepare(key[b, s], "k", positions[s], x, attributes), "k", inputs
            )
            values[b, :, start + s] = _stored(value[b, s], "v", inputs)

        for s in range(count):
            window = attributes.get("local_window_size", -1)
            high = start + s + 1 if attributes.get("causal", 1) else end
            seen = slice(max(high - window, 0) if window > 0 else 0, high)
            row = _prepare(query[b, s], "q", positions[s], x, attributes).reshape(groups, -1, size)
            scores = (row @ keys[b, :, seen].swapaxes(1, 2)).reshape(heads, -1)
            scores *= attributes.get("scale") or size**-0.5
            if (cap := attributes.get("softcap", 0)) > 0:
                scores = cap * np.tanh(scores / cap)
            if "attention_bias" in x:
                scores += x["attention_bias"][b % len(x["attention_bias"]), :, s, seen]
            weights = _softmax(scores, _sinks(x, attributes))
            output[b, s] = (weights.reshape(groups, heads // groups, -1) @ values[b, :, seen]).reshape(
                -1, size
            )
            if qk is not None:
                qk[b, :, s, seen] = scores if attributes["qk_output"] == 1 else weights
    return Expected(output.reshape(batch, width, heads * size), keys, values, qk, counts)


def resident_rows(tokens, capacity, window):
    """How many rows a sliding cache holds, by taking the tokens one at a time."""
    rows = 0
    for _ in range(tokens):
        rows = window if rows == capacity else rows + 1
    return rows


def _with_sliding_cache(inputs, attributes):
    """Puts the past's rows at their positions in a full cache, and takes the latest rows of its present."""
    ends, width = inputs["seqlens_k"] + 1, inputs["query"].shape[1]
    starts = ends - inputs.get("query_seqlens", np.minimum(ends, width))
    batch, groups, capacity, size = inputs["past_key"].shape
    window, full = attributes["local_window_size"], dict(inputs)
    for name in ("past_key", "past_value"):
        full[name] = np.zeros((batch, groups, ends.max() + width, size), inputs[name].dtype)
        for b, start in enumerate(starts):
            rows = resident_rows(start, capacity, window)
            full[name][b, :, start - rows : start] = inputs[name][b, :, :rows]
    expected = group_query_attention(full, attributes | {"sliding_window_cache": 0})
    keys, values = np.full((2, batch, groups, capacity, expected.present_key.shape[3]), np.nan)
    for b, end in enumerate(ends):
        rows = resident_rows(end, capacity, window)
        keys[b, :, :rows] = expected.present_key[b, :, end - rows : end]
        values[b, :, :rows] = expected.present_value[b, :, end - rows : end]
    return expected._replace(present_key=keys, present_value=values)


def dequantized(stored, scales):
    if stored.dtype == np.uint8:
        nibbles = np.repeat(stored.astype(int), 2, -1)
        stored = np.where(np.arange(nibbles.shape[-1]) % 2, nibbles // 16, nibbles % 16) - 8
    return stored.astype(np.float64) * scales.astype(np.float64)


def _stored(heads, side, inputs):
    """One token's heads, as they are read back from the cache."""
    if f"{side}_scale" not in inputs:
        return heads
    scales, dtype = np.squeeze(inputs[f"{side}_scale"]), inputs["past_key"].dtype
    ratios = heads.astype(inputs["query"].dtype).astype(np.float32) / np.where(scales == 0, 1, scales)
    if dtype.kind not in "iu":
        return ratios.clip(-448, 448).astype(dtype).astype(np.float64) * scales
    half = 8 if dtype == np.uint8 else 128
    return np.rint(ratios).clip(-half, half - 1).astype(np.float64) * scales


def _split_heads(x, heads, groups):
    if "key" in x:
        size = x["query"].shape[2] // heads
        parts = x["query"], x["key"], x["value"]
    else:
        size = x["query"].shape[2] // (heads + 2 * groups)
        parts = np.split(x["query"], [heads * size, (heads + groups) * size], axis=2)
    return [part.reshape(*part.shape[:2], part.shape[2] // size, size) for part in parts]


def _rotary_positions(x, entry, start, width, total):
    if "position_ids" not in x:
        return start + np.arange(width)
    is_first_prompt = total == width and "query_seqlens" not in x
    return x["position_ids"][0, 0] + np.arange(width) if is_first_prompt else x["position_ids"][entry]


def _prepare(heads, side, position, x, attributes):
    """One token's heads, normalised and then rotated as complex numbers."""
    if f"{side}_norm_weight" in x:
        epsilon = attributes.get(f"{side}_norm_epsilon", attributes.get("qk_norm_epsilon", 1e-6))
        heads = heads / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon) * x[f"{side}_norm_weight"]
    if not attributes.get("do_rotary"):
        return heads
    turn = x["cos_cache"][position] + 1j * x["sin_cache"][position]
    pair = np.arange(len(turn))
    real, imaginary = (
        (2 * pair, 2 * pair + 1) if attributes.get("rotary_interleaved") else (pair, pair + len(turn))
    )
    turned = (heads[:, real] + 1j * heads[:, imaginary]) * turn
    heads = heads.copy()
    heads[:, real], heads[:, imaginary] = turned.real, turned.imag
    return heads


def _sinks(x, attributes):
    absent = 0.0 if attributes.get("smooth_softmax") == 1 else -np.inf
    return x.get("head_sink", np.full(attributes["num_heads"], absent))


def _softmax(scores, sinks):
    """A row without a finite logit gives zeros."""
    logits = np.column_stack([scores, sinks])
    peak = logits.max(-1, keepdims=True)
    weights = np.exp(logits - np.where(np.isfinite(peak), peak, 0))
    return weights[:, :-1] / np.maximum(weights.sum(-1, keepdims=True), 1)
