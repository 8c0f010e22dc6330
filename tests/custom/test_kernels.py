"""Custom kernels on numpy and on CuPy, inside plans and outside them."""

import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpurt
from gpurt.plugins import Attribute, OperatorSchema, Parameter
from tests import emulator
from tests.custom.support import DOMAIN, define, describe, groups, like_first, session
from tests.support import CPU, CUDA, assert_same

SANDWICH = "g (float[n] x) => (float[n] y) { a = Neg(x)  b = my.Op(a)  y = Abs(b) }"
FUSED, SPLIT = [["Neg", "Op", "Abs"]], [["Neg"], ["Op"], ["Abs"]]
X = np.float32([1, -2, 3, 4])


@pytest.fixture(params=[True, False], ids=["fused", "alone"])
def supports_graph(request):
    return request.param


def test_the_decorator(registry, provider):
    @registry.operator(DOMAIN, "Op", cuda=True)
    def shifted(x, extra=None, *, by: float, times=2, info: gpurt.KernelInfo):
        return x * times + by + float(info.get_config_entries()["offset"]) + (0 if extra is None else extra)

    graph = "g (float[n] x) => (float[n] y) { a = my.Op<by=0.5>(x)  y = my.Op<by=1.0, times=3>(a, x) }"
    loaded = session(registry, graph, provider, version=5, offset="10")
    assert groups(loaded) == [["Op", "Op"]] and loaded.explain().placements[0].provider == provider
    for size in (4, 4, 4, 2, 0, 3, 4):
        assert_same(
            loaded.run(None, {"x": X[:size] * size}),
            [(X[:size] * size * 2 + 10.5) * 3 + 11 + X[:size] * size],
        )


def test_an_operator_with_only_a_numpy_kernel_runs_between_gpu_nodes(registry):
    registry.operator(DOMAIN, "Op")(lambda x: np.sort(x))
    loaded = session(registry, SANDWICH, CUDA)
    assert [each.provider for each in loaded.explain().placements] == [CUDA, CPU, CUDA]
    assert_same(loaded.run(None, {"x": X}), [abs(np.sort(-X))])


@pytest.mark.emulated
def test_a_capturable_kernel_keeps_a_run_one_graph_launch(registry, supports_graph):
    import cupy

    calls = []
    define(
        registry,
        CUDA,
        lambda x: calls.append(cupy.cuda.get_current_stream().ptr) or (x + 1) * (x - 2),
        supports_graph=supports_graph,
    )
    loaded = session(registry, SANDWICH, CUDA)
    assert groups(loaded) == (FUSED if supports_graph else SPLIT)
    for step in range(5):
        litter = [cupy.full(4, np.nan, "float32") for _ in range(8)]  # takes whatever a shared pool has free
        with emulator.measure() as run:
            assert_same(loaded.run(None, {"x": X + step}), [abs((1 - X - step) * (-X - step - 2))])
        assert all(cupy.isnan(each).get().all() for each in litter)
    assert (run.graph_launches, run.graph_captures, run.allocations) == (1 if supports_graph else 2, 0, 0)
    assert len(calls) == (2 if supports_graph else 5) and 0 not in calls


@pytest.mark.parametrize("habit", ["waits", "runs a session"])
def test_a_kernel_that_cannot_be_captured_runs_directly_with_a_warning(registry, habit):
    inner = session(gpurt.CustomRegistry(), "g (float[1] x) => (float[1] y) { y = Neg(x) }", CUDA)
    numbers = []

    def kernel(x):
        return x + float(x.get()[0] if habit == "waits" else inner.run(None, {"x": numbers[-1:]})[0][0])

    define(registry, CUDA, kernel, supports_graph=True)
    loaded = session(registry, SANDWICH, CUDA)
    with pytest.warns(UserWarning, match="not captured .* the custom kernel of the Op node"):
        for step in range(6):
            numbers.append(X[0] + step)
            assert_same(loaded.run(None, {"x": X + step}), [abs(-(X + step) - numbers[-1])])


