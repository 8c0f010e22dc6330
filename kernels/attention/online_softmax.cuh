// FlashAttention's online softmax for one warp's query rows, updated one KV tile at a time.
//
// A row keeps its sum and its output relative to a row max, which may lag a little behind its largest score
// so far. When the row max rises, both are rescaled. Scores are in base 2, the hardware's own.
//
// Constants: MAY_HAVE_BIAS, MAY_HAVE_SOFTCAP, HAS_FILL and ZEROES_NAN_ROWS. Each is left out otherwise,
// since it costs registers.
#pragma once

#include "attention/bias.cuh"

// How far a score may pass the row max before that follows. Rescaling is then rare, and probabilities
// of up to 2^8 lose nothing in any of the types.
constexpr float HEADROOM = 8;
// A row max is a rounded score times scale. Past this, an unrounded one would visibly fail to tie with it.
constexpr float LARGEST_FOLDED = 256;

__device__ inline float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Returns the factor that normalises a row's output. An attention sink is one more logit, with no value.
__device__ inline float normalizer(const HeadContext& ctx, int head, float row_max, float row_sum) {
  if (ctx.x.sinks.exists()) row_sum += fast_exp2(widen(ctx.x.sinks[head]) * LOG2_E - row_max);
  // The sum is at least 1, from the largest score, unless every key is masked.
  const bool is_masked = row_sum == 0 || (ZEROES_NAN_ROWS && !(row_sum < infinity()));
  return is_masked ? ctx.params.masked_row.value : __fdividef(1, fmaxf(row_sum, 1));
}

// Which tiles of KEYS keys a warp's rows see in part or in whole, as ranges of the tile's first key.
template <int ROWS, int KEYS>
struct MaskBounds {
  int first_row;
  int any_from, any_to, all_from, all_to;

  __device__ MaskBounds(const HeadContext& ctx, int first_row) : first_row(first_row) {
    const int earliest = ctx.position(first_row), latest = ctx.position(first_row + ROWS - 1);
    any_from = ctx.first_visible(earliest) - KEYS + 1;
    any_to = first_row < ctx.real_rows() ? ctx.visible_end(latest) : 0;
    all_from = ctx.first_visible(latest);
    all_to = ctx.visible_end(earliest) - KEYS + 1;
  }

  __device__ bool sees_any(int first) const { return any_from <= first && first < any_to; }
  __device__ bool sees_all(int first) const { return all_from <= first && first < all_to; }
};

template <int ROWS, int KEYS>
class OnlineSoftmax {
 public:
  using Scores = Fragment<ROWS, KEYS>;
  using Bounds = MaskBounds<ROWS, KEYS>;
  static constexpr int DOWN = Scores::DOWN;

  // A warp's registers as split-KV saves them, laid out for coalesced access.
  struct State {
    float output[DOWN][PADDED_DIM / 4][WARP], row_max[DOWN][WARP], row_sum[DOWN][WARP];
  };

  Fragment<ROWS, PADDED_DIM> output;
  float row_max[DOWN];

  __device__ OnlineSoftmax() { clear(); }

  __device__ void clear() {
    output = {};
#pragma unroll
    for (int down = 0; down < DOWN; ++down) row_max[down] = LOWEST, row_sum[down] = 0;
  }

  // Turns QK^T for the keys from `first_key` on into probabilities, whose PV the caller adds to `output`.
  __device__ void update(Scores& scores, const HeadContext& ctx, const Bounds& bounds, int first_key) {
    exponentiate(scores, ctx, bounds, first_key, [&](int down, float factor) { rescale(down, factor); });
  }

  // The same, but it leaves `output` alone, where a PV may be in flight. If the row max rises, which it does
  // in the whole warp or not at all, it calls `on_rise(down, factor)` with the arguments of a due `rescale`.
  template <class OnRise>
  __device__ void exponentiate(Scores& scores, const HeadContext& ctx, const Bounds& bounds, int first_key,
                               OnRise on_rise) {
    const bool is_whole = bounds.sees_all(first_key);
    const bool has_bias = MAY_HAVE_BIAS && ctx.x.bias.data.exists();
    const bool has_softcap = MAY_HAVE_SOFTCAP && ctx.params.softcap.value > 0;
    const bool is_plain = is_whole && !has_bias && !HAS_FILL && !has_softcap;
    // Most tiles need nothing but their scale, which then folds into the subtraction.
    float factor = ctx.params.scale.value * LOG2_E;
    if (!is_plain || !stays_under_row_max(scores, factor)) {
      const int lane_key = first_key + scores.column(0);
      scale(scores, ctx);
      if (has_bias) apply_mask<Bias>(scores, ctx, bounds.first_row, lane_key);
      if constexpr (HAS_FILL) apply_mask<Fill>(scores, ctx, bounds.first_row, lane_key);
      if (!is_whole) mask(scores, ctx, bounds.first_row, lane_key);
      raise_row_max(scores, on_rise);
      factor = 1;
    }
#pragma unroll
    for (int down = 0; down < DOWN; ++down) {
      scores.for_each_in_row(down, [&](int, float& score) {
        score = fast_exp2(fmaf(score, factor, -row_max[down]));
        row_sum[down] += score;
      });
    }
    if constexpr (ZEROES_NAN_ROWS) zero_nan_rows(scores);
  }

