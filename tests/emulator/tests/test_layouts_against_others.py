"""A kernel and an interpreter can share a mistake in a fragment layout. CuTe and Triton cannot share it."""

import itertools

import cupy
import numpy as np
import pytest

from .exact import FLOATS
from .outside import launch_triton, run_cute, run_triton
from .test_matrix_forms import BYTE_MMAS, FLOAT_MMAS, MOVES, check_byte_mma, check_mma, run_move

pytestmark = [pytest.mark.oracles, pytest.mark.sample]

FLOAT_AND_TF32_MMAS = [*FLOAT_MMAS, ("tf32", 8)]
PRINTER = """
#include <cstdio>
#include <cute/layout.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/atom/copy_traits_sm75.hpp>
using namespace cute;
template <class Layout> void show(const char* name, Layout layout, int step = 1) {
  printf("[\\"%s\\", [", name);
  for (int lane = 0; lane < 32; lane++)
    for (int value = 0; value < size<1>(layout); value += step)
      printf("%s%d", lane + value ? "," : "", int(layout(lane, value)) / step);
  printf("]]\\n");
}
"""


@pytest.fixture(scope="module")
def cute(tmp_path_factory) -> dict[str, np.ndarray]:
    """CuTe's layouts: for each lane and element of a fragment, its place in the matrix."""
    calls = []
    for (kind, k), operand in itertools.product(FLOAT_AND_TF32_MMAS, "ABC"):
        atom = f"SM80_16x8x{k}_F32{kind.upper() * 2}F32_TN"
        calls.append(f'show("{kind} {k} {operand}", MMA_Traits<{atom}>::{operand}Layout{{}});')
    for (a, b, m), operand in itertools.product(BYTE_MMAS, "ABC"):
        atom = f"SM80_{m}x8x{2 * m}_S32{a.upper()}{b.upper()}S32_TN"
        calls.append(f'show("{a} {b} {m} {operand}", MMA_Traits<{atom}>::{operand}Layout{{}});')
    for count, trans in MOVES:
        atom = f"SM75_U16x{2 * count}_LDSM_T" if trans else f"SM75_U32x{count}_LDSM_N"
        calls.append(f'show("{count}{trans}", Copy_Traits<{atom}>::DstLayout{{}}, 16);')  # it counts in bits
    found = run_cute(PRINTER, calls, tmp_path_factory.mktemp("cute"))
    return {name: np.reshape(places, (32, -1)) for name, places in found.items()}


@pytest.mark.parametrize(("kind", "k"), FLOAT_AND_TF32_MMAS)
def test_mmas_take_cutes_layouts(cute, kind, k):
    # CuTe numbers A (m, k), B (n, k) and C (m, n), the first coordinate fastest.
    a, b, c = (
        np.divmod(cute[f"{kind} {k} {name}"], rows) for name, rows in zip("ABC", (16, 8, 16), strict=True)
    )
    check_mma(kind, k, a[::-1], b, c[::-1])


@pytest.mark.parametrize(("a_kind", "b_kind", "m"), BYTE_MMAS)
def test_byte_mmas_take_cutes_layouts(cute, a_kind, b_kind, m):
    a, b, c = (
        np.divmod(cute[f"{a_kind} {b_kind} {m} {name}"], rows)
        for name, rows in zip("ABC", (m, 8, m), strict=True)
    )
    check_byte_mma(a_kind, b_kind, m, a[::-1], b, c[::-1])


@pytest.mark.parametrize(("count", "trans"), MOVES)
def test_matrix_loads_give_cutes_layouts(cute, count, trans):
    np.testing.assert_array_equal(run_move(count, trans)[0], cute[f"{count}{trans}"])


TRITON_PROGRAM = """
import json, sys, triton, triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def matmul(a, b, c, TRANSPOSED: tl.constexpr):
    rows, k_offsets = tl.arange(0, 64), tl.arange(0, 32)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, 128, 32):
        k = start + k_offsets
        left = tl.load(a + rows[:, None] * 128 + k[None, :])
        places = k[:, None] + rows[None, :] * 128 if TRANSPOSED else k[:, None] * 64 + rows[None, :]
        right = tl.load(b + places)
        total = tl.dot(left, right, total)
    tl.store(c + rows[:, None] * 64 + rows[None, :], total)

kind, transposed = json.loads(sys.argv[1])
signature = {"a": "*" + kind, "b": "*" + kind, "c": "*fp32", "TRANSPOSED": "constexpr"}
aligned = {(i,): [["tt.divisibility", 16]] for i in range(3)}
source = triton.compiler.ASTSource(matmul, signature, {"TRANSPOSED": transposed}, aligned)
compiled = triton.compile(source, GPUTarget("cuda", 80, 32), {"num_warps": 4, "num_stages": 3})
print(json.dumps([compiled.asm["ptx"], compiled.metadata.shared]))
"""


@pytest.mark.parametrize(("kind", "transposed"), [("f16", False), ("bf16", True)])
def test_tritons_matmul_is_right(kind, transposed, tmp_path):
    ptx, shared_bytes = run_triton(TRITON_PROGRAM, ["fp16" if kind == "f16" else kind, transposed], tmp_path)
    assert all(opcode in ptx for opcode in ("mma.sync", "ldmatrix", "cp.async"))

    rng = np.random.default_rng(0)
    a, b, c = rng.integers(-4, 5, (64, 128)), rng.integers(-4, 5, (128, 64)), cupy.empty((64, 64), "f4")
    operands = [
        cupy.asarray(x.astype(FLOATS[kind], order="C").view("u2")) for x in (a, b.T if transposed else b)
    ]
    launch_triton(ptx, shared_bytes, 128, *operands, c)
    np.testing.assert_array_equal(c.get(), a @ b)
