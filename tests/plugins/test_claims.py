"""What a plugin may claim, and what it may give back."""

import numpy as np
import pytest

import gpurt
from gpurt import plugins
from tests.plugins.spy import NAME, contents, on_device
from tests.support import CPU, CUDA, assert_same, oracle_session, parse_model

DIAMOND = parse_model("""g (float[n, 2] x) => (float[n, 2] y) <float[2] w = {2, 3}> {
    [a] a = Mul(x, w)  [b] b = Softmax(a)  [c] c = Add(a, b)  [d] y = Neg(c)
}""")
FEEDS = {"x": np.float32([[1, 2], [3, -4], [0, 1]])}


def pieces(session):
    found = session.get_provider_graph_assignment_info()
    return [(piece.ep_name, "".join(node.name for node in piece.get_nodes())) for piece in found]


def claiming(*groups, **keywords):
    def get_capability(graph, support):
        nodes = {node.name: node for node in graph.nodes}
        nodes |= {each.name: each for node in graph.nodes for each in node.producers if each}
        for group in groups:
            support.add_nodes_to_fuse([nodes[name] for name in group], **keywords)

    return get_capability


def assert_right(session, model=DIAMOND):
    assert_same(session.run(None, FEEDS), oracle_session(model).run(None, FEEDS))


def test_a_plugin_shares_a_model_with_a_built_in_provider(load, provider):
    session = load(DIAMOND, [provider])
    assert pieces(session) == [(NAME, "a"), (provider, "b"), (NAME, "cd")]
    for _ in range(3):
        assert_right(session)


def test_each_call_makes_its_own_group(spy, load):
    spy.overrides["get_capability"] = claiming("c", "d")
    session = load(DIAMOND)
    assert pieces(session) == [(CPU, "ab"), (NAME, "c"), (NAME, "d")]
    assert spy.log.count("compile") == 1
    assert_right(session)


@pytest.mark.parametrize(("drop", "inputs"), [(False, ["x", "w"]), (True, ["x"])])
def test_dropping_constant_initializers(spy, load, drop, inputs):
    seen = []
    spy.overrides["get_capability"] = claiming("a", drop_constant_initializers=drop)
    spy.overrides["compile"] = lambda graphs: seen.extend(graphs[0].inputs) or [spy.compute_info(graphs[0])]
    assert_right(load(DIAMOND))
    assert [each.name for each in seen] == inputs
    assert (seen[0].dtype, seen[0].shape, seen[0].constant) == (np.float32, ("n", 2), None)


def test_a_group_that_a_path_leaves_and_reenters_is_skipped(spy, load):
    spy.overrides["get_capability"] = claiming("ac", "d")
    with pytest.warns(UserWarning, match=f"{NAME}'s Ep.get_capability .* through the Softmax node 'b'"):
        session = load(DIAMOND)
    assert pieces(session) == [(CPU, "abc"), (NAME, "d")]
    assert "leaves it" in session.explain().placements[0].declined[NAME]
    assert_right(session)


def test_two_groups_that_need_each_other(spy, load):
    model = parse_model("""g (float[n, 2] x) => (float[n, 2] c, float[n, 2] d) {
        [a] a = Neg(x)  [b] b = Mul(x, x)  [c] c = Add(a, x)  [d] d = Add(b, x)
    }""")
    spy.overrides["get_capability"] = claiming("ad", "bc")
    with pytest.warns(UserWarning, match="bad group"):
        session = load(model)
    assert pieces(session) == [(CPU, "b"), (NAME, "ad"), (CPU, "c")]
    assert_right(session, model)


def test_a_group_with_a_node_that_is_taken_is_skipped(spy, load):
    load(DIAMOND)
    model = parse_model("g (float[n, 2] x) => (string[n, 2] y) { [a] a = Neg(x)  [b] y = Cast<to=8>(a) }")
    spy.overrides["get_capability"] = claiming("ab")
    with pytest.warns(UserWarning, match=f"{CUDA} has taken the Neg node 'a'"):
        session = gpurt.InferenceSession(model.SerializeToString(), providers=[CUDA, NAME])
    assert [each.provider for each in session.explain().placements] == [CUDA, CPU]


def test_a_type_that_the_device_lacks_is_a_bad_claim(spy, load):
    spy.element_types = [np.float16]
    with pytest.warns(UserWarning, match=r"its device has no tensor\(float\)"):
        assert pieces(load(DIAMOND)) == [(CPU, "abcd")]


