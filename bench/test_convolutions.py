"""Convolutional networks in float32 on the CPU, from ResNet-50 down to one whose time is all overhead."""

import numpy as np
import pytest

from tests.support import assert_same, oracle_session, zoo

pytestmark = pytest.mark.benchmark(group="Convolutional networks")


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def time_runs(compare_runs, path, feeds, warm_up, limit=None):
    results = compare_runs(path, feeds, warm_up, limit)
    assert_same(results, oracle_session(path).run(None, feeds), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("batch", [1, 8])
def test_resnet(compare_runs, batch):
    time_runs(compare_runs, zoo.resnet(), {"pixel_values": noise(batch, 3, 224, 224)}, warm_up=2, limit=1.6)


@pytest.mark.parametrize(
    ("stage", "height", "width"), [("det", 320, 224), ("cls", 48, 192), ("rec", 48, 320)]
)
def test_pp_ocr(compare_runs, stage, height, width):
    time_runs(compare_runs, zoo.pp_ocr(stage), {"x": noise(1, 3, height, width)}, warm_up=10, limit=3)


def test_silero_vad(compare_runs):
    feeds = {"input": noise(1, 576), "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16_000)}
    time_runs(compare_runs, zoo.silero_vad(), feeds, warm_up=200)
