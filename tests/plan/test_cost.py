"""The bytes and FLOPs that `explain()` and profiles give each step, against counts derived by hand."""

import gc

import numpy as np
import onnx
import pytest

import gpurt
from gpurt import prims
from gpurt.plan import cost
from tests.support import CPU, MICROSOFT, parse_model, session, single_node

F16, F32 = np.float16, np.float32


def costs(model, feeds, provider="sm_90", **options):
    """Each step's cost, on the CPU or in a dry run for that architecture."""
    if provider == CPU:
        running = session(model, CPU)
    else:
        settings = gpurt.SessionOptions()
        settings.add_session_config_entry("session.dry_run", "1")
        settings.add_provider_for_devices([gpurt.get_virtual_device(provider)], options)
        running = gpurt.InferenceSession(model.SerializeToString(), settings)
    running.run(None, feeds)
    return [step.cost for plan in running.explain().plans for step in plan.steps]


def total(steps, family):
    own = [each for each in steps if each.family == family]
    return sum(each.bytes for each in own), sum(each.flops for each in own)


def ones(*shape, dtype=F32):
    return np.ones(shape, dtype)


# A node, its family, and its bytes and FLOPs.
NODES = {
    "GEMM": (
        single_node("MatMul", ones(3, 20, 32), ones(32, 48), constant=[1]),
        "GEMM", 4 * (60 * 32 + 32 * 48 + 60 * 48), 2 * 60 * 32 * 48,
    ),
    "GEMV": (single_node("MatMul", ones(1, 32), ones(32, 48)), "GEMV", 4 * (32 + 32 * 48 + 48), 2 * 32 * 48),
    "grouped convolution": (
        single_node("Conv", ones(2, 8, 9, 9), ones(12, 4, 3, 3), constant=[1], group=2, strides=[2, 2]),
        "convolution", 4 * (2 * 8 * 81 + 12 * 36 + 2 * 12 * 16), 2 * (2 * 12 * 16) * 36,
    ),
    "transposed convolution": (
        single_node("ConvTranspose", ones(1, 8, 5, 5), ones(8, 6, 2, 2), constant=[1], strides=[2, 2]),
        "convolution", 4 * (200 + 192 + 600), 2 * 200 * 24,
    ),
    "embedding": (
        single_node("Gather", ones(1000, 16), ones(5, dtype=np.int64), constant=[0]),
        "gather/scatter", 2 * 4 * 5 * 16 + 8 * 5, 0,
    ),
    "broadcast": (single_node("Add", ones(50, 16), ones(16)), "elementwise", 4 * (2 * 800 + 16), 0),
    "concat": (single_node("Concat", ones(4, 6), ones(4, 10), axis=1), "concat", 2 * 4 * 64, 0),
    "causal attention": (  # each of 2 * 4 heads has 1 + 2 + ... + 10 pairs, and two matmuls over 16 channels
        single_node("Attention", *[ones(2, 4, 10, 16)] * 3, is_causal=1, opset=23),
        "attention", 4 * 4 * 1280, 8 * 55 * 2 * 2 * 16,
    ),
    "full attention": (
        single_node("Attention", ones(1, 4, 10, 16), *[ones(1, 2, 30, 16)] * 2, opset=23),
        "attention", 4 * 2 * (640 + 960), 4 * 300 * 2 * 2 * 16,
    ),
}  # fmt: skip


@pytest.mark.parametrize("provider", [CPU, "sm_90", "sm_75"])
@pytest.mark.parametrize("name", NODES)
def test_a_node_costs_the_same_whichever_kernels_run_it(name, provider):
    (model, feeds), family, nbytes, flops = NODES[name]
    assert total(costs(model, feeds, provider), family) == (nbytes, flops)


def test_a_fused_gemm_moves_no_intermediate():
    model = parse_model("g (float16[64, 32] x) => (y) { m = MatMul(x, w)  a = Add(m, b)  y = Relu(a) }")
    for name, shape in ("w", (32, 48)), ("b", (48,)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(ones(*shape, dtype=F16), name))
    steps = costs(model, {"x": ones(64, 32, dtype=F16)})
    assert {each.family for each in steps} == {"GEMM"} and steps[0].arithmetic == "float16"
    assert total(steps, "GEMM") == (
        2 * (64 * 32 + 32 * 48 + 48 + 1 + 64 * 48),
        2 * 64 * 32 * 48,
    )  # 1: Relu's 0


