// The GEMV's prologue: every block applies the fused RMSNorm or LayerNorm to the activations, and stages
// them in shared memory.
//
// A thread takes the same groups of up to four rows. If those fit in registers, it loads them only once.
// Rows that do not fit in shared memory are staged one panel of K at a time. The norm is computed in float32
// and rounded to T only when it is finished, as if it had a kernel of its own.
//
// Constants: X, ROWS, WARPS, PANEL (a part of K, in whole steps), STAGED_ROW_BYTES, HAS_NORM, IS_LAYER_NORM,
// and the types NormWeight and NormBias with HAS_NORM_WEIGHT and HAS_NORM_BIAS.
#pragma once

#include "gemm/weight_layout.cuh"

constexpr int THREADS = WARPS * WARP;
constexpr int THREAD_ROWS = ROWS < 4 ? ROWS : 4;
constexpr int ROW_WARPS = WARPS * THREAD_ROWS / ROWS;
constexpr int ROW_THREADS = ROW_WARPS * WARP;
constexpr int ALL_GROUPS = ALL_STEPS * STEP_GROUPS;
constexpr int PANEL_GROUPS = PANEL / GROUP;
constexpr int PANELS = ceil_div(ALL_GROUPS, PANEL_GROUPS);
constexpr int STAGED_ROW_GROUPS = STAGED_ROW_BYTES / sizeof(Words);

// A barrier for the block's first WARPS warps, which leaves out a producer that follows them.
__device__ inline void sync_compute_warps() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

struct ActivationsArgument {
  Ptr<const X> x;
  Size rows;
  Ptr<const NormWeight> weight;
  Ptr<const NormBias> bias;
  Value<float> epsilon;

  __device__ int row_count() const { return ROWS == 1 ? 1 : i64(rows); }
};

class Activations {
 public:
  const int rows;

