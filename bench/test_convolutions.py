"""Convolutional networks in float32 on the CPU, from ResNet-50 down to one whose time is all overhead."""

import functools

import numpy as np
import pytest

from bench.decoding import open_session
from tests.models import zoo
from tests.support import assert_same, oracle_session

pytestmark = pytest.mark.benchmark(group="Convolutional networks")


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def time_runs(compare, runtimes, path, feeds, warm_up):
    runs = [functools.partial(open_session(runtime, path, "cpu").run, None, feeds) for runtime in runtimes]
    assert_same(compare(*runs, warm_up=warm_up), oracle_session(path).run(None, feeds), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("batch", [1, 8])
def test_resnet(compare, runtimes, batch):
    time_runs(compare, runtimes, zoo.resnet(), {"pixel_values": noise(batch, 3, 224, 224)}, warm_up=2)


@pytest.mark.parametrize(
    ("stage", "height", "width"), [("det", 320, 224), ("cls", 48, 192), ("rec", 48, 320)]
)
def test_pp_ocr(compare, runtimes, stage, height, width):
    time_runs(compare, runtimes, zoo.pp_ocr(stage), {"x": noise(1, 3, height, width)}, warm_up=10)


def test_silero_vad(compare, runtimes):
    feeds = {"input": noise(1, 576), "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16_000)}
    time_runs(compare, runtimes, zoo.silero_vad(), feeds, warm_up=200)
