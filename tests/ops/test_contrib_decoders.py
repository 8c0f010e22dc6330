"""The `com.microsoft` operators of recent decoders, against onnxruntime."""

import numpy as np
import pytest

import gpurt
from tests.ops.single_nodes import assert_runs_match, normal, swept
from tests.support import MICROSOFT, assert_same, oracle_session, run, session, single_node

rng = np.random.default_rng(0)
HASHING = {"max_ngram_size": 4, "n_head_per_ngram": 2, "pad_id": 7}


def f(*shape, dtype=np.float32):
    return normal(rng, *shape, dtype=dtype)


def check(provider, op_type, runs, **options):
    assert_runs_match(provider, op_type, runs, domain=MICROSOFT, **{"atol": 1e-5} | options)


def cumulative(lengths):
    return np.cumsum([0, *lengths], dtype=np.int32)


@swept
@pytest.mark.parametrize(
    ("shape", "scale", "branches"),
    [((3, 4), None, 0), ((3, 4), (4,), 0), ((3, 4), (12,), 0), ((12,), (3, 4), 3)],
)
def test_branchwise_rms_norm(provider, shape, scale, branches):
    runs = [(f(rows, *shape), scale and f(*scale, dtype=np.float16)) for rows in (2, 5)]
    check(provider, "BranchwiseRMSNorm", runs, num_branches=branches, epsilon=0.01)


@swept
@pytest.mark.parametrize(
    ("shape", "gates", "branches"),
    [((3, 4), (3,), 0), ((3, 4), (3, 1), 0), ((3, 4), (3, 4), 0), ((12,), (3,), 3), ((12,), (12,), 3)],
)
def test_hyper_connections(provider, shape, gates, branches):
    runs = [(f(2, rows, *shape), f(2, rows, *gates)) for rows in (2, 5)]
    check(provider, "HyperConnectionPreMix", runs, num_branches=branches, reduction_scale=0.5)
    if gates != (12,):
        matrix = (3, 3) if len(gates) == 1 else None
        runs = [(f(n, *shape), f(n, 4), f(n, *gates), matrix and f(n, *matrix)) for n in (2, 5)]
        check(provider, "HyperConnectionPostMix", runs, num_branches=branches)


@swept
@pytest.mark.parametrize(("dtype", "outputs", "tolerance"), [(np.float32, 2, 1e-5), (np.float16, 1, 2e-3)])
def test_engram_gate(provider, dtype, outputs, tolerance):
    shapes = [(2, 3, 2, 8)] * 2 + [(2, 3, 8)] + [(2, 8)] * (1 + outputs)
    operands = [f(*shape, dtype=dtype) for shape in shapes]
    operands[0][0, 0] = 0
    check(provider, "EngramGate", [operands], outputs=outputs, rtol=tolerance, atol=tolerance)


def hash_tables(dtype):
    """Multipliers, vocabulary sizes and offsets, with products that overflow."""
    highest = np.iinfo(dtype).max
    offsets = np.array([0, 11, 24, 41, 60, highest - 29], dtype)
    return rng.integers(-highest, highest, 5, dtype), np.array([11, 13, 17, 19, 23, 29], dtype), offsets


def ids(*shape, dtype=np.int32):
    return rng.integers(0, 5, shape, dtype)


def segments(*shape):
    return np.int32(rng.random(shape) < 0.3)


HASH_CASES = pytest.mark.parametrize(
    ("dtype", "has", "resets"),
    [
        (np.int32, "", 0),
        (np.int64, "past offsets eos", 1),
        (np.int32, "eos segments offsets", 0),
        (np.int64, "past segments past_segments", 1),
    ],
)


def optional(has, **inputs):
    return [value if name in has.split() else None for name, value in inputs.items()]


@swept
@HASH_CASES
def test_ngram_hash_mapping(provider, dtype, has, resets):
    multipliers, sizes, offsets = hash_tables(dtype)

    def inputs(batch, length):
        past, eos = ids(batch, 3, dtype=dtype), dtype(2)
        rest = optional(has, past=past, offsets=offsets, eos=eos, segments=segments(batch, length))
        return ids(batch, length, dtype=dtype), multipliers, sizes, *rest

    runs = [inputs(2, 19), inputs(3, 2), inputs(1, 1)]
    check(provider, "NGramHashMapping", runs, outputs=2, constant=[1, 2], reset_on_eos=resets, **HASHING)


