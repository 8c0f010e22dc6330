"""A compiled model needs no NVRTC at any size, and launches what the plain model does."""

import numpy as np
import pytest
from onnx import helper

import gpurt
from gpurt import dtypes
from gpurt.backends.cuda.aot import compiling
from gpurt.cli.inspect.estimates import estimate_run
from gpurt.cli.inspect.summary import summarize
from gpurt.llm.writer import Architecture, write_seeded_model
from gpurt.prims.notes import NoteKind
from gpurt.prims.scalars import SCALARS
from tests.compiled.support import MATRIX, compiler_for, embedded, launches, layer, load
from tests.support import CUDA, assert_same, make_model, oracle_session, parse_model, session, zoo
from tests.support.decoding import Decoder

TINY = Architecture(layers=2, hidden_size=64, mlp_size=96, heads=4, kv_heads=2, head_size=16, vocab_size=64)


def notes(ours):
    plans = ours.explain().plans
    assert plans
    return [note for plan in plans for note in plan.notes if note.kind is NoteKind.NOT_PRECOMPILED]


@pytest.fixture
def only_general_kernels(monkeypatch):
    """As if the listing had missed every fused kernel."""
    listed = compiling.list_kernels

    def general(*arguments):
        kernels = listed(*arguments)
        return kernels._replace(
            sources={source for source in kernels.sources if "struct Chain {" not in source}
        )

    monkeypatch.setattr(compiling, "list_kernels", general)


def test_every_number_of_rows(forbid_nvrtc):
    compiled, oracle = embedded(layer()), oracle_session(layer())
    forbid_nvrtc()
    shared = load(compiled)
    for rows in (1, 0, 2, 4, 5, 8, 9, 40):
        feeds = {"x": np.random.default_rng(rows).standard_normal((rows, len(MATRIX)), np.float32)}
        for ours in (shared, load(compiled)):
            assert_same(ours.run(None, feeds), oracle.run(None, feeds), atol=1e-5)
            assert not notes(ours)


def test_a_fused_kernel_that_was_not_listed_runs_in_parts(only_general_kernels, forbid_nvrtc):
    model, feeds = layer(), {"x": np.ones((2, len(MATRIX)), np.float32)}
    model.graph.node.append(helper.make_node("Tanh", ["y"], ["z"]))
    model.graph.output[0].name = "z"
    compiled = embedded(model)
    forbid_nvrtc()
    ours = load(compiled)
    assert_same(ours.run(None, feeds), oracle_session(model).run(None, feeds), atol=1e-5)
    assert [choice.chosen for choice in ours.explain().plans[0].choices] == ["cublaslt(algorithm=0)"]
    assert notes(ours)
    findings = summarize(estimate_run(ours, feeds, [], None), None, True)["findings"]
    (finding,) = (each for each in findings if each["kind"] == "not_precompiled")
    assert finding["seconds"] > 0 and "lacks the fastest kernels" in finding["problem"]


@pytest.mark.parametrize(
    "dtype", ["float32", "float16", "float64", "int8", "uint16", "int32", "int64", "uint64"]
)
def test_the_interpreter_agrees_with_onnxruntime(only_general_kernels, forbid_nvrtc, dtype):
    kind = np.dtype(dtype).kind
    binary = ["Add", "Sub", "Mul", "Div", "Mod", "Less", "Equal"] + ([] if kind == "f" else ["BitwiseXor"])
    unary = {"f": ["Exp", "Tanh", "Floor", "Neg"], "i": ["Abs", "Neg", "BitwiseNot"], "u": ["BitwiseNot"]}[
        kind
    ]
    nodes = [helper.make_node(op, ["a", "b"], [op], **({"fmod": 1} if op == "Mod" else {})) for op in binary]
    nodes += [helper.make_node(op, ["a"], [op]) for op in unary]
    nodes += [
        helper.make_node("Not", ["Less"], ["not"]),
        helper.make_node("Cast", ["a"], ["real"], to=11),
        helper.make_node("Where", ["not", "real", "seven"], ["chosen"]),
    ]
    rng = np.random.default_rng(0)
    if kind == "f":
        a, b = (rng.standard_normal(shape).astype(dtype) for shape in ((3, 5), (5,)))
    else:
        a, b = (
            rng.integers(max(np.iinfo(dtype).min, low), np.iinfo(dtype).max, shape, dtype)
            for low, shape in ((-(2**62), (3, 5)), (1, (5,)))
        )
    model = make_model(nodes, {"a": a, "b": b}, [*binary, *unary, "chosen"], {"seven": np.float64(7)})
    compiled = embedded(model)
    forbid_nvrtc()
    ours, feeds = load(compiled), {"a": a, "b": b}
    assert_same(
        ours.run(None, feeds),
        oracle_session(model).run(None, feeds),
        rtol=1e-3 if dtype == "float16" else 1e-6,
    )
    assert notes(ours)


