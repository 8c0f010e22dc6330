"""Tensor-core instructions, against numpy and the fragment layouts as the PTX manual states them."""

import itertools

import cupy
import numpy as np
import pytest

from .exact import FLOATS
from .support import kernel

FLOAT_MMAS = list(itertools.product(["f16", "bf16"], [8, 16]))
BYTE_MMAS = list(itertools.product(["s8", "u8"], ["s8", "u8"], [8, 16]))
MOVES = list(itertools.product([1, 2, 4], ["", ".trans"]))
GROUP, IN_GROUP = np.divmod(np.arange(32)[:, None], 4)


def registers(name: str, count: int) -> str:
    return "{" + ",".join(f"{name}{i}" for i in range(count)) + "}"


def transfers(opcode: str, name: str, count: int, pointer: str) -> str:
    pairs = [(f"{name}{i}", f"[{pointer}+{4 * i}]") for i in range(count)]
    return " ".join(f"{opcode}.b32 {', '.join(pair if opcode == 'ld' else pair[::-1])};" for pair in pairs)


def mma_kernel(name: str, form: str, a_count: int, b_count: int, c_count: int) -> str:
    a, b, c = registers("a", a_count), registers("b", b_count), registers("c", c_count)
    return f"""KERNEL {name}(int* a, int* b, int* c) {{
        int t = threadIdx.x;
        asm volatile("{{ .reg .b32 a<4>, b<2>, c<4>; {transfers("ld", "a", a_count, "%0")}"
            "{transfers("ld", "b", b_count, "%1")} {transfers("ld", "c", c_count, "%2")}"
            "mma.sync.aligned.{form} {c}, {a}, {b}, {c};"
            "{transfers("st", "c", c_count, "%2")} }}"
            :: "l"(a + {a_count} * t), "l"(b + {b_count} * t), "l"(c + {c_count} * t) : "memory");
    }}"""


def float_mma_kernel(kind: str, k: int) -> str:
    return mma_kernel(f"mma_{kind}_{k}", f"m16n8k{k}.row.col.f32.{kind}.{kind}.f32", k // 4, k // 8, 4)


def byte_mma_kernel(a: str, b: str, m: int) -> str:
    form = f"m{m}n8k{2 * m}.row.col.s32.{a}.{b}.s32"
    return mma_kernel(f"mma_{a}_{b}_{m}", form, m * m // 64, m // 8, m // 4)


def move_kernel(count: int, trans: str) -> str:
    """Loads tiles whose rows lie in reverse order, shows the fragments, and stores them in order."""
    shape, fragments = f"sync.aligned.m8n8.x{count}{trans}.shared.b16", registers("r", count)
    return f"""KERNEL move_{count}{trans.replace(".", "_")}(uint4* rows, int* fragments) {{
        __shared__ uint4 staged[32];
        int t = threadIdx.x;
        staged[31 - t] = rows[t];
        __syncwarp();
        asm volatile("{{ .reg .b32 r<4>; ldmatrix.{shape} {fragments}, [%0];"
            "{transfers("st", "r", count, "%2")} bar.warp.sync -1; stmatrix.{shape} [%1], {fragments}; }}"
            :: "l"(__cvta_generic_to_shared(staged + 31 - t)), "l"(__cvta_generic_to_shared(staged + t)),
               "l"(fragments + {count} * t) : "memory");
        __syncwarp();
        rows[t] = staged[t];
    }}"""


SOURCE = "\n".join(
    [
        *itertools.starmap(float_mma_kernel, FLOAT_MMAS),
        *itertools.starmap(byte_mma_kernel, BYTE_MMAS),
        mma_kernel("mma_tf32_8", "m16n8k8.row.col.f32.tf32.tf32.f32", 4, 2, 4),
        """KERNEL to_tf32(float* x) {
            asm volatile("cvt.rna.tf32.f32 %0, %1;" : "=r"(((int*)x)[threadIdx.x]) : "f"(x[threadIdx.x]));
        }""",
        *itertools.starmap(move_kernel, MOVES),
        """KERNEL transpose(int* tile) {
            asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(tile[threadIdx.x]));
        }""",
    ]
)
SOURCES = [SOURCE]


def check_mma(kind: str, k: int, a_places, b_places, c_places) -> None:
    """Each `places` is a pair of [lane, element] arrays: the rows and the columns that a fragment holds."""
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-8, 9, shape) for shape in ((16, k), (k, 8), (16, 8)))
    dtype = "f4" if kind == "tf32" else FLOATS[kind]
    operands = [a[a_places].astype(dtype), b[b_places].astype(dtype), c[c_places].astype("f4")]
    fragments = [cupy.asarray(np.ascontiguousarray(operand).view("u1")) for operand in operands]
    kernel(SOURCE, f"mma_{kind}_{k}")((1,), (32,), tuple(fragments))
    np.testing.assert_array_equal(fragments[2].get().view("f4"), (a @ b + c)[c_places])


