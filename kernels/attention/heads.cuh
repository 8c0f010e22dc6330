// Loads new queries, keys and values into a shared-memory tile, fusing RMSNorm and RoPE for queries and keys.
//
// A team of lanes shares a head, two slices to a lane. The rotary tables' width is whole slices, so a lane
// can take the two that hold each other's partners, and rotates them with no shuffle.
#pragma once

#include "attention/quantized_cache.cuh"

constexpr int TEAM = next_power_of_two(PADDED_DIM / (2 * SLICE));
constexpr int TEAMS = THREADS / TEAM;
using Weight = Address<i64, const T>;

// The channels of a head, and of the RoPE tables, that this lane handles.
struct HeadPart {
  int channels[2];  // the first of each slice. They are past PADDED_DIM in a spare lane.
  bool rotates, has_positions;
  u32 pairs, first_position;
  const T *cos, *sin;
  const i64* positions;

  __device__ explicit HeadPart(const HeadContext& ctx)
      : pairs(HAS_CACHE ? ctx.params.rotary_pairs.value : 0) {
    const int column = threadIdx.x % TEAM * SLICE;
    rotates = column < pairs;
    if (2 * TEAM * SLICE > PADDED_DIM && 2 * column >= PADDED_DIM) {
      channels[0] = channels[1] = PADDED_DIM;
    } else if (!rotates) {
      channels[0] = pairs + column, channels[1] = PADDED_DIM / 2 + column;
    } else if (ctx.params.interleaved.value) {
      channels[0] = 2 * column, channels[1] = 2 * column + SLICE;
    } else {
      channels[0] = column, channels[1] = column + pairs;
    }
    cos = ctx.x.cos + column, sin = ctx.x.sin + column;
    first_position = ctx.origin + ctx.start();
    has_positions = ctx.x.positions.exists(), positions = ctx.x.positions + ctx.entry * ctx.x.width;
  }

  // Whether a slice lies within the first SIZE channels.
  template <int SIZE>
  __device__ bool has(int slice) const {
    return 2 * TEAM * SLICE == SIZE || channels[slice] < SIZE;
  }
};

// Where a lane reads its two slices of one head.
struct HeadSource {
  bool exists;  // false for a head of zeros
  const T* slices[2];
  int token;
};

// A lane's slices of a head, with their cosines and sines. Loads are separate so that several overlap.
struct LoadedHead {
  Bits<SLICE> values[2] = {}, cosines = {}, sines = {};

  __device__ void load(const HeadSource& head, const HeadPart& part, u32 position) {
    if (head.exists && part.rotates) {
      cosines = bits_at<SLICE>(part.cos + u64(position) * part.pairs);
      sines = bits_at<SLICE>(part.sin + u64(position) * part.pairs);
    }
#pragma unroll
    for (int slice = 0; slice < 2; ++slice) {
      if (head.exists && part.has<HEAD_DIM>(slice)) values[slice] = bits_at<SLICE>(head.slices[slice]);
    }
  }

  // Returns the slices after the optional RMSNorm and RoPE. Every lane of the warp must call it.
  __device__ Pack<Slice, 2> norm_and_rope(const HeadPart& part, bool is_interleaved, Weight weight,
                                          float epsilon) const {
    float x[2 * SLICE];
#pragma unroll
    for (int i = 0; i < 2 * SLICE; ++i) x[i] = widen(values[i / SLICE].unpacked()[i % SLICE]);
    if (weight.exists()) normalize(x, part, weight, epsilon);
    if (part.rotates) is_interleaved ? rotate<2, 1>(x) : rotate<1, SLICE>(x);
    Pack<Slice, 2> slices;
#pragma unroll
    for (int i = 0; i < 2 * SLICE; ++i) slices[i / SLICE][i % SLICE] = narrow<T>(x[i]);
    return slices;
  }

 private:
  __device__ static void normalize(float (&x)[2 * SLICE], const HeadPart& part, const T* weight,
                                   float epsilon) {
    Bits<SLICE> weights[2] = {};
#pragma unroll
    for (int slice = 0; slice < 2; ++slice) {
      if (part.has<HEAD_DIM>(slice)) weights[slice] = bits_at<SLICE>(weight + part.channels[slice]);
    }
    float squares = 0;
#pragma unroll
    for (float each : x) squares += each * each;
    const float factor = rsqrtf(warp_sum<TEAM>(squares) * (1.0f / HEAD_DIM) + epsilon);
#pragma unroll
    for (int i = 0; i < 2 * SLICE; ++i) x[i] *= factor * widen(weights[i / SLICE].unpacked()[i % SLICE]);
  }

  // Pair i is the element at STEP * i, and the one DISTANCE after it.
  template <int STEP, int DISTANCE>
  __device__ void rotate(float (&x)[2 * SLICE]) const {
#pragma unroll
    for (int i = 0; i < SLICE; ++i) {
      const float c = widen(cosines.unpacked()[i]), s = widen(sines.unpacked()[i]);
      const float a = x[STEP * i], b = x[STEP * i + DISTANCE];
      x[STEP * i] = a * c - b * s;
      x[STEP * i + DISTANCE] = a * s + b * c;
    }
  }
};