def test_captured_kernels_of_many_shapes_share_their_scratch(registry):
    define(registry, CUDA, lambda x: x * 2 + 1, supports_graph=True)
    loaded = session(registry, SANDWICH, CUDA, **{"ep.cudaexecutionprovider.gpu_mem_limit": str(1 << 20)})
    for size in (*range(16000, 16020), 16000, 100):
        x = np.arange(size, dtype=np.float32)
        for step in range(3):
            assert_same(loaded.run(None, {"x": x + step}), [abs(1 - 2 * (x + step))])


@pytest.mark.emulated
def test_a_factory_runs_on_the_sessions_gpu_and_within_its_limit(registry, supports_graph):
    import cupy

    def factory(info):
        table = cupy.full(int(info.get_config_entries()["size"]), 3, "float32")
        return lambda x: x * table[:4]

    registry.register_operator_set_schema(DOMAIN, 1, 0, [OperatorSchema("Op")])
    registry.register_operator_kernel(describe(CUDA), factory, like_first, supports_graph=supports_graph)
    options = {"ep.cudaexecutionprovider.device_id": "1", "ep.cudaexecutionprovider.gpu_mem_limit": "100000"}
    loaded = session(registry, SANDWICH, CUDA, size="4", **options)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda step: loaded.run(None, {"x": X + step})[0], range(12)))
    assert_same(results, [3 * abs(X + step) for step in range(12)])
    with pytest.raises(gpurt.Fail, match="gpu_mem_limit"):
        session(registry, SANDWICH, CUDA, size="100000", **options).run(None, {"x": X})


def test_an_omitted_input_takes_its_default(registry):
    registry.operator(DOMAIN, "Op")(lambda x, low=0.0, high=None: np.clip(x, low, high))
    loaded = session(registry, 'g (float[n] x, float top) => (float[n] y) { y = my.Op(x, "", top) }', CPU)
    assert loaded.run(None, {"x": X, "top": 3})[0].tolist() == [1, 0, 3, 3]


def test_results_are_held_to_the_declared_shape(registry):
    define(registry, CPU, lambda x: x[:1], shapes=None)
    with pytest.raises(gpurt.Fail, match=r"shape \[1\] for 'y', which must be \[4\]"):
        session(registry, "g (float[4] x) => (float[4] y) { y = my.Op(x) }", CPU).run(None, {"x": X})
    other = gpurt.CustomRegistry()
    define(other, CPU, abs)
    with pytest.raises(gpurt.InvalidGraph, match="is declared"):
        session(other, "g (float[4] x) => (float[3] y) { y = my.Op(x) }", CPU)


def test_kernel_info(registry, provider, caplog):
    infos = []
    attributes = [Attribute("a", list[int]), Attribute("b", str), Attribute("c", float)]
    schema = OperatorSchema(
        "Op", 1, [Parameter()] * 2, attributes=attributes, default_attributes={"b": "schema", "c": 1.0}
    )
    registry.register_operator_set_schema(DOMAIN, 1, 0, [schema])
    description = describe(provider, default_attributes={"c": 2.0})
    registry.register_operator_kernel(
        description, lambda info: infos.append(info) or (lambda x, w: x + w), like_first
    )
    graph = "g (float[2] x) => (float[2] y) <float[2] w = {5, 6}> { [mine] y = my.Op<a=[1, 2]>(x, w) }"
    loaded = session(registry, graph, provider, unknown="kept")

    (info,) = infos
    assert (info.node_name, info.attributes) == ("mine", {"a": (1, 2), "b": "schema", "c": 2.0})
    assert info.constant_inputs[0] is None and info.constant_inputs[1].tolist() == [5, 6]
    assert (list(info.input_shapes), list(info.output_shapes)) == ([(2,), (2,)], [(2,)])
    info.get_config_entries().clear()
    options = {"ep.cudaexecutionprovider.device_id": "0"} if provider == CUDA else {}
    assert info.get_config_entries() == {
        "session.record_ep_graph_assignment_info": "1",
        "unknown": "kept",
        **options,
    }
    with caplog.at_level(logging.DEBUG):
        info.logger.info("below the session's level")
        info.logger.warning("heard")
    assert caplog.messages == ["heard"]
    assert loaded.run(None, {"x": [1, 2]})[0].tolist() == [6, 8] and len(infos) == 1


