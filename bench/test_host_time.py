"""The host's share of a steady CUDA decode step. On a real GPU, `python -m bench.gpu` reports it."""

from dataclasses import replace

import numpy as np
import pytest

from bench.gpu.sessions import SessionRunner
from bench.gpu.sizes import TINY
from bench.gpu.workloads import DecoderWorkload
from tests import emulator

STEPS = 2000
LIMIT = 50  # µs for a step, less the emulator's part


@pytest.mark.emulated
@pytest.mark.benchmark(group="Host time of a CUDA decode step, 30 layers")
@pytest.mark.parametrize("layout", ["BNSH", "BNHS"])
def test_host_time(benchmark, record_property, tmp_path, layout):
    """Each step rebinds `input_ids` and a longer `attention_mask`. Host time does not depend on widths."""
    arch = replace(TINY.llama, layers=30)
    runner = SessionRunner(
        DecoderWorkload(scratch=tmp_path, arch=arch, past_length=130, step_count=64), layout
    )
    with emulator.paused():
        for _ in range(128):
            runner.step()
        benchmark.pedantic(runner.step, rounds=STEPS)
        # The emulator still takes each call before dropping it, where a driver would spend time of its own.
        with emulator.measure() as measured:
            totals = []
            for _ in range(STEPS):
                runner.step()
                totals.append(measured.seconds)
    assert (measured.graph_launches, measured.graph_captures) == (STEPS, 0)
    record_property("median µs of a step inside the emulator", 1e6 * np.median(np.diff(totals)))
    record_property("limit in µs on the rest", LIMIT)
