"""GEMMs whose operands reach past 2^31 elements."""

import numpy as np
import pytest
from onnx import helper

import gpurt
from tests.gemm.layers import F16, F64, assert_close
from tests.support import CUDA, MICROSOFT, make_model, parse_model, session


@pytest.mark.parametrize(("name", "dtype"), [("float16", F16), ("int8", np.dtype(np.int8))])
def test_rows_that_lie_far_apart(name, dtype):
    """Three rows of a huge table, the only ones that are ever touched, times their own transpose."""
    step, width = 2**24 + 1, 64
    table = gpurt.OrtValue.ortvalue_from_shape_and_type([2 * step + 1, width], dtype, "cuda")
    rows = np.random.default_rng(0).integers(-1, 2, (3, width)).astype(dtype)
    fill = session(parse_model(f"g ({name}[w] x) => ({name}[w] y) {{ y = Identity(x) }}"), CUDA)
    binding = fill.io_binding()
    for index, row in enumerate(rows):
        binding.bind_cpu_input("x", row)
        binding.bind_output("y", "cuda", 0, dtype, row.shape, table.data_ptr() + index * step * row.nbytes)
        fill.run_with_iobinding(binding)
    model = parse_model(f"""g ({name}[r, w] x) => ({name}[3, 3] y)
        <int64[1] zero = {{0}}, int64[1] end = {{9000000000}}, int64[1] step = {{{step}}}> {{
        a = Slice(x, zero, end, zero, step)  b = Transpose(a)  y = MatMul(a, b)
    }}""")
    (y,) = session(model, CUDA).run(None, {"x": table})
    np.testing.assert_array_equal(y, rows.astype(F64) @ rows.T.astype(F64))


@pytest.mark.sweep
@pytest.mark.parametrize(("is_quantized", "rows"), [(False, 1), (True, 1), (True, 9)])
def test_huge_weights(is_quantized, rows):
    """Each column is one value throughout, which keeps the model and the oracle small."""
    random, k, columns = np.random.default_rng(0), 4096, 2**19 + 40
    x, integers = random.normal(1, 1, (rows, k)).astype(F16), random.integers(0, 256, columns, np.uint8)
    values = (integers.astype(F64) - 128) / 128
    if is_quantized:
        constants = {"values": integers.reshape(-1, 1, 1), "shape": np.array([1, 8, 512])}
        constants["scales"] = np.full((columns, 8), 1 / 128, F16)
        form = {"domain": MICROSOFT, "K": k, "N": columns, "bits": 8, "block_size": 512}
        matmul = helper.make_node("MatMulNBits", ["x", "w", "scales"], ["y"], **form)
    else:
        constants = {"values": values.astype(F16)[None], "shape": np.array([k, 1])}
        matmul = helper.make_node("MatMul", ["x", "w"], ["y"])
    model = make_model(
        [helper.make_node("Expand", ["values", "shape"], ["w"]), matmul], {"x": x}, ["y"], constants
    )
    (y,) = session(model, CUDA).run(None, {"x": x})
    assert_close(y, x.astype(F64).sum(1, keepdims=True) * values, F16)