def test_replacing_a_config_entry_warns():
    options = gpurt.SessionOptions()
    options.add_session_config_entry("key", "first")
    with pytest.warns(UserWarning, match="'key' is replaced"):
        options.add_session_config_entry("key", "second")
    assert options.get_session_config_entry("key") == "second"


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_kernel_is_made_for_each_shape_unless_it_is_dynamic(registry, provider, supports_graph, is_dynamic):
    infos = []
    registry.register_operator_set_schema(DOMAIN, 1, 0, [OperatorSchema("Op")], shape_inferrer=like_first)
    description = describe(provider, allow_dynamic_input_shapes=is_dynamic)
    registry.register_operator_kernel(
        description, lambda info: infos.append(info) or abs, supports_graph=supports_graph
    )
    loaded = session(registry, SANDWICH, provider)
    for size in (2, 3, 2, 4, 3):
        assert_same(loaded.run(None, {"x": X[:size]}), [abs(X[:size])])
    if is_dynamic:
        (info,) = infos
        with pytest.raises(gpurt.Fail, match="dynamic"):
            _ = info.input_shapes
    else:
        assert [info.input_shapes[0] for info in infos] == [(2,), (3,), (4,)]


def test_the_support_query_sees_defaults_and_can_decline(registry):
    schema = OperatorSchema("Op", attributes=[Attribute("mode", str)], default_attributes={"mode": "plain"})
    define(registry, CUDA, abs, schema=schema, support_query=lambda node: node.attributes["mode"] == "plain")
    registry.register_operator_kernel(describe(CPU), lambda info: abs)
    graph = 'g (float[n] x) => (float[n] y) { a = my.Op(x)  y = my.Op<mode="odd">(a) }'
    first, second = session(registry, graph, CUDA).explain().placements
    assert (first.provider, second.provider) == (CUDA, CPU) and "support query" in second.declined[CUDA]


@pytest.mark.parametrize("source", ["x", "a"], ids=["caller's", "shared"])
def test_with_aliasing_a_kernel_may_overwrite_its_first_input(
    registry, provider, device, supports_graph, source
):
    def in_place(x):
        x += 1
        return x.reshape(2, 2)

    define(
        registry,
        provider,
        in_place,
        shapes=lambda _: [(2, 2)],
        can_alias_first_input=True,
        supports_graph=supports_graph,
    )
    graph = (
        f"g (float[4] x) => (float[2, 2] y, float[4] z) {{ a = Relu(x)  y = my.Op({source})  z = Add(a, x) }}"
    )
    loaded, feed = session(registry, graph, provider), gpurt.OrtValue.ortvalue_from_numpy(abs(X), device)
    for _ in range(3):
        assert_same(
            [*loaded.run(None, {"x": feed}), feed.numpy()], [(abs(X) + 1).reshape(2, 2), 2 * abs(X), abs(X)]
        )


@pytest.mark.emulated
def test_aliasing_a_spent_input_copies_nothing(registry):
    define(registry, CUDA, lambda x: x, can_alias_first_input=True, supports_graph=True)
    loaded, x = session(registry, SANDWICH, CUDA), np.ones(1 << 14, np.float32)
    with emulator.measure() as run:
        assert_same(loaded.run(None, {"x": x}), [x])
    assert 3 * x.nbytes <= run.bytes_written < 3.1 * x.nbytes  # the upload, Neg and Abs


def test_without_aliasing_inputs_are_read_only_and_results_are_copied(registry, supports_graph):
    kept = np.zeros(4, np.float32)
    define(
        registry,
        CPU,
        lambda x: np.add(kept, x, out=kept) if x[0] else x.fill(0),
        supports_graph=supports_graph,
    )
    loaded = session(registry, "g (float[4] x) => (float[4] y) { y = my.Op(x) }", CPU)
    assert_same([loaded.run(None, {"x": X})[0] for _ in range(2)], [X, 2 * X])
    with pytest.raises(gpurt.Fail, match="read-only"):
        loaded.run(None, {"x": X * 0})


