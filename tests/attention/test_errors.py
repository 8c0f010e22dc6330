"""Bad calls raise an error that names the cause, change nothing, and leave the session working."""

import numpy as np
import pytest

from gpurt import errors
from tests import support
from tests.support.attention_cases import BOTH, LAYOUTS, make_case


def call(held, width=1, **options):
    return make_case(held, width, size=32, **options)


def ints(*values):
    return np.array(values, np.int32)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def total(value):
    return {"total_sequence_length": np.array(value, np.int32)}


def tables(*shape):
    return {"cos_cache": zeros(*shape), "sin_cache": zeros(*shape)}


DECODE = call([9, 5], capacity=12)
GROWING = call([9, 5])
PROMPT = call([6, 4], 6, capacity=12)
CHUNK = call([9], 3, capacity=12)
PADDED = call([9, 5], 3, counts=[3, 1], capacity=12)
ROTARY = call([9, 5], capacity=12, pairs=8)
POSITIONED = call([9, 5], capacity=12, pairs=8, position_ids=True)
POSITIONED_PROMPT = call([6], 6, pairs=8, position_ids=True)
BIASED = call([9, 5], capacity=12, bias=(True, True))
NORMED = call([9], norms=True)
BORROWED = call([9], capacity=12, borrowed=True)

# Feeds that a sound model must refuse: a good call, what to change in it, and the message.
BAD_FEEDS = {
    "total of zero": (DECODE, total(0), "must be positive"),
    "negative total": (DECODE, total(-3), "must be positive"),
    "total past a grown cache": (DECODE, total(14), "does not fit a cache of 12 rows"),
    "total past a borrowed cache": (BORROWED, total(13), "does not fit a cache of 12 rows"),
    "total below the rows": (CHUNK, total(2), "less than the query's rows"),
    "negative length": (DECODE, {"seqlens_k": ints(8, -1)}, r"seqlens_k.*found -1"),
    "length past the cache": (DECODE, {"seqlens_k": ints(8, 12)}, r"seqlens_k.*found 12"),
    "length past a grown cache": (GROWING, {"seqlens_k": ints(9, 4)}, r"seqlens_k.*found 9"),
    "largest length": (DECODE, {"seqlens_k": ints(2**31 - 1, 4)}, r"seqlens_k.*found 2147483647"),
    "smallest length": (PROMPT, {"seqlens_k": ints(5, -(2**31))}, r"seqlens_k.*found -2147483648"),
    "too few lengths": (DECODE, {"seqlens_k": ints(8)}, "seqlens_k"),
    "a past in a first prompt": (PROMPT, {"seqlens_k": ints(5, 8)}, r"seqlens_k.*found 8"),
    "chunk longer than its length": (CHUNK, {"seqlens_k": ints(1)}, r"seqlens_k.*found 1"),
    "later chunk in a batch": (PROMPT, total(12), "needs a batch of 1"),
    "negative count": (PADDED, {"query_seqlens": ints(3, -1)}, r"query_seqlens.*found -1"),
    "count past the rows": (PADDED, {"query_seqlens": ints(4, 1)}, r"query_seqlens.*found 4"),
    "count past the length": (PADDED, {"seqlens_k": ints(1, 4)}, r"query_seqlens.*found 3"),
    "padded length past the total": (PADDED, {"seqlens_k": ints(9, 4)}, r"seqlens_k.*found 9"),
    "no room for the padding": (PADDED, {"seqlens_k": ints(8, 10), **total(12)}, r"query_seqlens.*found 1"),
    "too few counts": (PADDED, {"query_seqlens": ints(3)}, "query_seqlens"),
    "length past the bias": (BIASED, {"seqlens_k": ints(10, 4)}, r"seqlens_k.*found 10"),
    "bias of other columns": (BIASED, {"attention_bias": zeros(2, 4, 1, 12)}, "attention_bias"),
    "bias of other rows": (BIASED, {"attention_bias": zeros(2, 4, 2, 9)}, "attention_bias"),
    "bias of other heads": (BIASED, {"attention_bias": zeros(2, 2, 1, 9)}, "attention_bias"),
    "bias of another batch": (BIASED, {"attention_bias": zeros(3, 4, 1, 9)}, "attention_bias"),
    "short tables": (ROTARY, tables(8, 8), "too short for 9 tokens"),
    "length past the tables": (ROTARY, {"seqlens_k": ints(10, 4)}, r"seqlens_k.*found 10"),
    "tables wider than half a head": (ROTARY, tables(9, 24), "at most half a head"),
    "tables of an odd width": (ROTARY, tables(9, 12), "multiple of 8"),
    "unequal tables": (ROTARY, {"sin_cache": zeros(9, 16)}, "sin_cache"),
    "position past the tables": (POSITIONED, {"position_ids": np.array([[0], [16]])}, "position id"),
    "negative position": (POSITIONED, {"position_ids": np.array([[-1], [0]])}, "position id"),
    "prompt that runs off the tables": (
        POSITIONED_PROMPT,
        {"position_ids": np.full((1, 6), 8)},
        "position id",
    ),
    "too few positions": (POSITIONED, {"position_ids": np.array([[0]])}, "position_ids"),
    "key of another width": (DECODE, {"key": zeros(2, 1, 32)}, "key"),
    "value of other rows": (DECODE, {"value": zeros(2, 2, 64)}, "value"),
    "past of another batch": (DECODE, {"past_key": zeros(1, 2, 12, 32)}, "past_key"),
    "past of another head size": (DECODE, {"past_key": zeros(2, 2, 12, 16)}, "past_key"),
    "pasts of unequal lengths": (DECODE, {"past_value": zeros(2, 2, 11, 32)}, "past_value"),
    "sinks of other heads": (call([9], sinks=True), {"head_sink": zeros(2)}, "head_sink"),
    "norm of another size": (NORMED, {"k_norm_weight": zeros(16)}, "k_norm_weight"),
}

