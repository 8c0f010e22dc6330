"""Each kernel here is right until `BUG` is 1. The emulator must then name the fault and its line."""

import cupy
import numpy as np
import pytest

from .. import expect_fault, take_faults
from .support import kernel, marked_line, synchronize

pytestmark = pytest.mark.emulated

PRELUDE = """
__device__ void copy_async(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.commit_group;"
               :: "r"(unsigned(__cvta_generic_to_shared(to))), "l"(from) : "memory");
}
KERNEL run(float* x, float* y, unsigned* counter) {
  __shared__ float s[64];
  __shared__ bool last;
  extern __shared__ float dynamic[];
  int t = threadIdx.x, b = blockIdx.x, i = 64 * b + t;
"""
MERGE = """
  y[i] = x[i];
  {}
  if (t == 0) last = atomicAdd(counter, 1) == gridDim.x - 1;
  __syncthreads();
  if (!last) return;
  {}
  x[i] = {};  // here
  if (t == 0) *counter = 0;"""
FAULTS = {
    "write then read without a barrier": (
        "missing barrier: read",
        """s[t] = 0; __syncthreads();
        s[t] = x[i];
        if (!BUG) __syncthreads();
        if (t < 32) y[i] = s[63 - t];  // here""",
    ),
    "read then overwrite without a barrier": (
        "missing barrier: write",
        """s[t] = x[i]; __syncthreads();
        float v = s[0];
        if (!BUG) __syncthreads();
        if (t == 0) s[0] = v + 1;  // here
        __syncthreads(); y[i] = v + s[0];""",
    ),
    "no wait for cp.async": (
        "before its cp.async was waited for",
        """copy_async(s + t, x + i);
        asm volatile("cp.async.wait_group %0;" :: "n"(BUG) : "memory");
        __syncthreads();
        y[i] = s[63 - t];  // here""",
    ),
    "out-of-bounds write": ("out-of-bounds write of 4 bytes", "y[i + BUG] = 1;  // here"),
    "misaligned 16-byte load": (
        "misaligned 16-byte access",
        """float4 v = *(float4*)(x + t / 4 * 4 + BUG);  // here
        y[i] = v.x + v.y + v.z + v.w;""",
    ),
    "unwritten shared memory": (
        "unwritten shared memory",
        """if (t < 64 - BUG || b == 2) s[t] = x[i];
        __syncthreads();
        y[i] = s[63 - t];  // here""",
    ),
    "divergent shuffle": (
        "divergent warp",
        """float v = x[i];
        if (t % 32 < 16) v = __shfl_xor_sync(BUG ? ~0u : 0xffff, v, 1);  // here
        y[i] = v;""",
    ),
    "shuffle from a lane that has exited": (
        "shuffle from lane 16, which does not take part",
        """if (t >= 16) return;
        y[i] = __shfl_down_sync(0xffff, x[i], 1, BUG ? 32 : 16);  // here""",
    ),
    "no __syncwarp": (
        "missing barrier: read",
        """s[t] = x[i];
        if (!BUG) __syncwarp();
        y[i] = s[t ^ 1];  // here""",
    ),
    "no barrier after the wait for cp.async": (
        "missing barrier: read",
        """copy_async(s + t, x + i); asm volatile("cp.async.wait_all;" ::: "memory");
        if (!BUG) __syncthreads();
        y[i] = s[t ^ 1];  // here""",
    ),
    "past a shared array": (
        "out-of-bounds write at shared address",
        """last = true;
        s[t + BUG] = x[i];  // here
        __syncthreads(); y[i] = s[5] + *(volatile bool*)&last;""",
    ),
    "past dynamic shared memory": ("byte 256 of dynamic shared memory", "dynamic[t + BUG] = 1;  // here"),
    "past a local array": (
        "out-of-bounds access at local address",
        """float local[8]; for (int j = 0; j < 8; j++) local[j] = x[j];
        y[i] = local[t % (8 + BUG)];  // here""",
    ),
    "a barrier that a warp never reaches": (
        "deadlock",
        """asm volatile("bar.sync 1, %0;" :: "n"(BUG ? 96 : 64));  // here""",
    ),
    "a failed assertion": ("trap", "if (t == 64 - BUG) __trap();  // here"),
    "reading what another block writes": (
        "race between blocks: read",
        """y[i] = 1;
        x[i] = y[(i + 64 * BUG) % 192 * (b < 2) + i * (b == 2)];  // here""",
    ),
    "writing what another block reads": (
        "race between blocks: write",
        """float v = x[BUG ? t : i];
        x[i] = v + 1;  // here""",
    ),
    "two blocks write one place": ("race between blocks: write", "y[BUG ? t : i] = b;  // here"),
    "global memory between warps without a barrier": (
        "missing barrier: read",
        """y[i] = t;
        if (!BUG) __syncthreads();
        x[i] = y[i ^ 32];  // here""",
    ),
    "the read-only path after a write": (
        "ld.global.nc",
        """y[i] = t; __syncthreads();
        x[i] = BUG ? __ldg(y + (i ^ 1)) : y[i ^ 1];  // here""",
    ),
    "a merge with no fence": (
        "missing fence",
        MERGE.format(
            "if (!BUG) __threadfence(); __syncthreads();", "", "__ldcg(y + t) + __ldcg(y + 128 + t)"
        ),
    ),
    "a merge with a fence in one warp": (
        "missing fence",
        MERGE.format(
            "if (!BUG) __syncthreads(); if (t == 0) __threadfence(); __syncthreads();",
            "__threadfence();",
            "y[t] + y[128 + t]",
        ),
    ),
    "a merge that may read stale lines": (
        "stale cache line",
        MERGE.format("__threadfence(); __syncthreads();", "if (!BUG) __threadfence();", "y[t] + y[128 + t]"),
    ),
}


