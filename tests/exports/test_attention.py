"""Attention in the forms that exporters write, against onnxruntime on the same graph."""

import numpy as np
import pytest

from tests.exports.graphs import Checked, Graph, feeds_for
from tests.support import CPU, CUDA

HEADS, SIZE = 4, 16
LOWEST = float(np.finfo(np.float32).min)
PROVIDERS = [CPU, pytest.param(CUDA, marks=pytest.mark.sweep)]


class Layer(Graph):
    def __init__(self, dtype=np.float32, groups=HEADS, size=SIZE):
        super().__init__(dtype)
        self.q, self.k, self.v = (
            self.input(name, "B", "S", heads, size).transpose(0, 2, 1, 3)
            for name, heads in (("q", HEADS), ("k", groups), ("v", groups))
        )

    def qk(self, q=None, k=None):
        return (q or self.q) @ (k or self.k).transpose(0, 1, 3, 2)

    def scores(self):
        return self.qk() / 4.0

    def keep(self, *shape):
        return self.input("keep", *shape or ("B", 1, 1, "S"), dtype=bool)

    def positions(self):
        return self.Range(0, self.q.size(2), 1)

    def causal(self):
        return self.LessOrEqual(self.positions(), self.positions().unsqueeze(1))

    def guarded(self, scores):
        weights = self.Softmax(scores)
        return self.Where(self.IsNaN(weights), 0.0, weights) @ self.v

    def attend(self, scores):
        return self.Softmax(scores) @ self.v


def square_of(g, value):
    return g.Expand(value, g.Concat(*[g.q.size(2).unsqueeze(0)] * 2, axis=0))


def upper_triangle(g, value=-np.inf):
    return g.Trilu(square_of(g, value), 1)


def lower_triangle(g, value=1.0, diagonal=0):
    return g.Trilu(square_of(g, value), diagonal, upper=0)


def merged_batch(g):
    """As BART and torch.nn.MultiheadAttention have it."""
    shape = g.Shape(g.q)
    flat = g.Concat([-1], g.Slice(shape, [2], [4]), axis=0)
    q, k, v = (g.Reshape(each, flat) for each in (g.q * 0.25, g.k, g.v))
    scores = q @ k.transpose(0, 2, 1)
    masked = g.Reshape(scores, g.Concat(g.Slice(shape, [0], [3]), [-1], axis=0)) + g.input(
        "bias", "B", 1, "S", "S"
    )
    return g.Reshape(g.Softmax(g.Reshape(masked, g.Shape(scores))) @ v, shape)


def one_head(g):
    x = g.input("x", "S", SIZE)
    return g.Softmax(x @ x.transpose(1, 0) * 0.25 + g.input("bias", "S")) @ x