  // With `source_rows`, row r is row source_rows[r] of x.
  __device__ Activations(const ActivationsArgument& argument, const int* source_rows = nullptr)
      : rows(argument.row_count()),
        source_rows(source_rows),
        x(argument.x),
        weight(argument.weight),
        bias(argument.bias),
        epsilon(argument.epsilon.value) {
    if constexpr (IS_HELD) {
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn) held[turn] = load(turn * ROW_THREADS + thread_in_row());
    }
  }

  // Prefetches the norm's weight and bias to L2. That is safe even while the previous kernel computes them.
  __device__ static void prefetch_norm(const ActivationsArgument& argument) {
    if constexpr (HAS_NORM_WEIGHT) prefetch_vector<NormWeight>(argument.weight);
    if constexpr (HAS_NORM_BIAS) prefetch_vector<NormBias>(argument.bias);
  }

  // Computes each row's mean and inverse deviation. All threads call it, once, before `stage`.
  __device__ void compute_statistics() const {
    if constexpr (IS_LAYER_NORM) {
      reduce_mean(means(), [](float value, int) { return value; }, [](float mean) { return mean; });
    }
    if constexpr (HAS_NORM) {
      const auto square = [](float value, int row) { return centered(value, row) * centered(value, row); };
      reduce_mean(inverse_deviations(), square, [&](float variance) { return rsqrtf(variance + epsilon); });
    }
  }

  // Writes the normalised rows' positions from `first` to `end`, which lie in `panel`, to shared memory.
  __device__ void stage(int panel, int first, int end, Words* staged) const {
    for_each_slice(first, min(end, ALL_GROUPS), [&](const Slice& slice, int position) {
      const int group = group_staged_at(position), local = position - panel * PANEL_GROUPS;
#pragma unroll
      for (int row = 0; row < THREAD_ROWS; ++row) {
        Pack<T, GROUP> values;
#pragma unroll
        for (int i = 0; i < GROUP; ++i) values[i] = activation(slice, row, group, i);
        staged[(first_row() + row) * STAGED_ROW_GROUPS + local] = bit_cast<Words>(values);
      }
    });
    sync_compute_warps();
  }

 private:
  // One group of each of the thread's rows, and of the norm's vectors.
  struct Slice {
    Elements<X> x[THREAD_ROWS];
    Elements<NormWeight> weight;
    Elements<NormBias> bias;
  };

  static constexpr int TURNS = ceil_div(ALL_GROUPS, ROW_THREADS);
  static constexpr int SLICE_BYTES = sizeof(Slice::x) + HAS_NORM_WEIGHT * sizeof(Slice::weight) +
                                     HAS_NORM_BIAS * sizeof(Slice::bias);
  static constexpr int SLICES_AT_ONCE = SLICE_BYTES < 160 ? 160 / SLICE_BYTES : 1;  // in 40 registers
  static constexpr bool IS_HELD = ALL_GROUPS <= PANEL_GROUPS && TURNS <= SLICES_AT_ONCE;

  const int* source_rows;
  const X* x;
  const NormWeight* weight;
  const NormBias* bias;
  float epsilon;
  Slice held[IS_HELD ? TURNS : 1];

  __device__ static int thread_in_row() { return threadIdx.x % ROW_THREADS; }
  __device__ static int first_row() {
    return ROWS == THREAD_ROWS ? 0 : threadIdx.x / ROW_THREADS * THREAD_ROWS;
  }

  // The grid shares the work, one sector to a thread.
  template <class Element>
  __device__ static void prefetch_vector(const Element* vector) {
    const u32 index = (blockIdx.x * THREADS + threadIdx.x) * (32 / sizeof(Element));
    if (index < K) prefetch_to_l2(vector + index);
  }

  __device__ static float* means() {
    __shared__ float values[ROWS];
    return values;
  }

  __device__ static float* inverse_deviations() {
    __shared__ float values[ROWS];
    return values;
  }

  __device__ static float centered(float value, int row) {
    return IS_LAYER_NORM ? value - means()[first_row() + row] : value;
  }

  __device__ static bool is_inside(int group, int i) {
    return K == ALL_GROUPS * GROUP || group * GROUP + i < K;
  }

  // Rows past the last repeat it, which costs less than branching around them.
  __device__ Slice load(int position) const {
    const int group = group_staged_at(position);
    Slice slice;
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; ++row) {
      const int own = min(first_row() + row, rows - 1);
      const X* source = source_rows ? x + i64(source_rows[own]) * K : x + own * K;
      slice.x[row] = Elements<X>::load(source, group);
    }
    if constexpr (HAS_NORM_WEIGHT) slice.weight = Elements<NormWeight>::load(weight, group);
    if constexpr (HAS_NORM_BIAS) slice.bias = Elements<NormBias>::load(bias, group);
    return slice;
  }

  template <class Visit>
  __device__ void for_each_slice(int first, int end, Visit visit) const {
    if constexpr (IS_HELD) {
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn) {
        const int position = turn * ROW_THREADS + thread_in_row();
        if (first <= position && position < end) visit(held[turn], position);
      }
    } else {
#pragma unroll(SLICES_AT_ONCE < 4 ? SLICES_AT_ONCE : 4)
      for (int at = first + thread_in_row(); at < end; at += ROW_THREADS) visit(load(at), at);
    }
  }

  // For each row, `results[row] = transform(the mean of term(value, row))`.
  template <class Term, class Transform>
  __device__ void reduce_mean(float* results, Term term, Transform transform) const {
    __shared__ float warp_sums[ROW_WARPS][ROWS];
    float sums[THREAD_ROWS] = {};
    for_each_slice(0, ALL_GROUPS, [&](const Slice& slice, int position) {
      const int group = group_staged_at(position);
#pragma unroll
      for (int row = 0; row < THREAD_ROWS; ++row) {
#pragma unroll
        for (int i = 0; i < GROUP; ++i) {
          if (is_inside(group, i)) sums[row] += term(widen(slice.x[row][i]), row);
        }
      }
    });
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; ++row) {
      const float sum = warp_sum(sums[row]);
      if (threadIdx.x % WARP == 0) warp_sums[thread_in_row() / WARP][first_row() + row] = sum;
    }
    sync_compute_warps();
    if (threadIdx.x < ROWS) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < ROW_WARPS; ++warp) sum += warp_sums[warp][threadIdx.x];
      results[threadIdx.x] = transform(sum * (1.f / K));
    }
    sync_compute_warps();
  }

  __device__ static T activation(const Slice& slice, int row, int group, int i) {
    if constexpr (!HAS_NORM) {
      return slice.x[row][i];
    } else {
      float value = centered(widen(slice.x[row][i]), row) * inverse_deviations()[first_row() + row];
      if constexpr (HAS_NORM_WEIGHT) value *= widen(slice.weight[i]);
      if constexpr (HAS_NORM_BIAS) value += widen(slice.bias[i]);
      return narrow<T>(is_inside(group, i) ? value : 0.f);
    }
  }
};
