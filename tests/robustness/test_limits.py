"""A model just within a limit runs, and one past it is refused before the work is done."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from gpurt import errors
from gpurt.graph import limits
from tests.support import CPU, assert_same, declare, make_model, parse_model, run, session, single_node

X = {"x": np.float32([1, -2])}


def nested(op, depth):
    """Adds 1 to `x` at the bottom. Each level depends on data, so each has plans of its own."""
    nodes = [helper.make_node("Add", ["x", "one"], [f"y{depth}"])]
    for level in reversed(range(depth)):
        outputs = [declare(f"y{level + 1}", np.float32)]
        if op == "If":
            other = helper.make_graph(
                [helper.make_node("Neg", ["x"], [f"n{level}"])], "", [], [declare(f"n{level}", np.float32)]
            )
            bodies = {"then_branch": helper.make_graph(nodes, "", [], outputs), "else_branch": other}
            nodes = [helper.make_node("If", ["go"], [f"y{level}"], **bodies)]
        else:
            inputs = [
                declare(f"i{level}", np.int64),
                declare(f"c{level}", bool),
                declare(f"s{level}", np.float32),
            ]
            body = helper.make_graph(nodes, "", inputs, [inputs[1], *outputs])
            nodes = [helper.make_node("Loop", ["count", "go", "x"], [f"y{level}"], body=body)]
    feeds = X | {"go": np.array(True), "count": np.array(1)}
    return make_model(nodes, feeds, ["y0"], {"one": np.float32(1)}), feeds


def calling(depth, calls):
    """Each function calls the next `calls` times, and the last negates."""
    model = make_model([helper.make_node("f0", ["x"], ["y"], "call", domain="local")], X, ["y"])
    model.opset_import.append(helper.make_opsetid("local", 1))
    for level in range(depth):
        op, domain, count = (f"f{level + 1}", "local", calls) if level < depth - 1 else ("Neg", "", 1)
        body = [helper.make_node(op, [f"v{i}"], [f"v{i + 1}"], domain=domain) for i in range(count)]
        model.functions.append(
            helper.make_function("local", f"f{level}", ["v0"], [f"v{count}"], body, model.opset_import)
        )
    return model


def with_sparse_weight(shape, indices, values=(5.0,)):
    model = make_model([helper.make_node("Neg", ["w"], ["y"])], {}, ["y"])
    tensors = numpy_helper.from_array(np.float32(values), "w"), numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*tensors, shape))
    return model


@pytest.mark.parametrize("op", ["If", "Loop"])
def test_nesting(op):
    assert_same(run(*nested(op, limits.MAX_NESTING), CPU), [X["x"] + 1])
    with pytest.raises(errors.Fail, match=f"{op} node .*'y0'.* subgraphs is 25, and the limit is 24"):
        session(nested(op, limits.MAX_NESTING + 1)[0], CPU)


def test_call_depth():
    assert_same(run(calling(limits.MAX_CALL_DEPTH, 1), X, CPU), [-X["x"]])
    with pytest.raises(errors.Fail, match=r"node 'call'.* calls is 2,000, and the limit is 100"):
        session(calling(2000, 1), CPU)


def test_calls_are_counted_before_they_are_inlined():
    with pytest.raises(errors.Fail, match=r"node 'call'.* inlined .* the limit is 4,194,304"):
        session(calling(60, 2), CPU)


def test_nesting_counts_through_calls():
    model = calling(30, 1)
    for function in model.functions:
        branch = helper.make_graph(function.node, "", [], [declare("v1", np.float32)])
        node = helper.make_node("If", ["v0"], ["out"], then_branch=branch)
        function.CopyFrom(
            helper.make_function("local", function.name, ["v0"], ["out"], [node], model.opset_import)
        )
    with pytest.raises(errors.Fail, match=r"node 'call'.* subgraphs is 30"):
        session(model, CPU)


def test_a_function_may_give_its_input_and_one_result_twice():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21, "local": 1]>
        g (float[2] x) => (float[2] a, float[2] b, float[2] c) { a, b, c = local.f(x) }
        <domain: "local", opset_import: ["": 21]> f (p) => (p, q, q) { q = Neg(p) }""")
    assert_same(run(model, X, CPU), [X["x"], -X["x"], -X["x"]])


def test_rank():
    x = np.float32([1, 2]).reshape(2, *[1] * (limits.MAX_RANK - 1))
    assert_same(run(*single_node("Tile", x, [2] + [1] * (x.ndim - 1)), CPU), [np.concatenate([x, x])])
    with pytest.raises(errors.Fail, match=r"Unsqueeze node 'node': the rank .* 33, and the limit is 32"):
        run(*single_node("Unsqueeze", x, [0]), CPU)
    with pytest.raises(errors.Fail, match="the rank of 'x0' is 33"):
        run(*single_node("Neg", x[None]), CPU)


