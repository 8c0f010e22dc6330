"""Outputs that their data sizes, and the kinds of attribute, for operators that the decorator declares."""

import warnings
from collections.abc import Sequence

import numpy as np
import onnx
import pytest
from numpy.typing import NDArray

import gpurt
from tests.custom.support import DOMAIN, model, session
from tests.support import CPU, assert_same

X = np.float32([3, -1, 4, -1, 5, -9])


def graph(node):
    return f"g (float[n] x) => (y) {{ y = my.{node} }}"


@pytest.mark.parametrize("length", ["6", "n"])
@pytest.mark.parametrize("inferred", [(None,), None])
def test_an_output_that_its_data_sizes(length, inferred, registry, provider):
    @registry.operator(DOMAIN, "Head", cuda=True, shape_inferrer=lambda node: [inferred])
    def head(x, unused=None, scale=None):
        return x[: int(x[0])] * scale

    body = 'a = Abs(x)  h = my.Head(a, "", two)  s = Shape(h)  y = Neg(h)'
    ours = session(registry, f"g (float[{length}] x) => (y, s) <float two = {{2}}> {{ {body} }}", provider)
    for count in (3, 3, 3, 5, 0, 1):
        x = np.float32([count, *X[1:]])
        assert_same(ours.run(None, {"x": x}), [-2 * abs(x[:count]), np.array([count])])


def test_outputs_of_other_types_than_the_input(registry, provider):
    inferrers = {
        "shape_inferrer": lambda node: [(None,), (None,), node.input_shapes[0]],
        "type_inferrer": lambda node: [node.input_types[0], np.int64, np.bool_],
    }

    @registry.operator(DOMAIN, "Positive", cuda=True, outputs=3, **inferrers)
    def positive(x):
        return x[x > 0], (x > 0).nonzero()[0], x > 0

    ours = session(registry, "g (float[n] x) => (y, at, m) { y, at, m = my.Positive(x) }", provider)
    assert_same(ours.run(None, {"x": X}), [X[::2], np.array([0, 2, 4]), X > 0])


def test_results_are_copied_and_checked_against_the_sizes_that_are_known(registry):
    reused = np.zeros((4, 2), np.float32)

    @registry.operator(DOMAIN, "Op", outputs=2, shape_inferrer=lambda node: [(None, 2), node.input_shapes[0]])
    def pairs(x):
        reused[:] = x[0]
        return reused[: int(x[0]), : int(x[1])], x

    ours = session(registry, "g (float[2] x) => (y, z) { y, z = my.Op(x) }", CPU)
    first, _ = (ours.run(None, {"x": np.float32([rows, 2])}) for rows in (3, 1))
    assert_same(first, [np.full((3, 2), 3, np.float32), np.float32([3, 2])])
    with pytest.raises(gpurt.Fail, match=r"returned the shape \[3, 1\] for 'y', which must be \[None, 2\]"):
        ours.run(None, {"x": np.float32([3, 1])})


def test_a_tensor_attribute_is_where_the_inputs_are(registry, provider):
    @registry.operator(DOMAIN, "Op", cuda=True)
    def affine(x, *, terms: NDArray[np.float32], shift: np.ndarray = X):
        assert type(terms) is type(shift) is type(x)
        return x * terms[:1] + shift

    ours = session(registry, graph("Op<terms = float[2] {2, 7}>(x)"), provider)
    with warnings.catch_warnings(action="error"):  # a capture that fails draws one
        for _ in range(3):
            assert_same(ours.run(None, {"x": X}), [3 * X])


def test_a_model_with_a_tensor_attribute_compiles_without_a_gpu(registry):
    @registry.operator(DOMAIN, "Op", cuda=True)
    def scaled(x, *, factor: np.ndarray):
        return x * factor

    options = gpurt.SessionOptions()
    options.register_custom_registry(registry)
    options.add_provider_for_devices([gpurt.get_virtual_device("sm_80")], {})
    source = model(graph("Op<factor = float {2}>(x)")).SerializeToString()
    compiled = gpurt.ModelCompiler(options, source, embed_compiled_data_into_model=True).compile_to_bytes()
    assert [node.op_type for node in onnx.load_from_string(compiled).graph.node] == ["Op"]


def test_each_kind_of_attribute_arrives_as_it_is_annotated(registry):
    seen = {}

    @registry.operator(DOMAIN, "Op")
    def record(
        x,
        *,
        on: bool,
        off=True,
        flags: Sequence[bool] = (),
        axes=(1, 2),
        limit: float | None = None,
        words: np.ndarray | None = None,
        tables: list[np.ndarray] = (),
    ):
        seen.update(locals())
        return x

    source = model(graph('Op<on = 1, off = 0, flags = [0, 1], words = string[1] {"a"}, __tool = 1>(x)'))
    source.graph.node[0].attribute.append(
        onnx.helper.make_attribute("tables", [onnx.numpy_helper.from_array(X)])
    )
    del source.opset_import[1]
    options = gpurt.SessionOptions()
    options.register_custom_registry(registry)
    gpurt.InferenceSession(source.SerializeToString(), options, [CPU]).run(None, {"x": X})
    plain = [seen[name] for name in ("on", "off", "flags", "axes", "limit")]
    assert repr(plain) == "[True, False, (False, True), (1, 2), None]"
    assert_same([seen["words"], *seen["tables"]], [np.array(["a"], object), X])
    assert not seen["tables"][0].flags.writeable


@pytest.mark.parametrize("attribute", ["flag = 2", "flag = 1.0", "table = 1"])
def test_an_attribute_of_another_kind_is_refused(attribute, registry):
    @registry.operator(DOMAIN, "Op")
    def identity(x, *, flag: bool = False, table: np.ndarray | None = None):
        return x

    with pytest.raises(gpurt.InvalidGraph, match=f"attribute '{attribute.split()[0]}' that can be"):
        session(registry, graph(f"Op<{attribute}>(x)"), CPU)
