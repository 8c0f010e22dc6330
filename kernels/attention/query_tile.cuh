// The prefill kernels' Q tile: its cp.async load, and the epilogue that stores the output through it.
#pragma once

#include "attention/heads.cuh"
#include "attention/online_softmax.cuh"

// Steps through a tensor's stacked rows, STEP at a time, with no division or multiplication.
template <int STEP, class Element>
class StackedRows {
 public:
  Element* address;

  __device__ StackedRows(const HeadContext& ctx, Element* entry, int row, i64 token_stride, i64 head_stride)
      : group(ctx.params.group_size.value) {
    const QueryRow first = ctx.query_row(row);
    const u32 tokens = ctx.query_row(STEP).token;
    address = entry + u32(first.token) * token_stride + u32(first.head) * head_stride;
    heads_left = (ctx.kv_head + 1) * group - first.head, heads = STEP - tokens * group;
    step = tokens * token_stride + u32(heads) * head_stride, carry = token_stride - u32(group) * head_stride;
  }

  __device__ void advance() {
    address += step, heads_left -= heads;
    if (heads_left <= 0) address += carry, heads_left += group;
  }

 private:
  int group, heads, heads_left;
  i64 step, carry;
};

// Starts copying the query rows from `first_row` on, with no norm or RoPE. Padding becomes zeros.
template <int ROWS, class Tile>
__device__ inline void fetch_queries(const HeadContext& ctx, int first_row, Tile& tile) {
  using Own = ThreadChunks<PADDED_DIM, CHUNK_OF<T>>;
  static_assert(Own::STEP % decltype(tile.lines)::PERIOD == 0);
  const StridedRows<i64>& query = ctx.x.query;
  StackedRows<Own::STEP, const T> rows(ctx, query.at(ctx.input_entry(), 0, 0) + Own::offset(),
                                       first_row + Own::first_line(), query.strides[1], query.strides[2]);
  const int live = has_channel<HEAD_DIM>(Own::offset()) ? ctx.real_rows() - first_row : 0;
  T* target = &tile.at(Own::first_line(), Own::offset());
  for_each_chunk<ROWS, PADDED_DIM, CHUNK_OF<T>>([&](int row, int) {
    copy_async(target, rows.address, row < live ? 16 : 0);
    target += Own::STEP * tile.lines.PITCH, rows.advance();
  });
}

// The epilogue: normalises a warp's output and stages it in its rows of the Q tile, for 16-byte stores.
template <class Softmax, class Tile>
__device__ inline void store_output(const HeadContext& ctx, const Softmax& softmax, Tile& tile, int first_row,
                                    int warp_row) {
  constexpr int CHUNK = CHUNK_OF<T>;
#pragma unroll
  for (int down = 0; down < Softmax::DOWN; ++down) {
    const int row = warp_row + softmax.output.row(down);
    const int head = ctx.query_row(first_row + row).head;
    const float factor = normalizer(ctx, head, softmax.row_max[down], softmax.whole_row_sum(down));
#pragma unroll
    for (int across = 0; across < HEAD_DIM / 8; ++across) {
      const float(&pair)[2] = softmax.output.pair(down, across);
      T* target = &tile.at(row, softmax.output.column(across));
      if constexpr (is_half<T>) {
        bits_at<2>(target).words[0] = pack_halves<T>(pair[0] * factor, pair[1] * factor);
      } else {
        pack_at<2>(target) = {pair[0] * factor, pair[1] * factor};
      }
    }
  }
  __syncwarp();

  // A step takes 128 bytes of each of a few rows. Every tile repeats its layout after so many, and 8 rows.
  constexpr int LANES = HEAD_DIM / CHUNK > 4 ? 8 : 4, STEP = WARP / LANES, WIDTH = LANES * CHUNK;
  constexpr int STEPS = 8 * Softmax::DOWN / STEP, PANELS = ceil_div(HEAD_DIM, WIDTH);
  const int channel = threadIdx.x % LANES * CHUNK, own = warp_row + threadIdx.x % WARP / LANES;
  const int group = ctx.params.group_size.value, first = first_row + own;
  const int stored = ctx.stored_tokens() * group - first, live = ctx.real_rows() - first;
  const i64 token_stride = ctx.params.kv_heads.value * group * i64(HEAD_DIM);
  StackedRows<STEP, T> rows(ctx, ctx.output({0, 0}) + channel, first, token_stride, HEAD_DIM);
#pragma unroll
  for (int row = 0; row < STEPS * STEP; row += STEP, rows.advance()) {
    const T* source = &tile.at(own + row % 8, channel);
#pragma unroll
    for (int offset = 0; offset < PANELS * WIDTH; offset += WIDTH) {
      const bool exists = offset + WIDTH <= HEAD_DIM || offset + channel < HEAD_DIM;
      Bits<CHUNK> results = {};
      if (exists && (!HAS_CACHE || row < live)) {
        results = bits_at<CHUNK>(source + (&tile.at(row / 8 * 8, offset) - &tile.at(0, 0)));
      }
      if (exists && row < stored) bits_at<CHUNK>(rows.address + offset) = results;
    }
  }
}
