// K and V tiles in shared memory, and their cp.async loads and stores. A tile keeps its KV cache's layout
// (BNSH or BNHS), so nothing is transposed on the way in or out: only the GEMMs know the difference.
//
// Rows past the sequence's end are never read, and arrive as zeros, because a probability of zero would not
// cancel a NaN. The block's first THREADS threads move a tile.
//
// Constants: TRANSPOSED_VALUES, LINE_PADDING_BYTES, SHARED_BYTES, MIN_BLOCK_SIZE (of a paged cache).
#pragma once

#include "attention/context.cuh"
#include "common/mma.cuh"

template <class Element>
constexpr int CHUNK_OF = 16 / sizeof(Element);  // the elements of one copy

__host__ __device__ constexpr int next_power_of_two(int n) {
  return n < 2 ? 1 : 2 * next_power_of_two(ceil_div(n, 2));
}

static_assert(MIN_BLOCK_SIZE == next_power_of_two(MIN_BLOCK_SIZE));

// N elements that are only being moved. As whole words they are not taken apart, which would wait for a load.
template <int N, class Element = T>
struct Bits {
  Pack<u32, N * sizeof(Element) / 4> words;

  __device__ Pack<Element, N> unpacked() const {
    Pack<Element, N> pack;
    memcpy(&pack, &words, sizeof pack);
    return pack;
  }
};

template <int N, class Element>
__device__ inline Bits<N, Element>& bits_at(Element* address) {
  return *reinterpret_cast<Bits<N, Element>*>(address);
}

template <int N, class Element>
__device__ inline Bits<N, Element> bits_at(const Element* address) {
  return *reinterpret_cast<const Bits<N, Element>*>(address);
}

template <int N, class Element>
__device__ inline Pack<Element, N>& pack_at(Element* address) {
  return *reinterpret_cast<Pack<Element, N>*>(address);
}

template <int N, class Element>
__device__ inline Pack<Element, N> pack_at(const Element* address) {
  return *reinterpret_cast<const Pack<Element, N>*>(address);
}

// A thread's part of lines of LENGTH: one chunk of every STEPth line, so that its addresses are regular.
template <int LENGTH, int CHUNK>
struct ThreadChunks {
  static constexpr int LANES = next_power_of_two(LENGTH / CHUNK), STEP = THREADS / LANES;

  __device__ static int offset() { return threadIdx.x % LANES * CHUNK; }

  // Eight lanes reach shared memory together, and two lines of four chunks miss each other's banks only if
  // they are four apart.
  __device__ static int first_line() {
    const int line = threadIdx.x / LANES;
    return LANES == 4 ? line / 8 * 8 + line % 2 * 4 + line % 8 / 2 : line;
  }
};

// Calls `visit(line, offset)` for this thread's chunks of LINES lines. Unrolling is for the common cases:
// elsewhere its addresses would take registers from the GEMMs.
template <int LINES, int LENGTH, int CHUNK, bool UNROLLS = true, class Visit>
__device__ inline void for_each_chunk(Visit visit) {
  using Own = ThreadChunks<LENGTH, CHUNK>;
  const int offset = Own::offset(), first_line = Own::first_line();
  if (Own::LANES * CHUNK > LENGTH && offset >= LENGTH) return;
#pragma unroll(UNROLLS ? ceil_div(LINES, Own::STEP) : 1)
  for (int line = 0; line < LINES; line += Own::STEP) {
    if (line + Own::STEP <= LINES || line + first_line < LINES) visit(line + first_line, offset);
  }
}

// Starts copying lines that lie `stride` apart, `bytes_of(line, offset)` bytes of each chunk. Stepping the
// pointers keeps the compiler from holding an offset for each chunk.
template <bool UNROLLS, template <class, int, int> class Lines, class Element, int LINES, int LENGTH,
          class Bytes>
