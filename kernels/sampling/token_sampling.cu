// Token sampling in one launch and without a sort: greedy, temperature, top-k, and by rejection sampling
// top-p and min-p. gpurt/prims/token_sampling.py is the reference implementation.
//
// The blocks of a row summarize its tiles, and the last one samples. The best of the tiles' ranks is the
// greedy token, and a draw picks a tile by its weight and then reads only that tile.
//
// Needs: T, WARPS, TILE.

#include "sampling/logit_row.cuh"

struct Settings {
  double temperature, top_k, top_p, draw;
  float min_p;

  __device__ bool are_valid() const {
    const bool draws_well =
        temperature == 0 || (0 < top_p && top_p <= 1 && 0 <= draw && draw < 1 && 0 <= min_p && min_p <= 1);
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

__device__ inline Rank sample(const Row& row, Settings settings, Rank best) {
  Rank bound = 0 < settings.top_k && settings.top_k < row.size ? row.top_k_threshold(settings.top_k) : 0;
  double total = row.weigh(bound, best);
  const double limit = settings.top_p * total;
  const float below_best = __fdividef(__logf(settings.min_p), row.inverse_temperature);
  const float least = settings.min_p > 0 ? value_of(best) + fminf(below_best, 0) : -infinity();
  for (double fraction = settings.draw;; fraction = next_draw(fraction)) {
    const Rank token = row.draw(fraction * total, bound, best);
    const bool reaches_min_p = value_of(token) >= least;
    if (reaches_min_p && settings.top_p == 1) return token;
    bound = reaches_min_p ? token + 1 : rank_of(least, ~0u);
    total = row.weigh(bound, best);
    if (reaches_min_p && total < limit) return token;
  }
}

extern "C" __global__ void __launch_bounds__(WARPS* WARP)
    sample_tokens(LogitRows rows, Strided<const double, 2> settings_of, Ptr<i64> tokens_at,
                  Check bad_settings, Check bad_logits, int has_min_p, int marks_bad_logits) {
  await_previous_kernel();
  const i64 entry = rows.own_index();
  if (entry >= rows.batch) return;
  const double* given = settings_of.data + entry * settings_of.strides[0];
  const i64 step = settings_of.strides[1];
  const float min_p = has_min_p ? given[4 * step] : 0;
  const Settings settings{given[0], given[step], given[2 * step], given[3 * step], min_p};
  const float inverse_temperature = fminf(fmaxf(1 / float(settings.temperature), 0x1p-126f), 0x1.fffffep127f);
  const Row row = rows.row(entry, inverse_temperature);
  if (!row.summarize_block()) return;

  Rank best = row.best_rank();
  const bool is_finite = fabsf(value_of(best)) < infinity();
  if (threadIdx.x == 0 && !settings.are_valid()) bad_settings.fail(entry);
  if (threadIdx.x == 0 && !is_finite && !marks_bad_logits) bad_logits.fail(entry);
  if (settings.are_valid() && is_finite && settings.temperature > 0) best = sample(row, settings, best);
  if (threadIdx.x == 0) tokens_at[entry] = is_finite ? index_of(best) : -1;
}
