"""The host's share of a steady CUDA decode step. On a real GPU, `python -m bench.gpu` reports it."""

import time
from dataclasses import replace

import numpy as np
import pytest

from bench.gpu.generation import folder_with_tokenizer
from bench.gpu.sessions import SessionRunner
from bench.gpu.sizes import TINY
from bench.gpu.workloads import DecoderWorkload
from gpurt.llm import Model
from gpurt.llm.engine.loop import StepLoop
from gpurt.llm.sampler import Sampler
from tests import emulator
from tests.support import CUDA

STEPS, ENGINE_STEPS = 2000, 600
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


@pytest.mark.emulated
@pytest.mark.benchmark(group="Host time of an engine step on CUDA, 30 layers")
@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize(("batch", "limit"), [(1, 60), (64, 400)])
def test_engine_step(benchmark, record_property, monkeypatch, tmp_path, batch, limit, temperature):
    """From scheduling to text in `on_update`. The paused emulator samples nothing, so tokens are made up."""
    arch = replace(TINY.llama, layers=30, head_size=16, max_positions=2048)
    model = Model(folder_with_tokenizer(tmp_path, arch), provider=CUDA, kv_cache_bytes=1 << 28)
    random = np.random.default_rng(0)
    made_up = iter(random.integers(arch.vocab_size, size=(3 * ENGINE_STEPS + 100, batch)).tolist())
    read_tokens = Sampler.tokens
    monkeypatch.setattr(Sampler, "tokens", lambda sampler: read_tokens(sampler) and next(made_up))
    for prompt in random.integers(arch.vocab_size, size=(batch, 16)).tolist():
        request = model.prepare(prompt, max_tokens=3 * ENGINE_STEPS + 100, temperature=temperature)
        model.engine.submit(request, lambda update: None)

    def median_step():
        """Returns the µs of a step outside the emulator."""
        times = []
        with emulator.measure() as measured:
            for _ in range(ENGINE_STEPS):
                start = time.perf_counter() - measured.seconds
                model.engine.step()
                times.append(time.perf_counter() - measured.seconds - start)
        assert (measured.graph_launches, measured.graph_captures) == (ENGINE_STEPS, 0)
        return 1e6 * np.median(times)

    with emulator.paused():
        for _ in range(32):
            model.engine.step()
        benchmark.pedantic(model.engine.step, rounds=ENGINE_STEPS)
        whole = median_step()
        monkeypatch.setattr(StepLoop, "_publish", lambda loop, requests: None)
        exposed = median_step()
    assert model.engine.stats().running == batch
    record_property("median µs of a step, less the emulator's part", whole)
    record_property("of which µs are not overlapped with the device", exposed)
    record_property("limit in µs", limit)
