"""Schemas, their lookup, the rules of registration, and its events."""

import numpy as np
import pytest

import gpurt
from gpurt import errors
from gpurt.plugins import Attribute, KernelDescription, OperatorSchema, Parameter
from tests.custom.support import DOMAIN, define, describe, model, session
from tests.support import CPU

ONE_NODE = "g (float[2] x) => (float[2] y) { y = my.Op(x) }"


def constant_kernel(value):
    return lambda info: lambda x: np.full_like(x, value)


@pytest.mark.parametrize(
    ("version", "baseline", "schema", "cause"),
    [
        (2, 2, OperatorSchema("Op"), "baseline"),
        (2, 0, OperatorSchema("Op", 3), "above 2"),
        (1, 0, OperatorSchema("Op", default_attributes={"k": 1}), "default"),
        (
            1,
            0,
            OperatorSchema("Op", attributes=[Attribute("k", int, True)], default_attributes={"k": 1}),
            "default",
        ),
        (
            1,
            0,
            OperatorSchema("Op", attributes=[Attribute("k", list[int])], default_attributes={"k": [1.5]}),
            "default",
        ),
        (1, 0, OperatorSchema("Op", attributes=[Attribute("k", complex)]), "attribute cannot be"),
        (1, 0, OperatorSchema("Op", inputs=[Parameter("T", "variadic"), Parameter()]), "variadic"),
    ],
)
def test_bad_operator_sets_leave_nothing_behind(registry, version, baseline, schema, cause):
    with pytest.raises(errors.InvalidArgument, match=cause):
        registry.register_operator_set_schema(DOMAIN, version, baseline, [OperatorSchema("Fine"), schema])
    registry.register_operator_set_schema(DOMAIN, 1, 0, [OperatorSchema("Fine")])


def test_repeats(registry):
    first = OperatorSchema("Op", attributes=[Attribute("k", int, required=True)])
    with pytest.warns(UserWarning, match="first stays"):
        registry.register_operator_set_schema(DOMAIN, 1, 0, [first, OperatorSchema("Op")])
    with pytest.raises(errors.InvalidGraph, match="'k' is required"):
        session(registry, ONE_NODE, CPU)
    with pytest.raises(errors.InvalidArgument, match="registered already"):
        registry.register_operator_set_schema(DOMAIN, 1, 0, [])


@pytest.mark.parametrize(
    ("imported", "expected"), [(1, None), (2, 2), (3, 2), (4, 4), (5, 4), (8, 4), (9, 9), (10, 9), (11, None)]
)
def test_lookup_through_baselines(registry, imported, expected):
    registry.register_operator_set_schema(DOMAIN, 4, 0, [OperatorSchema("Op", 2), OperatorSchema("Op", 4)])
    registry.register_operator_set_schema(DOMAIN, 7, 4, [OperatorSchema("Other", 6)])
    registry.register_operator_set_schema(DOMAIN, 10, 7, [OperatorSchema("Op", 9)])
    for version in (2, 4, 9):
        registry.register_operator_kernel(describe(CPU, version=version), constant_kernel(version))
    if expected is None:
        with pytest.raises(errors.NotImplemented, match="no schema in this opset"):
            session(registry, ONE_NODE, CPU, imported)
    else:
        assert (
            session(registry, ONE_NODE, CPU, imported).run(None, {"x": [0, 0]})[0].tolist() == [expected] * 2
        )


def test_a_kernel_ends_where_its_schema_changes(registry):
    registry.register_operator_set_schema(DOMAIN, 3, 0, [OperatorSchema("Op", 1), OperatorSchema("Op", 3)])
    registry.register_operator_kernel(describe(CPU), constant_kernel(1))
    assert session(registry, ONE_NODE, CPU, 2).run(None, {"x": [0, 0]})[0].tolist() == [1, 1]
    with pytest.raises(errors.NotImplemented, match="does not serve opset 3"):
        session(registry, ONE_NODE, CPU, 3)


def test_standard_schemas_come_last_and_custom_kernels_first(registry):
    seen = []
    graph = "g (float[2] x, double[2] d) => (float[2] y, double[2] e) { y = LeakyRelu(x)  e = LeakyRelu(d) }"
    description = describe(CPU, "LeakyRelu", 16, "", type_constraints={"T": [np.float32]})
    registry.register_operator_kernel(description, lambda info: seen.append(info.attributes) or np.negative)
    y, e = session(registry, graph, CPU).run(None, {"x": [1, -2], "d": [1, -100]})
    assert y.tolist() == [-1, 2] and e.round(3).tolist() == [1, -1]
    assert seen == [{"alpha": pytest.approx(0.01)}]
    registry.register_operator_set_schema("", 21, 20, [OperatorSchema("LeakyRelu", 21)])
    with pytest.raises(errors.NotImplemented, match="no provider takes"):
        session(registry, graph, CPU)


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("y = my.Op(x, x, x)", "3 inputs"),
        ('y = my.Op("", x)', "input 0 is required"),
        ("y = my.Op(i)", r"does not allow tensor\(int64\)"),
        ("y = my.Op(x, h)", r"does not allow tensor\(float16\)"),
        ("y = my.Op(h)", "is declared float32"),
        ("y = my.Op<k=1.5>(x)", "no attribute 'k'"),
    ],
)
def test_nodes_are_checked_against_their_schema(registry, node, cause):
    inputs = [Parameter(), Parameter("T", "optional")]
    schema = OperatorSchema(
        "Op", 1, inputs, type_constraints={"T": [np.float32, np.float16]}, attributes=[Attribute("k", int)]
    )
    define(registry, CPU, np.negative, schema=schema)
    with pytest.raises(errors.InvalidGraph, match=cause):
        session(registry, f"g (float[2] x, int64[2] i, float16[2] h) => (float[2] y) {{ {node} }}", CPU)