FORMS = {
    "no scale": lambda g: g.attend(g.qk()),
    "scale before": lambda g: g.attend(g.qk(g.q * 0.25)),
    "scale split": lambda g: g.attend(g.qk(g.q * 0.5, g.k * 0.5)),
    "soft cap": lambda g: g.attend(g.Tanh(g.scores() / 2.0) * 2.0),
    "padding": lambda g: g.attend(g.scores() + (1.0 - g.keep().to(g.dtype)) * LOWEST),
    "padding subtracted": lambda g: g.attend(g.scores() - (1.0 - g.keep().to(g.dtype)) * 30.0),
    "bias of each head": lambda g: g.attend(g.input("bias", HEADS, "S", "S") + g.scores()),
    "bias of each row": lambda g: g.attend(g.scores() + g.input("bias", "S", 1)),
    "two biases": lambda g: g.attend(g.scores() + g.input("a", "S") + g.input("b", "B", HEADS, "S", "S")),
    "plain -inf": lambda g: g.attend(g.scores() + g.Where(g.keep(), 0.0, -np.inf)),
    "guarded -inf": lambda g: g.guarded(g.scores() + g.Where(g.keep(), 0.0, -np.inf)),
    "where lowest": lambda g: g.attend(g.Where(g.keep(), g.scores(), LOWEST)),
    "where -inf": lambda g: g.attend(g.Where(g.Not(g.keep("S", "S")), -np.inf, g.scores())),
    "where -1e9": lambda g: g.attend(g.Where(g.keep(), -1e9, g.scores())),
    "where -3": lambda g: g.attend(g.Where(g.keep(), g.scores(), -3.0)),
    "a bias, then where -1e9": lambda g: g.attend(g.Where(g.keep(), -1e9, g.scores() + g.input("bias", "S"))),
    "where, then a bias": lambda g: g.attend(
        g.Where(g.causal(), g.scores(), LOWEST) + g.Where(g.keep(), 0.0, LOWEST)
    ),
    "a bias, then where": lambda g: g.attend(g.Where(g.keep(), g.scores() + upper_triangle(g), LOWEST)),
    "causal and lowest": lambda g: g.attend(g.scores() + g.Where(g.And(g.causal(), g.keep()), 0.0, LOWEST)),
    "causal and -inf": lambda g: g.attend(g.scores() + g.Where(g.And(g.causal(), g.keep()), 0.0, -np.inf)),
    "causal, guarded": lambda g: g.guarded(g.scores() + g.Where(g.And(g.causal(), g.keep()), 0.0, -np.inf)),
    "only the future": lambda g: g.attend(g.Where(g.causal(), -np.inf, g.scores())),
    "strictly the past": lambda g: g.attend(
        g.Where(g.Less(g.positions(), g.positions().unsqueeze(1)), g.scores(), LOWEST)
    ),
    "a triangle that hides the past": lambda g: g.attend(
        g.Where(g.Equal(lower_triangle(g, diagonal=-1), 1.0), -np.inf, g.scores())
    ),
    "a triangle that sees ahead": lambda g: g.attend(
        g.scores() + (1.0 - lower_triangle(g, diagonal=2)) * LOWEST
    ),
    "a triangle that hides nothing": lambda g: g.attend(
        g.Where(g.Equal(lower_triangle(g), 2.0), -np.inf, g.scores())
    ),
    "a triangle that hides all": lambda g: g.attend(
        g.Where(g.Less(lower_triangle(g), 2.0), LOWEST, g.scores())
    ),
    "a triangle with no zero": lambda g: g.attend(g.scores() + (lower_triangle(g) + 1.0)),
    "a triangle of small steps": lambda g: g.attend(g.scores() + lower_triangle(g, 2.0)),
    "a triangle times padding": lambda g: g.attend(
        g.scores() + (1.0 - lower_triangle(g) * g.keep().to(g.dtype)) * LOWEST
    ),
    "merged batch": merged_batch,
    "one head": one_head,
}


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("form", FORMS)
def test_it_is_fused_at_every_size(form, provider):
    """The first entry of each batch hides every key, or none."""
    g = Layer()
    layer = Checked(g.model(FORMS[form](g)), provider)
    for batch, length, first in ((2, 5, False), (3, 19, True), (3, 18, False), (1, 7, False), (2, 1, False)):
        feeds = feeds_for(layer.model, B=batch, S=length)
        if "keep" in feeds:
            feeds["keep"][0] = first
        steps = layer.run(feeds)
        assert (layer.attentions, steps["softmax"]) == (1, 0), layer.notes


@pytest.mark.parametrize(
    "masked",
    [
        lambda g: g.scores() + upper_triangle(g),
        lambda g: g.Where(g.causal(), g.scores(), -np.inf),
        lambda g: g.scores() + g.Where(g.Greater(g.positions(), g.positions().unsqueeze(1)), LOWEST, 0.0),
        lambda g: g.scores() + g.Where(g.Equal(lower_triangle(g), 0.0), -np.inf, 0.0),
        lambda g: g.Where(upper_triangle(g, 1.0).to(bool), -np.inf, g.scores()),
        lambda g: g.Where(g.Not(lower_triangle(g, True)), -np.inf, g.scores()),
        lambda g: g.scores() + (1.0 - lower_triangle(g).unsqueeze(0, 1)) * LOWEST,
        lambda g: g.scores() - upper_triangle(g, 1.0) * 1e9,
    ],
)
def test_a_causal_mask_is_never_built(masked):
    g = Layer()
    for steps in Checked(g.model(g.attend(masked(g)))).run_each():
        assert steps.keys() <= {"dense_attention", "permute"}


