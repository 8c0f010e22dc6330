// Random bits from the counter-based Philox 4x64-10 (Salmon and others, 2011), in numpy's order.
//
// A thread makes four words by ten rounds of mixing a counter with the key. The counter holds the thread's
// index and the number of the draw. That number is read from memory, so a replayed CUDA graph gives new bits.
//
// Needs: THREADS, WORDS (4).

extern "C" __global__ void __launch_bounds__(THREADS)
    random_bits(Ptr<const i64> number_at, Ptr<u64> result_at, Size size, u64 key) {
  await_previous_kernel();
  constexpr u64 MULTIPLIERS[] = {0xd2e7470ee14c6c93, 0xca5a826395121157};
  constexpr u64 KEY_STEPS[] = {0x9e3779b97f4a7c15, 0xbb67ae8584caa73b};
  const i64* number = number_at;
  u64* result = result_at;
  const i64 count = size;

  for (i64 index = thread_index(); WORDS * index < count; index += thread_count()) {
    Pack<u64, WORDS> words{{u64(index + 1), u64(*number), 0, 0}};
#pragma unroll
    for (int round = 0; round < 10; ++round) {
      words = {{__umul64hi(MULTIPLIERS[1], words[2]) ^ words[1] ^ (key + round * KEY_STEPS[0]),
                MULTIPLIERS[1] * words[2],
                __umul64hi(MULTIPLIERS[0], words[0]) ^ words[3] ^ (round * KEY_STEPS[1]),
                MULTIPLIERS[0] * words[0]}};
    }
    store_pack(result + WORDS * index, words, min(count - WORDS * index, i64(WORDS)));
  }
}