@pytest.mark.parametrize(("size", "calls"), [("2", ["types", "shapes"]), ("n", ["types"])])
def test_the_shape_inferrer_runs_second_and_only_on_known_shapes(registry, size, calls):
    log = []
    registry.register_operator_set_schema(
        DOMAIN, 1, 0, [OperatorSchema("Op", outputs=[Parameter("U")])],
        lambda node: log.append("types") or [np.int32], lambda node: log.append("shapes") or [(5,)],
    )  # fmt: skip
    registry.register_operator_kernel(
        describe(CPU, allow_dynamic_input_shapes=True), lambda _: lambda x: np.int32([1] * 5)
    )
    loaded = session(registry, f"g (float[{size}] x) => (y) {{ t = my.Op(x)  y = Neg(t) }}", CPU)
    assert log == calls and loaded.get_outputs()[0].type == "tensor(int32)"
    assert loaded.run(None, {"x": [1, 2]})[0].tolist() == [-1] * 5


@pytest.mark.parametrize("which", ["type", "shape"])
def test_a_failing_inferrer(registry, which):
    registry.register_operator_set_schema(
        DOMAIN, 1, 0, [OperatorSchema("Op")], **{f"{which}_inferrer": lambda _: 1 / 0}
    )
    with pytest.raises(errors.Fail, match=f"the {which} inferrer of the Op node .* raised ZeroDivisionError"):
        session(registry, ONE_NODE, CPU)


def test_bad_kernels(registry):
    register, factory = registry.register_operator_kernel, constant_kernel(0)
    with pytest.raises(errors.InvalidArgument, match="execution type"):
        register(KernelDescription(DOMAIN, "Op", execution_type=3), factory)
    with pytest.raises(errors.InvalidArgument, match="shape inferrer"):
        register(describe(CPU, allow_dynamic_input_shapes=True), factory, lambda node: [])
    for not_a_tensor in ("seq(tensor(float))", list, dict):
        with pytest.raises(errors.NotImplemented, match="tensor element types"):
            register(describe(CPU, type_constraints={"T": [not_a_tensor]}), factory)
    with pytest.raises(TypeError):  # the flags are keywords, since their order upstream is not one
        register(describe(CPU), factory, None, True)
    register(describe(CPU, type_constraints={"T": [np.float32, np.int8]}), factory)
    register(describe(CPU, type_constraints={"T": [np.float16]}), factory)
    for is_internal in (False, True):
        with pytest.raises(errors.InvalidArgument, match="already has a kernel"):
            register(
                describe(CPU, type_constraints={"T": [np.int8]}), factory, is_internal_operator=is_internal
            )


def test_duplicates_across_a_sessions_registries(registry):
    options = gpurt.SessionOptions()
    for each in (registry, gpurt.CustomRegistry()):
        each.operator(DOMAIN, "Op")(lambda x: x)
        options.register_custom_registry(each)
    with pytest.raises(errors.InvalidArgument, match="my::Op 1 is registered already"):
        gpurt.InferenceSession(model(ONE_NODE).SerializeToString(), options)


@pytest.fixture
def events():
    received = []
    gpurt.add_telemetry_listener(received.append)
    yield received
    gpurt.remove_telemetry_listener(received.append)
    gpurt.enable_telemetry_events()


def test_events(registry, events):
    attributes = [Attribute("a", int), Attribute("b", str), Attribute("c", float)]
    schema = OperatorSchema("Op", 1, [Parameter()] * 2, [Parameter()], {"T": [np.int8]}, attributes, {"a": 1})
    with pytest.raises(errors.InvalidArgument):  # an event is sent even so
        registry.register_operator_set_schema(DOMAIN, 1, 1, [schema, OperatorSchema("Second")])
    registry.register_operator_kernel(describe(CPU), constant_kernel(0))
    registry.register_operator_kernel(
        describe(CPU, "Internal"), constant_kernel(0), is_internal_operator=True
    )
    counts = {
        "inputCount": 2,
        "outputCount": 1,
        "typeConstraintCount": 1,
        "attributeCount": 3,
        "defaultAttributeCount": 1,
    }
    assert [event.name for event in events] == ["RegisterOperatorSetSchema"] * 2 + ["RegisterOperatorKernel"]
    assert events[0].fields == {"name": "Op", **counts}
    assert events[2].fields == {"name": "Op", "domain": DOMAIN, "executionType": 1}
    assert len({(event.schema_version, event.session_id) for event in events}) == 1


def test_events_can_be_switched_off(registry, events):
    gpurt.disable_telemetry_events()
    registry.operator(DOMAIN, "Quiet")(lambda x: x)
    gpurt.enable_telemetry_events()
    registry.operator(DOMAIN, "Heard")(lambda x: x)
    assert [event.fields["name"] for event in events] == ["Heard", "Heard"]