@swept
@HASH_CASES
def test_varlen_ngram_hash_mapping(provider, dtype, has, resets):
    multipliers, sizes, offsets = hash_tables(dtype)
    captures = "segments" in has

    def inputs(*lengths):
        batch, tokens = len(lengths), sum(lengths)
        rest = optional(has, past=ids(batch, 3, dtype=dtype), offsets=offsets, eos=dtype(2))
        rest += optional(has, segments=segments(tokens), past_segments=segments(batch, 3))
        counts = np.int32([9, 2, -1, 1][:batch]) if captures else None
        return ids(tokens, dtype=dtype), multipliers, sizes, cumulative(lengths), *rest, counts

    attributes = HASHING | {"reset_on_eos": resets, "state_update_capacity": 3 * captures}
    runs = [inputs(19, 1, 2, 8), inputs(1, 7), inputs(1)]
    check(provider, "VarlenNGramHashMapping", runs, outputs=4 if captures else 2, **attributes)


@swept
@pytest.mark.parametrize(
    ("taps", "dilation", "capacity", "activation"), [(4, 1, 0, "silu"), (3, 2, 3, "none"), (1, 1, 0, "none")]
)
def test_varlen_causal_conv(provider, taps, dilation, capacity, activation):
    weight, bias = f(6, 1, taps), f(6) if activation == "silu" else None

    def inputs(*lengths):
        counts = np.int32([9, 2, -1][: len(lengths)]) if capacity else None
        state = f(len(lengths), 6, (taps - 1) * dilation)
        return f(sum(lengths), 6), weight, cumulative(lengths), bias, state, counts

    attributes = {"activation": activation, "dilation": dilation, "state_update_capacity": capacity}
    runs = [inputs(7, 1, 2), inputs(1, 1), inputs(5)]
    check(provider, "VarlenCausalConvWithState", runs, outputs=2 + bool(capacity), constant=[1], **attributes)


@swept
def test_varlen_causal_conv_with_deltas_rounds_each_step(provider):
    """onnxruntime has this form only on CUDA, so the oracle is its schema in numpy's float16."""

    def expect(x, weight, _sums, _bias, state, _counts, deltas, mask):
        previous = np.concatenate([state[0].T, x[:2], state[1].T, x[3:4]])
        before, now = (weight[:, 0, tap] + deltas[:, 2 - tap].repeat(2, 1) for tap in (0, 1))
        return x * now + previous * before * mask, x[[2, 4], :, None]

    x, weight, state, deltas, mask = (
        f(*shape, dtype=np.float16) for shape in [(5, 6), (6, 1, 2), (2, 6, 1), (5, 3, 3), (5, 1)]
    )
    runs = [(x, weight, cumulative([3, 2]), None, state, None, deltas, mask)]
    options = {"group_size": 2, "delta_offset": 1, "outputs": 2, "rtol": 0, "atol": 0}
    check(provider, "VarlenCausalConvWithState", runs, expect=expect, **options)


@swept
@pytest.mark.parametrize("sums", [[1, 2, 4], [0, 2, 5], [0, 0, 4], [0, 2**31 - 1, 4], [0, -9, 4]])
def test_bad_cumulative_lengths(provider, sums):
    operands = f(4, 2), f(2, 1, 3), np.int32(sums), None, f(2, 2, 2)
    with pytest.raises(gpurt.InvalidArgument, match="must rise from 0 to the number of tokens"):
        run(*single_node("VarlenCausalConvWithState", *operands, outputs=2, domain=MICROSOFT), provider)


@swept
@pytest.mark.parametrize(
    "attributes",
    [
        {"top_k": 3},
        {"top_k": 3, "n_group": 4, "topk_group": 2, "router_sentinel": -5.0},
        {"top_k": 5, "n_group": 4, "topk_group": 1, "group_topk": 9},
    ],
)
def test_moe_group_router(provider, attributes):
    ties = np.zeros((1, 2, 12), np.float32), np.zeros(12, np.float32)
    check(provider, "MoEGroupRouter", [(f(2, 3, 12), f(12) / 4), ties], **attributes)


@swept
def test_moe_group_router_full_scores(provider):
    operands = f(3, 256) / 16, f(6), f(6, 256)
    model, feeds = single_node("MoEGroupRouter", *operands, outputs=3, top_k=2, domain=MICROSOFT)
    model.graph.node[0].output[0] = ""
    del model.graph.output[0]
    scores = 1 / (1 + np.exp(-operands[0].astype(np.float64) @ operands[2].T))
    assert_same(run(model, feeds, provider), [np.float32(scores + operands[1]), np.float32(scores)])


ROWS = np.int32([[0, 1, 3, 5, 8], [0, 1, 3, 6, 8]])
COLUMNS = np.int32([[0, 0, 1, 1, 2, 1, 2, 3, -1], [0, 0, 1, 0, 1, 2, 0, 3, -1]])


