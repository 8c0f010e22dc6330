import contextlib

import pytest

from gpurt.backends.cuda.ops.registry import LOWERINGS
from gpurt.prims.attention import ATTENTION, PAGED_ATTENTION
from gpurt.prims.attention.dense import DENSE_ATTENTION
from tests.variants import forcing


@pytest.fixture
def decompose(monkeypatch):
    """A function after which CUDA declines the fused attention primitives."""

    def decline():
        for primitive in (ATTENTION, PAGED_ATTENTION, DENSE_ATTENTION):
            entry = LOWERINGS[primitive]._replace(declines=lambda *_: "the test wants the decomposition")
            monkeypatch.setitem(LOWERINGS, primitive, entry)

    return decline


@pytest.fixture
def force():
    """A function that makes plans take a config, of any variant or of one. It lists the candidates taken."""
    with contextlib.ExitStack() as stack:

        def force(config, variant=None):
            def is_wanted(candidate):
                return candidate.config == config and variant in (None, candidate.variant.name)

            return stack.enter_context(forcing("attention", is_wanted))

        yield force
