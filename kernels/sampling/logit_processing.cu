// Applies biases, penalties and a token mask to logits, as float32. gpurt/prims/logit_processing.py is the
// reference implementation.
//
// A block copies one chunk of a row through its mask. It then goes through the row's adjustments, which are
// few and in no order, and rewrites the tokens that fall in its chunk.
//
// Needs: T, THREADS, PER_THREAD.

#include "common.cuh"

constexpr int CHUNK = THREADS * PER_THREAD, WORD_BITS = 32;
static_assert(WORD_BITS % PER_THREAD == 0);

struct Adjustment {
  float token, count, bias;  // a count of 0 is for a token of the prompt alone, and -1 for one of neither
};

struct Penalties {
  float repetition, presence, frequency;

  __device__ float apply(float logit, Adjustment adjustment) const {
    float x = logit + adjustment.bias;
    if (adjustment.count >= 0) x = x > 0 ? x / repetition : x * repetition;
    return adjustment.count > 0 ? x - (frequency * adjustment.count + presence) : x;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    process_logits(Strided<const T, 2> logits_of, Strided<const double, 2> settings_of,
                   Ptr<const Adjustment> adjustments_at, Size adjustment_count, Ptr<const u32> masks_at,
                   Size mask_count, Size mask_words, Ptr<float> result_at, Size batch, Size vocabulary,
                   Check bad_indices) {
  await_previous_kernel();
  const int size = i64(vocabulary), chunks = ceil_div(size, CHUNK);
  const i64 entry = blockIdx.x / chunks;
  if (entry >= batch) return;
  const double* given = settings_of.data + entry * settings_of.strides[0];
  const i64 step = settings_of.strides[1];
  const Penalties penalties{float(given[0]), float(given[step]), float(given[2 * step])};
  const double start = given[3 * step], end = given[4 * step], mask_index = given[5 * step];
  const bool is_valid = 0 <= start && start <= end && end <= i64(adjustment_count) && -1 <= mask_index &&
                        mask_index < i64(mask_count);
  if (!is_valid && threadIdx.x == 0) bad_indices.fail(entry);

  const T* logits = logits_of.data + entry * logits_of.strides[0];
  const i64 stride = logits_of.strides[1], words = mask_words;
  float* result = result_at + entry * size;
  const u32* masks = masks_at;
  // Bit i says whether `token + i` is allowed, up to the end of its word.
  const auto allowed_from = [&](int token) -> u32 {
    if (!is_valid || mask_index < 0) return ~0u;
    const int word = token / WORD_BITS;
    return word < words ? masks[i64(mask_index) * words + word] >> token % WORD_BITS : 0;
  };

  const int chunk_start = blockIdx.x % chunks * CHUNK, chunk_end = min(chunk_start + CHUNK, size);
  const int first = chunk_start + threadIdx.x * PER_THREAD, count = min(size - first, PER_THREAD);
  if (count > 0) {
    const Pack<T, PER_THREAD> raw = load_pack<PER_THREAD>(logits + first * stride, count, stride);
    const u32 allowed = allowed_from(first);
    Pack<float, PER_THREAD> masked;
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) masked[i] = allowed >> i & 1 ? widen(raw[i]) : -infinity();
    store_pack(result + first, masked, count);
  }
  __syncthreads();
  if (!is_valid) return;

  const Adjustment* adjustments = adjustments_at;
  for (i64 i = i64(start) + threadIdx.x; i < i64(end); i += THREADS) {
    const Adjustment adjustment = adjustments[i];
    if (!(chunk_start <= adjustment.token && adjustment.token < chunk_end)) continue;
    const int token = adjustment.token;
    if (allowed_from(token) & 1) result[token] = penalties.apply(widen(logits[token * stride]), adjustment);
  }
}
