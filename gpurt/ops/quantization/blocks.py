"""MatMulNBits and GatherBlockQuantized, the operators on block-quantized weights."""

from gpurt import dims, dtypes, errors
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import FLOAT32, UINT8
from gpurt.ops.quantization.affine import repeat_per_block
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor
from gpurt.prims.gemm import quantized_gather

_ACTIVATIONS = dtypes.HALVES | {FLOAT32}


def check_packing(bits: int, block_size: int) -> None:
    p.expect(bits in (2, 4, 8), f"bits must be 2, 4 or 8, not {bits}")
    is_power_of_two = block_size & (block_size - 1) == 0
    p.expect(
        block_size >= 16 and is_power_of_two, f"block_size must be a power of two from 16, not {block_size}"
    )


def _as_matrix(name: str, x: Tensor, rows: int, columns: int) -> Tensor:
    p.expect_shape(name, x, (rows, columns), (rows * columns,))
    return p.reshape(x, (rows, columns))


@operator("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # only permits lower precision
    weight_prepacked: int = 0,
) -> Tensor:
    if weight_prepacked:
        raise errors.NotImplemented("weight_prepacked is a layout private to onnxruntime; export without it")
    check_packing(bits, block_size)
    p.expect_type("A", a, _ACTIVATIONS)
    p.expect_type("B", b, UINT8)
    p.expect(a.rank > 0 and a.shape[-1] == K, f"A has shape {dims.show(a.shape)}, but K is {K}")
    shape = (*a.shape[:-1], N)
    if b.size == 0:
        y = p.full(shape, 0, a.dtype)
    else:
        blocks = dims.ceil_div(K, block_size)
        p.expect_shape("B", b, (N, blocks, block_size * bits // 8))
        p.expect_type("scales", scales, a.dtype)
        scales = _as_matrix("scales", scales, N, blocks)
        if zero_points is not None:
            p.expect_type("zero_points", zero_points, UINT8, a.dtype)
            width = dims.ceil_div(blocks * bits, 8) if zero_points.dtype == UINT8 else blocks
            zero_points = _as_matrix("zero_points", zero_points, N, width)
        rows = p.unsqueeze(a, 0) if a.rank == 1 else a
        if g_idx is None:
            y = p.quantized_matmul(rows, b, scales, zero_points, bits=bits)
        else:
            p.expect_shape("g_idx", g_idx, (K,), (blocks * block_size,))
            weights = p.dequantize(b, scales, zero_points, bits=bits, k=K, block_of=p.narrow(g_idx, 0, 0, K))
            y = p.cast(p.matmul(p.widen(rows), p.swap_axes(weights)), a.dtype)
        y = p.reshape(y, shape)
    if bias is None:
        return y
    p.expect_shape("bias", bias, (N,))
    return y + bias


@operator("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Tensor:
    is_packed, is_float = data.dtype == UINT8, data.dtype.name.startswith("float")
    if block_size or not is_float:
        check_packing(4 if is_float else bits, block_size)
    p.expect(
        is_packed or data.dtype not in dtypes.ARITHMETIC, f"data cannot be {dtypes.type_name(data.dtype)}"
    )
    p.expect(is_packed or is_float or bits == 4, f"bits must be 4 for 4-bit data, not {bits}")
    p.expect(data.rank > 1, f"data has shape {dims.show(data.shape)}, but needs two axes or more")
    p.expect_type("the indices", indices, dtypes.INDICES)
    p.expect_type("scales", scales, _ACTIVATIONS)
    along, blocked = p.normal_axis(gather_axis, data.rank), p.normal_axis(quantize_axis, data.rank)
    p.expect(along == 0 or not is_packed, "uint8 data is gathered along axis 0")
    shape = (*data.shape[:-1], data.shape[-1] * (8 // bits)) if is_packed else data.shape
    block = block_size or shape[blocked]
    block_shape = (*shape[:blocked], (shape[blocked] + block - 1) // block, *shape[blocked + 1 :])
    scales = p.broadcast(scales, block_shape) if is_float else scales
    p.expect_shape("scales", scales, block_shape)
    if zero_points is not None:
        p.expect(not is_float, "float data takes no zero points")
        p.expect_type("zero_points", zero_points, data.dtype)
        packed_shape = (*block_shape[:-1], (block_shape[-1] * bits + 7) // 8)
        p.expect_shape("zero_points", zero_points, packed_shape if is_packed else block_shape)
    is_embedding = (
        is_packed and data.rank == 2 and blocked == 1 and dims.always_multiple(shape[1], block_size)
    )
    if is_embedding and data.size != 0 and indices.constant is None:
        packed = p.reshape(data, (*block_shape, block_size * bits // 8))
        return quantized_gather(indices, packed, scales, zero_points, bits=bits)

    inside = (indices >= -shape[along]) & (indices < shape[along])
    rows = p.where(inside, p.where(indices < 0, indices + shape[along], indices), 0)

    def gather_as_float32(table: Tensor, at: Tensor, width: Dim) -> Tensor:
        if table.dtype not in dtypes.ARITHMETIC:  # the narrowest type that holds it exactly
            table = p.convert(table, dtypes.FLOAT16 if is_float else dtypes.INT8)
        found = p.gather(table, at, along)
        return p.cast(p.unpack_bits(found, bits, width) if table.dtype == UINT8 else found, FLOAT32)

    def gather_block_parameter(table: Tensor) -> Tensor:
        if along == blocked:
            return gather_as_float32(table, rows / block, block_shape[-1])
        axis = blocked if blocked < along else blocked + indices.rank - 1
        return repeat_per_block(gather_as_float32(table, rows, block_shape[-1]), axis, shape[blocked], block)

    values = gather_as_float32(data, rows, shape[-1])
    if zero_points is not None:
        values = values - gather_block_parameter(zero_points)
    elif is_packed:
        values = values - 2 ** (bits - 1)
    # An index out of range gives zeros, as in onnxruntime.
    inside = p.reshape(inside, (*indices.shape, *[1] * (data.rank - along - 1)))
    return p.cast(p.where(inside, values * gather_block_parameter(scales), 0), scales.dtype)
