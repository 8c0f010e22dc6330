"""`gpurt check` names the origin of a NaN or an infinity, and what comes near float16's limit."""

import numpy as np
import pytest

from gpurt.cli.check import piece_runner
from tests.cli.check.models import save

LOWEST = np.finfo(np.float32).min
KEEP = np.array([[True, False], [True, True]])


@pytest.fixture
def look(check):
    def run(nodes, x, kind="float", **weights):
        save(f"g ({kind}{list(np.shape(x))} x) => (y) {{ {nodes} }}", **weights)
        np.save("x.npy", np.float64(x))
        return check("m.onnx -i x.npy")

    return run


@pytest.mark.parametrize(
    ("nodes", "x", "source", "name", "words"),
    [
        (
            "a = Neg(x)  [root] b = Sqrt(a)  y = Sin(b)",
            [-1, 4],
            "node",
            "root",
            "not defined for all of 'a' (-4 to 1)",
        ),
        ("[ratio] a = Reciprocal(x)  y = Sin(a)", [0, 1], "node", "ratio", "divides by a zero in 'x'"),
        ("[grow] a = Exp(x)  y = Div(a, a)", [1, 100], "node", "grow", "overflows, as float32 ends"),
        ("y = Sqrt(x)", [np.nan, 1], "input", None, "The input 'x' holds NaN (1 of 2 elements)"),
        ("y = Sin(x)", [-np.inf, 1], "input", None, "The input 'x' holds infinity"),
        ("a = Abs(x)  [shift] y = Add(a, bad)", [1, 2], "weight", "shift", "The weight 'bad' holds NaN"),
        ("[mask] y = Mul(x, fill)", [0, 1], "node", "mask", "computes with the infinity in 'fill'"),
        ("a = Where(none, x, fill)  [shares] y = Softmax(a)", [0, 1], "node", "shares", "masked whole"),
    ],
)
def test_the_origin_is_named(look, nodes, x, source, name, words):
    weights = {"bad": np.float32([1, np.nan]), "fill": np.float32(-np.inf), "none": np.zeros(2, bool)}
    origin = look(nodes, x, **weights)["first_non_finite"]
    assert (origin["source"], origin["name"], origin["reaches_outputs"]) == (source, name, True)
    assert words in origin["summary"]


MASKS = {
    "where": "m = Where(keep, x, fill)  y = Softmax(m)",
    "added": "b = Where(keep, zero, fill)  c = Add(b, b)  m = Add(x, c)  y = Softmax(m)",
    "output": "m = Where(keep, x, fill)  y = Transpose(m)",
    "logarithm": "p = Greater(x, zero)  f = Cast<to = 1>(p)  b = Log(f)  m = Add(x, b)  y = Softmax(m)",
    "guarded": "p = Greater(x, zero)  r = Sqrt(x)  y = Where(p, r, zero)",
    "scaled": "p = Less(x, zero)  f = Cast<to = 1>(p)  b = Mul(f, lowest)  m = Add(x, b)  y = Softmax(m)",
}


@pytest.mark.parametrize("nodes", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("fill", [-np.inf, LOWEST])
def test_a_mask_is_no_fault(look, nodes, fill):
    report = look(
        nodes, [[1, -2], [3, 4]], keep=KEEP, fill=np.float32(fill), zero=np.float32(0), lowest=LOWEST
    )
    assert (report["first_non_finite"], report["float16_range"]) == (None, [])


def test_a_mask_may_be_an_input_or_overflow_in_a_cast(look):
    report = look("h = Cast<to = 10>(x)  y = Softmax(h)", [0, LOWEST])
    assert (report["first_non_finite"], report["float16_range"]) == (None, [])


def test_a_fault_after_a_mask_is_found(look):
    nodes = "m = Where(keep, x, fill)  s = Softmax(m)  [late] y = Reciprocal(s)"
    assert (
        look(nodes, np.ones((2, 2)), keep=KEEP, fill=np.float32(-np.inf))["first_non_finite"]["name"]
        == "late"
    )


def test_the_origin_that_reaches_an_output_comes_before_one_that_does_not(look):
    harmless = "[early] r = Reciprocal(x)  t = Tanh(r)"
    assert look(f"{harmless}  [late] y = Sqrt(t)", [0, -1])["first_non_finite"]["name"] == "late"
    origin = look(f"{harmless}  y = Abs(t)", [0, -1])["first_non_finite"]
    assert (origin["name"], origin["reaches_outputs"]) == ("early", False)


def test_the_origin_inside_a_loop_is_named(look):
    body = "b (int64 i, bool go, float[1] s) => (go, t) { [shrink] t = Log(s) }"
    origin = look(f'y = Loop(five, "", x) <body = {body}>', [3], five=np.int64(5))["first_non_finite"]
    assert origin["op_type"] == "Log" and origin["name"].startswith("shrink")


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_large_values_are_measured_even_where_float32_hides_them(look, kind, dtype):
    nodes = "[near] a = Mul(x, w)  [over] b = Add(a, a)  [back] y = Div(b, w)"
    report = look(nodes, [1, 2], kind, w=dtype(20000))
    assert [(row["name"], row["peak"]) for row in report["float16_range"]] == [("near", 4e4), ("over", 8e4)]
    assert report["node_block_list"] == ["near", "over", "back"]
    assert (report["first_non_finite"] or {}).get("name") == ("over" if kind == "float16" else None)


def test_the_text_names_the_node_and_the_cure(gpurt_says):
    save("g (float[9] x) => (y) { [big] a = Mul(x, w)  [root] y = Sqrt(a) }", w=np.float32(1e6))
    out, _ = gpurt_says("check m.onnx --provider cpu")
    assert "Sqrt 'root' is the first to give NaN" in out and "give real ones with -i" in out
    assert "If it is converted to float16" in out and "node_block_list=['big', 'root']" in out


@pytest.mark.parametrize(
    "nodes",
    [
        "s = SplitToSequence(x)  t = SequenceInsert(s, x)  a = ConcatFromSequence<axis = 0>(t)  y = Sqrt(a)",
        "o = Optional(x)  a = OptionalGetElement(o)  y = Sqrt(a)",
        "s = Cast<to = 8>(x)  a = Cast<to = 1>(s)  y = Sqrt(a)",
        "q = Cast<to = 17>(x)  a = Cast<to = 1>(q)  y = Sqrt(a)",
        "a = Sqrt(x)  y = SplitToSequence(a)",
    ],
)
def test_other_kinds_of_value_pass_from_piece_to_piece(look, monkeypatch, nodes):
    monkeypatch.setattr(piece_runner, "_MOST_NODES", 1)
    assert look(nodes, [-1, 4])["first_non_finite"]["op_type"] == "Sqrt"


@pytest.mark.sweep
@pytest.mark.parametrize("against", ["numpy", "m.onnx"])
def test_an_overflow_under_use_float16_is_blamed_on_the_option(gpurt_says, against):
    save(
        "g (float[16, 64] x) => (y) { a = MatMul(x, w)  y = MatMul(a, w) }",
        w=np.full((64, 64), 2, np.float32),
    )
    np.save("x.npy", np.full((16, 64), 1000))
    line = f"check m.onnx -i x.npy --against {against} --option"
    out, _ = gpurt_says(f"{line} use_float16=1", 1)
    assert "use_float16 limits" in out and "Pass use_tf32=1" in out and "float32 ends" not in out
    gpurt_says(f"{line} use_tf32=1")