def test_a_rank_that_doubles_with_each_node():
    nodes = [helper.make_node("Gather", [f"v{i}"] * 2, [f"v{i + 1}"]) for i in range(50)]
    with pytest.raises(errors.Fail, match="Gather node that makes 'v5'"):
        session(make_model(nodes, {"v0": np.zeros((1, 1), np.int64)}, ["v50"]), CPU)


@pytest.mark.parametrize("shape", [[2**20, 2**20], [0, 2**62]])
@pytest.mark.parametrize("constant", [(), (0,)])
def test_the_bytes_of_a_tensor(provider, shape, constant):
    with pytest.raises(errors.Fail, match=r"ConstantOfShape node 'node': .* the limit is 274,877,906,944"):
        run(*single_node("ConstantOfShape", shape, constant=constant), provider)


def test_the_number_of_sizes_that_an_operator_reads():
    with pytest.raises(errors.Fail, match=r"Reshape node 'node': .* is 65,537, and the limit is 65,536"):
        run(*single_node("Reshape", X["x"], np.ones(2**16 + 1, np.int64)), CPU)


def test_sparse_weights():
    assert_same(run(with_sparse_weight([2, 2], [[1, 0]]), {}, CPU), [np.float32([[0, 0], [-5, 0]])])
    with pytest.raises(errors.Fail, match=r"sparse weight 'w'.* the limit is 1,073,741,824"):
        session(with_sparse_weight([2**20, 2**20], [0]), CPU)
    for indices in ([4], [-1], [[0, 2]], [0, 1], [[0]]):
        with pytest.raises(errors.InvalidGraph, match="sparse weight 'w'"):
            session(with_sparse_weight([2, 2], indices), CPU)


def test_a_sparse_weight_opens_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.float32([5]).tofile("beside.bin")
    model = with_sparse_weight([2], [0])
    values = model.graph.sparse_initializer[0].values
    onnx.external_data_helper.set_external_data(values, "beside.bin")
    values.ClearField("raw_data")
    with pytest.raises(errors.InvalidGraph, match=r"'w' .* cannot be external"):
        session(model, CPU)


def test_a_cycle_names_a_node():
    with pytest.raises(errors.InvalidGraph, match="Relu node that makes 'a' is in a cycle"):
        session(parse_model("g (float[2] x) => (float[2] y) { a = Relu(a)  y = Add(x, a) }"), CPU)


@pytest.mark.parametrize(
    ("body", "culprit"),
    [
        ("wide = Expand(x, shape)  y = Neg(wide)", "Neg node"),  # a step
        ("y = Expand(x, shape)", "Expand node"),  # an output
        ("wide = Expand(one, shape)  folded = Exp(wide)  y = Add(x, folded)", "Exp node"),
    ],
)
def test_a_failed_allocation_names_the_node(monkeypatch, body, culprit):
    """With the limit lifted, these ask for more than any address space holds."""
    monkeypatch.setattr(limits, "MAX_TENSOR_BYTES", 2**62)
    weights = f"<int64[2] shape = {{{2**58}, 2}}, float one = {{1}}>"
    with pytest.raises(errors.Fail, match=f"{culprit} .*: out of host memory"):
        run(parse_model(f"g (float[2] x) => (float[a, b] y) {weights} {{ {body} }}"), X, CPU)


@pytest.mark.parametrize(
    ("op", "start", "operand"),
    [
        ("Add", "x", "one"),
        ("Add", "large", "one"),  # one lazy constant on another
        ("Add", "size", "one"),  # host values
        ("Reshape", "x", "rest"),
        ("Concat", "x", "empty"),
    ],
)
def test_long_chains_need_no_recursion(op, start, operand):
    count, feeds = 1500, [{"x": np.arange(size)} for size in (2, 3)]
    names = [start, *(f"v{index}" for index in range(count))]
    attributes = {"axis": 0} if op == "Concat" else {}
    nodes = [helper.make_node(op, [a, operand], [b], **attributes) for a, b in itertools.pairwise(names)]
    weights = {"one": [1], "rest": [-1], "empty": np.zeros(0, np.int64), "large": np.arange(2000)}
    ours = session(
        make_model([helper.make_node("Shape", ["x"], ["size"]), *nodes], feeds[0], names[-1:], weights), CPU
    )
    for each in feeds:
        first = (weights | each | {"size": np.array(each["x"].shape)})[start]
        assert_same(ours.run(None, each), [first + count * (op == "Add")])
