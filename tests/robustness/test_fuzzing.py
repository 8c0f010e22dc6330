"""A spoiled model or feed gives a result, or an error of gpurt's that names the culprit."""

import random

import pytest

from tests.ops import onnx_cases
from tests.robustness import mutations
from tests.robustness.contrib_cases import contrib_cases
from tests.robustness.sandbox import LOWERING, Sandbox
from tests.support import CPU, CUDA, run

# Those whose kernels take an index or a length from data.
INDEXING = {
    "Compress",
    "Gather",
    "GatherElements",
    "GatherND",
    "GridSample",
    "MaxUnpool",
    "ReverseSequence",
    "RoiAlign",
    "ScatterElements",
    "ScatterND",
    "TensorScatter",
    "com.microsoft.GatherBlockQuantized",
    "com.microsoft.GroupQueryAttention",
    "com.microsoft.RotaryEmbedding",
}


@pytest.fixture(scope="module")
def originals():
    """By operator, so that one with many cases does not crowd out the others."""
    found = {name: [(name, *case)] for name, case in contrib_cases().items()}
    for name, case in onnx_cases.node_cases().items():
        if "expanded" not in name:
            operators = "+".join(sorted({node.op_type for node in case.model.graph.node}))
            found.setdefault(operators, []).append((name, case.model, next(onnx_cases.data_sets(case))[0]))
    return found


def assert_no_faults(target, trials):
    with Sandbox(target) as sandbox:
        outcomes = {trial.label: sandbox.run(trial) for trial in trials}
    faults = [f"{label}\n{each.kind}: {each.detail}" for label, each in outcomes.items() if each.is_fault]
    assert not faults, "\n\n".join(faults)
    assert {each.kind for each in outcomes.values()} == {"result", "refusal"}


def one_of_each(originals, seeds):
    for seed in seeds:
        for cases in originals.values():
            yield mutations.mutated(*random.Random(seed).choice(cases), seed)


def test_the_contrib_cases_are_valid():
    for name, case in contrib_cases().items():
        assert run(*case, CPU), name


def test_on_numpy(originals):
    assert_no_faults(CPU, one_of_each(originals, [0]))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("target", "seeds"), [(CPU, range(1, 21)), (LOWERING, range(21, 29))], ids=["cpu", "cuda"]
)
def test_many(originals, target, seeds):
    assert_no_faults(target, one_of_each(originals, seeds))


@pytest.mark.sweep
@pytest.mark.emulated
def test_bad_indices_stay_inside_their_buffers(originals):
    trials = (
        mutations.with_other_values(*originals[operator][0], seed)
        for operator in sorted(INDEXING)
        for seed in range(12)
    )
    assert_no_faults(CUDA, trials)