def test_packed_weights_count_as_stored():
    operands = ones(1, 64, dtype=F16), ones(16, 2, 16, dtype=np.uint8), ones(16, 2, dtype=F16)
    node = single_node("MatMulNBits", *operands, constant=[1, 2], domain=MICROSOFT, K=64, N=16, block_size=32)
    weights = 64 * 16 // 2 + 2 * 32
    assert costs(*node) == [("GEMV", weights + 2 * (64 + 16), weights, 2 * 64 * 16, "float16")]


@pytest.mark.parametrize(("window", "keys"), [(-1, 101), (8, 8)])
def test_a_decode_step_reads_and_copies_its_cache(window, keys):
    new, past = ones(1, 1, 2 * 16, dtype=F16), ones(1, 2, 100, 16, dtype=F16)
    lengths = np.array([100], np.int32), np.array(101, np.int32)
    operands = ones(1, 1, 4 * 16, dtype=F16), new, new, past, past, *lengths
    heads = {"num_heads": 4, "kv_num_heads": 2, "local_window_size": window}
    node = single_node("GroupQueryAttention", *operands, outputs=3, domain=MICROSOFT, **heads)
    query_and_output, caches = 2 * 64, 2 * 32 * (1 + 100 + 101)
    assert total(costs(*node), "attention") == (2 * (query_and_output + caches) + 4, 4 * keys * 2 * 2 * 16)


def test_a_cache_that_is_updated_in_place_is_only_read():
    new, cache = ones(1, 1, 32), ones(1, 2, 64, 16)
    operands = ones(1, 1, 64), new, new, cache, cache.copy(), np.array([63], np.int32), np.array(64, np.int32)
    model, feeds = single_node(
        "GroupQueryAttention", *operands, outputs=3, domain=MICROSOFT, num_heads=4, kv_num_heads=2
    )
    running = session(model, CPU)
    binding, values = running.io_binding(), {x: gpurt.OrtValue.ortvalue_from_numpy(feeds[x]) for x in feeds}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y0")
    binding.bind_ortvalue_output("y1", values["x3"])
    binding.bind_ortvalue_output("y2", values["x4"])
    running.run_with_iobinding(binding)
    steps = [step.cost for step in running.explain().plans[0].steps]
    assert total(steps, "attention")[0] == 4 * (2 * 64 + 2 * 32 * (1 + 63 + 1)) + 4


def test_a_layout_copy_has_a_cost_of_its_own():
    model = parse_model("g (float[6, 10] x) => (y) { t = Transpose(x)  y = Flatten<axis = 0>(t) }")
    assert costs(model, {"x": ones(6, 10)}) == [("layout copy", 2 * 4 * 60, 0, 0, "")]


def test_a_concat_costs_only_the_parts_that_it_copies():
    model = parse_model(
        "g (float[4, 64] a, float[8, 64] b) => (y) { n = Neg(a)  y = Concat<axis = 0>(n, b) }"
    )
    steps = costs(model, {"a": ones(4, 64), "b": ones(8, 64)})
    assert total(steps, "concat") == (2 * 4 * 8 * 64, 0) and total(steps, "elementwise") == (
        2 * 4 * 4 * 64,
        0,
    )


def test_the_precision_options_change_the_arithmetic():
    node = single_node("MatMul", ones(64, 64), ones(64, 64), constant=[1])
    for options, expected in ({}, "float32"), ({"use_tf32": "1"}, "tf32"), ({"use_float16": "1"}, "float16"):
        assert {each.arithmetic for each in costs(*node, **options) if each.flops} == {expected}


def test_the_tables_name_real_primitives():
    names = {each.name for each in gc.get_objects() if type(each) is prims.Primitive}
    assert {*cost._FAMILIES, *cost._COUNTERS} <= names