# Nodes that no feed can make right.
BAD_NODES = {
    "groups that do not divide": (DECODE.changed(kv_num_heads=3), "does not divide"),
    "no groups": (DECODE.changed(kv_num_heads=0), "does not divide"),
    "head size not a multiple of 8": (make_case([9], size=12), "multiple of 8"),
    "rotary on heads of 24": (make_case([9], size=24, pairs=8), "multiple of 16"),
    "rotary without tables": (DECODE.changed(do_rotary=1), "needs cos_cache and sin_cache"),
    "rotary with one table": (ROTARY.changed(sin_cache=None), "needs cos_cache and sin_cache"),
    "key without value": (DECODE.changed(value=None), "both key and value"),
    "one past": (DECODE.changed(past_value=None), "both past_key and past_value"),
    "one norm": (NORMED.changed(k_norm_weight=None), "both norm weights"),
    "epsilon of zero": (NORMED.changed(q_norm_epsilon=0.0), "epsilon"),
    "infinite epsilon": (NORMED.changed(k_norm_epsilon=np.inf), "epsilon"),
    "causal of 2": (DECODE.changed(causal=2), "causal must be 0 or 1"),
    "window without causal": (DECODE.changed(causal=0, local_window_size=4), "needs causal=1"),
    "counts without causal": (PADDED.changed(causal=0), "needs causal=1"),
    "counts on a borrowed cache": (BORROWED.changed(query_seqlens=ints(1)), "needs new keys and values"),
    "window of zero": (DECODE.changed(local_window_size=0), "cannot be 0"),
    "unknown qk_output": (DECODE.changed(qk_output=3), "qk_output must be"),
    "scalar length": (CHUNK.changed(seqlens_k=np.array(8, np.int32)), "seqlens_k"),
    "two totals": (DECODE.changed(total_sequence_length=ints(9, 9)), "total_sequence_length"),
    "int64 lengths": (DECODE.changed(seqlens_k=np.array([8, 4])), "seqlens_k"),
    "mixed types": (DECODE.changed(key=zeros(2, 1, 64, dtype=np.float16)), "float16"),
    "query of rank 4": (DECODE.changed(query=zeros(2, 1, 4, 32)), "query"),
}

# onnxruntime runs these, with results that are wrong or undefined.
LET_THROUGH_BY_ONNXRUNTIME = {"a past in a first prompt", "length past the bias", "window of zero"}
BAD_CALLS = {name: good.changed(**changes) for name, (good, changes, _) in BAD_FEEDS.items()}
BAD_CALLS |= {name: case for name, (case, _) in BAD_NODES.items()}


@pytest.mark.parametrize("name", BAD_FEEDS)
def test_bad_feeds(provider, name):
    good, _, message = BAD_FEEDS[name]
    session = good.session(provider)
    with pytest.raises(errors.InvalidArgument, match=message):
        BAD_CALLS[name].run(session)
    good.check(good.run(session))


@pytest.mark.parametrize("name", BAD_NODES)
def test_bad_nodes(provider, name):
    case, message = BAD_NODES[name]
    with pytest.raises((errors.InvalidArgument, errors.InvalidGraph), match=message):
        case.run(case.session(provider))


