"""The rotary embedding operators, which differ in how they find each token's angles."""

from collections.abc import Sequence

import numpy as np

from gpurt import dims, dtypes, errors
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor


def _as_heads(x: Tensor, head_size: Dim) -> Tensor:
    """Returns `x` as [B, S, heads, H], from [B, S, heads * H] or [B, heads, S, H]."""
    p.expect_type("the input", x, dtypes.FLOATS)
    if x.rank == 4:
        return p.swap_axes(x, 1, 2)
    p.expect(
        head_size > 0 and x.shape[2] % head_size == 0, f"{dims.show(x.shape)} does not divide into heads"
    )
    return p.reshape(x, (*x.shape[:2], x.shape[2] // head_size, head_size))


def _rope(x: Tensor, heads: Tensor, cos: Tensor, sin: Tensor, channels: Dim, interleaved: int) -> Tensor:
    """Rotates `heads` by `cos` and `sin` [B or 1, S, pairs], and returns them in the layout of `x`."""
    p.expect_shape("sin_cache", sin, cos.shape)
    p.expect(channels >= 0, "rotary_embedding_dim is negative")
    fits = channels % 2 == 0 and channels <= heads.shape[3] and channels // 2 <= cos.shape[-1]
    p.expect(
        fits, f"tables of shape {dims.show(cos.shape)} do not fit heads of shape {dims.show(heads.shape)}"
    )
    cos, sin = (p.unsqueeze(p.narrow(table, -1, 0, channels // 2), 2) for table in (cos, sin))
    rotated = p.rotate(heads, cos, sin, interleaved=bool(interleaved))
    return p.swap_axes(rotated, 1, 2) if x.rank == 4 else p.reshape(rotated, x.shape)


@operator("RotaryEmbedding", domain=MICROSOFT)
def microsoft_rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,  # has no effect in onnxruntime either
) -> Tensor:
    p.expect_rank("the input", x, 3, 4)
    p.expect_rank("cos_cache", cos_cache, 2)
    p.common_type([x, cos_cache, sin_cache])
    p.expect_type("position_ids", position_ids, dtypes.INT64)
    p.expect(num_heads > 0 or not rotary_embedding_dim, "rotary_embedding_dim needs num_heads")
    heads = _as_heads(
        x, x.shape[-1] // num_heads if num_heads and rotary_embedding_dim else 2 * cos_cache.shape[1]
    )
    if position_ids.rank < 2:
        if is_packed_batching:
            raise errors.NotImplemented("a packed batch needs a position for each token")
        position_ids = p.reshape(position_ids, (1, 1)) + p.iota(heads.shape[1])
    else:
        p.expect_shape("position_ids", position_ids, heads.shape[:2])
    cos, sin = p.look_up_angles(cos_cache, sin_cache, position_ids)
    return _rope(x, heads, cos, sin, rotary_embedding_dim or heads.shape[3], interleaved)


@operator("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    p.expect_rank("the input", x, 3, 4)
    p.expect(x.rank == 4 or num_heads > 0, "an input of rank 3 needs num_heads")
    p.expect_rank("cos_cache", cos_cache, 3 if position_ids is None else 2)
    p.common_type([x, cos_cache, sin_cache])
    heads = _as_heads(x, x.shape[-1] // max(num_heads, 1))
    if position_ids is not None:
        p.expect_shape("position_ids", position_ids, heads.shape[:2])
        cos_cache, sin_cache = p.look_up_angles(cos_cache, sin_cache, position_ids)
    return _rope(x, heads, cos_cache, sin_cache, rotary_embedding_dim or heads.shape[3], interleaved)


@operator("MRotaryEmbedding", domain=MICROSOFT)
def multimodal_rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    *,
    mrope_section: Sequence[int],
    interleaved: int = 0,
    is_packed_batching: int = 0,  # every token has its own positions anyway
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """M-RoPE: a token has positions in time, height and width, and each channel pair uses one of them."""
    p.expect_rank("the input", x, 3, 4)
    p.expect_rank("cos_cache", cos_cache, 2)
    p.expect_shape("sin_cache", sin_cache, cos_cache.shape)
    p.common_type([x, cos_cache, sin_cache])
    p.expect_type("position_ids", position_ids, dtypes.INT64)
    p.expect(num_heads > 0 or not rotary_embedding_dim, "rotary_embedding_dim needs num_heads")
    rows, width = cos_cache.shape
    heads = _as_heads(x, x.shape[-1] // num_heads if num_heads else 2 * width)
    p.expect_shape("position_ids", position_ids, (3, *heads.shape[:2]))
    channels = rotary_embedding_dim or heads.shape[3]
    p.expect(0 < channels <= 2 * width, f"tables of shape {dims.show(cos_cache.shape)} do not fit the heads")
    followed = p.literal(_mrope_axes(mrope_section, mrope_layout, int(channels) // 2))

    time, height, across = (p.permute(p.narrow(position_ids, 0, axis, 1), (1, 2, 0)) for axis in range(3))
    positions = p.where(p.equal(followed, 0), time, p.where(p.equal(followed, 1), height, across))
    cells = p.checked_positions(positions, cos_cache) * width + p.iota(followed.size)
    cos, sin = (p.widen(p.gather(p.reshape(each, (rows * width,)), cells)) for each in (cos_cache, sin_cache))
    if scale != 1:
        cos, sin = cos * scale, sin * scale
    return _rope(x, heads, cos, sin, channels, interleaved)


def _mrope_axes(sections: Sequence[int], layout: int, pairs: int) -> dtypes.NDArray:
    """Returns the position that each pair of channels uses: 0 for time, 1 for height or 2 for width."""
    fits = len(sections) == 3 and min(sections) >= 0 and sum(sections) == pairs
    p.expect(fits, f"mrope_section must be three counts that add up to {pairs}, not {list(sections)}")
    p.expect(layout in (0, 1), f"mrope_layout must be 0 or 1, not {layout}")
    if layout == 0:
        return np.arange(3).repeat(sections)
    followed = np.zeros(pairs, np.int64)
    for axis in (1, 2):
        followed[axis : 3 * sections[axis] : 3] = axis
    return followed
