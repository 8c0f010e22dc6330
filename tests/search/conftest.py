import pytest

from tests.support import CPU, CUDA


@pytest.fixture(params=[CPU, pytest.param(CUDA, marks=pytest.mark.sweep)], ids=["cpu", "cuda"])
def provider(request):
    """A search compiles dozens of kernels, so its CUDA tests are in the sweep."""
    return request.param