@pytest.mark.parametrize("name", [name for name in BAD_CALLS if name not in LET_THROUGH_BY_ONNXRUNTIME])
def test_onnxruntime_refuses_them_too(name):
    case = BAD_CALLS[name]
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        case.run(support.oracle_session(case.model()))


def test_qk_output_needs_its_output(provider):
    case = DECODE.changed(qk_output=1)
    with pytest.raises(errors.InvalidArgument, match="qk_output"):
        support.run(case.model(DECODE.outputs), case.feeds(), provider)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("width", "name", "bad"),
    [
        (1, "seqlens_k", ints(8, 200)),
        (3, "seqlens_k", ints(8, -5)),
        (1, "query_seqlens", ints(1, 2)),
        (3, "query_seqlens", ints(3, 4)),
    ],
)
def test_one_bad_entry_leaves_every_shared_cache_alone(provider, layout, width, name, bad):
    case = call([9, 5], width, counts=[width, 1], capacity=200, shared=BOTH, layout=layout, pairs=8)
    session = case.session(provider)
    for _ in range(3):  # the later failures are in a replayed graph
        binding, buffers = case.changed(**{name: bad}).bind(session)
        with pytest.raises(errors.InvalidArgument, match=name):
            session.run_with_iobinding(binding)
        for side, buffer in buffers.items():
            np.testing.assert_array_equal(buffer.numpy(), case.feeds()[f"past_{side}"])
        case.check(case.run(session))


def test_a_step_with_a_bad_position_can_be_repeated(provider):
    case = call([9, 5], capacity=12, shared=BOTH, pairs=8, position_ids=True)
    session = case.session(provider)
    binding, _ = case.changed(position_ids=np.array([[0], [99]])).bind(session)
    with pytest.raises(errors.InvalidArgument, match=r"position id.*found 99"):
        session.run_with_iobinding(binding)
    binding.bind_cpu_input("position_ids", case.inputs["position_ids"])
    session.run_with_iobinding(binding)
    case.check(binding.copy_outputs_to_cpu())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_full_shared_cache(provider, layout):
    full = call([13], shared=BOTH, layout=layout)
    session = full.session(provider)
    with pytest.raises(errors.InvalidArgument, match=r"present_key.*12.*13"):
        full.run(session)
    roomy = call([13], capacity=13, shared=BOTH, layout=layout)
    roomy.check(roomy.run(session))


@pytest.mark.parametrize(
    "case",
    [
        DECODE.changed(seqlens_k=ints(8, 4).reshape(2, 1)),
        DECODE.changed(total_sequence_length=ints(9)),
        DECODE.changed(**total(7)),
        DECODE.changed(**tables(9, 8)),
        DECODE.changed(local_window_size=-7, softcap=-1.0, smooth_softmax=2),
        DECODE.changed(local_window_size=2**31 - 1, scale=-0.1),
        call([6], 6, capacity=12).changed(**total(12)),
        call([9, 5], capacity=12, borrowed=True),
    ],
    ids=[
        *("lengths in a column", "total in a vector", "length above the total", "unused tables"),
        *("inactive attributes", "extreme attributes", "prompt with the capacity as total", "borrowed batch"),
    ],
)
def test_unusual_calls_that_onnxruntime_accepts(provider, case):
    results = case.run(case.session(provider))
    case.check(results)
    support.assert_same(results, case.run(support.oracle_session(case.model())), atol=2e-5)


def test_the_positions_of_padding_are_ignored(provider):
    case = call([9, 5], 3, counts=[3, 1], capacity=12, pairs=8, position_ids=True)
    case.changed(position_ids=np.array([[1, 2, 3], [4, -1, 99]])).verify(provider)


@pytest.mark.parametrize("flag", ["do_rotary", "rotary_interleaved"])
def test_flags_are_on_only_at_exactly_one(provider, flag):
    case = ROTARY.changed(**{flag: 2})
    expected = case.run(support.oracle_session(case.model()))
    support.assert_same(case.run(case.session(provider)), expected, atol=2e-5)


@pytest.mark.parametrize("case", [DECODE, CHUNK], ids=["decode", "prefill"])
def test_a_past_without_present_outputs(provider, case):
    (output,) = support.run(case.model(["output"]), case.feeds(), provider)
    case.check([output, *case.run(case.session(provider))[1:]])


@pytest.mark.parametrize("case", [DECODE, PROMPT], ids=["decode", "prefill"])
def test_an_empty_batch(provider, case):
    empty = case.changed(**{name: array[:0] for name, array in case.inputs.items() if array.ndim})
    empty.verify(provider)