@pytest.mark.parametrize("is_weight", [True, False])
def test_constant_cpu_inputs(registry, provider, is_weight):
    def head(x, count):
        assert isinstance(count, np.ndarray)
        return x[: int(count[0])] * 2

    schema = OperatorSchema("Op", inputs=[Parameter(), Parameter(np.int64)])
    keywords = {"required_constant_cpu_inputs": [1, 7], "supports_graph": True}
    define(registry, provider, head, schema=schema, shapes=lambda node: [node.input_values[1]], **keywords)
    header = (
        "(float[4] x) => (float[m] y) <int64[1] k = {3}>"
        if is_weight
        else "(float[4] x, int64[1] k) => (float[m] y)"
    )
    loaded = session(registry, f"g {header} {{ a = Neg(x)  b = my.Op(a, k)  y = Abs(b) }}", provider)
    assert groups(loaded) == (FUSED if is_weight else SPLIT)
    for count in (3, 3, 3) if is_weight else (3, 1, 4):
        assert_same(loaded.run(None, {"x": X} if is_weight else {"x": X, "k": [count]}), [abs(X[:count]) * 2])


@pytest.mark.parametrize(
    ("keywords", "note"),
    [
        ({"required_input_count_for_graph": 1}, None),
        ({"required_input_count_for_graph": 2}, "supports graphs only with 2"),
        ({"shapes": None}, "no shape inferrer"),
    ],
)
def test_reasons_not_to_fuse(registry, provider, keywords, note):
    define(registry, provider, lambda x: x * 2, supports_graph=True, **keywords)
    loaded = session(registry, SANDWICH, provider)
    assert_same(loaded.run(None, {"x": X}), [abs(X) * 2])
    assert groups(loaded) == (SPLIT if note else FUSED)
    assert note is None or note in str(loaded.explain())


def test_a_group_closes_once_an_unfusable_node_reads_from_it(registry, provider):
    define(registry, provider, lambda x: x * 2)
    loaded = session(
        registry, "g (float[n] x) => (float[n] y) { a = Neg(x)  b = my.Op(a)  y = Add(a, b) }", provider
    )
    assert groups(loaded) == [["Neg"], ["Op"], ["Add"]]
    assert_same(loaded.run(None, {"x": X}), [-3 * X])


def test_several_outputs_with_one_omitted(registry, provider, supports_graph):
    schema = OperatorSchema("Op", outputs=[Parameter(), Parameter("T", "optional"), Parameter(np.bool_)])
    kernel, shapes = (lambda x: (x[::-1], x, x > 0)), (lambda node: node.input_shapes * 3)
    define(registry, provider, kernel, schema=schema, shapes=shapes, supports_graph=supports_graph)
    loaded = session(registry, 'g (float[n] x) => (y, z) { y, "", z = my.Op(x) }', provider)
    for _ in range(3):
        assert_same(loaded.run(None, {"x": X}), [X[::-1], X > 0])


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (lambda x: x[:1], r"shape \[1\]"),
        (lambda x: x.astype("float64"), "type float64"),
        (lambda x: None, "NoneType"),
        (lambda x: (x, x), "returned 2 outputs"),
        (lambda x: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_bad_kernel_is_named(registry, provider, supports_graph, kernel, cause):
    define(registry, provider, kernel, supports_graph=supports_graph)
    with pytest.raises(gpurt.Fail, match=f"the custom kernel of the Op node .*{cause}"):
        session(registry, SANDWICH, provider).run(None, {"x": X})


NESTED = """g (float[n] x, int64 count, bool flag) => (float[n] y) {
    y = Loop(count, "", x) <body = step (int64 i, bool go, float[n] a) => (bool again, float[n] b) {
        again = Identity(go)
        b = If(flag) <
            then_branch = yes () => (float[n] t) { t = my.Op(a) },
            else_branch = no () => (float[n] e) { e = Neg(a) }
        >
    }>
}"""


def test_an_operator_inside_a_subgraph_is_refused_by_name(registry, provider):
    registry.operator(DOMAIN, "Op", cuda=True)(lambda x: x * 2)
    with pytest.raises(gpurt.errors.NotImplemented, match=r"makes 't' is custom.*only in the main graph"):
        session(registry, NESTED, provider)
