"""The model builder's four SmolLM2 models, against onnxruntime."""

import itertools

import numpy as np
import onnx
import pytest

from tests.support import CPU, CUDA, oracle_session, session, zoo
from tests.support.decoding import Decoder

pytestmark = pytest.mark.models

BUILDS = ["fp32-cpu", "fp16-cuda", "int4-cpu", "int4-cuda"]
HEAD_SIZE = 64
# Over two tiles of prefill attention, and an odd length.
LONG_PROMPT = (zoo.PROMPT_IDS + zoo.GREEDY_IDS) * 4 + zoo.PROMPT_IDS[:11]

EVERY_COMBINATION = list(
    itertools.product(BUILDS, ["growing", "shared"], ["BNSH", "BNHS"], ["single", "padded"])
)
EVERY_PAIR = [
    ("fp32-cpu", "growing", "BNSH", "single"),
    ("fp32-cpu", "shared", "BNHS", "padded"),
    ("fp16-cuda", "shared", "BNHS", "single"),
    ("fp16-cuda", "growing", "BNSH", "padded"),
    ("int4-cpu", "growing", "BNHS", "single"),
    ("int4-cpu", "shared", "BNSH", "padded"),
    ("int4-cuda", "shared", "BNSH", "single"),
    ("int4-cuda", "growing", "BNHS", "padded"),
]
IN_CI = {(CPU, *case) for case in EVERY_PAIR} | {(CUDA, *EVERY_PAIR[index]) for index in (0, 2, 7)}


def exact_oracle(path):
    """onnxruntime, without the int8 activations that the int4 CPU build allows it."""
    model = onnx.load(path)
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
    return oracle_session(model)


@pytest.mark.parametrize(
    ("provider", "build", "cache", "layout", "batch"),
    [
        pytest.param(*case, marks=[pytest.mark.sample] if case in IN_CI else [])
        for case in [*((CPU, *each) for each in EVERY_COMBINATION), *((CUDA, *each) for each in EVERY_PAIR)]
    ],
)
def test_logits_and_greedy_tokens(provider, device, build, cache, layout, batch):
    path = zoo.builder_folder(*build.split("-")) / "model.onnx"
    ours, oracle = session(path, provider, {"session.gqa_value_layout": layout}), exact_oracle(path)
    greedy = zoo.GREEDY_INT4_IDS if build.startswith("int4") else zoo.GREEDY_IDS
    tolerance = 2e-3 if build == "fp32-cpu" else 0.25

    def continue_greedily(rows, steps):
        capacity = 192 if cache == "shared" else 0
        decoder = Decoder(ours, HEAD_SIZE, len(rows), layout, capacity, device)
        expected = Decoder(oracle, HEAD_SIZE, len(rows))
        chosen = []
        for _ in range(steps):
            logits = decoder.feed(rows)
            for actual, wanted in zip(logits, expected.feed(rows), strict=True):
                np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance)
            rows = [[int(each[-1].argmax())] for each in logits]
            chosen += rows[0]
        return chosen

    if batch == "single":
        continue_greedily([LONG_PROMPT], 4)
    prompts = [zoo.PROMPT_IDS] if batch == "single" else [zoo.PROMPT_IDS, LONG_PROMPT]
    assert continue_greedily(prompts, len(greedy)) == greedy