def check_byte_mma(a_kind: str, b_kind: str, m: int, a_places, b_places, c_places) -> None:
    """The sums start near the top of int32, so that many wrap around."""
    rng = np.random.default_rng(0)
    a, b = (
        rng.integers(0, 256, shape).astype("i1" if kind == "s8" else "u1")
        for kind, shape in ((a_kind, (m, 2 * m)), (b_kind, (2 * m, 8)))
    )
    c = rng.integers(2**31 - 9999, 2**31, (m, 8)).astype("i4")
    fragments = [cupy.asarray(np.ascontiguousarray(each)) for each in (a[a_places], b[b_places], c[c_places])]
    kernel(SOURCE, f"mma_{a_kind}_{b_kind}_{m}")((1,), (32,), tuple(fragments))
    np.testing.assert_array_equal(fragments[2].get(), (a.astype(int) @ b + c).astype("i4")[c_places])


def run_move(count: int, trans: str) -> tuple[np.ndarray, np.ndarray]:
    """Moves rows whose elements count from 0. Returns each lane's fragment, and the rows as stored again."""
    rows, fragments = cupy.asarray(np.arange(256, dtype="u2")), cupy.empty((32, 2 * count), "u2")
    kernel(SOURCE, f"move_{count}{trans.replace('.', '_')}")((1,), (32,), (rows, fragments))
    return fragments.get(), rows.get()[: 64 * count]


@pytest.mark.parametrize(("kind", "k"), FLOAT_MMAS)
def test_float_mma(kind, k):
    a, b, c = np.arange(k // 2), np.arange(k // 4), np.arange(4)
    check_mma(
        kind,
        k,
        (GROUP + 8 * (a // 2 % 2), 2 * IN_GROUP + a % 2 + 8 * (a // 4)),
        (2 * IN_GROUP + b % 2 + 8 * (b // 2), GROUP + 0 * b),
        (GROUP + 8 * (c // 2), 2 * IN_GROUP + c % 2),
    )


def test_tf32_mma():
    a, b, c = np.arange(4), np.arange(2), np.arange(4)
    check_mma(
        "tf32",
        8,
        (GROUP + 8 * (a % 2), IN_GROUP + 4 * (a // 2)),
        (IN_GROUP + 4 * b, GROUP + 0 * b),
        (GROUP + 8 * (c // 2), 2 * IN_GROUP + c % 2),
    )


def test_rounding_to_tf32_takes_ties_away_from_zero():
    x = cupy.asarray(np.float32([1024.49, 1024.5, -1024.5, 1025.5, 2047.5, np.inf, np.nan]))
    kernel(SOURCE, "to_tf32")((1,), (len(x),), (x,))
    np.testing.assert_array_equal(x.get(), [1024, 1025, -1025, 1026, 2048, np.inf, np.nan])


@pytest.mark.parametrize(("a_kind", "b_kind", "m"), BYTE_MMAS)
def test_byte_mma(a_kind, b_kind, m):
    a, b, c = np.arange(m * m // 16), np.arange(m // 2), np.arange(m // 4)
    check_byte_mma(
        a_kind,
        b_kind,
        m,
        (GROUP + 8 * (a // 4 % 2), 4 * IN_GROUP + a % 4 + 16 * (a // 8)),
        (4 * IN_GROUP + b % 4 + 16 * (b // 4), GROUP + 0 * b),
        (GROUP + 8 * (c // 2), 2 * IN_GROUP + c % 2),
    )


@pytest.mark.parametrize(("count", "trans"), MOVES)
def test_matrix_load_and_store(count, trans):
    tiles, element = np.arange(64 * count).reshape(count, 8, 8), np.arange(2 * count)
    fragments, stored = run_move(count, trans)
    expected = (tiles.mT if trans else tiles)[element // 2, GROUP, 2 * IN_GROUP + element % 2]
    np.testing.assert_array_equal(fragments, expected)
    np.testing.assert_array_equal(stored, tiles.ravel())


def test_transpose():
    values = np.arange(64, dtype="u2").reshape(8, 8)
    tile = cupy.asarray(values)
    kernel(SOURCE, "transpose")((1,), (32,), (tile,))
    np.testing.assert_array_equal(tile.get(), values.T)
