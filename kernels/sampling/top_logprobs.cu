// The log-probabilities of each row's chosen token and of its few likeliest, in one launch and without a
// sort. gpurt/prims/logit_processing.py is the reference implementation.
//
// The blocks of a row summarize its tiles. The last one adds up their weights, collects the tokens that reach
// the top-k threshold, and orders them by counting.
//
// Needs: T, WARPS, TILE, MAX_COUNT.

#include "sampling/logit_row.cuh"

extern "C" __global__ void __launch_bounds__(WARPS* WARP)
    top_logprobs(LogitRows rows, Strided<const i64, 1> chosen_of, Strided<const double, 1> count_of,
                 Ptr<float> logprobs_at, Ptr<i64> tokens_at, Check bad_count) {
  await_previous_kernel();
  const i64 entry = rows.own_index();
  if (entry >= rows.batch) return;
  const i64 chosen = *(chosen_of.data + entry * chosen_of.strides[0]);
  const double asked = *(count_of.data + entry * count_of.strides[0]);
  const bool is_valid = -1 <= asked && asked <= MAX_COUNT, is_wanted = is_valid && asked >= 0 && chosen >= 0;
  const Row row = rows.row(entry, 1);
  if (!(is_wanted ? row.summarize_block() : blockIdx.x % ceil_div(row.tiles, WARPS) == 0)) return;

  float* logprobs = logprobs_at + entry * (1 + MAX_COUNT);
  i64* tokens = tokens_at + entry * (1 + MAX_COUNT);
  if (threadIdx.x <= MAX_COUNT) logprobs[threadIdx.x] = -infinity(), tokens[threadIdx.x] = -1;
  if (threadIdx.x == 0 && !is_valid) bad_count.fail(entry);
  if (!is_wanted) return;

  __shared__ Rank top[MAX_COUNT];
  __shared__ int collected;
  if (threadIdx.x == 0) collected = 0;
  const Rank best = row.best_rank();
  if (!(fabsf(value_of(best)) < infinity())) return;
  const float log_total = logf(row.weigh(0, best));
  const auto store = [&](int column, int token, float logit) {
    tokens[column] = token, logprobs[column] = logit - value_of(best) - log_total;
  };
  if (threadIdx.x == 0) store(0, chosen, widen(row.logits[chosen * row.stride]));

  const int count = min(int(asked), row.size);
  if (count == 0) return;
  const Rank bound = count < row.size ? row.top_k_threshold(count) : 1;
  row.read_tiles(bound, [&](int, const Pack<Rank, PER_LANE>& ranks, bool) {
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      if (ranks[i] >= bound) top[atomicAdd(&collected, 1)] = ranks[i];
    }
  });
  __syncthreads();
  if (threadIdx.x >= count) return;
  const Rank own = top[threadIdx.x];
  int above = 0;
  for (int i = 0; i < count; ++i) above += top[i] > own;
  store(1 + above, index_of(own), value_of(own));
}
