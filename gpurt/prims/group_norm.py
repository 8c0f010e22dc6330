"""Group norm over [images, channels, ...], in the form that suits the backend."""

from gpurt import dims, dtypes
from gpurt.dims import Dim
from gpurt.prims.normalization import normalize
from gpurt.prims.pointwise import widen
from gpurt.prims.tape import current_tape, record
from gpurt.prims.tensor import Node, Primitive, Tensor
from gpurt.prims.views import reshape

# For each channel, its group's mean and 1 / sqrt(variance + epsilon), both as [images, channels, 1, ...].
GROUP_STATISTICS = Primitive("group_statistics", None)


def group_normalize(x: Tensor, groups: Dim, epsilon: float) -> Tensor:
    """Returns the group norm of `x` with no scale or bias, in float32 or wider.

    With the statistics apart, the rest is elementwise: it takes any memory format and fuses onward.
    A backend that declines them gets a layer norm whose rows are the groups.
    """
    (images, channels, *pixels), wide = x.shape, dtypes.widened(x.dtype)
    attributes = {"groups": groups, "epsilon": epsilon}
    is_declined = current_tape().declines(Node(GROUP_STATISTICS, (x,), attributes, ""))
    if is_declined or x.constant is not None or x.size == 0:
        rows = reshape(x, (images, groups, channels // groups * dims.product(pixels)))
        return reshape(normalize(rows, None, None, epsilon=epsilon, center=True, dtype=wide), x.shape)
    by_channel = wide, (images, channels, *[1] * len(pixels))
    mean, inverse_deviation = record(GROUP_STATISTICS, [x], [by_channel] * 2, **attributes)
    return (widen(x) - mean) * inverse_deviation