__device__ inline void copy_lines(Lines<Element, LINES, LENGTH>& lines, const Element* source, i64 stride,
                                  Bytes bytes_of) {
  using Own = ThreadChunks<LENGTH, CHUNK_OF<Element>>;
  static_assert(Own::STEP % Lines<Element, LINES, LENGTH>::PERIOD == 0);
  Element* target = &lines.at(Own::first_line(), Own::offset());
  source += Own::first_line() * stride + Own::offset();
  for_each_chunk<LINES, LENGTH, CHUNK_OF<Element>, UNROLLS>([&](int line, int offset) {
    copy_async(target, source, bytes_of(line, offset));
    target += Own::STEP * lines.PITCH, source += Own::STEP * stride;
  });
}

template <int SIZE>
constexpr int PADDED_OF = SIZE == HEAD_DIM ? PADDED_DIM : ceil_div(SIZE, 16) * 16;

template <int SIZE>
__device__ inline bool has_channel(int channel) {
  return SIZE == PADDED_OF<SIZE> || channel < SIZE;
}

// A tile's storage. A spare chunk pads each line, which spreads any eight lines over all the banks.
template <class Element, int LINES, int LENGTH>
struct alignas(16) PaddedLines {
  static constexpr int PITCH = LENGTH + LINE_PADDING_BYTES / sizeof(Element);
  static constexpr int PERIOD = 1;  // the lines after which the layout repeats
  Element lines[LINES][PITCH];

  __device__ Element& at(int line, int offset) { return lines[line][offset]; }
  __device__ Element& spare(int line) { return lines[line][LENGTH]; }
};

// ROWS heads, each on a line: queries, keys, or BNSH values.
template <int ROWS, class Element = T, int SIZE = HEAD_DIM,
          template <class, int, int> class Lines = PaddedLines>
struct RowTile {
  static constexpr bool IS_TRANSPOSED = false;
  static constexpr int CHUNK = CHUNK_OF<Element>, PADDED = PADDED_OF<SIZE>;
  Lines<Element, ROWS, PADDED> lines;

  __device__ Element& at(int row, int channel) { return lines.at(row, channel); }
  __device__ const Element& at(int row, int channel) const {
    return const_cast<RowTile*>(this)->at(row, channel);
  }
  __device__ static Element& at(HeadCache<Element, false> cache, int row, int channel) {
    return cache.data[i64(row) * SIZE + channel];
  }
  __device__ static Element& at(HeadCache<Element, true> cache, int row, int channel) {
    return cache.in_slot(cache.slot_of(row))[channel];
  }

  template <int N>
  __device__ void put(int row, int channel, Pack<Element, N> channels) {
    pack_at<N>(&at(row, channel)) = channels;
  }

  // Starts copying the cache's rows from `first` on. Those from `live` on become zeros.
  __device__ void fetch(HeadCache<const Element, false> cache, int first, int live) {
    const i64 stride = HAS_CACHE ? SIZE : cache.stride;
    const Element* source = cache.data + first * stride;
    if (live - first >= ROWS) {
      copy_lines<true>(lines, source, stride,
                       [](int, int channel) { return 16 * has_channel<SIZE>(channel); });
    } else {
      const auto bytes = [&](int row, int channel) {
        return row < live - first && has_channel<SIZE>(channel) ? 16 : 0;
      };
      copy_lines<false>(lines, source, stride, bytes);
    }
  }

  // The same through a block table. A thread's lines within a span lie in one block, and share a lookup. The
  // lookups of up to 64 rows come first, so that they overlap. More would make wgmma's producer spill.
  __device__ void fetch(HeadCache<const Element, true> cache, int first, int live) {
    using Own = ThreadChunks<PADDED, CHUNK>;
    constexpr int SPAN = Own::STEP > MIN_BLOCK_SIZE ? Own::STEP : MIN_BLOCK_SIZE;
    constexpr int AT_ONCE = ROWS > 64 && Own::STEP <= 64 ? 64 : ROWS;
    const int first_line = Own::first_line();
    const u32 live_rows = has_channel<SIZE>(Own::offset()) ? max(live - cache.first_live, 0) : 0;
    Element* target = &at(first_line, Own::offset());
    cache.data += Own::offset();
#pragma unroll 1
    for (int done = 0; done < ROWS; done += AT_ONCE) {
      const int own_row = first + done + first_line;
      u32 slots[ceil_div(AT_ONCE, SPAN)];
#pragma unroll
      for (int line = 0; line < AT_ONCE; line += SPAN) {
        slots[line / SPAN] = own_row + line < live ? cache.slot_of(own_row + line) : 0;
      }
      for_each_chunk<AT_ONCE, PADDED, CHUNK>([&](int row, int) {
        const u32 line = row - first_line;
        const bool is_live = own_row - cache.first_live + line < live_rows;
        copy_async(target, cache.in_slot(slots[line / SPAN] + line % SPAN), is_live ? 16 : 0);
        target += Own::STEP * lines.PITCH;
      });
    }
  }

