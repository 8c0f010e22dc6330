"""`wgmma`, against numpy and the layouts as the PTX manual states them."""

import itertools
from typing import NamedTuple

import cupy
import numpy as np
import pytest

from .. import measure
from .exact import FLOATS
from .hopper import PRELUDE
from .support import hopper_kernel

DTYPES = {"f16": FLOATS["f16"], "bf16": FLOATS["bf16"], "tf32": "f4", "s8": "i1", "u8": "u1"}
IMAGE_BYTES = 40 * 1024
SWIZZLES = {16: 0, 128: 1, 64: 2, 32: 3}  # the bytes in a row of the pattern, and a descriptor's code for it


class Form(NamedTuple):
    a: str
    b: str
    n: int
    a_major: str = "K"  # or "MN", or "registers"
    b_major: str = "K"
    sign: int = 1

    @property
    def name(self) -> str:
        return "wgmma_" + "_".join(map(str, self)).replace("-", "minus")

    @property
    def item_bytes(self) -> int:
        return np.dtype(DTYPES[self.a]).itemsize

    @property
    def source(self) -> str:
        """Fills shared memory from `image`, and runs one instruction on descriptors relative to it."""
        count, in_registers = self.n // 2, self.a_major == "registers"
        immediates = [1, self.sign] if self.item_bytes > 1 else []
        if self.item_bytes == 2:
            immediates += [int(major == "MN") for major in (self.a_major, self.b_major)][in_registers:]
        d, a = (", ".join(f"%{i}" for i in each) for each in (range(count), range(count, count + 4)))
        operands = [f"{{{d}}}", f"{{{a}}}" if in_registers else f"%{count + 4}", f"%{count + 5}", "p"]
        types = f"{'s32' if self.item_bytes == 1 else 'f32'}.{self.a}.{self.b}"
        return f"""
KERNEL {self.name}(uint4* image, u32* a_fragments, u32* d_fragments, u64 a, u64 b, int accumulates) {{
  __shared__ int ahead;  // of dynamic shared memory, which must be aligned all the same
  extern __shared__ __align__(1024) uint4 staged[];
  int t = threadIdx.x;
  if (t == 0) ahead = accumulates;
  for (int i = t; i < {IMAGE_BYTES // 16}; i += 128) staged[i] = image[i];
  FENCE_PROXY();
  __syncthreads();
  u32 d[{count}], own[4];
#pragma unroll
  for (int i = 0; i < {count}; i++) d[i] = d_fragments[{count} * t + i];
  for (int i = 0; i < 4; i++) own[i] = a_fragments[4 * t + i];
  PIN(d); PIN(own); WGMMA_FENCE();
  asm volatile("{{ .reg .pred p; setp.ne.b32 p, %{count + 6}, 0;"
      "wgmma.mma_async.sync.aligned.m64n{self.n}k{32 // self.item_bytes}.{types} "
      "{", ".join(map(str, [*operands, *immediates]))}; }}"
      : {", ".join(f'"+r"(d[{i}])' for i in range(count))}
      : "r"(own[0]), "r"(own[1]), "r"(own[2]), "r"(own[3]),
        "l"(a + SHARED(staged) / 16), "l"(b + SHARED(staged) / 16), "r"(ahead));
  WGMMA_COMMIT(); WGMMA_WAIT(0); PIN(d);
#pragma unroll
  for (int i = 0; i < {count}; i++) d_fragments[{count} * t + i] = d[i];
}}"""


class Operand(NamedTuple):
    descriptor: int
    addresses: np.ndarray  # in bytes, for each [M or N, K]


FORMS = [
    Form("f16", "f16", 8),
    Form("f16", "f16", 136, "MN", "MN"),
    Form("f16", "f16", 24, "registers", "MN", -1),
    Form("bf16", "bf16", 40, "MN", "K"),
    Form("bf16", "bf16", 256, "registers"),
    Form("tf32", "tf32", 16, sign=-1),
    Form("tf32", "tf32", 24, "registers"),
    Form("s8", "s8", 32),
    Form("s8", "u8", 8, "registers"),
    Form("u8", "s8", 16),
    Form("u8", "u8", 24, "registers"),
]
SOURCE = PRELUDE + "".join(form.source for form in FORMS)
SOURCES = [SOURCE]


