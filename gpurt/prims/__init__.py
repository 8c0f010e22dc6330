"""The primitives that every operator is written on, with their shape rules and numpy references."""

# ruff: noqa: F401
# mypy: implicit-reexport

from gpurt.prims.attention import (
    ATTENTION,
    AttentionInputs,
    AttentionSettings,
    UnfusedAttention,
    cached_attention,
)
from gpurt.prims.checks import (
    broadcast_shapes,
    common_type,
    expect,
    expect_one_of,
    expect_rank,
    expect_shape,
    expect_type,
    normal_axes,
    normal_axis,
)
from gpurt.prims.conversions import convert
from gpurt.prims.core import (
    BROADCAST,
    CAST,
    CONCAT,
    ELEMENTWISE,
    GATHER,
    IOTA,
    MAP,
    PERMUTE,
    REQUIRE,
    RESHAPE,
    SLICE,
    WHERE,
)
from gpurt.prims.gemm import MATMUL, QUANTIZED_MATMUL, dequantize, matmul, quantized_matmul, unpack_bits
from gpurt.prims.generic import REDUCE, SCAN, concat, gather, gather_at, iota, mean, reduce, running_sum
from gpurt.prims.normalization import NORMALIZE, SOFTMAX, inverse_deviation, normalize, softmax
from gpurt.prims.pointwise import (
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
from gpurt.prims.rotary import checked_positions, look_up_angles, rotate
from gpurt.prims.tape import known_dims, known_ints, known_value, literal, sizes
from gpurt.prims.tensor import LazyConstant, Node, Primitive, Tensor
from gpurt.prims.views import (
    broadcast,
    flip,
    narrow,
    permute,
    reshape,
    select,
    swap_axes,
    unpermuted,
    unreshaped,
    unsqueeze,
)
