"""Which provider a `Predictor` takes, by what Ray gave its worker."""

import sys
from types import SimpleNamespace

import pytest

from gpurt.ray import Predictor
from tests.ray.support import write_embedder
from tests.support import CPU, CUDA

DRIVER, WORKER = range(2)


@pytest.mark.parametrize(
    ("mode", "gpus", "asked", "first"),
    [
        (WORKER, [], None, CPU),
        (WORKER, ["3"], None, CUDA),
        (WORKER, [], [CUDA], CUDA),
        (DRIVER, [], None, CUDA),
    ],
)
def test_a_worker_takes_no_gpu_that_it_was_not_given(mode, gpus, asked, first, monkeypatch, tmp_path):
    context = SimpleNamespace(worker=SimpleNamespace(mode=mode), get_accelerator_ids=lambda: {"GPU": gpus})
    ray = SimpleNamespace(
        WORKER_MODE=WORKER, is_initialized=lambda: True, get_runtime_context=lambda: context
    )
    monkeypatch.setitem(sys.modules, "ray", ray)
    assert Predictor(write_embedder(tmp_path / "m.onnx"), providers=asked).session.get_providers()[0] == first
