// Token sampling in one launch and without a sort: greedy, temperature, top-k and top-p (by rejection
// sampling). gpurt/prims/token_sampling.py is the reference implementation.
//
// - Each warp reads one tile of a row, and publishes its best rank and its total weight.
// - The row's last block to finish goes on alone. The best of those ranks is the greedy token, and a plain
//   draw picks a tile by its weight and then reads only that tile.
// - top_k and top_p weigh the tokens above some rank. They read only the tiles whose best reaches it, which
//   are few in a real model's logits. The kth best tile gives a floor under the kth best token.
//
// Needs: T, WARPS, TILE.

#include "common/last_block.cuh"
#include "sampling/radix_select.cuh"

constexpr int PER_LANE = TILE / WARP;

struct Settings {
  double temperature, top_k, top_p, draw;

  __device__ bool are_valid() const {
    const bool draws_well = temperature == 0 || (0 < top_p && top_p <= 1 && 0 <= draw && draw < 1);
    return 0 <= temperature && temperature < infinity() && 0 <= top_k && top_k < infinity() &&
           top_k == floor(top_k) && draws_well;
  }
};

// SplitMix64, from the draw's 53 bits.
__device__ inline double next_draw(double draw) {
  u64 bits = u64(draw * 0x1p53) + 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return ((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

struct Row {
  const T* logits;
  i64 stride;
  int size, tiles;
  Rank* bests;    // of each tile
  float* masses;  // of each tile: first relative to its own best, and then to the row's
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

  __device__ Rank sample(Settings settings, Rank best) const {
    Rank bound = 0 < settings.top_k && settings.top_k < size ? top_k_threshold(settings.top_k) : 0;
    double total = weigh(bound, best);
    const double limit = settings.top_p * total;
    for (double fraction = settings.draw;; fraction = next_draw(fraction)) {
      const Rank token = draw(fraction * total, bound, best);
      if (settings.top_p == 1) return token;
      bound = token + 1;
      total = weigh(bound, best);
      if (total < limit) return token;
    }
  }

 private:
  __device__ static int own_tile(int first, int lane) { return first + lane * WARPS + threadIdx.x / WARP; }
};

extern "C" __global__ void __launch_bounds__(WARPS* WARP)
    sample_tokens(Strided<const T, 2> logits, Strided<const double, 2> settings_of, Ptr<i64> tokens_at,
                  Size batch, Size vocabulary, Ptr<Rank> bests_at, Ptr<float> masses_at, Ptr<u32> counters_at,
                  Check bad_settings, Check bad_logits) {
  await_previous_kernel();
  const int size = i64(vocabulary), tiles = ceil_div(size, TILE), blocks = ceil_div(tiles, WARPS);
  const i64 entry = blockIdx.x / blocks;
  if (entry >= batch) return;
  const double* given = settings_of.data + entry * settings_of.strides[0];
  const i64 step = settings_of.strides[1];
  const Settings settings{given[0], given[step], given[2 * step], given[3 * step]};
  const float inverse_temperature = fminf(fmaxf(1 / float(settings.temperature), 0x1p-126f), 0x1.fffffep127f);
  const Row row{logits.data + entry * logits.strides[0], logits.strides[1], size, tiles,
                bests_at + entry * tiles, masses_at + entry * tiles, inverse_temperature};

  const int tile = blockIdx.x % blocks * WARPS + threadIdx.x / WARP;
  if (tile < tiles) row.summarize(tile);
  if (!is_last_block(counters_at + entry, blocks)) return;

  Rank best = 0;
  row.each_tile([&](int tile) { best = higher(best, row.bests[tile]); });
  best = block_reduce(best, higher);
  const bool is_finite = fabsf(value_of(best)) < infinity();
  if (settings.are_valid() && is_finite && settings.temperature > 0) best = row.sample(settings, best);
  if (threadIdx.x != 0) return;
  if (!settings.are_valid()) bad_settings.fail(entry);
  if (!is_finite) bad_logits.fail(entry);
  tokens_at[entry] = index_of(best);
}
