// The wgmma main loop's epilogue: turns a consumer's accumulators into outputs in global memory.
//
// A lane's sums lie along the rows of the result. They get their bias, and are transposed into shared memory
// as `Result`, one fragment and ROUND_ROWS rows at a time. A thread then takes 16 bytes of a row's
// columns, and runs the generated `Chain` on them. One warp to a scheduler hides no latency, so it takes a
// batch of rows at once, and loads their operands before the transposition.
//
// Constants: Result (T, or float for a chain that needs its range), ROUND_ROWS, BATCH_ROWS (the most that a
// thread takes at once), HAS_EVEN_ROWS (each operand has one stride between any two rows), and IS_VECTORIZED
// and IS_PLANAR (as `EpilogueLayout` has them).
#pragma once

#include "gemm/epilogue_prefetch.cuh"
#include "gemm/wgmma_tiles.cuh"

constexpr int WIDTH = sizeof(Vector) / sizeof(Result);
constexpr int ROW_VECTORS = FRAGMENT_COLUMNS / WIDTH;

// ROUND_ROWS rows of a fragment's sums. A row of floats takes two rows of the panel.
class ResultPanel {
 public:
  static constexpr int WORDS = ROUND_ROWS * sizeof(Result) / 8;  // that a lane brings

  // `words` are in the order of wgmma's sums.
  __device__ void fill(const u32* words) {
    // The strips of two matrices take turns in the panel.
    const u32 lane = threadIdx.x % WARP, warp = thread_in_warpgroup() / WARP;
    const u32 strip = MATRICES == 1 ? 2 * warp : warp % 2 * 4 + warp / 2;
    if constexpr (is_half<Result>) {
      const u32 first = shared_address(&at(lane / 16 * 8 + lane % 8, strip + lane / 8 % 2 * MATRICES));
#pragma unroll
      for (int i = 0; i < WORDS; i += 4) {
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                     :
                     : "r"(first + 4 * i * SWIZZLE_BYTES), "r"(words[i]), "r"(words[i + 1]),
                       "r"(words[i + 2]), "r"(words[i + 3])
                     : "memory");
      }
    } else {
#pragma unroll
      for (int i = 0; i < WORDS; ++i) {
        Vector& first = at(lane % 4 * 2 + i % 2, (strip + i / 2 % 2 * MATRICES) * STRIP_VECTORS + lane / 16);
        reinterpret_cast<u32*>(&first + i / 4 * 8 * PANEL_VECTORS)[lane / 4 % 4] = words[i];
      }
    }
  }

  // A vector of each matrix's sums, as the chain takes them: those of one matrix lie `apart` from the next.
  __device__ void read(Result* sums, int apart, u32 row, u32 vector) {
#pragma unroll
    for (int matrix = 0; matrix < MATRICES; ++matrix) {
      const u32 strip = vector / STRIP_VECTORS * MATRICES + matrix;
      const Vector bits = at(row, strip * STRIP_VECTORS + vector % STRIP_VECTORS);
      memcpy(sums + matrix * apart, &bits, sizeof bits);
    }
  }

 private:
  static constexpr int STRIP_VECTORS = 8 / WIDTH;  // in eight columns
  Panel<ROUND_ROWS * STRIP_VECTORS> panel;

  // The second half of a row swaps its strips, so that one matrix's cover all the banks.
  __device__ Vector& at(u32 row, u32 vector) {
    const u32 half = is_half<Result> ? 0 : vector / PANEL_VECTORS;
    return panel.at(half * ROUND_ROWS + row, vector % PANEL_VECTORS ^ half * STRIP_VECTORS);
  }
};

// WIDTH elements. As words, half-precision ones stay in pairs.
template <class Type>
using WordsOf = Pack<u32, WIDTH * sizeof(Type) / sizeof(u32)>;

// A predicated load. What IS_READ_ONCE bypasses L1, which is tiny here, so that it does not evict a bias.
template <bool IS_READ_ONCE, class Type>
__device__ inline WordsOf<Type> load_if(bool condition, const Type* address) {
  WordsOf<Type> words = {};
  if constexpr (IS_READ_ONCE && sizeof words == sizeof(Vector)) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0;"
                 "@p ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4]; }"
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "l"(address), "r"(u32(condition)));
  } else if (condition) {
    words = *reinterpret_cast<const WordsOf<Type>*>(address);
  }
  return words;
}