  __device__ static bool is_aligned(HeadCache<const Element>) { return true; }
  __device__ bool realign(HeadCache<const Element>) { return false; }

  // Writes those of its rows that are the cache's rows `low` to `high` - 1.
  __device__ void store(HeadCache<Element, false> cache, int first, int low, int high) const {
    Element* target = cache.data + i64(first) * SIZE;
    for_each_chunk<ROWS, SIZE, CHUNK>([&](int row, int channel) {
      if (low <= first + row && first + row < high) {
        bits_at<CHUNK>(target + row * SIZE + channel) = bits_at<CHUNK>(&at(row, channel));
      }
    });
  }

  __device__ void store(HeadCache<Element, true> cache, int first, int low, int high) const {
    for_each_chunk<ROWS, SIZE, CHUNK>([&](int row, int channel) {
      if (low <= first + row && first + row < high) {
        bits_at<CHUNK>(&at(cache, first + row, channel)) = bits_at<CHUNK>(&at(row, channel));
      }
    });
  }
};

// The 16 bytes that begin `bytes` into `low` and go on into `high`. Selecting keeps them in registers.
__device__ inline uint4 funnel_shift(uint4 low, uint4 high, int bytes) {
  u32 words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = bytes & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = bytes & 4 ? words[i + 1] : words[i];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], bytes % 4 * 8);
  return {words[0], words[1], words[2], words[3]};
}

// BNHS values: a line for each channel. The interface is that of RowTile.
//
// The cache's length is its stride, so its lines may start anywhere. They still arrive in aligned 16-byte
// copies, skewed into the spare chunk, and `realign` then shifts each line into place.
template <int ROWS, class Element, int SIZE, template <class, int, int> class Lines = PaddedLines>
struct ColumnTile {
  static constexpr bool IS_TRANSPOSED = true;
  static constexpr int CHUNK = CHUNK_OF<Element>, PADDED = PADDED_OF<SIZE>;
  Lines<Element, PADDED, ROWS> lines;

  __device__ Element& at(int row, int channel) { return lines.at(channel, row); }
  __device__ const Element& at(int row, int channel) const {
    return const_cast<ColumnTile*>(this)->at(row, channel);
  }
  __device__ static Element& at(HeadCache<Element> cache, int row, int channel) {
    return cache.data[i64(channel) * cache.rows + row];
  }

  template <int N>
  __device__ void put(int row, int channel, Pack<Element, N> channels) {
#pragma unroll
    for (int i = 0; i < N; ++i) at(row, channel + i) = channels[i];
  }

  __device__ void fetch(HeadCache<const Element> cache, int first, int live) {
    const Element* source = cache.data + first;
    const int count = min(live - first, ROWS);
    if (is_aligned(cache) && count == ROWS) {
      copy_lines<true>(lines, source, cache.rows,
                       [](int channel, int) { return 16 * has_channel<SIZE>(channel); });
      return;
    }
    // A thread's lines are a multiple of CHUNK apart, so they all have one skew.
    using Own = ThreadChunks<ROWS, CHUNK>;
    static_assert(Own::STEP % CHUNK == 0);
    const int skew = skew_of(cache, Own::first_line());
    const int offset = Own::offset();
    // Before a line's first row lies the end of the previous line, where another block may be appending.
    if (first + offset >= skew) {
      const int bytes = bytes_before(count, offset - skew);
      copy_lines<false>(lines, source - skew, cache.rows,
                        [&](int channel, int) { return has_channel<SIZE>(channel) ? bytes : 0; });
    }
    if (is_aligned(cache)) return;
#pragma unroll 1
    for (int channel = threadIdx.x; channel < PADDED; channel += THREADS) {
      fetch_ends(channel, source + i64(channel) * cache.rows, has_channel<SIZE>(channel) ? count : 0,
                 skew_of(cache, channel), first == 0);
    }
  }

