"""Copies through tensor maps, against numpy. On a real GPU this checks what the emulator believes."""

import itertools

import cupy
import numpy as np
import pytest
from cuda.bindings import driver

from gpurt.backends.cuda.driver import tensor_maps
from gpurt.backends.cuda.driver.launch import launch
from gpurt.backends.cuda.steps import TensorMap, WindowRange

from .. import expect_fault
from .hopper import PRELUDE
from .support import hopper_kernel, synchronize

ROWS, CHANNELS = 16, 32
COPIES = {
    "tile": ("3d", "tile", "{%3, %4, %5}]", ""),
    "im2col": ("4d", "im2col", "{%3, %4, %5, %6}]", ", {%7, %8}"),
}
SOURCE = PRELUDE + "".join(
    f"""
struct alignas(64) {mode}_map {{ char bytes[128]; }};
KERNEL {mode}(const __grid_constant__ {mode}_map map, const int* at, uint4* y) {{
  __shared__ alignas(1024) uint4 s[128];
  __shared__ u64 barrier;
  int t = threadIdx.x;
  if (t == 0) INIT(&barrier, 1);
  PTX("prefetch.tensormap [%0]", "l"(&map));
  __syncthreads();
  if (t == 0) {{
    EXPECT(&barrier, u32(sizeof s));
    PTX("cp.async.bulk.tensor.{rank}.shared::cluster.global.{mode}.mbarrier::complete_tx::bytes"
        " [%0], [%1, {coordinates}, [%2]{offsets}", "r"(SHARED(s)), "l"(&map), "r"(SHARED(&barrier)),
        "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "h"(short(at[4])), "h"(short(at[5])));
  }}
  WAIT(&barrier, 0);
  y[t] = s[t ^ t / 8 % 8];
}}"""
    for rank, mode, coordinates, offsets in COPIES.values()
)
SOURCES = [SOURCE]


def copied(mode, x, box, at, windows=(), *, viewed=None, rounds=False):
    """`viewed` has other sizes and strides over x's memory. `at` starts with the innermost axis."""
    run, viewed = hopper_kernel(SOURCE, mode), x if viewed is None else viewed
    x, at, y = cupy.asarray(x), cupy.asarray([*at, 0, 0, 0], "i4"), cupy.empty((ROWS, CHANNELS), "f4")
    layout = {"shape": viewed.shape, "row_strides": viewed.strides[:-1]}
    described = TensorMap(
        None, 0, False, itemsize=4, **layout, box=box, windows=windows, rounds_to_tf32=rounds
    )
    pointers = (np.int64(each.data.ptr).tobytes() for each in (at, y))
    launch(run.ptr, [1], [128], [tensor_maps.encode(described, x.data.ptr), *pointers], stream=0)
    synchronize()
    return y.get()


def numbered(*shape):
    return np.arange(1, 1 + np.prod(shape), dtype="f4").reshape(shape)


@pytest.mark.parametrize("at", [(0, 0, 0), (-4, -3, 2), (20, 4, -1), (-32, 0, 0)])
def test_a_box_has_zeros_outside_the_array(at):
    x = numbered(3, 9, 36)
    inner, middle, outer = (32 + each for each in at)
    expected = np.pad(x, 32)[outer : outer + 2, middle : middle + 8, inner : inner + CHANNELS]
    np.testing.assert_array_equal(copied("tile", x, (2, 8, CHANNELS), at), expected.reshape(ROWS, CHANNELS))


@pytest.mark.parametrize("overlaps", [False, True])
def test_im2col_walks_windows_through_rows_and_images(overlaps):
    x = numbered(3, 5, 6, 12)
    viewed = np.lib.stride_tricks.as_strided(x, (3, 5, 4, 28), x.strides) if overlaps else x
    windows = WindowRange(-1, -2, 2), WindowRange(-2, -1, 3)
    starts = (range(w.first, n + w.last, w.stride) for w, n in zip(windows, viewed.shape[1:], strict=False))
    corners = list(itertools.product(range(9), *starts))[3 : 3 + ROWS]
    padded = np.pad(viewed, [(0, 9), (4, 4), (4, 4), (0, 32)])
    expected = [padded[image, 4 + y + 1, 4 + x + 2, 4 : 4 + CHANNELS] for image, y, x in corners]
    at = (4, *corners[0][::-1], 2, 1)
    np.testing.assert_array_equal(copied("im2col", x, (ROWS, CHANNELS), at, windows, viewed=viewed), expected)


def test_a_map_of_tf32_rounds_to_nearest_even():
    ulp, tiny = 2.0**-10, 2.0**-136  # of TF32
    cases = {1 + 0.49 * ulp: 1, 1 + 0.5 * ulp: 1, 1 + 0.51 * ulp: 1 + ulp, -1 - 1.5 * ulp: -1 - 2 * ulp}
    cases |= {2.7 * tiny: 3 * tiny, np.inf: np.inf, float(np.finfo("f4").max): np.inf, np.nan: np.nan}
    x, expected = (
        np.resize(np.array(list(each), "f4"), (ROWS, CHANNELS)) for each in (cases, cases.values())
    )
    rounded = copied("tile", x[None], (1, ROWS, CHANNELS), (0, 0, 0), rounds=True)
    np.testing.assert_array_equal(rounded, expected)


@pytest.mark.parametrize(
    ("shape", "box", "windows"),
    [
        ((1, 16, 34), (1, ROWS, CHANNELS), ()),
        ((1, 16, 64), (1, ROWS, 64), ()),
        ((1, 300, 32), (1, 257, CHANNELS), ()),
        ((1, 4, 4, 32), (ROWS, CHANNELS), (WindowRange(-129, 0, 1),) * 2),
        ((1, 4, 4, 32), (ROWS, CHANNELS), (WindowRange(0, 0, 9),) * 2),
    ],
)
def test_the_driver_refuses_a_map_beyond_its_limits(shape, box, windows):
    with pytest.raises(cupy.cuda.driver.CUDADriverError) as refusal:
        copied("im2col" if windows else "tile", numbered(*shape), box, (0, 0, 0), windows)
    assert refusal.value.status == driver.CUresult.CUDA_ERROR_INVALID_VALUE


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("fault", "mode", "at"),
    [
        ("another rank or mode", "tile", (0, 0, 0)),
        ("no multiple of 16", "im2col", (1, 0, 0, 0, 0, 0)),
        ("outside its bounding box", "im2col", (0, 4, 0, 0, 0, 0)),
        ("offset is out of range", "im2col", (0, 0, 0, 0, 256, 0)),
    ],
)
def test_a_copy_that_does_not_fit_its_map_is_a_fault(fault, mode, at):
    with expect_fault(fault):
        copied(mode, numbered(1, 4, 4, 32), (ROWS, CHANNELS), at, (WindowRange(0, 0, 1),) * 2)