// A predicated store, which the compiler would otherwise split into its words.
template <class Type>
__device__ inline void store_if(bool condition, Type* address, const WordsOf<Type>& words) {
  if constexpr (sizeof words < sizeof(Vector)) {
    if (condition) *reinterpret_cast<WordsOf<Type>*>(address) = words;
  } else {
#pragma unroll
    for (int i = 0; i < sizeof words / sizeof(u32); i += 4) {
      asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.u32 [%4], {%0, %1, %2, %3}; }"
                   :
                   : "r"(words[i]), "r"(words[i + 1]), "r"(words[i + 2]), "r"(words[i + 3]),
                     "l"(reinterpret_cast<u32*>(address) + i), "r"(u32(condition)));
    }
  }
}

constexpr int ROWS_APART = WARPGROUP / ROW_VECTORS;  // a thread's rows

// The same WIDTH columns of a thread's rows, as a `Position`, for operands that lie in whole aligned vectors.
template <int AXES, int ELEMENTS>
struct RowVectors {
  static constexpr int ROWS = ELEMENTS / WIDTH, count = ELEMENTS;
  Position<AXES, WIDTH> starts[HAS_EVEN_ROWS ? 1 : ROWS];
  int rows_left;  // in the tile, from the first of these

  __device__ bool exists(int row) const { return row * ROWS_APART < rows_left; }

  template <class Type, int OWN_AXES>
  __device__ Pack<Type, ELEMENTS> load(const Strided<const Type, OWN_AXES>& operand) const {
    Pack<Type, ELEMENTS> all;
    WordsOf<Type> words = {};
    for_each_row(operand, [&](int row, const Type* address) {
      if (OWN_AXES > 1 || row == 0) words = load_if<(OWN_AXES > 1)>(exists(row), address);
      memcpy(&all[row * WIDTH], &words, sizeof words);
    });
    return all;
  }

  template <class Type>
  __device__ void store(const Strided<Type, AXES>& operand, const Pack<Type, ELEMENTS>& all) const {
    for_each_row(operand, [&](int row, Type* address) {
      WordsOf<Type> words;
      memcpy(&words, &all[row * WIDTH], sizeof words);
      store_if(exists(row), address, words);
    });
  }

  template <class Type, int OWN_AXES, class Visit>
  __device__ void for_each_row(const Strided<Type, OWN_AXES>& operand, Visit visit) const {
    Type* const first = operand.data + starts[0].coordinates[AXES - 1];
    i64 strides[AXES - 1] = {};
#pragma unroll
    for (int axis = 0; axis < OWN_AXES - 1; ++axis) strides[AXES - OWN_AXES + axis] = operand.strides[axis];
    Type* address;
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      if (HAS_EVEN_ROWS && row > 0) {
        address += ROWS_APART * strides[AXES - 2];
      } else {
        address = first;
#pragma unroll
        for (int axis = 0; axis < AXES - 1; ++axis) address += starts[row].coordinates[axis] * strides[axis];
      }
      visit(row, address);
    }
  }
};

// `Tile` is a `TileExtent` with `locate(coordinates, row, column)`, which returns the AXES coordinates that
// the chain knows an element by, and with `bias(column)` if it HAS_BIAS.
template <class Tile>
class TileEpilogue {
 public:
  // It starts the loads that the main loop can hide.
  __device__ TileEpilogue(const Chain& chain, const Tile& tile, int consumer)
      : chain(chain), tile(tile), first_column(first_fragment(consumer) * FRAGMENT_COLUMNS) {
    if constexpr (Tile::HAS_BIAS) {
      const int column = first_column + thread_in_warpgroup() / WARP * 16 + threadIdx.x % WARP / 4;
#pragma unroll
      for (int i = 0; i < 2 * FRAGMENTS; ++i) biases[i] = tile.bias(column + i / 2 * FRAGMENT_N + i % 2 * 8);
    }
    if constexpr (IS_VECTORIZED) {
      constexpr int LINE = 128 / sizeof(T), LINES = ceil_div(FRAGMENTS * FRAGMENT_COLUMNS, LINE);
#pragma unroll 1
      for (int i = thread_in_warpgroup(); i < TILE_M * LINES; i += WARPGROUP) {
        const int row = i / LINES, column = first_column + i % LINES * LINE;
        if (row < tile.rows && column < tile.columns) {
          chain.load(PrefetchToL2::At<AXES, WIDTH>{at(row, column)});
        }
      }
    }
  }

