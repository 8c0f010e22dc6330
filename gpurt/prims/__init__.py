"""The primitives that every operator is written on, with their shape rules and their numpy meaning."""

from gpurt.prims.attention import (
    ATTENTION,
    AttentionInputs,
    AttentionSettings,
    UnfusedAttention,
    cached_attention,
)
from gpurt.prims.checks import (
    common_type,
    expect,
    expect_rank,
    expect_shape,
    expect_type,
    normal_axes,
    normal_axis,
)
from gpurt.prims.conversions import convert
from gpurt.prims.generic import (
    CONCAT,
    GATHER,
    IOTA,
    REDUCE,
    SCAN,
    concat,
    gather,
    gather_at,
    iota,
    mean,
    reduce,
    running_sum,
)
from gpurt.prims.maps import (
    CAST,
    ELEMENTWISE,
    MAP,
    REQUIRE,
    WHERE,
    cast,
    clip,
    elementwise,
    equal,
    exp,
    full,
    log,
    maximum,
    minimum,
    require,
    round_to,
    scalar,
    sigmoid,
    sqrt,
    tanh,
    where,
    widen,
)
from gpurt.prims.products import MATMUL, QUANTIZED_MATMUL, dequantize, matmul, quantized_matmul, unpack_bits
from gpurt.prims.rotary import checked_positions, look_up_angles, rotate
from gpurt.prims.rows import NORMALIZE, SOFTMAX, inverse_deviation, normalize, softmax
from gpurt.prims.tape import known_dims, known_ints, known_value, literal, sizes
from gpurt.prims.tensor import Node, Primitive, Recipe, Tensor
from gpurt.prims.views import (
    BROADCAST,
    PERMUTE,
    RESHAPE,
    SLICE,
    broadcast,
    broadcast_shapes,
    flip,
    narrow,
    permute,
    reshape,
    swap_axes,
    unpermuted,
    unreshaped,
    unsqueeze,
)

__all__ = [
    "ATTENTION", "BROADCAST", "CAST", "CONCAT", "ELEMENTWISE", "GATHER", "IOTA", "MAP", "MATMUL",
    "NORMALIZE", "PERMUTE", "QUANTIZED_MATMUL", "REDUCE", "REQUIRE", "RESHAPE", "SCAN", "SLICE", "SOFTMAX",
    "WHERE", "AttentionInputs", "AttentionSettings", "Node", "Primitive", "Recipe", "Tensor",
    "UnfusedAttention", "broadcast", "broadcast_shapes", "cached_attention", "cast", "checked_positions",
    "clip", "common_type", "concat", "convert", "dequantize", "elementwise", "equal", "exp", "expect",
    "expect_rank", "expect_shape", "expect_type", "flip", "full", "gather", "gather_at",
    "inverse_deviation", "iota", "known_dims", "known_ints", "known_value", "literal", "log",
    "look_up_angles", "matmul", "maximum", "mean", "minimum", "narrow", "normal_axes", "normal_axis",
    "normalize", "permute", "quantized_matmul", "reduce", "require", "reshape", "rotate", "round_to",
    "running_sum", "scalar", "sigmoid", "sizes", "softmax", "sqrt", "swap_axes", "tanh", "unpack_bits",
    "unpermuted", "unreshaped", "unsqueeze", "where", "widen",
]  # fmt: skip