def random_flags(g, rng, depth):
    forms = [
        g.causal,
        lambda: lower_triangle(g, True, int(rng.integers(-1, 2))),
        lambda: g.Greater(g.q.mean(), 0.0),
        lambda: g.Not(random_flags(g, rng, depth - 1)),
        lambda: random_numbers(g, rng, depth - 1).to(bool),
        lambda: rng.choice([g.Equal, g.Less])(random_numbers(g, rng, depth - 1), float(rng.integers(2))),
        lambda: rng.choice([g.And, g.Or, g.Xor])(*(random_flags(g, rng, depth - 1) for _ in range(2))),
    ]
    return rng.choice(forms if depth else forms[:3])()


def random_numbers(g, rng, depth):
    forms = [
        lambda: lower_triangle(g, float(rng.integers(-1, 3))),
        lambda: upper_triangle(g, 1.0),
        lambda: random_flags(g, rng, depth - 1).to(g.dtype),
        lambda: 1.0 - random_numbers(g, rng, depth - 1),
        lambda: g.Where(random_flags(g, rng, depth - 1), random_numbers(g, rng, depth - 1), 0.0),
    ]
    return rng.choice(forms if depth else forms[:2])()


@pytest.mark.parametrize("seed", range(100))
def test_a_mask_that_is_worked_out_at_random(seed):
    g, rng = Layer(), np.random.default_rng(seed)
    fill = float(rng.choice([-np.inf, LOWEST]))
    forms = [
        lambda: g.scores() + random_numbers(g, rng, 3),
        lambda: g.scores() + g.Where(random_flags(g, rng, 3), 0.0, fill),
        lambda: g.Where(random_flags(g, rng, 3), fill, g.scores()),
    ]
    layer = Checked(g.model(g.attend(rng.choice(forms)())))
    layer.run_each()
    assert layer.attentions == 1


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("is_causal", [True, False])
def test_the_operator_gets_only_the_padding_of_a_square_mask(is_causal, provider):
    g = Layer()
    square = g.causal() if is_causal else g.GreaterOrEqual(g.positions().unsqueeze(1), 0)
    model = g.model(g.Attention(g.q, g.k, g.v, g.And(square, g.keep())))
    model.opset_import[0].version = 23
    layer = Checked(model, provider)
    for batch, length in ((2, 5), (3, 19), (2, 1)):
        feeds = feeds_for(model, B=batch, S=length)
        feeds["keep"][..., 0] = True
        assert not layer.run(feeds).keys() & {"iota", "and"}


def test_two_half_precision_masks_add_up_in_the_type_of_the_scores():
    """Their sum would be -inf in float16, and the row NaN."""
    g = Layer()
    mask = g.Where(g.keep(), np.float16(0), np.float16(-65504)).to(np.float32)
    layer = Checked(g.model(g.attend(g.scores() + mask + mask)), tolerance=0.05)
    layer.run({**feeds_for(layer.model, B=2, S=5), "keep": np.zeros((2, 1, 1, 5), bool)})
    assert layer.attentions == 1


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("future", [-np.inf, LOWEST, -1e9])
def test_a_padded_row_weighs_the_padding_when_its_other_keys_are_hidden_deeper(future, provider):
    g = Layer()
    causal, keep = g.causal(), g.keep()
    forms = (g.scores() + g.Where(causal, 0.0, future), g.Where(causal, g.scores(), future))
    layer = Checked(g.model(*(g.attend(g.Where(keep, each, -1e9)) for each in forms)), provider)
    layer.run({**feeds_for(layer.model, B=1, S=5), "keep": np.arange(5).reshape(1, 1, 1, 5) >= 2})