  __device__ void run(const Sums& sums, ResultPanel& panel, NamedBarrier warpgroup) const {
    constexpr int WORDS = ROUNDS * ResultPanel::WORDS, WORD_SUMS = sizeof(u32) / sizeof(Result);
    const auto sum = [&](int i) {
      const int fragment = i / (TILE_M / 2);
      const float own = sums[fragment][i % (TILE_M / 2)];
      return Tile::HAS_BIAS ? own + widen(biases[2 * fragment + i / 2 % 2]) : own;
    };
    u32 words[WORDS];
#pragma unroll
    for (int i = 0; i < WORDS; ++i) {
      const float first = sum(i * WORD_SUMS);
      words[i] = is_half<Result> ? pack_halves<T>(first, sum(i * WORD_SUMS + 1)) : __float_as_uint(first);
    }
#pragma unroll 1
    for (int round = 0; round < ROUNDS; ++round) {
      const int row = round % FRAGMENT_ROUNDS * ROUND_ROWS;
      const int column = first_column + round / FRAGMENT_ROUNDS * FRAGMENT_COLUMNS;
      const auto transpose = [&] {
        warpgroup.sync();
        panel.fill(words);
        warpgroup.sync();
      };
      if (row < tile.rows && column < tile.columns) {
        if (IS_VECTORIZED) {
          run_vectorized(panel, row, column, transpose);
        } else {
          transpose();
          run_strided(panel, row, column);
        }
      }
      // The next round's words move to the front, so that one copy of the chain serves all rounds.
#pragma unroll
      for (int i = ResultPanel::WORDS; i < WORDS; ++i) words[i - ResultPanel::WORDS] = words[i];
    }
  }

 private:
  static constexpr int AXES = Tile::AXES;
  static constexpr int FRAGMENT_ROUNDS = TILE_M / ROUND_ROWS, ROUNDS = FRAGMENTS * FRAGMENT_ROUNDS;

  const Chain& chain;
  const Tile& tile;
  const int first_column;  // of this consumer, in the tile
  Result biases[2 * FRAGMENTS];  // of this lane's columns

  __device__ Position<AXES, WIDTH> at(int row, int column) const {
    Position<AXES, WIDTH> position;
    tile.locate(position.coordinates, row, column);
    position.count = min(tile.columns - column, WIDTH);
    return position;
  }

  __device__ static constexpr int largest_divisor(int number, int most) {
    return number % most ? largest_divisor(number, most - 1) : most;
  }

  template <class Transpose>
  __device__ void run_vectorized(ResultPanel& panel, int first_row, int first_column,
                                 Transpose transpose) const {
    constexpr int PASSES = ceil_div(ROUND_ROWS, ROWS_APART), BATCH = largest_divisor(PASSES, BATCH_ROWS);
    const int vector = thread_in_warpgroup() % ROW_VECTORS, column = first_column + vector * WIDTH;
    const int rows = min(tile.rows - first_row, ROUND_ROWS);
#pragma unroll 1
    for (int batch = 0; batch < PASSES / BATCH; ++batch) {
      const int first = batch * BATCH * ROWS_APART + thread_in_warpgroup() / ROW_VECTORS;
      RowVectors<AXES, BATCH * WIDTH> vectors;
      vectors.rows_left = column < tile.columns ? rows - first : 0;
#pragma unroll
      for (int i = 0; i < (HAS_EVEN_ROWS ? 1 : BATCH); ++i) {
        vectors.starts[i] = at(first_row + first + i * ROWS_APART, column);
      }
      const auto operands = chain.load(vectors);
      if (batch == 0) transpose();
      alignas(Vector) Result sums[MATRICES * BATCH * WIDTH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const int row = first + i * ROWS_APART;
        panel.read(sums + i * WIDTH, BATCH * WIDTH, ROUND_ROWS % ROWS_APART ? row % ROUND_ROWS : row, vector);
      }
      chain.apply(vectors, operands, sums);
    }
  }

  __device__ void run_strided(ResultPanel& panel, int first_row, int first_column) const {
#pragma unroll 1
    for (u32 i = thread_in_warpgroup(); i < ROUND_ROWS * ROW_VECTORS; i += WARPGROUP) {
      const int row = IS_PLANAR ? i % ROUND_ROWS : i / ROW_VECTORS;
      const int vector = IS_PLANAR ? i / ROUND_ROWS : i % ROW_VECTORS;
      const int column = first_column + vector * WIDTH;
      if (first_row + row >= tile.rows || column >= tile.columns) continue;
      Result sums[MATRICES * WIDTH];
      panel.read(sums, WIDTH, row, vector);
      chain.run(at(first_row + row, column), sums);
    }
  }
};
