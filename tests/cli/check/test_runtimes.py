"""`gpurt check` passes sound results where two runtimes may differ, and still finds planted faults."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import gpurt
from gpurt.cli.check.sync_points import QuantizeOutput, RandomOutput, RequantizedOutput
from gpurt.cli.error_metric import error_between
from gpurt.llm.writer import Architecture, write_seeded_model
from tests.cli.check.models import save
from tests.llm.families import FAMILIES, built_folder

RANDOM = np.random.default_rng(0)
TINY = Architecture(layers=1, heads=2, kv_heads=1, hidden_size=64, mlp_size=96, head_size=32, vocab_size=64)


DISCONTINUITIES = {
    "quantize": "q = QuantizeLinear(a, scale, zero)  b = DequantizeLinear(q, scale, zero)",
    "dynamic": "q, s, z = DynamicQuantizeLinear(a)  b = DequantizeLinear(q, s, z)",
    "floor": "c = Div(a, scale)  b = Floor(c)",
    "cast": "c = Div(a, scale)  q = Cast<to = 6>(c)  b = Cast<to = 1>(q)",
    "threshold": "c = Greater(a, scale)  b = Where(c, a, x)",
}


@pytest.mark.parametrize("nodes", DISCONTINUITIES.values(), ids=DISCONTINUITIES)
@pytest.mark.parametrize(("error", "culprit"), [(2e-4, None), (0.02, "Erf")])
def test_a_tie_is_told_from_a_fault(check, skew, nodes, error, culprit):
    text = f"g (float[40000] x) => (y) {{ a = Erf(x)  {nodes}  y = Sin(b) }}"
    save(text, scale=np.float32(0.2 if "Greater" in nodes else 0.01), zero=np.int8(3))
    np.save("x.npy", np.linspace(-0.1, 0.3, 40000, dtype=np.float32))
    skew("erf", 1 - error)
    report = check("m.onnx -i x.npy", status=int(bool(culprit)))
    assert report["synchronized"] == (culprit is None)
    assert (report["first_difference"] or {}).get("op_type") == culprit


QUANTIZED_ERF = f"a = Erf(x)  {DISCONTINUITIES['quantize']}"
NESTED = {
    "If": f"""g (float[40000] x) => (y) {{
        m = ReduceMax(x)  c = Greater(m, scale)
        y = If(c) <then_branch = t () => (r) <bool no = {{0}}> {{
            r = If(no) <then_branch = u () => (a) {{ a = Neg(x) }},
                        else_branch = v () => (b) {{ {QUANTIZED_ERF} }}>
        }}, else_branch = e () => (a) {{ a = Abs(x) }}>
    }}""",
    "Loop": f"""g (float[40000] x) => (y, all) <int64 three = {{3}}> {{
        y, all = Loop(three, "", x) <body = b (int64 i, bool go, float[40000] x) => (go, b, a) {{
            scale_ = Constant<value = float {{0.01}}>()  {QUANTIZED_ERF.replace("scale", "scale_")}
        }}>
    }}""",
    "Scan": f"""g (float[40000] x) => (y, all) <int64[2] shape = {{-1, 4}}, float start = {{0}}> {{
        columns = Reshape(x, shape)
        y, all = Scan(start, columns) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [-1],
            scan_input_directions = [1], scan_output_directions = [1],
            body = b (float n, float[10000] x) => (next, r) <float one = {{1}}> {{
                {QUANTIZED_ERF}  next = Add(n, one)  r = Mul(b, next)
            }}>
    }}""",
    "layer": f"""g (float[40000] x) => (y) {{ y = local.layer(x, scale, zero) }}
        <domain: "local", opset_import: ["": 21]>
        layer (x, scale, zero) => (b) {{ {QUANTIZED_ERF} }}""",
}


@pytest.mark.parametrize("holder", NESTED)
@pytest.mark.parametrize(("error", "is_fault"), [(2e-4, False), (0.02, True)])
def test_a_tie_inside_a_subgraph_or_a_function_is_told_from_a_fault(check, skew, holder, error, is_fault):
    header = '<ir_version: 10, opset_import: ["": 21, "local": 1]>'
    model = onnx.parser.parse_model(header + NESTED[holder])
    weights = {"scale": np.float32(0.01), "zero": np.int8(3)}
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    onnx.save(model, "m.onnx")
    np.save("x.npy", np.linspace(-0.1, 0.3, 40000, dtype=np.float32))
    skew("erf", 1 - error)
    report = check("m.onnx -i x.npy", status=int(is_fault))
    assert report["synchronized"] != is_fault
    assert (report["first_difference"] or {}).get("op_type") == (holder if is_fault else None)


def test_a_wrong_branch_is_a_fault(check, skew):
    branches = (
        "then_branch = t () => (r) { a = Sin(x)  r = Floor(a) }, else_branch = e () => (r) { r = Abs(x) }"
    )
    save(
        f"g (float[1] x) => (y) {{ e = Erf(x)  c = Less(e, half)  y = If(c) <{branches}> }}",
        half=np.float32(0.5),
    )
    np.save("x.npy", np.float32([1]))
    skew("erf", 0.1)
    assert check("m.onnx -i x.npy", status=1)["first_difference"]["op_type"] == "Erf"


def save_sum_of_erf(limit):
    """Each iteration adds 0.025046."""
    body = "b (int64 i, bool go, float s) => (on, t) { e = Erf(x)  t = Add(s, e)  on = Less(t, limit) }"
    text = f'g (float x) => (y) {{ y = Loop("", yes, zero) <body = {body}> }}'
    save(text, yes=True, zero=np.float32(0), limit=np.float32(limit))
    np.save("x.npy", np.float32(0.0222))


def test_a_tie_may_end_a_loop_one_iteration_later(check, skew):
    save_sum_of_erf(0.5008)
    skew("erf", 0.9995)
    assert check("m.onnx -i x.npy")["synchronized"]


def test_a_loop_that_is_too_long_to_unroll_is_named(gpurt_says, skew):
    save_sum_of_erf(7.0128)
    skew("erf", 0.9995)
    assert "Past 256 iterations, it may be a tie" in gpurt_says("check m.onnx -i x.npy --provider cpu", 1)[0]


def test_a_fault_after_a_tie_is_found(check, skew):
    text = f"g (float[40000] x) => (y) {{ a = Erf(x)  {DISCONTINUITIES['quantize']}  y = Sin(b) }}"
    save(text, scale=np.float32(0.01), zero=np.int8(3))
    skew("erf", 1.0002)
    skew("sin", 1.005)
    assert check(status=1)["first_difference"]["op_type"] == "Sin"


@pytest.mark.parametrize("attributes", [{}, {"axis": 0}, {"axis": -1, "block_size": 10}])
def test_a_quantizer_that_rounds_down_is_a_fault(attributes):
    x = RANDOM.uniform(-100, 100, (20, 30))
    shape = (20, 3) if "block_size" in attributes else (20,) if attributes else ()
    point = QuantizeOutput(onnx.helper.make_node("QuantizeLinear", ["x", "s"], ["q"], **attributes))
    others = {"x": x / 4, "s": np.full(shape, 0.25)}
    assert point.error(np.int8(np.rint(x + 0.02)), np.int8(np.rint(x)), others) < 1e-3
    assert point.error(np.int8(np.floor(x)), np.int8(np.rint(x)), others) > 1e-3
    assert RequantizedOutput().error(np.int8(np.rint(x + 0.02)), np.int8(np.rint(x)), {}) == 0
    assert RequantizedOutput().error(np.int8(np.floor(x)), np.int8(np.rint(x)), {}) == np.inf


def test_an_exact_tie_may_go_either_way():
    point = QuantizeOutput(onnx.helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"]))
    others = {"x": np.float32([0.45, 0.45, 9]), "s": np.float32(0.1), "z": np.int8(100)}
    assert point.error(np.int8([104, 105, 127]), np.int8([105, 104, 127]), others) < 1e-6


def test_random_draws_differ_and_what_follows_them_is_checked(check, skew):
    save("g (float[500] x) => (y) { r = RandomNormalLike(x)  a = Add(r, x)  y = Erf(a) }")
    assert check()["synchronized"]
    skew("erf", 1.01)
    assert check(status=1)["first_difference"]["op_type"] == "Erf"
    assert RandomOutput().error(RANDOM.normal(0, 2, 500), RANDOM.normal(0, 1, 500), {}) == np.inf


@pytest.mark.parametrize(
    ("kind", "node"),
    [
        ("uint8", "y = MatMulInteger(x, w)"),
        ("int8", "y = MatMulInteger(x, w, z, z)"),
        ("uint8", "y = QLinearMatMul(x, s, u, w, s, z, s, u)"),
        ("int8", "y = QLinearMatMul(x, s, z, w, s, z, s, z)"),
    ],
)
def test_the_reference_does_not_saturate_on_int8(check, kind, node):
    weights = {"w": RANDOM.integers(-128, 128, (64, 32), np.int8), "s": np.float32(2**-10)}
    save(f"g ({kind}[8, 64] x) => (y) {{ {node} }}", **weights, z=np.int8(-3), u=np.uint8(120))
    np.save("x.npy", RANDOM.integers(0, 256, (8, 64)).astype(kind))
    assert check("m.onnx -i x.npy")["errors"] == {"y": 0}


def test_the_reference_does_not_round_activations(check):
    path = write_seeded_model("llm", TINY, "int4", device="cpu")
    model = onnx.load(path, load_external_data=False)
    for node in model.graph.node:
        if node.op_type == "MatMulNBits" and "accuracy_level" not in str(node):
            node.attribute.append(onnx.helper.make_attribute("accuracy_level", 4))
    onnx.save(model, path)
    assert check("llm")["tolerance"] == 1e-3


def test_a_fault_that_a_size_of_one_hides_is_found(check, skew):
    save("g (float[1, n] x) => (y) { m = ReduceMin(x)  d = Sub(x, m)  y = Erf(d) }")
    skew("erf", 1.1)
    assert check(status=1)["shapes"] == {"x": [1, 7]}
    assert check("m.onnx --dim n=1")["agrees"]


@pytest.mark.parametrize(
    ("nodes", "tolerance"),
    [
        ("w = Cast<to = 1>(h)  y = Mul(x, w)", 0.001),
        ("a = Cast<to = 10>(x)  b = Mul(a, a)  y = Cast<to = 1>(b)", 0.0625),
    ],
)
def test_the_tolerance_follows_what_is_computed_in_float16(check, nodes, tolerance):
    save(f"g (float[4] x) => (y) {{ {nodes} }}", h=np.ones(4, np.float16))
    assert check()["tolerance"] == tolerance


def test_outputs_that_are_all_nan_prove_little(gpurt_says):
    save("g (float[4] x) => (y) { a = Abs(x)  b = Neg(a)  y = Log(b) }")
    assert "'y' holds no finite number" in gpurt_says("check m.onnx --provider cpu")[1]


def test_large_values_of_both_signs_are_not_masks():
    expected = np.array([1e9, -2e9, 3e9, -1e9, 2e4])
    assert error_between(expected + 100, expected) < 1e-6


def test_a_package_is_compared_with_the_source_of_its_variant(gpurt_says):
    for name, shift in (("m.onnx", 0), ("cpu.onnx", 1)):
        save("g (float[512] x) => (float[512] y) { y = Add(x, w) }", name, w=np.float32(range(512)) + shift)
    gpurt_says("package build m.onnx --cpu-model cpu.onnx -o pkg")
    for provider in ("cuda", "cpu"):
        assert json.loads(gpurt_says(f"check pkg --provider {provider} --json")[0])["errors"] == {"y": 0}


@pytest.mark.parametrize(
    ("sizes", "lengths"),
    [
        ("", [7, 7, 14]),
        ("--dim total_sequence_length=9", [1, 8, 9]),
        ("--dim past_sequence_length=0", [7, 0, 7]),
    ],
)
def test_a_builders_decoder_needs_no_sizes(check, gpurt_says, sizes, lengths):
    path = write_seeded_model("llm", TINY, "float32")
    model = onnx.load(path, load_external_data=False)
    for value in (*model.graph.input, *model.graph.output):
        if value.name.startswith(("past", "present")):
            value.type.tensor_type.shape.dim[-1].dim_param = "kv_cache_dim"
    onnx.save(model, path)
    shapes = check(f"{path} {sizes}")["shapes"]
    new, past, total = lengths
    assert shapes["past_key_values.0.key"] == [1, 1, past, 32]
    assert (shapes["input_ids"], shapes["attention_mask"]) == ([1, new], [1, total])
    gpurt_says(f"package build {path} -o pkg")
    assert check(f"pkg {sizes}")["shapes"] == shapes


def test_numpy_steps_in_where_onnxruntime_has_no_kernel(gpurt_says):
    save("g (bfloat16[4] x) => (bfloat16[4] y) { y = Neg(x) }")
    out, err = gpurt_says("check m.onnx --json")
    assert json.loads(out)["against"] == "numpy" and "onnxruntime cannot run this" in err
    assert "onnxruntime cannot run this" in gpurt_says("check m.onnx --against onnxruntime", 1)[1]


def test_a_fault_in_a_replay_is_found(gpurt_says, monkeypatch):
    save("g (float[4] x) => (float[4] y) { y = Neg(x) }")
    run, errors = gpurt.InferenceSession.run, iter([0, 0, 1])
    monkeypatch.setattr(gpurt.InferenceSession, "run", lambda *words: [run(*words)[0] + next(errors, 0)])
    assert "DIFFERS" in gpurt_says("check m.onnx", 1)[0]


def test_a_size_that_the_model_refuses_is_shown(gpurt_says):
    save("g (float[1, 1, n] x) => (y) { y = Conv(x, w) }", w=np.ones((1, 1, 3), np.float32))
    assert "{'x': [1, 1, 1]}" in gpurt_says("check m.onnx --provider cpu", 1)[1]


@pytest.mark.oracles
@pytest.mark.parametrize(
    "family", [name for name in FAMILIES if name != "gemma4-moe"]
)  # onnxruntime has no GeGLU
def test_every_family_passes_with_no_arguments(check, family):
    assert check(built_folder(family))["agrees"]
