// Applies an additive bias or a masked fill to a warp's scores, which are in base 2. They are defined in
// gpurt/prims/attention/dense.py. Both are usually masks, whose tiles mostly cost only their loads.
//
// Constants: IS_STRICT, and MaskElement, which is T or float.
#pragma once

#include "attention/fragment.cuh"
#include "attention/tiles.cuh"

constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;
// The row max of a row that has seen no key. Being finite, it can be subtracted from a masked score.
constexpr float LOWEST = -3.4028234663852886e38f;

// Masks are often made of the lowest finite number, which must stay finite. Numbers that large need only keep
// their order, since the exponential of any difference between them is 0.
__device__ inline float to_base_2(float x) {
  if constexpr (is_same<MaskElement, f16>) return x * LOG2_E;  // which has none that large
  constexpr float HUGE_SCORE = 0x1p100f, LOG2_E_LESS_1 = 0.4426950408889634f;
  return fmaf(fminf(fmaxf(x, -HUGE_SCORE), HUGE_SCORE), LOG2_E_LESS_1, x);
}

using MaskRows = StridedRows<i64, MaskElement>;

// The two kinds of mask. `changes_nothing` takes the OR and the AND of a lane's words of the mask.
struct Bias {
  __device__ static const MaskRows& of(const Operands<i64>& x) { return x.bias; }
  __device__ static bool changes_nothing(u32 any, u32) {
    return (any & (is_half<MaskElement> ? 0x7fff7fff : 0x7fffffff)) == 0;
  }
  __device__ static float apply(float score, float bias) {
    // A large bias rounds the score away, and must do so in the graph's own units.
    if (IS_STRICT) return to_base_2(fmaf(score, LN_2, bias));
    const bool hides = !HAS_CACHE && bias == -infinity();  // even if the score was NaN or infinite
    return hides ? bias : score + to_base_2(bias);
  }
};

struct Fill {
  __device__ static const MaskRows& of(const Operands<i64>& x) { return x.fill; }
  __device__ static bool changes_nothing(u32, u32 all) {
    constexpr u32 QUIET_NANS = is_same<MaskElement, f16>    ? 0x7e007e00
                               : is_same<MaskElement, bf16> ? 0x7fc07fc0
                                                            : 0x7fc00000;
    return (all & QUIET_NANS) == QUIET_NANS;
  }
  __device__ static float apply(float score, float fill) { return fill == fill ? to_base_2(fill) : score; }
};

// Reads the mask for READ of this lane's rows, from `first_down` on, and applies each to COPIES rows.
template <class Mask, int READ, int COPIES, class Scores>
__device__ inline void apply_mask_to_rows(Scores& scores, const HeadContext& ctx, int first_row, int lane_key,
                                          int first_down) {
  using Pair = Bits<2, MaskElement>;
  const int live = ctx.end - lane_key;
  const MaskElement* lines[READ];
  bool is_regular = live >= 8 * Scores::ACROSS - 6;
#pragma unroll
  for (int i = 0; i < READ; ++i) {
    const QueryRow row = ctx.query_row(first_row + scores.row(first_down + i));
    const int token = min(row.token, ctx.count - 1);
    lines[i] = Mask::of(ctx.x).at(ctx.entry, row.head, token) + (ctx.origin + lane_key);
    is_regular &= is_aligned_for<Pair>(lines[i]);
  }

  constexpr int PAIRS = READ * Scores::ACROSS;
  Pair pairs[PAIRS];
  if (warp_uniform(is_regular)) {
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) pairs[i] = bits_at<2>(lines[i % READ] + i / READ * 8);
  } else {
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      const int offset = i / READ * 8;
      const MaskElement* source = lines[i % READ] + offset;
      const Pack<MaskElement, 2> pair = {offset < live ? source[0] : MaskElement{},
                                         offset + 1 < live ? source[1] : MaskElement{}};
      memcpy(&pairs[i], &pair, sizeof pair);
    }
  }
  u32 any = 0, all = ~0u;
#pragma unroll
  for (const Pair& pair : pairs) {
    const u32 first = pair.words[0], last = pair.words[sizeof(Pair) / 4 - 1];
    any |= first | last, all &= first & last;
  }
  if (warp_uniform(Mask::changes_nothing(any, all))) return;

#pragma unroll
  for (int i = 0; i < 2 * PAIRS; ++i) {
    const float mask = widen(pairs[i / 2].unpacked()[i % 2]);
#pragma unroll
    for (int copy = 0; copy < COPIES; ++copy) {
      float& score = scores.pair(first_down + i / 2 % READ + copy, i / 2 / READ)[i % 2];
      score = Mask::apply(score, mask);
    }
  }
}

// Applies `Mask`, which is Bias or Fill, to a tile of scores. `lane_key` is this lane's first key.
template <class Mask, class Scores>
__device__ inline void apply_mask(Scores& scores, const HeadContext& ctx, int first_row, int lane_key) {
  constexpr bool IS_WIDE = sizeof(MaskElement) > sizeof(T);
  constexpr int AT_ONCE =
      Scores::DOWN < 2 || IS_WIDE || Scores::ACROSS * PADDED_DIM > 1024 ? 1 : 2;  // as registers allow
  const MaskRows& mask = Mask::of(ctx.x);
  const bool heads_share_it = mask.strides[1] == 0 || ctx.params.group_size.value == 1;
  constexpr bool IS_LARGE = Scores::DOWN > AT_ONCE || Scores::ACROSS > 8;
  if (IS_LARGE && warp_uniform(heads_share_it && mask.strides[2] == 0)) {
    apply_mask_to_rows<Mask, 1, Scores::DOWN>(scores, ctx, first_row, lane_key, 0);
    return;
  }
#pragma unroll
  for (int down = 0; down < Scores::DOWN; down += AT_ONCE) {
    apply_mask_to_rows<Mask, AT_ONCE, 1>(scores, ctx, first_row, lane_key, down);
  }
}