def test_the_interpreter_reports_a_failed_check(only_general_kernels):
    ours = load(embedded(parse_model("g (int32[n] a, int32[n] b) => (int32[n] y) { y = Div(a, b) }")))
    with pytest.raises(gpurt.InvalidArgument, match=r"Div .* divided by zero"):
        ours.run(None, {"a": np.int32([1, 2]), "b": np.int32([1, 0])})
    assert notes(ours)


def test_the_interpreter_has_every_operation_for_every_type():
    from gpurt.backends.cuda.ops import interpreter

    for op, scalar in SCALARS.items():
        for dtype in dtypes.ARITHMETIC & set(scalar.types):
            assert (op, interpreter._working_type(dtype)) in interpreter._steps()


def test_sizes_that_depend_on_data_and_both_branches(forbid_nvrtc):
    model = parse_model("""g (float[n] x) => (float[m] y) <float zero = {0}> {
        total = ReduceSum<keepdims=0>(x)  is_positive = Greater(total, zero)
        chosen = If(is_positive) <
            then_branch = a () => (float[n] t) { t = Softmax(x) },
            else_branch = b () => (float[n] e) <int64 axis = {0}> { e = CumSum(x, axis) }>
        kept = Greater(x, zero)  y = Compress(chosen, kept)
    }""")
    compiled, oracle = embedded(model), oracle_session(model)
    forbid_nvrtc()
    ours = load(compiled)
    for x in ([1, -2, 3], [1, -9, 3, 2], [-1], [2]):
        assert_same(ours.run(None, {"x": np.float32(x)}), oracle.run(None, {"x": np.float32(x)}))


def test_an_input_of_unknown_rank_compiles_on_the_first_run(caplog):
    model = parse_model("g (float[] x) => (float[] y) { y = Neg(x) }")
    ours = load(embedded(model))
    assert "'x' is not a tensor of a declared rank" in caplog.text
    assert ours.run(None, {"x": np.float32([1, -2])})[0].tolist() == [-1, 2]


@pytest.mark.emulated
@pytest.mark.sweep
@pytest.mark.parametrize("precision", [pytest.param("float16", marks=pytest.mark.sample), "float32", "int4"])
def test_a_decoder_in_both_layouts_at_many_sizes(tmp_path, forbid_nvrtc, precision):
    source = write_seeded_model(tmp_path, TINY, precision)
    compiler_for(source, config={"session.gqa_value_layout": "BNHS"}).compile_to_file(tmp_path / "out.onnx")
    assert load(tmp_path / "out.onnx").get_inputs() == load(source).get_inputs()
    cases = [(1, 1, 0), (1, 3, 64), (1, 7, 0), (1, 40, 64), (2, 5, 0), (5, 2, 64), (17, 1, 0)]

    def generate(ours, layout, batch, prompt, capacity):
        decoder = Decoder(ours, TINY.head_size, batch, layout, capacity, "cuda")
        logits = []
        counts = [
            launches(lambda row=row: logits.append(decoder.feed([row] * batch)))
            for row in (range(prompt), [1], [2], [3])
        ]
        return logits, counts

    def generate_all(path):
        runs = []
        for layout in ("BNSH", "BNHS"):
            config = {"session.gqa_value_layout": layout}
            ours = session(
                path, CUDA, config | ({"session.disable_model_compile": "1"} if path != source else {})
            )
            runs += [generate(ours, layout, *case) for case in cases]
            assert not notes(ours)
        return runs

    plain = generate_all(source)
    forbid_nvrtc()
    compiled = generate_all(tmp_path / "out.onnx")
    assert [counts for _, counts in compiled] == [counts for _, counts in plain]
    for (batch, prompt, _), (logits, _) in zip(cases * 2, compiled, strict=True):
        oracle = Decoder(oracle_session(source), TINY.head_size, batch)
        for row, actual in zip((range(prompt), [1], [2], [3]), logits, strict=True):
            tolerance = 1e-4 if precision == "float32" else 0.03
            np.testing.assert_allclose(actual, oracle.feed([row] * batch), rtol=0, atol=tolerance)


@pytest.mark.models
def test_minilm_at_many_sizes(tmp_path, forbid_nvrtc):
    compiler_for(zoo.minilm()).compile_to_file(tmp_path / "out.onnx")
    forbid_nvrtc()
    ours, oracle = load(tmp_path / "out.onnx"), oracle_session(zoo.minilm())
    for shape in ((1, 4), (1, 1), (1, 7), (2, 2), (3, 5), (5, 1)):
        ids = np.random.default_rng(0).integers(1000, 2000, shape)
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        assert_same(ours.run(None, feeds), oracle.run(None, feeds), atol=1e-4)
    assert not notes(ours)
