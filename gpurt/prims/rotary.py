"""Rotary position embedding (RoPE), written so that its arithmetic fuses into one elementwise kernel."""

from gpurt.prims.generic import concat, gather
from gpurt.prims.pointwise import cast, require, widen
from gpurt.prims.tape import literal
from gpurt.prims.tensor import Tensor
from gpurt.prims.views import flip, narrow, reshape, unsqueeze


def checked_positions(positions: Tensor, table: Tensor) -> Tensor:
    """Passes position ids through, and fails the run if one is not a row of the rotary `table`."""
    inside = (positions >= 0) & (positions < table.shape[0])
    return require(positions, inside, "a position id is outside the rotary tables")


def look_up_angles(cos: Tensor, sin: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    positions = checked_positions(positions, cos)
    return gather(cos, positions), gather(sin, positions)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool) -> Tensor:
    """Applies RoPE to pairs of channels along the last axis. `cos` and `sin` hold one angle for each pair."""
    *leading, channels = x.shape
    count = cos.shape[-1]
    axis = -1 if interleaved else -2
    pairs = reshape(
        narrow(x, -1, 0, 2 * count), (*leading, count, 2) if interleaved else (*leading, 2, count)
    )
    cos, sin = widen(unsqueeze(cos, axis)), widen(unsqueeze(sin, axis))
    signs = literal([-1, 1] if interleaved else [[-1], [1]], sin.dtype)
    rotated = cast(widen(pairs) * cos + widen(flip(pairs, axis)) * (sin * signs), x.dtype)
    return concat(
        [reshape(rotated, (*leading, 2 * count)), narrow(x, -1, 2 * count, channels - 2 * count)], -1
    )
