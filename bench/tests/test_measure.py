import pickle

import numpy as np
import pytest

from bench.gpu import measure
from bench.gpu.cases import all_cases
from bench.gpu.reference import checked_error
from bench.gpu.sizes import FULL
from bench.gpu.targets import TARGETS
from bench.gpu.timing import Timing
from bench.gpu.workloads import AttentionWorkload, Cost, GemmWorkload

SESSION = "bench.gpu.sessions:SessionRunner"


@pytest.mark.parametrize(
    "name",
    [
        "decode/smollm2-float16",
        "decode/llama-int4",
        "decode/llama-float16-x4",
        "network/bert-float32-x32",
        "network/resnet-float32-x32",
        "network/lstm8-float32-x1",
        "prompt/llama-float16",
        "attention/decode-200",
        "attention/prefill-260",
        "gemm/gate_up-int4-8",
        "gemm/down-float32-72",
        "gemm/head-float16-1",
    ],
)
def test_onnxruntime_agrees_with_the_float64_reference(workloads, name):
    figures = measure.measure(workloads[name], "bench.gpu.sessions:OnnxruntimeRunner", True, device="cpu")
    assert 0 < figures["error"] < 3e-3
    assert [figure for figure in figures if figure.endswith("µs")] == ["wall µs"]


def test_onnxruntime_with_every_tensor_bound_once(workloads):
    runner = "bench.gpu.sessions:OnnxruntimeGraphRunner"
    assert "tokens/s" in measure.measure(workloads["decode/llama-float16"], runner, True, device="cpu")


def test_both_clocks_run_on_cuda(workloads):
    figures = measure.measure(workloads["decode/llama-float16"], SESSION, True, layout="BNHS")
    assert figures.keys() == {"tokens/s", "GB/s", "wall µs", "device µs", "host µs", "spread %", "error"}
    assert measure.copy_bandwidth(4096, True).keys() == {"GB/s", "device µs", "spread %", "GPU"}


def test_a_wrong_answer_is_not_timed(workloads, monkeypatch):
    workload = workloads["gemm/qkv-float16-1"]
    nearly = 1.01 * workload.expected()
    monkeypatch.setattr(type(workload), "expected", lambda _: nearly)
    monkeypatch.setattr(measure, "wall_time", pytest.fail)
    with pytest.raises(AssertionError, match="wrong answer"):
        measure.measure(workload, SESSION, True, device="cpu")


@pytest.mark.parametrize("wrong", [np.nan, np.inf, 1.1])
def test_one_wrong_element_among_many_rows_fails(wrong):
    actual = np.ones((1000, 64), np.float16)
    actual[500, 3] = wrong
    with pytest.raises(AssertionError, match="wrong answer"):
        checked_error(actual, np.ones(actual.shape), actual.dtype)


def test_models_are_rated_by_the_wall_and_kernels_by_the_device():
    wall, device = Timing(0.005, 0.02), Timing(0.004, 0.01)
    assert measure.figures(Cost(tokens=1, nbytes=1e10), wall, device) == pytest.approx(
        {"tokens/s": 200, "GB/s": 2000, "wall µs": 5000, "device µs": 4000, "host µs": 1000, "spread %": 2}
    )
    assert measure.figures(Cost(calls=8, flops=1e11), wall, device) == pytest.approx(
        {"TFLOP/s": 200, "device µs": 500, "spread %": 1}
    )


def test_the_full_size_cases(tmp_path):
    cases = pickle.loads(pickle.dumps(all_cases(FULL, tmp_path, peers={"torch", "onnxruntime-gpu"})))
    assert list(tmp_path.iterdir()) == []
    assert len(set(map(str, cases))) == len(cases)
    needed = {f"{target.case} {runtime}" for target in TARGETS for runtime in ("gpurt", *target.baselines)}
    needed.add("prompt/llama-float16 gpurt")  # which int4's is measured against
    timed = [str(case) for case in cases if case.exclusive]
    assert set(timed[: len(needed) + 1]) == {"copy gpurt", *needed}
    ours = {case.name: case.function.args[0] for case in cases if case.runtime == "gpurt"}
    kernels = [
        each
        for each in ours.values()
        if isinstance(each, AttentionWorkload | GemmWorkload) and each.cost.nbytes
    ]
    assert set(map(type, kernels)) == {AttentionWorkload, GemmWorkload}
    for workload in kernels:
        buffers = workload.copies if isinstance(workload, GemmWorkload) else workload.layers
        assert buffers * workload.cost.nbytes >= FULL.cold_bytes, workload


@pytest.mark.emulated
@pytest.mark.parametrize("name", ["attention/decode-200", "gemm/gate_up-int4-1", "decode/llama-float16"])
def test_the_bytes_that_a_rate_claims_are_read(workloads, name):
    workload = workloads[name]
    counts = measure.measure(workload, SESSION, False)
    assert counts["bytes_read"] >= workload.cost.calls * workload.cost.nbytes
    assert counts["graph_captures"] == 0