  __device__ void rescale(int down, float factor) {
    output.for_each_in_row(down, [&](int, float& sum) { sum *= factor; });
  }

  // Reduces a row's sum over its quad. Every lane of the warp must call it.
  __device__ float whole_row_sum(int down) const { return warp_sum<4>(row_sum[down]); }

  __device__ void save(State& state) const {
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int down = 0; down < DOWN; ++down) {
      state.row_max[down][lane] = row_max[down], state.row_sum[down][lane] = row_sum[down];
#pragma unroll
      for (int i = 0; i < PADDED_DIM / 4; ++i) {
        state.output[down][i][lane] = output.pair(down, i / 2)[i % 2];
      }
    }
  }

  // Merges the state that another warp computed for the same rows from other keys.
  __device__ void add(const State& state) {
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int down = 0; down < DOWN; ++down) {
      const float other = state.row_max[down][lane], raised = fmaxf(row_max[down], other);
      const float factor = fast_exp2(row_max[down] - raised), weight = fast_exp2(other - raised);
      row_max[down] = raised;
      row_sum[down] = row_sum[down] * factor + state.row_sum[down][lane] * weight;
#pragma unroll
      for (int i = 0; i < PADDED_DIM / 4; ++i) {
        float& sum = output.pair(down, i / 2)[i % 2];
        sum = sum * factor + state.output[down][i][lane] * weight;
      }
    }
  }

 private:
  // A row with a NaN or +inf keeps that in its sum, and is multiplied by 0 in the end. Until then its output
  // must stay finite, unless a value is not.
  __device__ void zero_nan_rows(Scores& probabilities) const {
    float total = row_sum[0];
#pragma unroll
    for (int down = 1; down < DOWN; ++down) total += row_sum[down];
    if (warp_uniform(total < infinity())) return;
#pragma unroll
    for (int down = 0; down < DOWN; ++down) {
      const bool is_finite = row_sum[down] < infinity();
      probabilities.for_each_in_row(down, [&](int, float& each) { each = is_finite ? each : 0; });
    }
  }

  __device__ bool stays_under_row_max(Scores& scores, float factor) const {
    bool stays = factor > 0;
#pragma unroll
    for (int down = 0; down < DOWN; ++down) {
      float highest = -infinity();
      scores.for_each_in_row(down, [&](int, float score) { highest = fmaxf(highest, score); });
      stays &= fmaf(highest, factor, -row_max[down]) <= HEADROOM && fabsf(row_max[down]) <= LARGEST_FOLDED;
    }
    return __all_sync(ALL_LANES, stays);
  }

  __device__ static void scale(Scores& scores, const HeadContext& ctx) {
    const float cap = ctx.params.softcap.value;
    float factor = ctx.params.scale.value * LOG2_E;
    if (MAY_HAVE_SOFTCAP && cap > 0) {
      const float inner = __fdividef(ctx.params.scale.value, cap);
#pragma unroll
      for (int down = 0; down < DOWN; ++down) {
        scores.for_each_in_row(down, [&](int, float& score) { score = tanhf(score * inner); });
      }
      factor = cap * LOG2_E;
    }
#pragma unroll
    for (int down = 0; down < DOWN; ++down) {
      scores.for_each_in_row(down, [&](int, float& score) { score *= factor; });
    }
  }

  template <class OnRise>
  __device__ void raise_row_max(Scores& scores, OnRise on_rise) {
    float highest[DOWN];
    bool overflows = false;
#pragma unroll
    for (int down = 0; down < DOWN; ++down) {
      highest[down] = row_max[down];
      scores.for_each_in_row(down, [&](int, float score) { highest[down] = fmaxf(highest[down], score); });
      overflows |= highest[down] - row_max[down] > HEADROOM;
    }
    if (!__any_sync(ALL_LANES, overflows)) return;
#pragma unroll
    for (int down = 0; down < DOWN; ++down) {
      float raised = warp_reduce<4>(highest[down], [](float a, float b) { return fmaxf(a, b); });
      if (ZEROES_NAN_ROWS) raised = fminf(raised, -LOWEST);  // so that no factor is NaN
      const float factor = fast_exp2(row_max[down] - raised);
      row_max[down] = raised;
      row_sum[down] *= factor;
      on_rise(down, factor);
    }
  }

  __device__ static void mask(Scores& scores, const HeadContext& ctx, int first_row, int lane_key) {
#pragma unroll
    for (int down = 0; down < DOWN; ++down) {
      const int position = ctx.position(first_row + scores.row(down));
      const int low = ctx.first_visible(position) - lane_key, high = ctx.visible_end(position) - lane_key;
      scores.for_each_in_row(down, [&](int offset, float& score) {
        if (offset < low || offset >= high) score = -infinity();
      });
    }
  }

  float row_sum[DOWN];  // this lane's share
};
