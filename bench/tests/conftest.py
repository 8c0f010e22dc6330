import pytest

from bench.gpu import timing
from bench.gpu.cases import all_workloads
from bench.gpu.sizes import TINY


@pytest.fixture
def workloads(tmp_path, monkeypatch):
    """The timed workloads at tiny sizes, by the name of their case. Timing them takes the fewest samples."""
    monkeypatch.setattr(timing, "_SECONDS_OF_SAMPLING", 0)
    monkeypatch.setattr(timing, "_HEAD_START_BYTES", 4096)
    monkeypatch.setattr(timing, "_FASTEST_LINK", 4096)
    return all_workloads(TINY, tmp_path)
