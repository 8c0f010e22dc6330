// The first step of the merge sort and of top-k: a bitonic sort makes each tile of a row a sorted run.
//
// A tile is 2 * blockDim.x elements, which a bitonic network sorts in shared memory, one comparison a thread
// in each stage. Short rows have small tiles, and blockDim.y of them share a block. Where few entries are
// wanted, it sorts runs of that many, and then keeps the better half of each two until one is left.
//
// Needs: T, MAX_TILE.

#include "common/divmod.cuh"
#include "common/sort_keys.cuh"
#include "sorting/runs.cuh"

using Key = decltype(key_of(widen(T())));

// A position counts from the start of the tile.
struct alignas(2 * sizeof(Key)) Entry {
  Key position, key;

  __device__ bool operator<(const Entry& other) const {
    if constexpr (sizeof(Key) == 4) {
      return (u64(key) << 32 | position) < (u64(other.key) << 32 | other.position);
    }
    return key < other.key || (key == other.key && position < other.position);
  }
};

// Sorts a bitonic run of `length` entries, with its `member`-th pair in each stage. Every thread calls it.
__device__ inline void merge(Entry* run, int length, int member, bool ascends, bool has_work = true) {
  for (int distance = length / 2; distance > 0; distance /= 2) {
    const int low = 2 * member - (member & (distance - 1)), high = low + distance;
    if (has_work) {
      const Entry a = run[low], b = run[high];
      if ((b < a) == ascends) run[low] = b, run[high] = a;
    }
    __syncthreads();
  }
}

// `keys` is absent if no merge follows.
extern "C" __global__ void __launch_bounds__(MAX_TILE / 2)
    sort_tiles(Ptr<const T> x_at, Ptr<u64> keys_at, Ptr<i64> positions_at, Size rows, Size length,
               Size wanted, bool descends) {
  __shared__ Entry entries[MAX_TILE];
  await_previous_kernel();
  const T* x = x_at;
  u64* keys = keys_at;
  i64* positions = positions_at;
  const int size = 2 * blockDim.x;
  const Runs runs{length, size, wanted};
  const i64 per_row = runs.count(), tiles = rows * per_row;
  const int kept = 2 << (31 - __clz(max(int(runs.stride()) - 1, 1)));  // a power of two
  Entry* tile = entries + threadIdx.y * size;

  for (i64 first = i64(blockIdx.x) * blockDim.y; first < tiles; first += i64(gridDim.x) * blockDim.y) {
    i64 row = min(first + threadIdx.y, tiles - 1);
    const i64 run = divmod(row, per_row), start = run * size;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int i = half * blockDim.x + threadIdx.x;
      const Key key = key_of(widen(x[row * runs.length + min(start + i, runs.length - 1)]));
      tile[i] = {Key(i), start + i >= runs.length ? ~Key(0) : descends ? ~key : key};
    }
    __syncthreads();

    // Neighbouring runs go opposite ways, so that each two are bitonic.
    for (int length = 2; length <= kept; length *= 2) {
      const int member = threadIdx.x & (length / 2 - 1), base = 2 * (threadIdx.x - member);
      merge(tile + base, length, member, (base & length) == 0);
    }
    for (int gap = kept, spread = 2; gap < size; gap *= 2, spread *= 2) {
      const int place = threadIdx.x & (kept - 1), low = (threadIdx.x - place) * spread + place;
      if (low < size && tile[low + gap] < tile[low]) tile[low] = tile[low + gap];
      __syncthreads();
      const int member = threadIdx.x & (kept / 2 - 1), base = 2 * (threadIdx.x - member) * spread;
      merge(tile + base, kept, member, (base & 2 * gap) == 0, base < size);
    }

    for (int i = threadIdx.x; first + threadIdx.y < tiles && i < runs.size_of(run); i += blockDim.x) {
      if (keys) keys[(row * per_row + run) * runs.stride() + i] = tile[i].key;
      positions[(row * per_row + run) * runs.stride() + i] = start + tile[i].position;
    }
  }
}
