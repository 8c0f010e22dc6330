"""Results against float64 arithmetic.

A type, a head size and a layout each need kernels of their own, so the quick tests keep to a few of them.
"""

import itertools
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gpurt.prims.notes import NoteKind
from tests import support
from tests.support.attention_cases import BFLOAT16, BOTH, FLOAT16, FLOAT32, LAYOUTS, make_case, random_case

PLAIN = {"bias": None, "softcap": 0.0}
each_layout = pytest.mark.parametrize("layout", LAYOUTS)
each_step = pytest.mark.parametrize("width", [1, 19], ids=["decode", "prefill"])


def verify_random_cases(provider, seeds, **fixed):
    for seed in seeds:
        case = random_case(seed, **fixed)
        print(seed, case)  # shown if it fails
        case.verify(provider)


@pytest.mark.parametrize(
    ("dtype", "size", "layout", "features"),
    [
        (FLOAT16, 64, "BNSH", {}),
        (FLOAT16, 64, "BNHS", PLAIN),
        (FLOAT32, 32, "BNSH", {}),
        (FLOAT32, 32, "BNHS", PLAIN),
        (BFLOAT16, 24, "BNHS", PLAIN),
        (FLOAT16, 128, "BNHS", PLAIN),
    ],
    ids=lambda value: ("plain" if value else "all") if isinstance(value, dict) else str(value),
)
def test_random_cases(provider, dtype, size, layout, features):
    first = 100 * size + 50 * LAYOUTS.index(layout)
    verify_random_cases(provider, range(first, first + 16), dtype=dtype, size=size, layout=layout, **features)


def sweep(*axes, samples):
    for values in itertools.product(*axes):
        marks = [pytest.mark.sweep, *([pytest.mark.sample] if values in samples else [])]
        yield pytest.param(*values, marks=marks, id="-".join(map(str, values)))


@pytest.mark.parametrize(
    ("dtype", "size", "layout"),
    list(
        sweep(
            (FLOAT32, FLOAT16, BFLOAT16),
            (8, 16, 40, 80, 96, 128, 200, 256),
            LAYOUTS,
            samples=[(BFLOAT16, 256, "BNSH"), (FLOAT32, 256, "BNHS"), (FLOAT16, 16, "BNSH")],
        )
    ),
)
def test_every_type_and_head_size(provider, dtype, size, layout):
    first = 1000 * size + 100 * dtype.itemsize + 50 * LAYOUTS.index(layout)
    verify_random_cases(
        provider, range(first, first + 12), dtype=dtype, size=size, layout=layout, longest=400
    )


@pytest.mark.parametrize(
    ("dtype", "heads"),
    list(
        sweep(
            (FLOAT32, FLOAT16),
            ((9, 1), (32, 2), (34, 2), (40, 1), (71, 1)),
            samples=[(FLOAT16, (71, 1)), (FLOAT32, (40, 1))],
        )
    ),
)
def test_large_groups(provider, dtype, heads):
    verify_random_cases(provider, range(16), dtype=dtype, size=32, heads=heads, layout="BNHS", **PLAIN)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("dtype", "size", "layout"),
    list(
        sweep(
            ("float32", "float16", "bfloat16"),
            (40, 128, 256),
            LAYOUTS,
            samples=[("float16", 128, "BNHS"), ("bfloat16", 40, "BNSH")],
        )
    ),
)
def test_turing(dtype, size, layout, tmp_path):
    """It has no asynchronous copies, narrower MMAs, none for bfloat16, and little shared memory."""
    script = tmp_path / "turing.py"
    fixed = f"dtype=np.dtype({dtype!r}), size={size}, layout={layout!r}"
    script.write_text(
        "from tests.attention.test_results import np, support, verify_random_cases\n"
        f"verify_random_cases(support.CUDA, range(12), {fixed})"
    )
    command = [sys.executable, "-m", "tests.emulator", "--arch", "sm_75", str(script)]
    finished = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr


@each_layout
@pytest.mark.parametrize(
    ("held", "width", "cache"),
    [
        ([4099], 1, {}),
        ([3001, 64, 65, 1], 1, {"capacity": 3003, "shared": BOTH}),
        ([2049, 1500], 1, {"capacity": 2056, "shared": BOTH, "local_window_size": 700}),
        ([1201], 1, {"capacity": 1777, "shared": ("key",), "local_window_size": 130}),
        ([2311], 67, {}),
        ([1031, 517], 1031, {"capacity": 1033, "shared": BOTH, "local_window_size": 300}),
    ],
)
def test_long_odd_lengths(provider, layout, held, width, cache):
    make_case(held, width, dtype=FLOAT16, heads=(3, 1), layout=layout, pairs=32, **cache).verify(provider)


