"""What the emulator adds to a GPU: poison, lazy work, counts, confinement and faults that cannot be lost."""

import contextlib
import importlib
import re
import sys
from pathlib import Path

import cupy
import numpy as np
import pytest

from tests import emulator

from .. import expect_fault
from .support import kernel, synchronize
from .test_driver import ADD, pinned_integers

pytestmark = pytest.mark.emulated
runtime = cupy.cuda.runtime
COPY = "KERNEL run(const float* from, float* to) { to[blockIdx.x * 32 + threadIdx.x] = from[threadIdx.x]; }"


def fresh(count: int) -> cupy.ndarray:
    return cupy.ndarray(count, "f4", cupy.cuda.MemoryPointer(cupy.cuda.Memory(4 * count), 0))


def captured(issue) -> cupy.cuda.Graph:
    synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        issue()
        return stream.end_capture()


def resident_bytes() -> int:
    return 1024 * int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def test_fresh_memory_is_poisoned_and_huge_allocations_are_lazy():
    before, huge = resident_bytes(), fresh(1 << 31)
    assert np.isnan([*fresh(3).get(), *huge[:2].get(), *huge[1 << 30 :][:2].get(), *huge[-2:].get()]).all()
    runtime.memset(huge.data.ptr + 4, 0, huge.nbytes - 8)
    np.testing.assert_array_equal([*huge[:2].get(), *huge[-2:].get()], [np.nan, 0, 0, np.nan])
    assert resident_bytes() - before < 64 << 20


def test_poison_keeps_its_place_in_the_stream():
    x = cupy.zeros(4, "f4")
    emulator.poison(x.data.ptr + 4, 12, cupy.cuda.Stream.null)
    runtime.memset(x.data.ptr + 12, 0, 4)
    np.testing.assert_array_equal(x.get(), [0, np.nan, np.nan, 0])


def test_work_runs_only_when_someone_waits_for_it():
    result, one, add = pinned_integers(1), cupy.asarray(np.int32([1])), kernel(ADD)
    producer, consumer = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    result[0] = 0
    synchronize()
    add((1,), (1,), (np.uint64(result.ctypes.data), one), stream=producer)
    consumer.synchronize()
    cupy.cuda.Stream.null.synchronize()
    assert result[0] == 0
    consumer.wait_event(producer.record())
    add((1,), (1,), (np.uint64(result.ctypes.data), one), stream=producer)
    consumer.synchronize()
    assert result[0] == 1
    assert [producer.done, producer.done] == [False, True]
    assert result[0] == 2


def test_the_default_stream_waits_for_blocking_streams():
    x = fresh(1)
    x.data.memset_async(0, 4, cupy.cuda.Stream())
    assert x.get() == 0


def test_counts_include_replays_and_copies():
    x, y, before = fresh(32), fresh(96), emulator.stats()
    with emulator.measure() as measured:
        run = kernel(COPY)
        graph = captured(lambda: run((3,), (32,), (x, y), shared_mem=8))
        graph.launch()
        graph.launch()
        fresh(8).data.copy_from_device(x.data, 20)
    assert measured.launches == [emulator.LaunchRecord("run", (3, 1, 1), (32, 1, 1), 8, 128, 384, 384, 0)] * 2
    assert measured.totals == {
        "kernel_launches": 2,
        "graph_launches": 2,
        "graph_captures": 1,
        "module_loads": 1,
        "allocations": 1,
        "bytes_read": 2 * 128 + 20,
        "bytes_written": 2 * 384 + 20,
        "bytes_loaded": 2 * 384 + 20,
        "mma_instructions": 0,
        "wgmma_instructions": 0,
        "dependent_launches": 0,
        "synchronizations": 1,
        "copies": 1,
        "bank_conflicts": 0,
    }
    assert measured.totals == {name: total - before[name] for name, total in emulator.stats().items()}
    assert measured.graph_launches == 2
    assert measured.seconds > 0


def test_paused_work_is_dropped():
    x, y, run = cupy.zeros(32, "f4"), fresh(32), kernel(COPY)
    with emulator.paused():
        run((1,), (32,), (x, y))
        synchronize()
    assert np.isnan(y.get()).all()


def test_memory_can_be_limited():
    with emulator.limit_memory(1000):
        held = cupy.cuda.Memory(600)
        assert runtime.memGetInfo()[0] == 400
        with pytest.raises(runtime.CUDARuntimeError, match="cudaErrorMemoryAllocation"):
            cupy.cuda.Memory(600)
    assert cupy.cuda.Memory(600).ptr != held.ptr


@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize(
    ("readable", "writable", "fault"),
    [
        (128, True, None),
        (124, True, "out-of-bounds read .* byte 124 of a tensor of 124"),
        (128, False, "a tensor that the launch may only read"),
    ],
)
def test_confinement_holds_for_one_launch(readable, writable, fault, in_graph):
    arena, run = fresh(128), kernel(COPY)
    base = arena.data.ptr

    def issue():
        emulator.confine(base, arena.nbytes, [])  # replaced by the next
        emulator.confine(base, arena.nbytes, [(base, readable, False), (base + 256, 128, writable)])
        run((1,), (32,), (arena, arena[64:]))
        run((1,), (32,), (arena[32:], arena[96:]))

    with expect_fault(fault) if fault else contextlib.nullcontext():
        captured(issue).launch() if in_graph else issue()
        synchronize()
    assert emulator.take_faults() == []


def test_an_array_from_a_pool_ends_where_it_asked_to():
    with expect_fault("byte 124 of a tensor of 124"):
        kernel(COPY)((1,), (32,), (fresh(32), cupy.empty(31, "f4")))
        synchronize()


def test_pageable_memory_is_out_of_a_kernels_reach():
    with expect_fault("not a device address"):
        kernel(COPY)((1,), (1,), (np.uint64(np.zeros(1).ctypes.data), fresh(1)))
        synchronize()


@pytest.mark.parametrize(
    ("dropped", "fault"),
    [("source", "copies or fills freed memory"), ("target", "in freed or unallocated"), ("run", "unloaded")],
)
def test_replay_after_a_free_is_a_fault(dropped, fault):
    held = {"source": fresh(32), "middle": fresh(32), "target": fresh(32), "run": kernel(COPY)}

    def issue():
        held["middle"].data.copy_from_device_async(held["source"].data, 128)
        held["run"]((1,), (32,), (held["middle"], held["target"]))

    graph = captured(issue)
    del held[dropped]
    with expect_fault(fault):
        graph.launch()
        synchronize()


def test_an_unmodelled_call_is_a_fault():
    with expect_fault("mallocManaged is not modelled"):
        cupy.cuda.malloc_managed(4)


def test_a_fault_passes_through_handlers_of_exceptions():
    with expect_fault("out-of-bounds"), contextlib.suppress(Exception):
        kernel(COPY)((2,), (32,), (fresh(32), fresh(32)))
        synchronize()


def test_a_hook_sees_a_module_before_its_importer(tmp_path, monkeypatch):
    (tmp_path / "hooked_module.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    emulator.when_imported("hooked_module", lambda module: setattr(module, "value", module.value + 1))
    assert importlib.import_module("hooked_module").value == 2
    del sys.modules["hooked_module"]
