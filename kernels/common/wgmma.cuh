// Wrappers for wgmma, Hopper's asynchronous warpgroup tensor-core instruction, which only sm_90a has.
//
// A warpgroup computes D (64 x N) += A (64 x K) B (K x N), where K is 32 bytes. Warp w has the 16 rows from
// 16w, laid out as for `mma`: d[4j], d[4j + 1] are `top` and d[4j + 2], d[4j + 3] are `bottom` of the eight
// columns from 8j. The sequence is `fence_registers`, `wgmma_fence`, some `wgmma`s, `wgmma_commit`,
// `wgmma_wait`, `fence_registers`. Between the fence and the wait, nothing else may touch D or A.
#pragma once

#include "common/pipeline.cuh"

constexpr int WARPGROUP = 4 * WARP;

// Marks a value as warp-uniform. After a shuffle ptxas knows that, and cannot recompute it in every iteration
// of a loop.
template <class Integer>
__device__ inline Integer in_register(Integer uniform) {
  return __shfl_sync(ALL_LANES, uniform, 0);
}

__device__ inline int warpgroup_index() { return in_register(threadIdx.x / WARPGROUP); }

// Reallocates registers between a block's warpgroups. It needs `__launch_bounds__(threads, 1)`, and each role
// in a branch of its own.
template <int COUNT>
__device__ inline void lower_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
__device__ inline void raise_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Operands in shared memory have the 128-byte swizzle: rows of eight 16-byte chunks, which are permuted in a
// pattern that repeats every eight rows. A tile starts where the pattern does.
constexpr int SWIZZLE_BYTES = 128, SWIZZLE_PERIOD = 8 * SWIZZLE_BYTES;

// A chunk's offset in its tile, in bytes.
__device__ inline u32 swizzled(u32 row, u32 chunk) { return row * SWIZZLE_BYTES + (chunk ^ row % 8) * 16; }

// Dynamic shared memory, which starts on such a boundary.
template <class Storage>
__device__ inline Storage& swizzle_aligned_shared() {
  extern __shared__ __align__(SWIZZLE_PERIOD) char aligned_shared[];
  return *static_cast<Storage*>(__cvta_shared_to_generic(in_register(shared_address(aligned_shared))));
}

// wgmma's matrix descriptor of a tile. Its rows run along K, and the next 32 bytes of K are `+ 32`. The rows
// of a transposed B run along N: there the next 16 of K are `+ 16 * SWIZZLE_BYTES`, and the next 64 of N lie
// `panel_bytes` further on.
class Descriptor {
 public:
  __device__ explicit Descriptor(const void* tile, u32 panel_bytes = 16)
      : low(shared_address(tile) % (1 << 18) / 16 | panel_bytes / 16 << 16) {}

  __device__ Descriptor operator+(u32 bytes) const {
    Descriptor moved = *this;
    moved.low += bytes / 16;
    return moved;
  }

  __device__ u64 bits() const { return u64(1 << 30 | SWIZZLE_PERIOD / 16) << 32 | low; }