  // All threads call this once the fetched data is visible to them. If it had work, a barrier must follow.
  __device__ bool realign(HeadCache<const Element> cache) {
    if (is_aligned(cache)) return false;
#pragma unroll 1
    for (int channel = threadIdx.x; channel < PADDED; channel += THREADS) {
      const int bytes = skew_of(cache, channel) * sizeof(Element);
      const auto chunk = [](Element& first) -> uint4& { return reinterpret_cast<uint4&>(first); };
      uint4 low = chunk(at(0, channel));
#pragma unroll 2
      for (int row = 0; row < ROWS; row += CHUNK) {
        const uint4 high = chunk(row + CHUNK < ROWS ? at(row + CHUNK, channel) : lines.spare(channel));
        chunk(at(row, channel)) = funnel_shift(low, high, bytes);
        low = high;
      }
    }
    return true;
  }

  __device__ void store(HeadCache<Element> cache, int first, int low, int high) const {
    Element* target = cache.data + first;
    if (is_aligned(cache) && (!SLIDES || first % CHUNK == 0) && low <= first && first + ROWS <= high) {
      for_each_chunk<SIZE, ROWS, CHUNK>([&](int channel, int row) {
        bits_at<CHUNK>(target + i64(channel) * cache.rows + row) = bits_at<CHUNK>(&at(row, channel));
      });
      return;
    }
    // Nothing waits for a store, so narrow ones cost little as long as neighbouring lanes are coalesced.
    const int row = threadIdx.x % ROWS;
    if (first + row < low || first + row >= high) return;
#pragma unroll 8
    for (int channel = threadIdx.x / ROWS; channel < SIZE; channel += THREADS / ROWS) {
      target[i64(channel) * cache.rows + row] = at(row, channel);
    }
  }

  template <class MaybeConst>
  __device__ static bool is_aligned(HeadCache<MaybeConst> cache) {
    return u32(cache.rows) % CHUNK == 0;
  }

 private:
  // How many elements past a 16-byte boundary a channel's line starts.
  __device__ static int skew_of(HeadCache<const Element> cache, u32 channel) {
    return channel * cache.rows % CHUNK;
  }

  // The bytes to read of the chunk that starts at row `row`, where the tile has `count` live rows.
  __device__ static int bytes_before(int count, int row) {
    return count > 0 ? min(max(count - row, 0), CHUNK) * sizeof(Element) : 0;
  }

  // The chunk that a skewed line spills into its spare one and, at the start of the cache, its first one.
  __device__ void fetch_ends(int channel, const Element* line, int count, int skew, bool starts_cache) {
    copy_async(&lines.spare(channel), line + (ROWS - skew), bytes_before(count, ROWS - skew));
    if (!starts_cache || skew == 0) return;
    Pack<Element, CHUNK> chunk;
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) chunk[i] = skew <= i && i - skew < count ? line[i - skew] : Element{};
    pack_at<CHUNK>(&at(0, channel)) = chunk;
  }
};

template <bool TRANSPOSED, class Element, int SIZE, template <class, int, int> class Lines = PaddedLines>
struct KvTile : RowTile<TILE_KEYS, Element, SIZE, Lines> {};
template <class Element, int SIZE, template <class, int, int> class Lines>
struct KvTile<true, Element, SIZE, Lines> : ColumnTile<TILE_KEYS, Element, SIZE, Lines> {};

// As the GEMMs take them.
using KeyTile = KvTile<false, T, HEAD_DIM>;
using ValueTile = KvTile<TRANSPOSED_VALUES, T, HEAD_DIM>;

// As the cache holds them, which is the same unless it is quantized.
struct CacheTiles {
  KvTile<false, Stored, STORED_DIM> keys;
  KvTile<TRANSPOSED_VALUES, Stored, STORED_DIM> values;
};

// The block's dynamic shared memory, of which the host must have given enough.
template <class Layout>
__device__ inline Layout& shared_as() {
  static_assert(sizeof(Layout) <= SHARED_BYTES);
  extern __shared__ uint4 dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
}