// Loads ROWS heads from `head_of(row, channels)`, applies RMSNorm and RoPE, and calls
// `put(row, channel, slice)` with each slice. THREADS threads share the work.
template <int ROWS, int MOST_AT_ONCE = 2, class HeadOf, class Put>
__device__ inline void norm_and_rope_heads(const HeadContext& ctx, Weight weight, float epsilon,
                                           HeadOf head_of, Put put) {
  constexpr int PASSES = ceil_div(ROWS, TEAMS), AT_ONCE = PASSES < MOST_AT_ONCE ? PASSES : MOST_AT_ONCE;
  constexpr bool HAS_SPARE_TEAMS = ROWS % (AT_ONCE * TEAMS) != 0;
#pragma unroll 1
  for (int pass = 0; pass < PASSES; pass += AT_ONCE) {
    const int first = pass * TEAMS + threadIdx.x % THREADS / TEAM;
    const HeadPart part(ctx);
    HeadSource heads[AT_ONCE];
    u32 positions[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      heads[i] = head_of(first + i * TEAMS, part.channels);
      heads[i].exists &= !HAS_SPARE_TEAMS || first + i * TEAMS < ROWS;
      const bool is_listed = heads[i].exists && part.rotates && part.has_positions;
      positions[i] = is_listed ? u32(part.positions[heads[i].token]) : part.first_position + heads[i].token;
    }
    LoadedHead loaded[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) loaded[i].load(heads[i], part, positions[i]);
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const Pack<Slice, 2> slices =
          loaded[i].norm_and_rope(part, ctx.params.interleaved.value, weight, epsilon);
      const int row = first + i * TEAMS;
      if ((HAS_SPARE_TEAMS && row >= ROWS) || !part.has<PADDED_DIM>(0)) continue;
      put(row, part.channels[0], slices[0]), put(row, part.channels[1], slices[1]);
    }
  }
}

// Fills the tile with the stacked query rows from `first_row` on. Padding becomes zeros.
template <int ROWS>
__device__ inline void load_queries(const HeadContext& ctx, int first_row, RowTile<ROWS>& tile) {
  const auto head_of = [&](int row, const int* channels) {
    const QueryRow query = ctx.query_row(first_row + row);
    const T* head = ctx.x.query.at(ctx.input_entry(), query.token, query.head);
    return HeadSource{query.token < ctx.count, {head + channels[0], head + channels[1]}, query.token};
  };
  const auto put = [&](int row, int channel, Slice slice) { tile.put(row, channel, slice); };
  norm_and_rope_heads<ROWS>(ctx, ctx.x.query_weight, ctx.params.query_epsilon.value, head_of, put);
}

// Puts the new keys and values that belong in the cache's rows `first` to `first` + ROWS - 1 into the tiles.
template <int ROWS, class Keys, class Values>
__device__ inline void load_new_rows(const HeadContext& ctx, int first, Keys& keys, Values& values) {
  const int first_token = first - ctx.kept(), tokens = ctx.filled() - ctx.kept();
  const auto is_new = [&](int row) { return 0 <= first_token + row && first_token + row < tokens; };

  constexpr int LANES = 2 * TEAM, STEP = THREADS / LANES, PASSES = ceil_div(ROWS, STEP);  // of the values
  const int channel = threadIdx.x % LANES * SLICE, team = threadIdx.x / LANES;
  const auto has_value = [&](int row) { return row < ROWS && is_new(row) && channel < HEAD_DIM; };
  Bits<SLICE> new_values[PASSES] = {};
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass) {
    const int row = pass * STEP + team;
    if (has_value(row)) {
      const int token = first_token + row;
      new_values[pass] = bits_at<SLICE>(ctx.x.value.at(ctx.input_entry(), token, ctx.kv_head) + channel);
    }
  }

  const auto head_of = [&](int row, const int* channels) {
    const T* head = ctx.x.key.at(ctx.input_entry(), first_token + row, ctx.kv_head);
    return HeadSource{is_new(row), {head + channels[0], head + channels[1]}, first_token + row};
  };
  const auto put = [&](int row, int channel, Slice slice) {
    if (!is_new(row)) return;
    keys.put(row, channel / CHANNELS_PER_ELEMENT,
             quantize_slice(slice, ctx.x.key_scales, ctx.kv_head, channel));
  };
  norm_and_rope_heads<ROWS>(ctx, ctx.x.key_weight, ctx.params.key_epsilon.value, head_of, put);

#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass) {
    const int row = pass * STEP + team;
    if (!has_value(row)) continue;
    const Slice slice = new_values[pass].unpacked();
    values.put(row, channel / CHANNELS_PER_ELEMENT,
               quantize_slice(slice, ctx.x.value_scales, ctx.kv_head, channel));
  }
}
