"""A weight inside the model is read once, wherever in the model it lies."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import gpurt
from gpurt import errors
from gpurt.graph import protobuf_wire
from tests.support import CPU, assert_same, declare, make_model, run, session

TABLE = np.arange(1 << 21, dtype=np.float32).reshape(-1, 4)
FEEDS = {"i": np.array([1, -1])}
HOLDERS = ["initializer", "Constant", "If", "Constant in a Loop", "function", "call"]


def constant(name, tensor):
    return helper.make_node("Constant", [], [name], value=tensor)


def lookup(holder, table):
    table.name = "table"
    nodes, weights, functions = [helper.make_node("Gather", ["table", "i"], ["rows"])], [], []
    rows, yes = [onnx.ValueInfoProto(name="rows")], constant("yes", numpy_helper.from_array(np.array(True)))
    if holder in ("initializer", "If"):
        weights = [table]
    else:
        nodes.insert(0, constant("table", table))
    if holder == "If":
        taken, weights = helper.make_graph(nodes, "taken", [], rows, weights), []
        zeros = constant("rows", numpy_helper.from_array(np.zeros((2, 4), np.float32)))
        other = helper.make_graph([zeros], "other", [], rows)
        nodes = [yes, helper.make_node("If", ["yes"], ["result"], then_branch=taken, else_branch=other)]
    elif holder == "Constant in a Loop":
        inputs = [declare("n", np.int64, ()), declare("go", np.bool_, ()), declare("last", np.float32)]
        nodes.append(helper.make_node("Not", ["go"], ["stop"]))
        body = helper.make_graph(nodes, "body", inputs, [onnx.ValueInfoProto(name="stop"), *rows])
        zeros = constant("zeros", numpy_helper.from_array(np.zeros((2, 4), np.float32)))
        nodes = [yes, zeros, helper.make_node("Loop", ["", "yes", "zeros"], ["result"], body=body)]
    elif holder in ("function", "call"):
        given = {"table": table} if holder == "call" else {}
        if given:
            nodes[0].attribute[0].CopyFrom(helper.make_attribute_ref("value", onnx.AttributeProto.TENSOR))
            nodes[0].attribute[0].ref_attr_name = "table"
        opsets = [helper.make_opsetid("", 21)]
        functions = [helper.make_function("local", "f", ["i"], ["rows"], nodes, opsets, list(given))]
        nodes = [helper.make_node("f", ["i"], ["result"], domain="local", **given)]
    model = make_model(nodes, FEEDS, list(nodes[-1].output))
    model.graph.initializer.extend(weights)
    model.functions.extend(functions)
    model.opset_import.add(domain="local", version=1)
    return model


def listed(array):
    """With its values in `float_data` or its kin."""
    return helper.make_tensor("", helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, array.ravel())


def assert_is_held_once(source, config=None):
    tracemalloc.start()
    try:
        results = session(source, CPU, config).run(None, FEEDS)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_same(results, [TABLE[[1, -1]]])
    assert peak < 1.15 * TABLE.nbytes


@pytest.fixture(scope="module", autouse=True)
def imported():
    """What the first session imports is no part of a peak."""
    run(lookup("If", numpy_helper.from_array(TABLE[:2])), FEEDS, CPU)


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_weight_is_held_once_and_never_by_protobuf(tmp_path, holder):
    path = tmp_path / "model.onnx"
    onnx.save(lookup(holder, numpy_helper.from_array(TABLE)), path)
    with path.open("rb") as file:  # tracemalloc cannot see protobuf's memory
        assert len(protobuf_wire.split_weights(file)[0]) < 1000
    assert_is_held_once(path)
    assert_is_held_once(path.read_bytes())


@pytest.mark.parametrize("holder", ["initializer", "Constant"])
def test_a_session_that_also_compiles_holds_one_copy(tmp_path, holder):
    onnx.save(lookup(holder, numpy_helper.from_array(TABLE)), tmp_path / "model.onnx")
    assert_is_held_once(tmp_path / "model.onnx", {"ep.context_enable": "1"})


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.float16, np.int32, np.int64])
def test_a_weight_that_lists_its_values(tmp_path, dtype):
    table, path = TABLE[:500].repeat(8, 0).astype(dtype), tmp_path / "model.onnx"
    onnx.save(lookup("Constant", listed(table)), path)
    assert_same(run(path, FEEDS, CPU), [table[[1, -1]]])
    with path.open("rb") as file:
        assert len(protobuf_wire.split_weights(file)[1]) == (dtype in (np.float32, np.float64, np.complex64))


def test_raw_data_overrides_a_list():
    table = listed(TABLE[:1000])
    table.raw_data = (-TABLE[:1000]).tobytes()
    assert_same(run(lookup("Constant", table), FEEDS, CPU), [-TABLE[[1, 999]]])


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_weight_that_does_not_fit_its_shape_is_refused(holder):
    table = numpy_helper.from_array(TABLE[:1000])
    table.dims[0] += 1
    with pytest.raises(errors.InvalidGraph, match="'table' has 16000 bytes, but its shape needs 16016"):
        session(lookup(holder, table), CPU)


@pytest.mark.parametrize("holder", ["Constant in a Loop", "call"])
@pytest.mark.parametrize(("data_type", "cause"), [(0, "has no type"), (97, "97 is not a valid DataType")])
def test_a_tensor_of_no_known_type_is_refused(holder, data_type, cause):
    with pytest.raises(errors.InvalidGraph, match=cause):
        session(lookup(holder, onnx.TensorProto(data_type=data_type, raw_data=bytes(4))), CPU)


def test_subgraphs_nested_without_end_are_refused():
    def field(number, payload):
        return (
            protobuf_wire._encode_varint(number << 3 | 2)
            + protobuf_wire._encode_varint(len(payload))
            + payload
        )

    graph = field(5, numpy_helper.from_array(TABLE[:1000]).SerializeToString())
    for _ in range(2000):
        graph = field(1, field(5, field(6, graph)))  # a node, its attribute, and that one's graph
    with pytest.raises(errors.InvalidProtobuf, match="not an ONNX model"):
        gpurt.InferenceSession(field(7, graph), providers=[CPU])
