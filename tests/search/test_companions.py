"""The operators that go with a search: one-token attention, n-gram blocking and alignment."""

import numpy as np
import pytest

import gpurt
from tests.support import (
    CPU,
    MICROSOFT,
    assert_matches_onnxruntime,
    assert_same,
    declare,
    oracle_session,
    run,
    session,
    single_node,
)

rng = np.random.default_rng(0)
HEADS, SIZE, HIDDEN, CAPACITY, PAST = 2, 8, 16, 7, 4
LENGTH = np.array([PAST], np.int32)


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def node(op_type, *inputs, **attributes):
    return single_node(op_type, *inputs, domain=MICROSOFT, **attributes)


def key_mask(length):
    return (np.arange(length) >= np.arange(4)[:, None] % 3).astype(np.int32)


def beam_inputs(beams):
    return np.array([beams], np.int32), rng.integers(0, beams, (4 // beams, beams, CAPACITY), np.int32)


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("has_biases", [False, True])
def test_masked_self_attention_on_separate_inputs(provider, beams, has_biases):
    biases = (key_mask(PAST + 1), normal(1, HEADS, 1, PAST + 1)) if has_biases else (None, None)
    caches = normal(2, 4, HEADS, CAPACITY, SIZE)
    operands = *normal(3, 4, 1, HIDDEN), *biases, *caches, LENGTH, *beam_inputs(beams)
    model, feeds = node(
        "DecoderMaskedMultiHeadAttention",
        *operands,
        normal(3 * HIDDEN) if has_biases else None,
        outputs=3,
        num_heads=HEADS,
        past_present_share_buffer=1,
    )
    # onnxruntime updates the caches in place, so each present must be bound to its past.
    oracle, updated = oracle_session(model), caches.copy()
    binding = oracle.io_binding()
    for name, x in (feeds | {"x5": updated[0], "x6": updated[1]}).items():
        binding.bind_cpu_input(name, x)
    binding.bind_output("y0")
    for name, cache in zip(("y1", "y2"), updated, strict=True):
        binding.bind_output(name, "cpu", 0, np.float32, cache.shape, cache.ctypes.data)
    oracle.run_with_iobinding(binding)
    assert_same(run(model, feeds, provider), [binding.copy_outputs_to_cpu()[0], *updated], atol=1e-5)


def test_masked_cross_attention_and_its_scores(provider):
    operands = normal(4, 1, HIDDEN), *normal(2, 4, HEADS, 5, SIZE), key_mask(5)
    model, feeds = node("DecoderMaskedMultiHeadAttention", *operands, outputs=4, num_heads=HEADS, output_qk=1)
    model.graph.node[0].output[1:3] = ["", ""]
    del model.graph.output[1:]
    model.graph.output.append(declare("y3", np.float32))
    assert_matches_onnxruntime(model, feeds, provider, atol=1e-5)


def test_a_packed_query_is_query_key_and_value():
    parts, rest = normal(3, 4, 1, HIDDEN), (None, None, *normal(2, 4, HEADS, CAPACITY, SIZE), LENGTH)
    attributes = {"outputs": 3, "num_heads": HEADS, "past_present_share_buffer": 1}
    packed = node(
        "DecoderMaskedMultiHeadAttention", np.concatenate(parts, 2), None, None, *rest, **attributes
    )
    assert_same(
        run(*packed, CPU), run(*node("DecoderMaskedMultiHeadAttention", *parts, *rest, **attributes), CPU)
    )


@pytest.mark.parametrize("rotates", [0, 1])
def test_masked_self_attention_against_float64(provider, rotates):
    x, weights, bias = normal(4, 1, HIDDEN), normal(HIDDEN, 3 * HIDDEN) / 4, normal(3 * HIDDEN)
    mask, past, (beams, indirection) = key_mask(PAST + 1), normal(2, 4, HEADS, CAPACITY, SIZE), beam_inputs(2)
    new = (x[:, 0].astype(np.float64) @ weights + bias).reshape(4, 3, HEADS, SIZE).swapaxes(0, 1)
    if rotates:
        halves = new[:2, ..., : SIZE // 2] + 1j * new[:2, ..., SIZE // 2 :]
        turned = halves * np.exp(1j * PAST * 1e4 ** -(np.arange(0, SIZE, 2) / SIZE))
        new[:2] = np.concatenate([turned.real, turned.imag], -1)
    present, output = past.copy(), np.empty((4, 1, HIDDEN), np.float32)
    present[:, :, :, PAST] = new[1:]
    for row in range(4):
        owners = [*(row // 2 * 2 + indirection[row // 2, row % 2, :PAST]), row]
        keys, values = np.stack([present[:, owner, :, time] for time, owner in enumerate(owners)], 2)
        shares = np.exp(np.einsum("hs,hts->ht", new[0, row], keys) / SIZE**0.5) * mask[row]
        output[row] = np.einsum("ht,hts->hs", shares / shares.sum(1, keepdims=True), values).ravel()
    operands = x, weights, bias, mask, past, None, LENGTH, beams, indirection
    attributes = {"num_heads": HEADS, "past_present_share_buffer": 1, "do_rotary": rotates}
    actual = run(*node("DecoderMaskedSelfAttention", *operands, outputs=2, **attributes), provider)
    assert_same(actual, [output, present], atol=1e-5)


@pytest.mark.parametrize("size", [1, 2, 3, 9, 10])
def test_ngram_repeat_block(provider, size):
    tokens = np.vstack([rng.integers(0, 3, (5, 9)), np.full(9, 4)])
    assert_matches_onnxruntime(*node("NGramRepeatBlock", tokens, normal(6, 5), ngram_size=size), provider)


@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (6, 1), (7, 19), (1, 12, 5)])
@pytest.mark.parametrize("has_ties", [False, True])
def test_dynamic_time_warping(provider, shape, has_ties):
    costs = normal(*shape)
    assert_matches_onnxruntime(*node("DynamicTimeWarping", costs.round() if has_ties else costs), provider)


@pytest.mark.parametrize("has_predictions", [False, True])
@pytest.mark.parametrize(("shortest", "longest"), [(1, 3), (2, 5)])
def test_bifurcation_detector(provider, has_predictions, shortest, longest):
    def case():
        source, start = rng.integers(0, 4, rng.integers(1, 12)), rng.integers(0, 2)
        predicted = np.append(source[start:], 1) + (rng.random(len(source) - start + 1) < 0.2)
        operands = source, rng.integers(0, 4, rng.integers(1, 6)), np.array([start]), predicted
        sizes = {"min_ngram_size": shortest, "max_ngram_size": longest}
        return node("BifurcationDetector", *operands[: 3 + has_predictions], outputs=2, **sizes)

    model, _ = case()
    ours, oracle = session(model, provider), oracle_session(model)
    for _, feeds in (case() for _ in range(60)):
        assert_same(ours.run(None, feeds), oracle.run(None, feeds))


TOKENS = np.arange(3)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (node("DynamicTimeWarping", normal(2, 2, 2)), r"not \[M, N\]"),
        (node("DynamicTimeWarping", normal(0, 2)), "above 0"),
        (node("BifurcationDetector", TOKENS, TOKENS, np.array([0]), TOKENS, outputs=2), "3 tokens, not 4"),
        (node("BifurcationDetector", TOKENS, TOKENS, np.array([-1]), TOKENS, outputs=2), "idx is -1"),
        (node("NGramRepeatBlock", TOKENS[None], normal(1, 4), ngram_size=0), "ngram_size is 0"),
        (
            node("DecoderMaskedMultiHeadAttention", *normal(3, 1, 2, 8), num_heads=1),
            r"not \[batch, 1, hidden\]",
        ),
        (
            node("DecoderMaskedSelfAttention", normal(1, 1, 2), normal(2, 6), normal(6), num_heads=1),
            "needs past",
        ),
    ],
)
def test_bad_input_is_refused(case, message):
    with pytest.raises(gpurt.InvalidArgument, match=message):
        run(*case, CPU)
