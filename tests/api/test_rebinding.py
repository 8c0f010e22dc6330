"""A binding that is run again and again examines only what was replaced, and is never wrong for it."""

import itertools
import random
import sys

import numpy as np
import pytest

import gpurt
from tests.support import CUDA, assert_same, parse_model, session

MODEL = parse_model("""g (float[n] a, float[m] b) => (float[n] p, float[m] q) { p = Neg(a)  q = Neg(b) }""")
RESHAPE = parse_model(
    "g (float[n] a, int64[2] shape) => (float[r, c] p) { m = Neg(a)  p = Reshape(m, shape) }"
)
CELLS = 96


def home_of(provider):
    return "cuda" if provider == CUDA else "cpu"


class Windows:
    """A binding whose arrays are windows on two heaps, so that they can move, lose alignment and overlap."""

    def __init__(self, ours, provider):
        self._homes, self._session, self._binding = ["cpu", home_of(provider)], ours, ours.io_binding()
        self._heaps = [
            gpurt.OrtValue.ortvalue_from_shape_and_type([CELLS], np.float32, home) for home in self._homes
        ]
        self._windows, self._runs = {}, itertools.count()

    def bind(self, name, heap, start, count=8):
        self._windows[name] = heap, np.s_[start : start + count]
        method = self._binding.bind_input if name in "ab" else self._binding.bind_output
        method(name, self._homes[heap], 0, np.float32, [count], self._heaps[heap].data_ptr() + 4 * start)

    def check_a_run(self):
        expected = np.arange(2 * CELLS, dtype=np.float32).reshape(2, -1) + 1000 * next(self._runs)
        for heap, values in zip(self._heaps, expected, strict=True):
            heap.update_inplace(values)
        p, q = -expected[self._windows["a"]], -expected[self._windows["b"]]
        expected[self._windows["p"]], expected[self._windows["q"]] = p, q
        self._session.run_with_iobinding(self._binding)
        assert_same([heap.numpy() for heap in self._heaps], expected)


@pytest.mark.parametrize("heap", [0, 1])
@pytest.mark.parametrize("name", "abpq")
def test_one_array_moves_while_the_rest_stay(provider, name, heap):
    starts = {"a": 0, "b": 16, "p": 32, "q": 48}
    windows = Windows(session(MODEL, provider), provider)
    for each, start in starts.items():
        windows.bind(each, heap, start)
    windows.check_a_run()
    # Nothing is promised of two outputs that overlap.
    others = [start for each, start in starts.items() if name in "ab" or each in "ab"]
    places = [(heap, start + shift) for start in others for shift in (0, 4)]
    for place in [*places, (heap, 64), (heap, 65), (1 - heap, 64)]:
        for step in ((heap, starts[name]), place):
            windows.bind(name, *step)
            windows.check_a_run()


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.sweep) for n in range(1, 8))])
def test_any_series_of_rebindings_is_right(provider, seed):
    dice, windows = random.Random(seed), Windows(session(MODEL, provider), provider)

    def move(name, count):
        half = {"p": 0, "q": 48}.get(name, dice.choice([0, 48]))
        windows.bind(name, dice.choice([0, 1, 1]), half + dice.choice([0, 0, 1, 4, 16, 32]), count)

    counts = {"ap": 8, "bq": 8}
    for pair, count in counts.items():
        for name in pair:
            move(name, count)
    for step in range(80):
        pair = dice.choice(["ap", "ap", "ap", "bq"][: 3 + (step > 30)])
        if dice.random() < 0.2:
            counts[pair] = dice.choice([5, 7, 8, 12])
            for name in pair:
                move(name, counts[pair])
        elif dice.random() < 0.6:
            move(dice.choice(pair), counts[pair])
        windows.check_a_run()


@pytest.mark.parametrize("name", "ap")
def test_an_array_that_loses_its_alignment_gets_another_plan(name):
    ours = session(MODEL, CUDA)
    windows = Windows(ours, CUDA)
    for each, start in zip("abpq", (0, 16, 32, 48), strict=True):
        windows.bind(each, 1, start)
    for start in (64, 68, 72, 73):
        windows.bind(name, 1, start)
        windows.check_a_run()
        assert len(ours.explain().plans) == 1 + start % 4


def test_two_arrays_that_move_onto_each_other(provider):
    windows = Windows(session(MODEL, provider), provider)
    windows.bind("a", 1, 0)
    windows.bind("q", 1, 16)
    for start in (32, 40, 48, 64):
        windows.bind("b", 1, start)
        windows.bind("p", 1, 64)
        windows.check_a_run()


