// One row of logits, summarized by tile so that its likeliest tokens are found without reading it again.
//
// - Each warp reads one tile of the row, and publishes its best rank and its total weight.
// - The row's last block to finish goes on alone. To weigh or list the tokens above some rank, it reads only
//   the tiles whose best reaches it, which are few in a real model's logits. The kth best tile gives a floor
//   under the kth best token.
//
// Needs: T, WARPS, TILE.
#pragma once

#include "common/last_block.cuh"
#include "sampling/radix_select.cuh"

constexpr int PER_LANE = TILE / WARP;

struct Row {
  const T* logits;
  i64 stride;
  int size, tiles;
  Rank* bests;    // of each tile
  float* masses;  // of each tile: first relative to its own best, and then to the row's
  u32* counter;   // of the blocks that have finished
  float inverse_temperature;

  __device__ float weight(Rank rank, Rank best) const {
    const float value = value_of(rank);
    return rank && value > -infinity() ? __expf((value - value_of(best)) * inverse_temperature) : 0;
  }

  // This lane's share of a tile. Ranks past the end of the row are 0.
  __device__ Pack<Rank, PER_LANE> ranks(int tile) const {
    const int first = tile * TILE + threadIdx.x % WARP * PER_LANE, count = min(size - first, PER_LANE);
    const Pack<T, PER_LANE> values = load_pack<PER_LANE>(logits + first * stride, count, stride);
    Pack<Rank, PER_LANE> ranks;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) ranks[i] = i < count ? rank_of(widen(values[i]), first + i) : 0;
    return ranks;
  }

  // Of the tile's tokens that reach `bound`.
  __device__ float mass(const Pack<Rank, PER_LANE>& ranks, Rank bound, Rank best) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) sum += ranks[i] >= bound ? weight(ranks[i], best) : 0;
    return warp_sum(sum);
  }

  __device__ void summarize(int tile) const {
    const Pack<Rank, PER_LANE> own = ranks(tile);
    Rank best = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) best = higher(best, own[i]);
    best = warp_reduce(best, higher);
    const float sum = mass(own, 0, best);
    if (threadIdx.x % WARP == 0) bests[tile] = best, masses[tile] = sum;
  }

  // Calls `visit(tile)` in one thread for each tile. Neighbouring tiles go to different warps, because the
  // likely tokens of a vocabulary lie together.
  template <class Visit>
  __device__ void each_tile(Visit visit) const {
    for (int tile = own_tile(0, threadIdx.x % WARP); tile < tiles; tile += WARPS * WARP) visit(tile);
  }

  // Calls `visit(tile, ranks, is_owner)` in a whole warp for each tile whose best reaches `bound`. The owner
  // is the thread that has the tile in `each_tile`.
  template <class Visit>
  __device__ void read_tiles(Rank bound, Visit visit) const {
    for (int first = 0; first < tiles; first += WARPS * WARP) {
      const int own = own_tile(first, threadIdx.x % WARP);
      for (u32 left = __ballot_sync(ALL_LANES, own < tiles && bests[own] >= bound); left; left &= left - 1) {
        const int tile = own_tile(first, __ffs(left) - 1);
        visit(tile, ranks(tile), tile == own);
      }
    }
  }

  // Summarizes this block's tiles, and returns whether all of the row's are now done.
  __device__ bool summarize_block() const {
    const int blocks = ceil_div(tiles, WARPS), tile = blockIdx.x % blocks * WARPS + threadIdx.x / WARP;
    if (tile < tiles) summarize(tile);
    return is_last_block(counter, blocks);
  }

  __device__ Rank best_rank() const {
    Rank best = 0;
    each_tile([&](int tile) { best = higher(best, bests[tile]); });
    return block_reduce(best, higher);
  }

  // Returns a bound that exactly k tokens reach, for 0 < k < size.
  __device__ Rank top_k_threshold(int k) const {
    const auto add_bests = [&](Histogram bins) { each_tile([&](int tile) { bins.add(bests[tile]); }); };
    const Rank floor = k < tiles ? radix_select(k, add_bests) : 1;
    const auto add_tokens = [&](Histogram bins) {
      read_tiles(higher(bins.bound, floor), [&](int, const Pack<Rank, PER_LANE>& ranks, bool) {
#pragma unroll
        for (int i = 0; i < PER_LANE; ++i) {
          if (ranks[i] >= floor) bins.add(ranks[i]);
        }
      });
    };
    return higher(radix_select(k, add_tokens), floor);
  }

  // Leaves in `masses` the weight of the tokens that reach `bound`, and gives its total. A bound of 0, for
  // all of them, must come first.
  __device__ double weigh(Rank bound, Rank best) const {
    double total = 0;
    each_tile([&](int tile) {
      total += masses[tile] = bound ? 0 : masses[tile] * weight(bests[tile], best);
    });
    if (bound) {
      read_tiles(bound, [&](int tile, const Pack<Rank, PER_LANE>& ranks, bool is_owner) {
        const float sum = mass(ranks, bound, best);
        if (is_owner) total += masses[tile] = sum;
      });
    }
    return block_reduce(total, [](double a, double b) { return a + b; });
  }

  // The token at which the weights that `weigh` has just summed pass `target`.
  __device__ Rank draw(double target, Rank bound, Rank best) const {
    __shared__ Rank drawn;
    if (threadIdx.x < WARP) {
      const int first = search_prefix_sum(tiles, target, [&](int tile) { return masses[tile]; }) * TILE;
      const auto rank_at = [&](int i) { return rank_of(widen(logits[(first + i) * stride]), first + i); };
      const auto weight_at = [&](int i) { return rank_at(i) >= bound ? weight(rank_at(i), best) : 0; };
      const Rank rank = rank_at(search_prefix_sum(min(size - first, TILE), target, weight_at));
      if (threadIdx.x == 0) drawn = rank;
    }
    __syncthreads();
    return drawn;
  }

 private:
  __device__ static int own_tile(int first, int lane) { return first + lane * WARPS + threadIdx.x / WARP; }
};

// A kernel's argument: the logits [batch, vocabulary], and scratch memory for their summaries.
struct LogitRows {
  Strided<const T, 2> logits;
  Size batch, vocabulary;
  Ptr<Rank> bests;
  Ptr<float> masses;
  Ptr<u32> counters;

  // The index of this block's row, which may be `batch` or more.
  __device__ i64 own_index() const { return blockIdx.x / ceil_div(int(i64(vocabulary)), WARPS * TILE); }

  __device__ Row row(i64 index, float inverse_temperature) const {
    const int size = i64(vocabulary), tiles = ceil_div(size, TILE);
    return {logits.data + index * logits.strides[0], logits.strides[1], size, tiles,
            bests + index * tiles, masses + index * tiles, counters + index, inverse_temperature};
  }
};