def operand(rows: int, size: int, major: str, start: int, swizzle: int) -> Operand:
    row, k = np.ogrid[:rows, : 32 // size]
    if major == "MN":
        leading, stride = (16 * swizzle, 8 * swizzle) if swizzle > 16 else (128, 256)
        across, down = (leading, stride) if swizzle > 16 else (stride, leading)
        at = row * size % swizzle + row * size // swizzle * across + k % 8 * swizzle + k // 8 * down
    else:
        leading, stride = 128, max(8 * swizzle, 256)
        start += max(swizzle - 32, 0)  # the last step along K
        along = k * size if swizzle > 16 else k * size % 16 + k * size // 16 * leading
        at = row % 8 * swizzle + row // 8 * stride + along
    at += start
    descriptor = start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | SWIZZLES[swizzle] << 62
    return Operand(descriptor, at ^ (at >> 7 & swizzle // 16 - 1) << 4)


def a_places(size: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of A that each [thread, element] holds."""
    thread, element = np.ogrid[:128, : 16 // size]
    register, within = np.divmod(element, 4 // size)
    columns = (register // 2 * 16 + thread % 4 * 4) // size + within
    return thread // 32 * 16 + thread % 32 // 4 + register % 2 * 8, columns


def d_places(n: int) -> tuple[np.ndarray, np.ndarray]:
    thread, i = np.ogrid[:128, : n // 2]
    return thread // 32 * 16 + thread % 32 // 4 + i // 2 % 2 * 8, i // 4 * 8 + thread % 4 * 2 + i % 2


def run(form: Form, a, b, c, in_a: Operand, in_b: Operand, places=None, accumulates=True, source=SOURCE):
    """D, from A (64xK), B (NxK) and C. `places` are those of A's fragments and of D's."""
    of_a, of_d = places or (a_places(form.item_bytes), d_places(form.n))
    a, b = a.astype(DTYPES[form.a]), b.astype(DTYPES[form.b])
    image = np.full(IMAGE_BYTES, 0x7F, "u1")
    image.view(a.dtype)[in_a.addresses // a.itemsize] = a
    image.view(b.dtype)[in_b.addresses // b.itemsize] = b
    arrays = [cupy.asarray(np.ascontiguousarray(each).view("u1")) for each in (image, a[of_a], c[of_d])]
    scalars = (np.uint64(in_a.descriptor), np.uint64(in_b.descriptor), np.int32(accumulates))
    hopper_kernel(source, form.name)((1,), (128,), (*arrays, *scalars), shared_mem=IMAGE_BYTES)
    d = np.empty_like(c)
    d[of_d] = arrays[2].get().view(c.dtype)
    return d


def operands(form: Form, swizzle: int) -> tuple[Operand, Operand]:
    in_a = operand(64, form.item_bytes, form.a_major, 0, swizzle)
    return in_a, operand(form.n, form.item_bytes, form.b_major, 8192, swizzle)


def check(form: Form, in_a: Operand, in_b: Operand, accumulates=True, **options) -> None:
    rng, k = np.random.default_rng(0), 32 // form.item_bytes
    a, b = (
        rng.integers(*((-9, 10) if k < 32 else (0, 256)), (rows, k)).astype(DTYPES[kind])
        for kind, rows in ((form.a, 64), (form.b, form.n))
    )
    c = rng.integers(-99, 100, (64, form.n)).astype("f4" if k < 32 else "i4")
    expected = form.sign * a.astype(float) @ b.astype(float).T + c * accumulates
    np.testing.assert_array_equal(
        run(form, a, b, c, in_a, in_b, accumulates=accumulates, **options), expected
    )


@pytest.mark.parametrize(("form", "swizzle"), list(itertools.product(FORMS, SWIZZLES)), ids=str)
def test_a_wgmma(form, swizzle):
    check(form, *operands(form, swizzle))


@pytest.mark.parametrize("form", [FORMS[0], FORMS[-1]], ids=str)
def test_without_scale_d_the_accumulators_are_replaced(form):
    check(form, *operands(form, 128), accumulates=False)


@pytest.mark.emulated
def test_each_warp_counts_as_one_instruction():
    with measure() as measured:
        check(FORMS[0], *operands(FORMS[0], 128))
    assert (measured.wgmma_instructions, measured.mma_instructions) == (4, 0)
    assert measured.launches[-1].wgmma_instructions == 4
