"""Files that bend ONNX's rules, and that onnxruntime runs."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import gpurt
from tests.support import CPU, assert_matches_onnxruntime, assert_same, oracle_session, session

X = np.random.default_rng(0).normal(size=(1, 2, 2, 3)).astype(np.float32)
GAIN = np.float32([1, 2, 3])


def model(body, opsets='"": 21', inputs="", outputs="", **weights):
    graph = f"g (float[1, 2, 2, 3] x{inputs}) => (y{outputs}) {{ {body} }}"
    parsed = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> {graph}")
    parsed.graph.initializer.extend(numpy_helper.from_array(np.array(v), k) for k, v in weights.items())
    return parsed


def constant(value):
    return f"c = Constant<value = float {{{value}}}>()"


def branching(body):
    then = f"then_branch = a () => (float[1, 2, 2, 3] r) {{ {body} }}"
    return f"y = If<{then}, else_branch = b () => (float[1, 2, 2, 3] r) {{ r = Neg(x) }}>(yes)"


WITH_A_WARNING = [
    ("no attribute 'eps'", model("y = LayerNormalization<eps = 0.5>(x, g)", g=GAIN)),
    (
        "no attribute 'used_outputs'",
        model("y = SimplifiedLayerNormalization<used_outputs = 1>(x, g)", g=GAIN),
    ),
    ("no attribute 'eps'", model(branching("r = LayerNormalization<eps = 0.5>(x, g)"), g=GAIN, yes=True)),
    (
        "no attribute 'gamma'",
        model("t = Affine<gamma = 2>(x)  y = Affine<alpha = 2.0, gamma = 2>(t)", '"": 9'),
    ),
    ("import ai.onnx.ml", model("y = ai.onnx.ml.Binarizer(x)")),
    ("import ai.onnx.ml", model(branching("r = ai.onnx.ml.Binarizer(x)"), yes=True)),
    ("import ai.onnx,", model("y = Softmax(x)", '"com.microsoft": 1')),
    ("'c' is defined more than once", model(f"{constant(1)}  t = Add(x, c)  {constant(5)}  y = Mul(t, c)")),
    ("'c' is defined more than once", model(f"{constant(1)}  y = Add(x, c)", c=np.float32(7))),
    ("value from 'val'", model("c = Constant<val = float {2}>()  y = Add(x, c)")),
    ("value from 'value'", model("c = Constant<value = 1.5, value_int = 3>()  y = Add(x, c)")),
]
IN_SILENCE = [
    model("y = Relu<__origin = 1>(x)"),
    model('y = Mish<__origin = "fused">(x)'),
    model("y = LayerNormalization<stash_type = 0>(x, g)", g=GAIN),
    model("y = SimplifiedLayerNormalization<stash_type = 99>(x, g)", g=GAIN),
    model("y = Softmax(x)", '"ai.onnx": 11, "": 13'),
    model("y = Softmax(x)", '"": 13, "ai.onnx": 11'),
    model(f"{constant(2)}  y = Add(x, c)", inputs=", float c"),
    model("y = Attention<softmax_precision = 0>(x, x, x)", '"": 23'),
    model("y = Neg(x)", outputs=", x"),
    model("y = Squeeze(x, axes)", axes=[0, -4]),
    model("y = ReduceSum(x, axes)", axes=[1, 1, -1]),
    model("y = PRelu(x, slope)", slope=np.float32([2, 3]).reshape(2, 1, 1, 1)),
    *(
        model(f"y = MeanVarianceNormalization<across_channels = {a}, normalize_variance = {b}>(x)", '"": 8')
        for a, b in [(0, 0), (0, 1), (1, 1)]
    ),
]


@pytest.mark.parametrize(("message", "source"), WITH_A_WARNING)
def test_what_may_be_a_mistake_draws_one_warning(message, source):
    with pytest.warns(UserWarning, match=message) as caught:
        assert_matches_onnxruntime(source, {"x": X}, CPU, atol=1e-5)
    assert len(caught) == 1


@pytest.mark.parametrize("source", IN_SILENCE)
def test_the_rest_runs_in_silence(source):
    with warnings.catch_warnings(action="error"):
        assert_matches_onnxruntime(source, {"x": X}, CPU, atol=1e-5)


@pytest.mark.parametrize(
    "source",
    [
        model("y = Relu<_origin = 1>(x)"),
        model("c = Neg(x)  c = Neg(x)  y = Add(x, c)"),
        model("y = Neg(x)", ""),
    ],
)
def test_what_onnxruntime_refuses_is_still_refused(source):
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        oracle_session(source)
    with pytest.raises(gpurt.InvalidGraph):
        session(source, CPU)


def test_a_constant_that_is_also_an_input_can_be_fed():
    source = model(f"{constant(2)}  y = Add(x, c)", inputs=", float c")
    assert_matches_onnxruntime(source, {"x": X, "c": np.array(4, np.float32)}, CPU)


def test_large_weights_keep_their_own_bytes_when_one_is_redefined():
    ones = np.ones(1 << 15, np.float32)
    source = model("s = Sub(a, b)  y = ReduceMax<keepdims = 0>(s)", a=ones, b=2 * ones)
    source.graph.initializer.append(numpy_helper.from_array(9 * ones, "a"))
    with pytest.warns(UserWarning, match="'a' is defined more than once"):
        assert session(source, CPU).run(None, {"x": X}) == [7]


def test_a_nodes_name_need_not_be_utf8():
    data = model('["name"] y = Neg(x)').SerializeToString().replace(b"name", b"\xc3\xfb\xb3\xc6")
    assert_matches_onnxruntime(data, {"x": X}, CPU)


@pytest.mark.parametrize("is_node", [False, True])
def test_a_sparse_output(is_node, provider):
    values = numpy_helper.from_array(np.float32([1, 0, 2]), "s")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array([1, 2, 4])), [2, 3])
    source = model("y = Neg(x)")
    if is_node:
        source.graph.node.append(helper.make_node("Constant", [], ["s"], sparse_value=sparse))
    else:
        source.graph.sparse_initializer.append(sparse)
    source.graph.output.append(helper.make_sparse_tensor_value_info("s", onnx.TensorProto.FLOAT, [2, 3]))

    def facts(opened):
        declared, (result,) = opened.get_outputs()[1], opened.run(["s"], {"x": X})
        parts = result.values().tolist(), result.get_coo_data().indices().tolist(), result.dense_shape()
        return declared.type, declared.shape, *parts, result.data_type(), result.format.name

    ours = session(source, provider)
    assert facts(ours) == facts(oracle_session(source))
    assert_same(list(map(np.asarray, ours.run(None, {"x": X}))), [-X, np.float32([[0, 1, 0], [0, 2, 0]])])
