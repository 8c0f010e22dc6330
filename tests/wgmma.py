"""Makes sessions take the wgmma main loop, with a given tile and on few multiprocessors."""

import contextlib
import re
from dataclasses import replace
from unittest import mock

import pytest

from gpurt.backends.cuda.driver import compiler
from gpurt.backends.cuda.ops.gemm.weights import WeightFormat
from gpurt.backends.cuda.ops.wgmma import estimates
from gpurt.backends.cuda.ops.wgmma.tiling import TILES, WgmmaTiling
from gpurt.backends.cuda.target import Feature, target_of_device
from gpurt.backends.cuda.variants import format_fields as describe_config
from gpurt.dtypes import FLOAT16, FLOAT32
from tests.builds import target_of
from tests.emulator.ptxas import performance_warnings
from tests.variants import forcing


def _tiles_for(dtype, quantized=None, use_tf32=False, **fields):
    target = replace(target_of(90), use_tf32=use_tf32)
    return list(filter(WgmmaTiling(target, dtype, 1, 1, 1, "", quantized=quantized, **fields).fits, TILES))


FLOAT32_TILES, TF32_TILES = _tiles_for(FLOAT32), _tiles_for(FLOAT32, use_tf32=True)
GATHERING_TILES = _tiles_for(FLOAT16, has_tensor_map=False)
WIDENING_TILES = _tiles_for(FLOAT16, widens=True)
QUANTIZED_TILES = _tiles_for(FLOAT16, WeightFormat(FLOAT16, 128, 4, 32))


def name_of(value):
    """For a test's id."""
    return describe_config(value).replace(" ", "") if type(value) is type(TILES[0]) else str(value)


def skip_without_wgmma():
    if not target_of_device(0).has(Feature.WGMMA):
        pytest.skip("needs wgmma")


@contextlib.contextmanager
def on_wgmma(family, config=None, blocks=None):
    """Forces a kernel family onto wgmma. With few thread `blocks`, each computes several tiles."""
    init = WgmmaTiling.__init__

    def narrowed(tiling, target, *arguments, **keywords):
        init(tiling, replace(target, multiprocessors=blocks), *arguments, **keywords)

    with contextlib.ExitStack() as stack:
        if config:
            stack.enter_context(mock.patch.object(estimates, "best_configs", lambda _: [config]))
        if blocks:
            stack.enter_context(mock.patch.object(WgmmaTiling, "__init__", narrowed))
        taken = stack.enter_context(forcing(family, lambda each: each.variant.name.startswith("wgmma")))
        yield
    assert taken


def assert_builds_cleanly(launch):
    log = compiler.compile_source(launch.kernel.source, 90).log
    assert performance_warnings(log) == [], log
    assert "warning" not in log
    assert set(re.findall(r"(\d+) bytes stack frame", log)) == {"0"}
