"""The standard Attention against float64 arithmetic. ONNX's own cases cover its smallest shapes."""

import numpy as np
import pytest

from gpurt.errors import InvalidArgument
from gpurt.prims.notes import NoteKind
from tests import emulator, support
from tests.support import note_kinds
from tests.support.attention_cases import BFLOAT16, FLOAT16, FLOAT32, TOLERANCES


def reference(query, key, value, mask=None, past_key=None, past_value=None, lengths=None, **attributes):
    """One row at a time, from the keys that it sees. Everything has rank 4."""
    if past_key is not None:
        key, value = np.concatenate([past_key, key], 2), np.concatenate([past_value, value], 2)
    (batch, heads, width, size), (_, groups, total, _) = query.shape, key.shape
    bias = np.zeros((batch, heads, width, total))
    if mask is not None:
        bias[..., mask.shape[-1] :] = -np.inf
        bias[..., : mask.shape[-1]] = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    left, right = (attributes.get(f"{side}_window_size", -1) for side in ("left", "right"))
    right = 0 if attributes.get("is_causal") else right
    output, columns = np.zeros((batch, heads, width, value.shape[3])), np.arange(total)
    for b, n, s in np.ndindex(batch, heads, width):
        end = total if lengths is None else lengths[b]
        position = s + (end - width if lengths is not None else 0 if past_key is None else past_key.shape[2])
        seen = (columns < end) & (bias[b, n, s] > -np.inf)
        seen &= ((columns >= position - left) | (left < 0)) & ((columns <= position + right) | (right < 0))
        if seen.any():
            keys, values = (x[b, n // (heads // groups), seen].astype(float) for x in (key, value))
            scores = keys @ query[b, n, s].astype(float) * attributes.get("scale", size**-0.5)
            if cap := attributes.get("softcap"):
                scores = cap * np.tanh(scores / cap)
            scores += bias[b, n, s, seen]
            weights = np.exp(scores - scores.max())
            output[b, n, s] = weights @ values / weights.sum()
    return output


def normals(seed, dtype, *shapes):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def attention(*inputs, **attributes):
    return support.single_node("Attention", *inputs, opset=25, **attributes)


def verify(provider, *inputs, session=None, tolerance=None, **attributes):
    model, feeds = attention(*inputs, **attributes)
    session = session or support.session(model, provider)
    (output,) = session.run(None, feeds)
    assert output.dtype == inputs[0].dtype
    tolerance = tolerance or TOLERANCES[output.dtype]
    np.testing.assert_allclose(output.astype(float), reference(*inputs, **attributes), tolerance, tolerance)
    return session


def random_call(seed, dtype, size, longest=150):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    batch, (heads, groups) = pick(1, 2), pick((2, 2), (4, 2), (3, 1))
    width, total = pick(1, int(rng.integers(2, longest))), int(rng.integers(1, longest))
    rows = (batch, groups, total, size)
    query, key, value = normals(seed, dtype, (batch, heads, width, size), rows, rows)
    past, lengths = [None, None], None
    cache = pick("none", "past", "external")
    if cache == "past":
        held = rng.integers(total)
        (past[0], key), (past[1], value) = np.split(key, [held], 2), np.split(value, [held], 2)
    elif cache == "external":
        lengths = np.array([pick(0, *rng.integers(0, total + 1, 4)) for _ in range(batch)], np.int64)
        for entry, length in enumerate(lengths):
            key[entry, :, length:] = value[entry, :, length:] = np.nan
    shape = (pick(1, batch), pick(1, heads), pick(1, width), pick(total, total, max(total - 5, 1)))
    mask = rng.standard_normal(shape[pick(0, 0, 1, 2) :]).astype(dtype)
    mask[rng.random(mask.shape) < pick(0.1, 0.9)] = -np.inf
    optional = {
        "is_causal": 1,
        "left_window_size": pick(0, 3, 70),
        "right_window_size": pick(0, 40),
        "softcap": 2.0,
        "scale": 0.125,
    }
    attributes = {name: setting for name, setting in optional.items() if rng.integers(3) == 0}
    return (query, key, value, pick(mask, mask > -np.inf), *past, lengths), attributes


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (FLOAT16, 64),
        *(
            pytest.param(*each, marks=pytest.mark.sweep)
            for each in [(FLOAT32, 40), (BFLOAT16, 32), (FLOAT16, 256)]
        ),
    ],
    ids=str,
)
def test_random_calls(provider, dtype, size):
    for seed in range(size, size + 10):
        inputs, attributes = random_call(seed, dtype, size)
        print(seed, attributes)  # shown if it fails
        session = verify(provider, *inputs, **attributes)
        assert NoteKind.DECOMPOSED not in note_kinds(session)


