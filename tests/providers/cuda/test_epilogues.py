"""The chains that cuBLASLt's epilogue takes, and those that it must not."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import gpurt
from tests.gemm.layers import BF16, F16, F32, F64, assert_close
from tests.support import CUDA, parse_model

ROWS, K, COLUMNS = 40, 24, 16
NUMBERS = {"zero": 0, "half": 0.5, "one": 1, "three": 3, "slope": np.sqrt(2 / np.pi), "cubic": 0.044715}
TANH_GELU = """
    z = Add(p, bias)  cube = Pow(z, three)  bent = Mul(cube, cubic)  sum = Add(z, bent)
    inner = Mul(sum, slope)  t = Tanh(inner)  gate = Add(t, one)  h = Mul(z, half)  y = Mul(h, gate)
"""
FOLDED = [
    "y = Add(p, bias)",
    "y = Sub(p, bias)",
    "y = Sub(bias, p)",
    "y = Div(p, three)",
    "y = Add(r, p)",
    "z = Add(bias, p)  y = Add(z, r)",
    "z = Add(p, bias)  y = Mul(half, z)",
    "z = Mul(r, three)  s = Sub(p, z)  y = Add(s, bias)",
    "y = Add(p, table)",
]
GELUS = ['y = Gelu<approximate="tanh">(p)', 'z = Add(p, bias)  y = Gelu<approximate="tanh">(z)', TANH_GELU]
DECLINED = {
    "z = Add(p, bias)  y = Relu(z)": "more than a scale",
    "y = Gelu(p)": "more than a scale",
    TANH_GELU.replace("cubic", "half"): "more than a scale",
    "y = Mul(p, zero)": "more than a scale",
    "z = Add(p, r)  y = Sub(z, r)": "more than a scale",
    "y = Mul(p, bias)": "more than a scale",
    "y = Add(p, column)": "adds more than a constant row",
    "z = Add(p, bias)  y = Mul(z, three)": "more than a scale",
    "z = Add(p, bias)  s = Softmax(p)  y = Concat<axis=0>(z, s)": "several results",
    "s = Softmax(p)  y = Add(p, s)": "something else reads",
}


def check(body, dtype, columns=COLUMNS, options=None, rounding=None):
    """Compares with ONNX's evaluator in float64, and gives the plan."""
    rng = np.random.default_rng(0)
    shapes = {"x": (2, ROWS, K), "r": (2, ROWS, columns), "table": (2, ROWS, columns)}
    shapes |= {"w": (K, columns), "bias": (columns,), "column": (ROWS, 1)}
    values = {name: rng.normal(0, 0.5, shape).astype(dtype) for name, shape in shapes.items()}
    values |= {name: np.array(number, dtype) for name, number in NUMBERS.items()}
    values["x"][1, 1, 1] = np.nan

    def in_type(kind):
        name = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(kind)).lower()
        model = parse_model(f"g ({name}[?,?,?] x, {name}[?,?,?] r) => (y) {{ p = MatMul(x, w)  {body} }}")
        arrays = {name: value.astype(kind) for name, value in values.items()}
        feeds = {name: arrays.pop(name) for name in "xr"}
        model.graph.initializer.extend(numpy_helper.from_array(each, name) for name, each in arrays.items())
        return model, feeds

    model, feeds = in_type(F64)
    with np.errstate(invalid="ignore"):
        (expected,) = ReferenceEvaluator(model).run(None, feeds)
    model, feeds = in_type(dtype)
    ours = gpurt.InferenceSession(model.SerializeToString(), providers=[(CUDA, options or {})])
    (actual,) = ours.run(None, feeds)
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    known = ~np.isnan(expected)
    assert_close(actual[known].astype(rounding or dtype), expected[known], rounding or dtype)
    return ours.explain().plans[0]


def is_one_call(plan):
    return [step.partition("[")[0] for step in plan.steps] == ["cublasLtMatmul"]


@pytest.mark.parametrize("dtype", [F16, BF16, F32], ids=str)
@pytest.mark.parametrize("body", FOLDED)
def test_a_weighted_sum_is_folded(body, dtype):
    assert is_one_call(check(body, dtype))


@pytest.mark.parametrize("body", GELUS)
def test_the_tanh_form_of_gelu_is_folded(body):
    assert is_one_call(check(body, F16))
    assert is_one_call(check(body, BF16))
    assert is_one_call(check(body, F32, options={"use_tf32": "1"}, rounding=F16))


@pytest.mark.parametrize(("dtype", "columns"), [(F64, COLUMNS), (F16, 7)], ids=str)
def test_any_gemm_takes_a_scale_and_a_residual(dtype, columns):
    assert is_one_call(check("z = Mul(p, three)  y = Sub(z, r)", dtype, columns))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("body", "dtype", "columns", "reason"),
    [
        *((body, F32, COLUMNS, reason) for body, reason in DECLINED.items()),
        (GELUS[0], F32, COLUMNS, "does not promise a tanh"),
        (FOLDED[0], F32, 7, "rows and columns of 16 bytes"),
        (FOLDED[0], F64, COLUMNS, "up to 32 bits"),
    ],
)
def test_what_the_library_would_get_wrong_stays_apart(body, dtype, columns, reason):
    assert any(reason in note for note in check(body, dtype, columns).notes)
