"""SmolLM2 on the CPU, in float32 unless a benchmark says otherwise. Decode starts after 128 tokens."""

import functools
import tracemalloc

import numpy as np
import pytest

import gpurt
from bench.decoding import LAYOUTS, GrowingDecoder, InPlaceDecoder, blank_caches, open_session
from gpurt.llm.files import ModelFiles
from gpurt.llm.writer import SMOLLM2_135M
from gpurt.llm.writer.convert import convert
from gpurt.llm.writer.onnx_file import DATA_FILE, MODEL_FILE
from tests.support import assert_same
from tests.support.zoo import GREEDY_IDS, GREEDY_INT4_IDS, PROMPT_IDS, SMOLLM2

FLOAT16, FLOAT32 = np.dtype(np.float16), np.dtype(np.float32)
PRECISIONS = ("float32", "float16", "int4")
CONTEXT = 128
PROMPT = np.resize(PROMPT_IDS + GREEDY_IDS, (1, CONTEXT))

pytestmark = pytest.mark.benchmark(group="SmolLM2")


def converted(precision):
    return convert(ModelFiles(SMOLLM2), precision, "cpu") / MODEL_FILE


@pytest.fixture(scope="module")
def path():
    return converted("float32")


def make_decoder(runtime, session, layout="BNSH", capacity=0, batch=1):
    is_half = session.get_inputs()[-1].type == "tensor(float16)"
    caches = blank_caches(
        SMOLLM2_135M, FLOAT16 if is_half else FLOAT32, layout, batch=batch, capacity=capacity
    )
    return InPlaceDecoder(runtime, session, caches, "cpu") if capacity else GrowingDecoder(session, caches)


def assert_answers_the_question(logits, answer=GREEDY_IDS):
    """The prompt holds a question and its greedy answer, so each token of that must be predicted."""
    assert logits[0, len(PROMPT_IDS) - 1 :].argmax(-1)[: len(answer)].tolist() == answer


def stepper(runtime, path, layout="BNSH", *, capacity=0, batch=1, answer=GREEDY_IDS):
    """A callable that feeds one more token to a decoder which has read the prompt."""
    decoder = make_decoder(runtime, open_session(runtime, path, "cpu", layout), layout, capacity, batch)
    prompts = PROMPT.repeat(batch, 0)
    assert_answers_the_question(decoder.feed(prompts), answer)
    return functools.partial(decoder.feed, prompts[:, :1].copy())


def time_steps(compare, step, baseline, **options):
    compare(step, baseline, **options)
    assert_same([step()], [baseline()], rtol=0, atol=1e-3)


def test_growing_cache(compare, runtimes, path):
    time_steps(compare, *(stepper(runtime, path) for runtime in runtimes))


@pytest.mark.parametrize(("batch", "limit"), [(1, None), (4, None), (8, 1.7)])
def test_shared_cache(compare, runtimes, path, batch, limit):
    steppers = (stepper(runtime, path, capacity=2 * CONTEXT, batch=batch) for runtime in runtimes)
    time_steps(compare, *steppers, limit=limit)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_long_buffer(compare, runtimes, path, layout):
    time_steps(compare, *(stepper(runtime, path, layout, capacity=8192) for runtime in runtimes))


def test_bnhs_over_bnsh(compare, path):
    steppers = (stepper(gpurt, path, layout, capacity=8192) for layout in ("BNHS", "BNSH"))
    time_steps(compare, *steppers, name="BNSH", limit=1.15)


@pytest.mark.parametrize("precision", ["float16", "int4"])
def test_precision(compare, path, precision):
    # int4 diverges from the others after the first sentence.
    answer = GREEDY_INT4_IDS[:-1] if precision == "int4" else GREEDY_IDS
    narrow = stepper(gpurt, converted(precision), capacity=2 * CONTEXT, answer=answer)
    assert np.isfinite(compare(narrow, stepper(gpurt, path, capacity=2 * CONTEXT), name="float32")).all()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_memory_by_precision(record_property, precision):
    """What a session allocates and keeps, its copy of the weights file included."""
    path = converted(precision)
    tracemalloc.start()
    try:
        session = open_session(gpurt, path, "cpu")
        assert np.isfinite(make_decoder(gpurt, session).feed(PROMPT[:, :1])).all()
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    record_property("file MB", path.with_name(DATA_FILE).stat().st_size / 1e6)
    record_property("kept MB", kept / 1e6)
    record_property("peak MB", peak / 1e6)


def test_prompt(compare, runtimes, path):
    def reader(runtime):
        session = open_session(runtime, path, "cpu")
        return lambda: make_decoder(runtime, session).feed(PROMPT)

    assert_answers_the_question(compare(*map(reader, runtimes), warm_up=1))