def test_a_size_that_an_array_shared_with_one_that_stays(provider):
    ours = session(MODEL, provider)
    for count in (5, 6):  # both sizes become one symbol
        windows = Windows(ours, provider)
        for name, start in zip("abpq", (0, 16, 32, 48), strict=True):
            windows.bind(name, 1, start, count)
        windows.check_a_run()
    for count in (6, 6, 7, 5):
        windows.bind("a", 1, 0, count)
        windows.bind("p", 1, 32, count)
        windows.check_a_run()


def steady_binding(ours, home):
    binding, value = ours.io_binding(), gpurt.OrtValue.ortvalue_from_numpy
    binding.bind_ortvalue_input("b", value(np.ones(3, np.float32), home))
    binding.bind_output("q", home)
    for count in (3, 4, 4, 4, 4):
        binding.bind_ortvalue_input("a", value(np.ones(count, np.float32), home))
        binding.bind_ortvalue_output("p", value(np.ones(count, np.float32), home))
        ours.run_with_iobinding(binding)
    return binding


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("a", np.ones(3, np.float32), r"output 'p' has shape \[4\], not \[3\]"),
        ("a", np.ones(4, np.int32), "input 'a' is int32"),
        ("p", np.ones(3, np.float32), r"output 'p' has shape \[3\], not \[4\]"),
        ("p", np.ones(4, np.int32), r"output 'p' is tensor\(int32\)"),
    ],
)
def test_a_bad_replacement_is_refused_every_time(provider, name, array, message):
    ours = session(MODEL, provider)
    binding = steady_binding(ours, home_of(provider))
    bind = binding.bind_ortvalue_input if name == "a" else binding.bind_ortvalue_output
    bind(name, gpurt.OrtValue.ortvalue_from_numpy(array, home_of(provider)))
    for _ in range(2):
        with pytest.raises(gpurt.InvalidArgument, match=message):
            ours.run_with_iobinding(binding)


def test_outputs_that_a_run_allocates_are_new_each_time(provider):
    ours = session(MODEL, provider)
    binding, kept = steady_binding(ours, home_of(provider)), []
    for step in range(4):
        binding.bind_cpu_input("b", np.full(3, step, np.float32))
        ours.run_with_iobinding(binding)
        kept.append(binding.get_outputs()[0])
    assert [value.numpy()[0] for value in kept] == [0, -1, -2, -3]


def test_a_value_that_a_plan_depends_on_is_read_on_every_run(provider):
    ours, a = session(RESHAPE, provider), np.arange(12, dtype=np.float32)
    shape = gpurt.OrtValue.ortvalue_from_numpy(np.array([3, 4]), home_of(provider))
    binding = ours.io_binding()
    binding.bind_cpu_input("a", a)
    binding.bind_ortvalue_input("shape", shape)
    binding.bind_output("p")
    for sizes in ([3, 4], [3, 4], [3, 4], [4, 3], [2, 6], [3, 4], [12, 1]):
        shape.update_inplace(np.array(sizes))
        ours.run_with_iobinding(binding)
        assert_same(binding.copy_outputs_to_cpu(), [-a.reshape(sizes)])


def test_reshaping_a_bound_array_in_place_changes_nothing(provider):
    ours, a, p = session(MODEL, provider), np.arange(4, dtype=np.float32), np.zeros(4, np.float32)
    binding = ours.io_binding()
    binding.bind_cpu_input("a", a)
    binding.bind_cpu_input("b", a)
    binding.bind_ortvalue_output("p", gpurt.OrtValue.ortvalue_from_numpy(p))
    for _ in range(3):
        ours.run_with_iobinding(binding)
    a.shape = p.shape = binding.get_outputs()[0].numpy().shape = (2, 2)
    a += 1
    ours.run_with_iobinding(binding)
    assert_same([p], [-a])


def test_a_steady_step_takes_no_more_python_for_more_buffers():
    def lines_in_a_step(count):
        names = range(count)
        inputs, outputs = (", ".join(f"float[n{i}] {kind}{i}" for i in names) for kind in "xy")
        body = " ".join(f"y{i} = Neg(x{i})" for i in names)
        ours = session(parse_model(f"g ({inputs}) => ({outputs}) {{ {body} }}"), CUDA)
        binding, lines = ours.io_binding(), []
        for i in names:
            for bind, kind in ((binding.bind_ortvalue_input, "x"), (binding.bind_ortvalue_output, "y")):
                bind(f"{kind}{i}", gpurt.OrtValue.ortvalue_from_shape_and_type([8], np.float32, "cuda"))

        def step():
            binding.bind_cpu_input("x0", np.ones(8, np.float32))
            ours.run_with_iobinding(binding)

        def note(frame, event, _):
            if frame.f_globals["__name__"].startswith("gpurt."):
                lines.append(event)
                return note

        for _ in range(4):
            step()
        former = sys.gettrace()
        sys.settrace(note)
        try:
            step()
        finally:
            sys.settrace(former)
        return len(lines)

    assert lines_in_a_step(2) == lines_in_a_step(12)