@pytest.mark.sweep
def test_the_decomposition_on_random_calls(decompose):
    decompose()
    for seed in range(4):
        inputs, attributes = random_call(seed, FLOAT32, 8, longest=12)
        assert "the test wants" in str(verify(support.CUDA, *inputs, **attributes).explain())


def test_many_shapes_in_one_session(provider):
    session = None
    for batch, width, total in [
        (1, 5, 5),
        (2, 9, 30),
        (3, 11, 29),
        (1, 1, 700),
        (1, 300, 280),
        (0, 2, 2),
        (1, 2, 0),
    ]:
        rows = (batch, 1, total, 64)
        inputs = normals(width, FLOAT16, (batch, 2, width, 64), rows, rows, (width, total))
        session = verify(provider, *inputs, session=session, is_causal=1)


def test_a_hidden_row_is_zero_whatever_its_scores(provider):
    query, key, value = normals(0, FLOAT16, *[(1, 1, 3, 64)] * 3)
    query[0, 0, 1] = np.inf
    verify(provider, query, key, value, np.array([[0], [-np.inf], [0]], FLOAT16).repeat(3, 1))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("dtype", "size", "value_size", "reason"),
    [
        (np.float64, 8, 8, "no float64"),
        (FLOAT32, 8, 264, "take up to 256"),
    ],
)
def test_what_the_kernels_decline_is_explained(provider, dtype, size, value_size, reason):
    inputs = normals(0, dtype, (1, 2, 3, size), (1, 1, 5, size), (1, 1, 5, value_size))
    session = verify(provider, *inputs, tolerance=100 * np.finfo(dtype).eps)
    assert (reason in str(session.explain())) == (provider == support.CUDA)


@pytest.mark.sweep
@pytest.mark.sample
@pytest.mark.parametrize(("size", "value_size"), [(12, 12), (8, 16), (16, 5)])
def test_heads_of_any_sizes_are_padded_and_stay_fused(provider, size, value_size):
    inputs = normals(0, FLOAT32, (2, 2, 3, size), (2, 1, 5, size), (2, 1, 5, value_size))
    assert "decomposition" not in str(verify(provider, *inputs).explain())


@pytest.mark.emulated
def test_heads_side_by_side_take_one_launch_and_no_scratch():
    query, key, value = normals(0, FLOAT16, *[(2, 200, 3 * 64)] * 3)
    mask = np.zeros((2, 1, 1, 200), FLOAT16)
    model, feeds = attention(query, key, value, mask, q_num_heads=3, kv_num_heads=3)
    session = support.session(model, support.CUDA)
    with emulator.measure() as measured:
        (output,) = session.run(None, feeds)
    (launch,) = measured.launches
    assert launch.bytes_written == output.nbytes
    expected = reference(*(x.reshape(2, 200, 3, 64).swapaxes(1, 2) for x in (query, key, value)))
    np.testing.assert_allclose(
        output, expected.swapaxes(1, 2).reshape(output.shape), atol=TOLERANCES[FLOAT16]
    )


HEADS = np.zeros((1, 2, 3, 8), FLOAT32)


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ([HEADS, HEADS[..., :4], HEADS], {}, "the key"),
        ([HEADS, HEADS, HEADS[:, :, :2]], {}, "the value"),
        ([HEADS[:, :1], HEADS, HEADS], {}, "do not form groups"),
        ([HEADS[0]] * 3, {}, "need q_num_heads"),
        ([HEADS[0]] * 3, {"q_num_heads": 3, "kv_num_heads": 3}, "not 3 whole heads"),
        ([HEADS] * 3 + [np.zeros((3, 4), FLOAT32)], {}, "does not fit the scores"),
        ([HEADS] * 3 + [np.zeros((2, 3), FLOAT32)], {}, "does not fit the scores"),
        ([HEADS] * 3 + [None, HEADS], {}, "both past_key and past_value"),
        ([HEADS] * 3 + [None, None, None, np.array([4])], {}, "nonpad_kv_seqlen does not fit"),
        ([HEADS] * 3, {"left_window_size": -2}, "window"),
    ],
)
def test_bad_calls(inputs, attributes, message):
    with pytest.raises(InvalidArgument, match=message):
        support.run(*attention(*inputs, **attributes), support.CPU)
