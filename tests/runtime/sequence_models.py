"""Seeded models over [batch, 8, length], whose layers shrink, grow and swap the two sizes that change."""

import numpy as np

from tests.exports.graphs import Graph
from tests.support import MICROSOFT

CHANNELS = 8
_END = 2**62


def _pick(rng, *options):
    return options[rng.integers(len(options))]


def _window(rng):
    taps = _pick(rng, 1, 2, 3)
    pads = [int(rng.integers(taps)) for _ in range(2)]
    return {"kernel_shape": [taps], "strides": [_pick(rng, 1, 2, 2, 3)], "pads": pads}


def convolution(g, x, rng):
    window, groups = _window(rng), _pick(rng, 1, 1, CHANNELS)
    weights = g.weight(CHANNELS, CHANNELS // groups, *window["kernel_shape"], scale=0.3)
    return _pick(rng, g.Conv, g.Conv, g.ConvTranspose)(x, weights, group=groups, **window)


def image_convolution(g, x, rng):
    """The batch is the image's height."""
    image = x.transpose(1, 0, 2).unsqueeze(0)
    y = g.Conv(image, g.weight(CHANNELS, CHANNELS, 3, 3, scale=0.1), strides=[2, 2], pads=[1] * 4)
    return g.Squeeze(y, [0]).transpose(1, 0, 2)


def pool(g, x, rng):
    return _pick(rng, g.MaxPool, g.AveragePool)(x, ceil_mode=_pick(rng, 0, 1), **_window(rng))


def part(g, x, rng):
    cuts = (1, _END, 1), (0, -1, 1), (0, _END, 2), (1, -1, 3), (-1, -_END, -2), (-2, _END, 1), (0, 3, 1)
    start, stop, step = _pick(rng, *cuts)
    return g.Slice(x, [start], [stop], [_pick(rng, 0, 2, 2)], [step])


def padding(g, x, rng):
    pads = [0, 0, _pick(rng, -1, 0, 2), 0, 0, _pick(rng, -1, 1)]
    return g.Pad(x, pads, mode=_pick(rng, "constant", "constant", "edge", "reflect"))


def rearrangement(g, x, rng):
    match rng.integers(4):
        case 0:
            return x.transpose(2, 1, 0)
        case 1:
            return x.transpose(1, 0, 2).reshape(1, CHANNELS, -1)
        case 2:
            return x.transpose(0, 2, 1).reshape(-1, CHANNELS, 1)
    return g.Concat(x, g.Neg(x), axis=_pick(rng, 0, 2))


def resizing(g, x, rng):
    scales = np.float32([1, 1, _pick(rng, 0.5, 2)])
    return g.Resize(x, None, scales, mode=_pick(rng, "nearest", "linear"))


def projection(g, x, rng):
    weights = g.weight(CHANNELS, CHANNELS, scale=0.3)
    if rng.integers(2):
        return weights @ x
    return (x.transpose(0, 2, 1) @ weights + g.weight(CHANNELS)).transpose(0, 2, 1)


def gram_matrix(g, x, rng):
    rows = x.transpose(0, 2, 1)
    return g.Tanh(x @ g.Tanh(rows @ x) if rng.integers(2) else g.Tanh(x @ rows) @ x)


def attention(g, x, rng):
    """The keys may be fewer than the queries."""
    queries, keys = (each.transpose(0, 2, 1).unsqueeze(1) for each in (x, _pick(rng, x, pool(g, x, rng))))
    weights = g.Softmax(queries @ keys.transpose(0, 1, 3, 2) * 0.25)
    return g.Squeeze(weights @ keys, [1]).transpose(0, 2, 1)


def reduction(g, x, rng):
    axes = _pick(rng, [0], [2], [2], [0, 2])
    y = g.Tanh(_pick(rng, g.ReduceMean, g.ReduceMax, g.ReduceL2)(x, axes=axes))
    return _pick(rng, y, x - y, x - y)


def normalization(g, x, rng):
    match rng.integers(4):
        case 0:
            return g.Softmax(x, axis=_pick(rng, 0, 1, 2))
        case 1:
            return g.Tanh(g.CumSum(x, _pick(rng, 0, 2), exclusive=_pick(rng, 0, 1)))
        case 2:
            return g.InstanceNormalization(x, g.weight(CHANNELS), g.weight(CHANNELS), epsilon=0.5)
    return g.LayerNormalization(x.transpose(0, 2, 1), g.weight(CHANNELS), epsilon=0.5).transpose(0, 2, 1)


def by_position(g, x, rng):
    """What exporters compute from the length."""
    length = x.size(2)
    positions = g.Range(0, length, 1)
    match rng.integers(5):
        case 0:
            return x + g.Sin(positions.to(g.dtype))
        case 1:
            return g.Gather(x, g.Range(0, length, 2), axis=2)
        case 2:
            return g.Slice(x, (length / 2).unsqueeze(0), [_END], [2])
        case 3:
            return g.TopK(x, ((length + 1) / 2).unsqueeze(0), outputs=2)[0]
    rows = x.transpose(0, 2, 1)
    mask = g.Where(g.LessOrEqual(positions, positions.unsqueeze(1)), 0.0, -np.inf)
    return (g.Softmax(rows @ x * 0.25 + mask) @ rows).transpose(0, 2, 1)


def sequence_operator(g, x, rng):
    rows = x.transpose(0, 2, 1)
    match rng.integers(4):
        case 0:
            keys = _pick(rng, x, part(g, x, rng)).transpose(0, 2, 1)
            y = g.MultiHeadAttention(rows, keys, keys, num_heads=2, domain=MICROSOFT)
            return y.transpose(0, 2, 1)
        case 1:
            weights = [g.weight(1, CHANNELS, CHANNELS, scale=0.3) for _ in range(2)]
            return g.Squeeze(g.RNN(rows, *weights, hidden_size=CHANNELS), [1]).transpose(0, 2, 1)
        case 2:
            return g.Tanh(g.Einsum(x, x, x, equation="bcn,bdn,adm->bcm") * 0.1)
    return g.Tile(x, _pick(rng, [2, 1, 1], [1, 1, 2]))


LAYERS = (
    *(convolution, convolution, image_convolution, pool, part, part, padding, rearrangement, resizing),
    *(projection, gram_matrix, attention, reduction, normalization, by_position, sequence_operator),
)


def sequence_model(seed, layers=4, dtype=np.float32):
    rng, g = np.random.default_rng(seed), Graph(dtype)
    x = g.input("x", "batch", CHANNELS, "length")
    for _ in range(layers):
        x = _pick(rng, *LAYERS)(g, x, rng)
    return g.model(x)
