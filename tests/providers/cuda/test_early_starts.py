"""Which kernels may start early, and how their blocks are kept on multiprocessors of their own."""

import itertools
from dataclasses import replace

import numpy as np
import onnx
import pytest

from gpurt.llm.writer import SMOLLM2_135M, write_seeded_model
from tests import emulator, support
from tests.support.attention_cases import BOTH, FLOAT16, make_case
from tests.support.decoding import Decoder

pytestmark = pytest.mark.emulated
H100_SHARED_BYTES, RESERVED_BYTES = 228 * 1024, 1024  # of a multiprocessor, and for each block


@pytest.mark.parametrize(("computed", "overlaps"), [("query", 1), ("seqlens_k", 0)])
def test_decode_attention_starts_early_unless_the_previous_kernel_writes_its_lengths(computed, overlaps):
    case = make_case([200], capacity=256, shared=BOTH, dtype=FLOAT16)
    model = case.model()
    (node,) = model.graph.node
    node.input[list(node.input).index(computed)] = "restored"
    model.graph.node.insert(0, onnx.helper.make_node("Neg", [computed], ["restored"]))
    negated = replace(case, inputs=case.inputs | {computed: np.negative(case.inputs[computed])})
    with emulator.measure() as measured:
        results = negated.run(support.session(model, support.CUDA))
    case.check(results)
    assert [launch.name for launch in measured.launches] == ["map", "attention_decode"]
    assert measured.dependent_launches == overlaps


def test_neighbouring_gemvs_share_a_multiprocessor_and_the_larger_one_spreads_its_blocks(tmp_path):
    shapes = replace(SMOLLM2_135M, layers=1, vocab_size=64)
    session = support.session(write_seeded_model(tmp_path, shapes, "float16"), support.CUDA)
    with emulator.measure() as measured:
        Decoder(session, shapes.head_size, 1, "BNSH", 8, "cuda").feed([[1]])
    launches = measured.launches[-6:]  # QKV, attention, output, gate and up, down, head
    sizes = [launch.shared_bytes + RESERVED_BYTES for launch in launches]
    assert all(first + second <= H100_SHARED_BYTES for first, second in itertools.pairwise(sizes))
    assert [2 * size > H100_SHARED_BYTES for size in sizes] == [True, False, False, True, False, True]