def test_layers_share_one_bias():
    g = Layer()
    keep = g.keep()
    for _ in range(3):
        g.q = g.attend(g.scores() + g.Where(keep, 0.0, LOWEST))
    steps = Checked(g.model(g.q)).run(B=2, S=5)
    assert (steps["dense_attention"], steps["where"]) == (3, 1)


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(("axis", "is_grouped"), [(2, True), (1, False)])
def test_repeated_heads_are_not_copied(axis, is_grouped, provider):
    """Repeating the heads as a whole pairs them differently, so those copies stay."""
    g = Layer(groups=2)

    def repeated(x):
        return g.Reshape(g.Expand(x.unsqueeze(axis), [1, 2, 2, 1, 1]), g.Shape(g.q))

    g.k, g.v = repeated(g.k), repeated(g.v)
    layer = Checked(g.model(g.attend(g.scores()).transpose(0, 2, 1, 3)), provider)
    for steps in layer.run_each():
        assert layer.attentions == 1
        assert (steps["broadcast"] + steps["map"] == 0) == is_grouped


def test_one_key_head_serves_all():
    g = Layer(groups=1)
    for steps in Checked(g.model(g.attend(g.scores()))).run_each():
        assert steps.keys() == {"dense_attention", "permute"}


@pytest.mark.parametrize("provider", PROVIDERS)
def test_half_precision_with_a_float32_softmax(provider):
    g = Layer(np.float16)
    scores = g.qk() * 0.25 + g.Where(g.keep(), 0.0, -65504.0)
    layer = Checked(g.model(g.Softmax(scores.to(np.float32)).to(np.float16) @ g.v), provider, 4e-3)
    for batch, length in ((2, 5), (3, 19)):
        feeds = feeds_for(layer.model, B=batch, S=length)
        feeds["keep"][..., 0] = True
        steps = layer.run(feeds)
        assert layer.attentions == 1
        assert provider == CPU or steps.total() == 3  # the bias, and the output's transposition


def test_a_float64_softmax_keeps_its_precision():
    g = Layer()
    layer = Checked(g.model(g.Softmax(g.scores().to(np.float64)).to(np.float32) @ g.v))
    layer.run(B=2, S=5)
    assert "dense_attention(float64" in str(layer.session.explain())


def with_probabilities(g):
    weights = g.Softmax(g.scores())
    return weights @ g.v, weights


def with_scores(g):
    scores = g.scores()
    return g.attend(scores), g.ReduceMax(scores)


@pytest.mark.parametrize(
    ("outputs", "reason"),
    [
        (with_probabilities, "something else reads its scores or its probabilities"),
        (with_scores, "something else reads its scores or its probabilities"),
        (lambda g: [g.attend(g.Relu(g.scores()))], "cannot apply the"),
        (lambda g: [g.attend((g.qk() + g.input("bias", "S")) * 0.25)], "cannot apply the multiply"),
        (lambda g: [g.attend(g.input("bias", "S") - g.scores())], "cannot apply the subtract"),
        (lambda g: [g.attend(g.Where(g.keep(), g.scores(), np.nan))], "cannot apply the where"),
        (lambda g: [g.attend(g.qk() * 1e-30 * 1e-20 * 1e30)], "too far from 1"),
        (lambda g: [g.Softmax(g.scores(), axis=2) @ g.v], ""),
        (lambda g: [g.Softmax(g.scores()) * g.input("gate", "S") @ g.v], ""),
    ],
)
def test_look_alikes_stay_as_they_are(outputs, reason):
    g = Layer()
    layer = Checked(g.model(*outputs(g)))
    assert layer.run(B=2, S=5)["softmax"] == 1
    assert reason in layer.notes


@pytest.mark.sweep
def test_heads_that_the_kernels_cannot_take_stay_as_they_are():
    g = Layer()
    g.v = g.input("wide", "B", HEADS, "S", 264)
    layer = Checked(g.model(g.attend(g.scores())), CUDA)
    assert layer.run(B=2, S=5)["softmax"] == 1
    assert "not fused as attention, because its heads have 264 channels" in layer.notes