def launch(source: str, bug: int, times: int = 1) -> None:
    run = kernel(f"#define BUG {bug}\n{source}")
    x, y, counter = cupy.asarray(np.arange(192, dtype="f4")), cupy.zeros(192, "f4"), cupy.zeros(1, "u4")
    for _ in range(times):
        run((3,), (64,), (x, y, counter), shared_mem=256)
    synchronize()


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_reported_with_its_line(name):
    pattern, body = FAULTS[name]
    source = f"{PRELUDE}{body}\n}}"
    with expect_fault(rf"{pattern}.*, in kernel run at test.cu:{marked_line(source) + 1} "):
        launch(source, bug=1)


@pytest.mark.parametrize("name", FAULTS)
def test_the_mended_kernel_passes_in_every_order(name):
    launch(f"{PRELUDE}{FAULTS[name][1]}\n}}", bug=0, times=3)
    assert take_faults() == []


@pytest.mark.parametrize(("operands", "is_right"), [("%4, %5", True), ("%5, %4", False)])
def test_operands_swapped_in_an_asm_string_give_a_wrong_result(operands, is_right):
    run = kernel(f"""KERNEL run(const int* a, const int* b_transposed, float2* c) {{
        int t = threadIdx.x;
        float d[4] = {{}};
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {{%0,%1,%2,%3}}, {{{operands}}}, {{%6}},"
            "{{%0,%1,%2,%3}};" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(a[t]), "r"(a[32 + t]), "r"(b_transposed[t]));
        c[t] = make_float2(d[0], d[1]), c[32 + t] = make_float2(d[2], d[3]);
    }}""")
    a, b = np.split(np.random.default_rng(0).integers(-4, 5, (24, 8)).astype("f2"), [16])
    c = cupy.empty((16, 8), "f4")
    run((1,), (32,), (cupy.asarray(a), cupy.asarray(b), c))
    assert np.array_equal(c.get(), a @ b.T) == is_right


def test_a_line_is_found_in_any_kernel_of_a_module_and_inside_inlined_functions():
    source = """
        KERNEL before(float* x) { x[0] = sinf(x[1]); }
        __device__ void store(float* x) {
          x[threadIdx.x] = 1;  // here
        }
        KERNEL run(float* x) { store(x); }
        KERNEL after(double* x) { x[0] = sin(x[1]); }"""
    with expect_fault(rf"test.cu:{marked_line(source)} .*block \(0, 0, 0\), thread 3"):
        kernel(source)((1,), (4,), (cupy.empty(3, "f4"),))
        synchronize()


def test_blocks_run_in_three_orders():
    run = kernel("KERNEL run(int* order, int* next) { order[atomicAdd(next, 1)] = blockIdx.x; }")
    orders = [cupy.empty(10, "i4") for _ in range(3)]
    for order in orders:
        run((10,), (1,), (order, cupy.zeros(1, "i4")))
    assert len({tuple(order.get()) for order in orders}) == 3
    assert all(sorted(order.get()) == list(range(10)) for order in orders)


def test_a_fault_in_an_inlined_function_names_the_calls_too():
    source = """
    __device__ void store(float* x) { *x = 1; }
    __device__ void store_after(float* x) { store(x + 1); }
    KERNEL run(float* x) {
      store_after(x);
      store_after(x + 1);
    }"""
    with expect_fault(r"at test.cu:2 \(.*\) from test.cu:3 from test.cu:6, block"):
        kernel(source)((1,), (1,), (cupy.empty(2, "f4"),))
        synchronize()