 private:
  u32 low;
};

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all committed groups but the latest PENDING.
template <int PENDING = 0>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of these registers across a fence or a wait.
__device__ inline void fence_registers(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void fence_registers(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class Element, int N>
__device__ inline void fence_registers(Element (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) fence_registers(values[i]);  // a range-for is not always unrolled
}

// The parts of the instruction's text that depend on the type. Floats count as TF32, with no transpose.
template <class T, bool TRANSPOSE_B>
struct WgmmaSyntax;

#define WGMMA_SYNTAX(T, TRANSPOSE_B, TYPES, FLAGS_A, FLAGS_B)                                   \
  template <>                                                                                   \
  struct WgmmaSyntax<T, TRANSPOSE_B> {                                                          \
    static constexpr char types[] = TYPES, shared_a[] = FLAGS_A FLAGS_B, register_a[] = FLAGS_B; \
  };
WGMMA_SYNTAX(f16, false, "k16.f32.f16.f16", ", 0", ", 0")
WGMMA_SYNTAX(f16, true, "k16.f32.f16.f16", ", 0", ", 1")
WGMMA_SYNTAX(bf16, false, "k16.f32.bf16.bf16", ", 0", ", 0")
WGMMA_SYNTAX(bf16, true, "k16.f32.bf16.bf16", ", 0", ", 1")
WGMMA_SYNTAX(float, false, "k8.f32.tf32.tf32", "", "")

// `wgmma<T>(d, a, b, accumulate)`, where N is twice the length of `d`, and A is a descriptor or 4 registers
// as for `mma`. Inline assembly numbers its operands, so each N lists the numbers that follow those of `d`.
#define WGMMA(N, P0, P1, P2, P3, P4, P5, P6, P7)                                                            \
  template <class T, bool TRANSPOSE_B = false>                                                              \
  __device__ inline void wgmma(float (&d)[N / 2], Descriptor a, Descriptor b, bool accumulate = true) {     \
    using Syntax = WgmmaSyntax<T, TRANSPOSE_B>;                                                             \
    asm volatile(WGMMA_TEXT(N, P0, P1, P2, P3, "%" #P4)                                                     \
                 : WGMMA_D##N(0)                                                                            \
                 : "r"(u32(accumulate)), "C"(Syntax::types), "C"(Syntax::shared_a), "l"(b.bits()),          \
                   "l"(a.bits()));                                                                          \
  }                                                                                                         \
  template <class T, bool TRANSPOSE_B = false>                                                              \
  __device__ inline void wgmma(float (&d)[N / 2], const u32 (&a)[4], Descriptor b, bool accumulate = true) { \
    using Syntax = WgmmaSyntax<T, TRANSPOSE_B>;                                                             \
    asm volatile(WGMMA_TEXT(N, P0, P1, P2, P3, "{%" #P4 ", %" #P5 ", %" #P6 ", %" #P7 "}")                  \
                 : WGMMA_D##N(0)                                                                            \
                 : "r"(u32(accumulate)), "C"(Syntax::types), "C"(Syntax::register_a), "l"(b.bits()),        \
                   "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                             \
  }
#define WGMMA_TEXT(N, ACCUMULATE, TYPES, FLAGS, B, A)                                                 \
  "{ .reg .pred p; setp.ne.b32 p, %" #ACCUMULATE ", 0; wgmma.mma_async.sync.aligned.m64n" #N "%" #TYPES \
  " {" WGMMA_R##N "}, " A ", %" #B ", p, 1, 1%" #FLAGS "; }"

#define WGMMA_D8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define WGMMA_D16(i) WGMMA_D8(i), WGMMA_D8(i + 4)
#define WGMMA_D32(i) WGMMA_D16(i), WGMMA_D16(i + 8)
#define WGMMA_D48(i) WGMMA_D32(i), WGMMA_D16(i + 16)
#define WGMMA_D64(i) WGMMA_D32(i), WGMMA_D32(i + 16)
#define WGMMA_D96(i) WGMMA_D64(i), WGMMA_D32(i + 32)
#define WGMMA_D112(i) WGMMA_D64(i), WGMMA_D48(i + 32)
#define WGMMA_D128(i) WGMMA_D64(i), WGMMA_D64(i + 32)
#define WGMMA_D192(i) WGMMA_D128(i), WGMMA_D64(i + 64)
#define WGMMA_D224(i) WGMMA_D128(i), WGMMA_D96(i + 64)
#define WGMMA_D256(i) WGMMA_D128(i), WGMMA_D128(i + 64)

#define WGMMA_TEN(t) \
  ", %" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9"
#define WGMMA_R8 "%0, %1, %2, %3"
#define WGMMA_R16 WGMMA_R8 ", %4, %5, %6, %7"
#define WGMMA_R32 WGMMA_R16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define WGMMA_R48 WGMMA_R32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define WGMMA_R64 WGMMA_R48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define WGMMA_R96 WGMMA_R64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define WGMMA_R112 WGMMA_R96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define WGMMA_R128 WGMMA_R112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define WGMMA_R192 \
  WGMMA_R128 ", %64, %65, %66, %67, %68, %69" WGMMA_TEN(7) WGMMA_TEN(8) ", %90, %91, %92, %93, %94, %95"
#define WGMMA_R224 WGMMA_R192 ", %96, %97, %98, %99" WGMMA_TEN(10) ", %110, %111"
#define WGMMA_R256 \
  WGMMA_R224 ", %112, %113, %114, %115, %116, %117, %118, %119" \
  ", %120, %121, %122, %123, %124, %125, %126, %127"

WGMMA(8, 4, 5, 6, 7, 8, 9, 10, 11)
WGMMA(16, 8, 9, 10, 11, 12, 13, 14, 15)
WGMMA(32, 16, 17, 18, 19, 20, 21, 22, 23)
WGMMA(48, 24, 25, 26, 27, 28, 29, 30, 31)
WGMMA(64, 32, 33, 34, 35, 36, 37, 38, 39)
WGMMA(96, 48, 49, 50, 51, 52, 53, 54, 55)
WGMMA(112, 56, 57, 58, 59, 60, 61, 62, 63)
WGMMA(128, 64, 65, 66, 67, 68, 69, 70, 71)
WGMMA(192, 96, 97, 98, 99, 100, 101, 102, 103)
WGMMA(224, 112, 113, 114, 115, 116, 117, 118, 119)
WGMMA(256, 128, 129, 130, 131, 132, 133, 134, 135)
