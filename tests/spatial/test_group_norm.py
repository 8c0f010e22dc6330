"""On CUDA, a group norm is a kernel for its statistics and an elementwise pass, in any memory format."""

import math

import numpy as np
import pytest

from gpurt import dims
from gpurt.backends.cuda.driver import compiler
from gpurt.backends.cuda.steps import pointers
from tests import sass
from tests.emulator import ptxas
from tests.spatial.networks import Net, gathering, launches, lowered
from tests.spatial.support import Dice
from tests.support import CPU, CUDA, MICROSOFT, assert_same, session


def as_pytorch_exports(net, x, scale, bias, groups):
    ones = np.ones(groups, net.dtype)
    y = net("InstanceNormalization", net("Reshape", x, [0, groups, -1]), ones, 0 * ones)
    y = net("Reshape", y, net("Shape", x))
    return net("Add", net("Mul", y, scale[:, None, None]), bias[:, None, None])


FORMS = {
    "onnx": lambda net, x, scale, bias, groups: net("GroupNormalization", x, scale, bias, num_groups=groups),
    "pytorch": as_pytorch_exports,
    "microsoft": lambda net, x, scale, bias, groups: net(
        "GroupNorm", x, scale, bias, groups=groups, activation=0, channels_last=0, domain=MICROSOFT
    ),
}


def expected_norm(x, scale, bias, groups):
    rows = x.astype(np.float64).reshape(len(x), groups, -1)
    with np.errstate(invalid="ignore"):
        rows = (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + 1e-5)
    return rows.reshape(x.shape) * scale[:, None, None] + bias[:, None, None]


def check(shapes, groups, *, is_last, form="onnx", dtype=np.float32, provider=CUDA, spoil=None, atol=2e-5):
    """One session takes all the shapes. With `is_last`, the input has its channels last in memory."""
    net, channels = Net(dtype), shapes[0][1]
    scale, bias = net.normal(2, channels)
    x = net("Transpose", "x", perm=[0, 3, 1, 2]) if is_last else "x"
    ours = session(net.model([None] * 4, FORMS[form](net, x, scale, bias, groups)), provider)
    for shape in shapes:
        x = Dice(0).normal(*shape, dtype=dtype) + np.arange(channels, dtype=dtype)[:, None, None] % 5
        if spoil:
            spoil(x)
        actual = ours.run(None, {"x": np.moveaxis(x, 1, -1).copy() if is_last else x})
        assert_same(actual, [expected_norm(x, scale, bias, groups).astype(dtype)], rtol=atol, atol=atol)


def sizes(channels):
    return [(1, channels, 9, 7), (2, channels, 23, 19), (3, channels, 17, 22), (2, channels, 1, 2)]


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize("provider", [CPU, CUDA])
def test_the_form_that_pytorch_exports(provider, is_last):
    check(sizes(30), 3, is_last=is_last, form="pytorch", provider=provider)


@pytest.mark.sweep
@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(("dtype", "atol"), [(np.float16, 2e-3), (np.float32, 2e-5), (np.float64, 1e-9)])
@pytest.mark.parametrize(("channels", "groups"), [(320, 32), (72, 72), (7, 1), (35, 5), (1030, 2)])
def test_any_number_of_groups(channels, groups, dtype, atol, is_last):
    shapes = sizes(channels) if channels < 1000 else [(2, channels, 3, 5)]
    check(shapes, groups, is_last=is_last, dtype=dtype, atol=atol)


@pytest.mark.parametrize("is_last", [False, True])
def test_a_large_mean_and_an_outlier_cost_no_accuracy(is_last):
    def spoil(x):
        x += 3000
        x[:, 0, 0, 0] = 0

    check([(1, 12, 40, 50)], 3, is_last=is_last, spoil=spoil, atol=2e-3)


@pytest.mark.parametrize("is_last", [False, True])
def test_a_nan_or_an_infinity_spoils_only_its_own_group(is_last):
    def spoil(x):
        x[0, 11, 3, 1], x[-1, 29, -1, -1] = np.nan, np.inf

    check(sizes(30)[:2], 3, is_last=is_last, spoil=spoil)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(1, 320, 64, 64), (1, 128, 32, 32)], ids=str)
@pytest.mark.parametrize("follows_conv", [False, True])
def test_a_diffusion_block_writes_two_tensors_and_fills_the_gpu(shape, form, follows_conv):
    net, channels = Net(np.float16), shape[1]
    x = net.conv("x", channels, channels) if follows_conv else "x"
    y = FORMS[form](net, x, *net.normal(2, channels), 32)
    model = net.model(shape, net.conv(net("Mul", y, net("Sigmoid", y)), channels, channels, 3))
    lowering = lowered(model, {"x": np.zeros(shape, np.float16)})
    statistics, applying, _ = lowering.steps[follows_conv:]
    assert (statistics.name, applying.name) == ("group_statistics", "map")
    assert min(math.prod(statistics.grid), math.prod(applying.grid)) >= lowering.target.multiprocessors
    written = [each.buffer for step in (statistics, applying) for each in pointers(step) if each.writes]
    assert sum(dims.upper_bound(buffer.nbytes) for buffer in written) < 1.15 * 2 * math.prod(shape)
    assert gathering(lowering) == [0] * follows_conv


@pytest.mark.sweep
@pytest.mark.parametrize("architecture", [75, 90])
def test_the_statistics_load_whole_vectors_and_spill_nothing(architecture):
    net = Net(np.float16)
    model = net.model([None] * 4, FORMS["onnx"](net, "x", *net.normal(2, 8), 2))
    (launch,) = launches(lowered(model, {"x": np.zeros((1, 8, 4, 4), np.float16)}), "group_statistics")
    assert ptxas.performance_warnings(compiler.compile_source(launch.kernel.source, architecture).log) == []
    assert (
        sum(".128" in each for each in sass.opcodes(launch.kernel.source, architecture) if "LDG" in each) >= 4
    )
