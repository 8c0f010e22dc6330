"""One session over many steps: plans and graphs are reused while lengths, shapes and addresses change."""

from dataclasses import replace

import numpy as np
import pytest

from tests import emulator, support
from tests.support.attention_cases import BOTH, FLOAT16, LAYOUTS, make_case

pytestmark = pytest.mark.parametrize("layout", LAYOUTS)


def following(previous, case, results):
    """`case`, with the caches that the previous step left and the same tables."""
    tables = {name: previous.inputs[name] for name in ("cos_cache", "sin_cache")}
    return case.changed(past_key=results[1], past_value=results[2], **tables)


def with_long_tables(case):
    angles = np.random.default_rng(0).uniform(0, 7, (512, 32))
    return case.changed(cos_cache=np.cos(angles).astype(FLOAT16), sin_cache=np.sin(angles).astype(FLOAT16))


@pytest.mark.parametrize("capacity", [80, 75])
def test_a_shared_cache_stays_bound_across_steps(provider, layout, capacity):
    common = {"dtype": FLOAT16, "layout": layout, "capacity": capacity, "shared": BOTH, "pairs": 32}
    case = with_long_tables(make_case([60, 33], 60, **common))
    session = case.session(provider)
    binding, _ = case.bind(session)
    for step in range(1, 11):
        session.run_with_iobinding(binding)
        results = list(map(case.laid_out, case.outputs, binding.copy_outputs_to_cpu()))
        case.check(results)
        case = following(case, make_case([60 + step, 33 + step], seed=step, **common), results)
        for name in ("query", "key", "value", "seqlens_k", "total_sequence_length"):
            binding.bind_cpu_input(name, case.inputs[name])


def test_a_growing_cache_needs_few_plans(provider, layout):
    common = {"dtype": FLOAT16, "layout": layout, "heads": (2, 1), "pairs": 32}
    case = with_long_tables(make_case([5], 5, **common))
    session = case.session(provider)
    for held in range(6, 207):
        results = case.run(session)
        case.check(results)
        case = following(case, make_case([held], seed=held, **common), results)
    assert len(session.explain().plans) <= 10


def test_changing_batches_widths_capacities_and_buffers(provider, layout):
    rng, session = np.random.default_rng(1), None
    for seed in range(24):
        batch, width = int(rng.integers(2, 5)), int(rng.choice([1, rng.integers(17, 33)]))
        counts = rng.integers(0, width + 1, batch)
        held, capacity = counts + rng.integers(1, 90, batch), int(rng.integers(160, 250))
        case = make_case(
            held, width, dtype=FLOAT16, layout=layout, counts=counts, capacity=capacity, seed=seed
        )
        case = replace(case, shared=BOTH)
        session = session or case.session(provider)
        case.check(case.run(session))
    assert len(session.explain().plans) < 16


@pytest.mark.emulated
def test_a_steady_step_is_one_graph_of_one_kernel(layout):
    case = make_case([300], dtype=FLOAT16, layout=layout, capacity=512, shared=BOTH)
    live = make_case([400], dtype=FLOAT16, capacity=512).inputs
    case = case.changed(past_key=live["past_key"], past_value=live["past_value"])
    session = case.session(support.CUDA)
    binding, _ = case.bind(session)

    def step(held):
        binding.bind_cpu_input("seqlens_k", np.array([held - 1], np.int32))
        binding.bind_cpu_input("total_sequence_length", np.array(held, np.int32))
        session.run_with_iobinding(binding)

    for held in range(300, 304):
        step(held)
    with emulator.measure() as measured:
        step(399)
    assert (measured.graph_launches, measured.kernel_launches) == (1, 1)
    assert measured.graph_captures == measured.module_loads == measured.allocations == 0
