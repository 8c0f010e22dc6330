"""A kernel and an interpreter can share a mistake in a descriptor or a fragment. CuTe and Triton cannot."""

import itertools

import cupy
import numpy as np
import pytest

from .outside import launch_triton, run_cute, run_triton
from .test_wgmma_forms import DTYPES, FORMS, Operand, check

pytestmark = [pytest.mark.oracles, pytest.mark.sample]

ATOMS = {16: "INTER", 32: "SW32", 64: "SW64", 128: "SW128"}
CUTE_TYPES = {1: "int8_t", 2: "half_t", 4: "tfloat32_t"}
A_START, B_START = 0, 8192
PRINTER = r"""
#include <cstdio>
#include <cute/tensor.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>
using namespace cute;
using namespace cute::SM90::GMMA;
alignas(1024) char shared[1 << 17];

// Lays a matrix out of atoms, and describes the first N rows of the last step along K.
template <class T, Major MAJOR, int ROWS, int N, class Atom> void show_operand(const char* name, int start) {
  constexpr int K = 32 / sizeof(T), STEPS = MAJOR == Major::K ? (size<1>(Atom{}) + K - 1) / K : 2;
  auto whole = make_tensor(make_smem_ptr(reinterpret_cast<T*>(shared + start)),
                           tile_to_shape(Atom{}, Shape<Int<ROWS>, Int<K * STEPS>>{}));
  auto tile = local_tile(whole, Shape<Int<ROWS>, Int<K>>{}, make_coord(0, STEPS - 1));
  GmmaDescriptor descriptor = make_gmma_desc<MAJOR>(tile);
  // A host has no shared window, so CuTe leaves this field 0.
  descriptor.bitfield.start_address_ = ((char*)raw_pointer_cast(tile.data()) - shared) >> 4;
  printf("\n[\"%s\", [%lu", name, descriptor.desc_);
  for (int row = 0; row < N; row++) for (int k = 0; k < K; k++) printf(",%ld", (char*)&tile(row, k) - shared);
  printf("]]\n");
}
template <class Layout> void show_fragments(const char* name, Layout layout) {
  printf("\n[\"%s\", [0", name);
  for (int thread = 0; thread < 128; thread++)
    for (int value = 0; value < size<1>(layout); value++) printf(",%d", int(layout(thread, value)));
  printf("]]\n");
}
"""
# One for each size of element, each major order of A and of B, and A in registers.
CHECKED = [FORMS[index] for index in (1, 2, 3, 5, 6, 7, 8)]


def operand_call(size: int, major: str, rows: int, start: int, swizzle: int) -> tuple[str, str]:
    major, kind = "MN" if major == "MN" else "K", CUTE_TYPES[size]
    name, padded = f"{size} {major} {rows} {start} {swizzle}", 64 if rows <= 64 else 192
    atom = f"Layout_{major}_{ATOMS[swizzle]}_Atom<{kind}>"
    return name, f'show_operand<{kind}, Major::{major}, {padded}, {rows}, {atom}>("{name}", {start});'


def operand_calls(form, swizzle: int) -> list[tuple[str, str]]:
    sides = ((form.a_major, 64, A_START), (form.b_major, form.n, B_START))
    return [operand_call(form.item_bytes, *side, swizzle) for side in sides]


@pytest.fixture(scope="module")
def cute(tmp_path_factory) -> dict[str, list[int]]:
    calls = dict(call for case in itertools.product(CHECKED, ATOMS) for call in operand_calls(*case))
    for form in CHECKED:
        for name in (f"ALayout_64x{32 // form.item_bytes}", f"CLayout_64xN<{form.n}>"):
            calls[name] = f'show_fragments("{name}", {name}{{}});'
    return run_cute(PRINTER, calls.values(), tmp_path_factory.mktemp("cute"))


@pytest.mark.parametrize(("form", "swizzle"), list(itertools.product(CHECKED, ATOMS)), ids=str)
def test_cutes_descriptors_and_fragments_give_the_right_result(cute, form, swizzle):
    k = 32 // form.item_bytes
    found = [cute[name] for name, _ in operand_calls(form, swizzle)]
    in_a, in_b = (Operand(descriptor, np.reshape(places, (-1, k))) for descriptor, *places in found)
    # CuTe numbers a matrix's elements down its 64 rows first.
    fragments = (
        np.reshape(cute[name][1:], (128, -1)) for name in (f"ALayout_64x{k}", f"CLayout_64xN<{form.n}>")
    )
    check(form, in_a, in_b, places=[np.divmod(each, 64)[::-1] for each in fragments])


TRITON_PROGRAM = """
import json, sys, triton, triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def matmul(a, b, c, K: tl.constexpr, A_BY_K: tl.constexpr, B_BY_K: tl.constexpr, TWICE: tl.constexpr):
    m, n, k = tl.arange(0, 128), tl.arange(0, 128), tl.arange(0, K)
    left = tl.load(a + (m[:, None] * K + k[None, :] if A_BY_K else m[:, None] + k[None, :] * 128))
    right = tl.load(b + (k[:, None] + n[None, :] * K if B_BY_K else k[:, None] * 128 + n[None, :]))
    total = tl.dot(left, right)
    if TWICE:  # as in attention, the first GEMM stays in registers as the second one's A
        total = tl.dot(total.to(left.dtype), tl.trans(right))
        n = k
    tl.store(c + m[:, None] * 128 + n[None, :], total)

compiled = []
for kind, *constants in json.loads(sys.argv[1]):
    constants = dict(zip(["K", "A_BY_K", "B_BY_K", "TWICE"], constants))
    signature = {"a": "*" + kind, "b": "*" + kind, "c": "*i32" if kind == "i8" else "*fp32"}
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(3)}
    signature |= dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(matmul, signature, constants, aligned)
    kernel = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 8})
    compiled.append([kernel.asm["ptx"], kernel.metadata.shared])
print(json.dumps(compiled))
"""
TRITON_TYPES = {"f16": "fp16", "bf16": "bf16", "tf32": "fp32", "s8": "i8"}
# The type; K, which sets the swizzle; whether A and B are K-major; and whether a second GEMM follows.
TRITON_CASES = [
    ("f16", 64, True, True, True),
    ("f16", 32, False, False, False),
    ("bf16", 16, True, False, False),
    ("tf32", 32, True, True, False),
    ("s8", 64, True, True, False),
]


@pytest.fixture(scope="module")
def triton(tmp_path_factory) -> dict[tuple, tuple[str, int]]:
    cases = [(TRITON_TYPES[kind], *rest) for kind, *rest in TRITON_CASES]
    return dict(
        zip(TRITON_CASES, run_triton(TRITON_PROGRAM, cases, tmp_path_factory.mktemp("triton")), strict=True)
    )


@pytest.mark.parametrize("case", TRITON_CASES, ids=str)
def test_tritons_matmul_is_right(triton, case):
    (kind, k, a_by_k, b_by_k, twice), (ptx, shared_bytes) = case, triton[case]
    assert "wgmma.mma_async" in ptx
    rng = np.random.default_rng(0)
    a, b = rng.integers(-4, 5, (128, k)), rng.integers(-4, 5, (k, 128))
    c = cupy.empty((128, 128), "i4" if kind == "s8" else "f4")
    stored = (a if a_by_k else a.T, b.T if b_by_k else b)
    operands = [cupy.asarray(each.astype(DTYPES[kind], order="C").view("u1")) for each in stored]
    launch_triton(ptx, shared_bytes, 256, *operands, c)
    expected = a @ b @ b.T if twice else a @ b
    np.testing.assert_array_equal(c.get()[:, : expected.shape[1]], expected)