def sparse_attention(width, lengths, *, packs=False, rows=ROWS, columns=COLUMNS, **attributes):
    batch, angles = len(lengths), np.arange(512, dtype=np.float32).reshape(64, 8)
    new = [f(batch, width, 128), None, None] if packs else [f(batch, width, size) for size in (64, 32, 32)]
    tables = [np.cos(angles), np.sin(angles)] if attributes.get("do_rotary") else []
    caches, total = [f(batch, 2, 64, 16) for _ in "kv"], np.int32([max(lengths)])
    attributes |= {"num_heads": 4, "kv_num_heads": 2, "sparse_block_size": 16, "outputs": 3}
    inputs = *new, *caches, rows, columns, total, np.int32(lengths), *tables
    return single_node("SparseAttention", *inputs, constant=[5, 6, 9, 10], domain=MICROSOFT, **attributes)


def run_one_sequence(oracle, feeds, index):
    """onnxruntime's SparseAttention needs past and present in one buffer, and errs on ragged batches."""
    feeds = {name: array[[index]] for name, array in feeds.items() if name != "x7"}
    feeds["x7"], width = feeds["x8"], feeds["x0"].shape[1]
    feeds |= {name: feeds[name][:, : feeds["x8"][0]] for name in ("x0", "x1", "x2") if name in feeds}
    binding, caches = oracle.io_binding(), {"y1": feeds["x3"].copy(), "y2": feeds["x4"].copy()}
    for name, array in (feeds | {"x3": caches["y1"], "x4": caches["y2"]}).items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y0")
    for name, cache in caches.items():
        binding.bind_output(name, "cpu", 0, cache.dtype, cache.shape, cache.ctypes.data)
    oracle.run_with_iobinding(binding)
    y, *presents = binding.copy_outputs_to_cpu()
    return np.pad(y, [(0, 0), (0, width - y.shape[1]), (0, 0)]), *presents


@swept
@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.1},
        {"packs": True, "do_rotary": 1, "rotary_interleaved": 1, "rows": ROWS[:1], "columns": COLUMNS[:1]},
    ],
)
def test_sparse_attention(provider, options):
    model, _ = sparse_attention(1, [1], **options)
    ours, theirs = session(model, provider), oracle_session(model)
    for width, lengths in [(50, [50, 37]), (1, [51, 33]), (1, [64, 17])]:
        _, feeds = sparse_attention(width, lengths, **options)
        each_sequence = [run_one_sequence(theirs, feeds, index) for index in range(2)]
        actual, expected = ours.run(None, feeds), list(map(np.concatenate, zip(*each_sequence, strict=True)))
        is_held = np.arange(64)[:, None] < np.reshape(lengths, (-1, 1, 1, 1))
        actual[1:], expected[1:] = ([cache * is_held for cache in each[1:]] for each in (actual, expected))
        assert_same(actual, expected, atol=1e-5)


@swept
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x5": ROWS[:, ::-1].copy()}, "block_row_indices must rise"),
        ({"x5": ROWS * 9}, "block_row_indices must rise"),
        ({"x6": COLUMNS + 1}, "block outside the layout"),
        ({"x8": np.int32([99])}, "key_total_sequence_lengths must be from 1"),
        ({"x7": np.int32([65])}, "total_sequence_length is 65"),
    ],
)
def test_bad_sparse_attention(provider, changes, message):
    _, feeds = sparse_attention(1, [40])
    feeds |= {"x5": ROWS, "x6": COLUMNS} | changes
    attributes = {"num_heads": 4, "kv_num_heads": 2, "sparse_block_size": 16, "outputs": 3}
    inputs = [feeds[name] for name in sorted(feeds)]
    with pytest.raises(gpurt.InvalidArgument, match=message):
        run(*single_node("SparseAttention", *inputs, domain=MICROSOFT, **attributes), provider)


@swept
@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("BranchwiseRMSNorm", [f(2, 7)], {"num_branches": 2}, "do not divide into 2 branches"),
        ("HyperConnectionPreMix", [f(2, 3, 4), f(2, 4)], {}, "pre_mix has shape"),
        ("MoEGroupRouter", [f(2, 6), f(6)], {"top_k": 2, "n_group": 4}, "equal groups"),
        ("NGramHashMapping", [ids(1, 2), ids(4), ids(6) * 0], HASHING, "vocab_sizes must be positive"),
        ("NGramHashMapping", [ids(1, 2), ids(3), ids(6)], HASHING, "need 4 multipliers"),
    ],
)
def test_bad_operands(provider, op_type, inputs, attributes, message):
    with pytest.raises(gpurt.InvalidArgument, match=message):
        run(*single_node(op_type, *inputs, domain=MICROSOFT, **attributes), provider)