def test_a_plugin_may_take_an_operator_that_nobody_else_knows(spy, load):
    model = parse_model("g (float[n, 2] x) => (float[n, 2] y) { [a] y = com.microsoft.Mystery<k=2>(x) }")
    spy.overrides["get_capability"] = claiming("a")
    spy.overrides["compile"] = lambda graphs: [lambda x: x for _ in graphs[0].nodes[0].attributes]
    assert_same(load(model).run(None, FEEDS), [FEEDS["x"]])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x, context: [], "returned 0 outputs"),
        (lambda x, context: [x], "not an array in the provider's memory"),
        (lambda x, context: [on_device(x.astype(np.float64), context)], "type float64"),
        (lambda x, context: [on_device(x[:2], context)], r"shape \[2, 2\] for 'a', which must be \[3, 2\]"),
        (lambda x, context: [on_device(x[0], context)], r"shape \[2\]"),
    ],
)
def test_a_wrong_result_names_the_plugin_and_the_hook(spy, load, spoil, cause):
    session = load(DIAMOND)
    spy.overrides["compute"] = lambda state, inputs, context: spoil(contents(inputs[0]), context)
    with pytest.raises(gpurt.Fail, match=f"{NAME}'s NodeComputeInfo.compute .*{cause}"):
        session.run(None, FEEDS)
    del spy.overrides["compute"]
    assert_right(session)


@pytest.mark.parametrize(
    ("hook", "result"),
    [
        ("compile", None),
        ("compile", []),
        ("compile", [1, 2]),
        ("create_ep", None),
        ("create_allocator", None),
    ],
)
def test_a_hook_that_gives_the_wrong_thing(spy, load, hook, result):
    spy.overrides[hook] = lambda *arguments: result
    with pytest.raises(gpurt.Fail, match=rf"{NAME}'s \w+\.{hook} "):
        load(DIAMOND)


def test_values_move_between_a_plugins_memory_and_the_gpu(load):
    expected = oracle_session(DIAMOND).run(None, FEEDS)
    sessions = [load(DIAMOND), gpurt.InferenceSession(DIAMOND.SerializeToString())]
    for session, device in zip(sessions, ["cuda", "spy"], strict=True):
        binding, target = (
            session.io_binding(),
            gpurt.OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32, device),
        )
        binding.bind_ortvalue_input("x", gpurt.OrtValue.ortvalue_from_numpy(FEEDS["x"], device))
        binding.bind_ortvalue_output("y", target)
        session.run_with_iobinding(binding)
        assert_same([target.numpy()], expected)


def test_a_fused_group_on_a_32_bit_device_never_truncates(spy, load):
    spy.element_types = [np.int32]
    session = load(parse_model("g (int64[n] x) => (int64[n] y) { y = Neg(x) }"))
    assert_same(session.run(None, {"x": np.array([2**31 - 1, -5])}), [np.array([1 - 2**31, 5])])
    with pytest.raises(gpurt.InvalidArgument, match=f"'x' holds {2**31}, which does not fit"):
        session.run(None, {"x": np.array([1, 2**31])})
    with pytest.raises(gpurt.InvalidArgument, match=f"'w' holds {2**40}"):
        load(parse_model(f"g (int64[n] x) => (int64[n] y) <int64 w = {{{2**40}}}> {{ y = Add(x, w) }}"))
    spy.overrides["get_capability"] = claiming("a", drop_constant_initializers=True)
    with pytest.raises(gpurt.InvalidArgument, match=f"'w' holds {2**40}"):
        load(parse_model(f"g (int64[n] x) => (int64[n] y) <int64 w = {{{2**40}}}> {{ [a] y = Add(x, w) }}"))


def test_a_plugin_brings_an_operator_whose_kernel_reuses_its_buffer(spy, load):
    own, buffers = gpurt.CustomRegistry(), {}

    def factory(info):
        def twice(x):
            result = buffers.setdefault("only", info.context.allocate(x.shape, x.dtype))
            contents(result)[...] = 2 * contents(x)
            return result

        return twice

    own.register_operator_set_schema("com.microsoft", 1, 0, [plugins.OperatorSchema("Twice")])
    own.register_operator_kernel(
        plugins.KernelDescription("com.microsoft", "Twice"), factory, supports_graph=True
    )
    spy.overrides["get_kernel_registry"] = lambda: own
    spy.overrides["get_capability"] = lambda graph, support: plugins.Ep.get_capability(None, graph, support)
    body = "[a] a = com.microsoft.Twice(x)  [b] b = com.microsoft.Twice(a)"
    session = load(parse_model(f"g (float[n, 2] x) => (float[n, 2] a, float[n, 2] b) {{ {body} }}"))
    assert pieces(session) == [(NAME, "ab")]
    for _ in range(2):
        assert_same(session.run(None, FEEDS), [2 * FEEDS["x"], 4 * FEEDS["x"]])


def test_a_fused_custom_operator_is_held_to_its_shape_inferrer(spy, load):
    options, registry = gpurt.SessionOptions(), gpurt.CustomRegistry()
    registry.operator("com.microsoft", "Same")(lambda x: x)
    options.register_custom_registry(registry)
    spy.overrides["get_capability"] = claiming("a")
    spy.overrides["compute"] = lambda state, inputs, context: [on_device(contents(inputs[0])[:1], context)]
    session = load(
        parse_model("g (float[n, 2] x) => (float[m, 2] y) { [a] y = com.microsoft.Same(x) }"), options=options
    )
    with pytest.raises(gpurt.Fail, match=r"which must be \[3, 2\]"):
        session.run(None, FEEDS)