@each_step
def test_transposed_values_of_every_alignment(provider, width):
    """The last row of one channel lies next to the first row of the next, which another block reads."""
    session = None
    for capacity, shared in itertools.product(range(129, 138), [(), BOTH]):
        case = make_case([capacity], width, dtype=FLOAT16, capacity=capacity, layout="BNHS", shared=shared)
        session = session or case.session(provider)
        case.check(case.run(session))


def test_more_entries_than_threads(provider):
    held = np.random.default_rng(0).integers(1, 20, 300)
    make_case(held, dtype=FLOAT16, heads=(2, 1), capacity=24, shared=BOTH).verify(provider)


@each_step
def test_no_past(provider, width):
    make_case([width, 1], width, size=32).changed(past_key=None, past_value=None).verify(provider)


@each_step
def test_weights_and_tables_as_initializers(provider, width):
    case = make_case([40], width, size=32, pairs=8, sinks=True, norms=True)
    model, feeds = case.model(), case.feeds()
    names = ("cos_cache", "sin_cache", "head_sink", "q_norm_weight", "k_norm_weight")
    constants = {name: feeds.pop(name) for name in names}
    case.check(
        support.run(support.make_model(model.graph.node, feeds, case.outputs, constants), feeds, provider)
    )


@each_step
@pytest.mark.parametrize("direction", [1, -1], ids=["rising", "falling"])
def test_scores_that_span_hundreds(provider, width, direction):
    """Each tile's scores dwarf, or vanish beside, all those before it."""
    case = make_case([700], width, dtype=FLOAT16)
    ramp = np.linspace(-30, 30, 700)[::direction, None].astype(FLOAT16)
    past_key, key = (np.broadcast_to(part, (1, 2, len(part), 64)) for part in np.split(ramp, [700 - width]))
    key = key.swapaxes(1, 2).reshape(1, width, 128)
    case.changed(query=np.ones_like(case.inputs["query"]), key=key, past_key=past_key).verify(provider)


@each_step
@pytest.mark.parametrize("mask", [-np.inf, np.finfo(np.float32).min], ids=["infinite", "lowest"])
def test_masking_by_bias(provider, width, mask):
    """Left padding, and a head that sees nothing: zeros under -inf, and a plain mean under a finite mask."""
    case = make_case([150], width, size=32, bias=(True, True))
    bias = case.inputs["attention_bias"]
    bias[..., :70] = bias[:, 1] = mask
    case.verify(provider)


@each_step
def test_a_sink_that_outweighs_every_key(provider, width):
    case = make_case([90], width, size=32)
    case.changed(head_sink=np.array([200, -200, 0, -np.inf], np.float32)).verify(provider)


@pytest.mark.parametrize("qk_output", [1, 2])
def test_output_qk(provider, qk_output):
    fixed = {"size": 32, "longest": 40, "qk_output": qk_output, "heads": (4, 2)}
    verify_random_cases(provider, range(10 * qk_output, 10 * qk_output + 4), **fixed)


@each_layout
def test_the_decomposition_agrees_with_the_kernels(layout, decompose):
    first = 20 * LAYOUTS.index(layout)
    features = PLAIN if layout == "BNHS" else {}
    cases = [
        random_case(seed, dtype=FLOAT16, size=64, longest=40, layout=layout, **features)
        for seed in range(first, first + 3)
    ]
    fused = [case.run(case.session(support.CUDA)) for case in cases]
    decompose()
    for case, expected in zip(cases, fused, strict=True):
        session = case.session(support.CUDA)
        results = case.run(session)
        assert NoteKind.DECOMPOSED in support.note_kinds(session)
        support.assert_same(results, expected, rtol=3e-3, atol=3e-3)


@pytest.mark.sweep
@each_layout
def test_the_decomposition_on_random_cases(layout, decompose):
    decompose()
    for seed in range(20):
        case = random_case(seed, size=32, longest=40, layout=layout)
        # It never updates in place, so the unused rows of a shared cache become zero too.
        replace(case, shared=()).check(case.run(case.session(support.CUDA)))


def test_heads_too_wide_for_the_kernels_are_decomposed():
    case = make_case([9], size=264)
    session = case.session(support.CUDA)
    case.check(case.run(session))
    assert "its heads have 264 channels" in str(session.explain())
