// Reduces [outer, length, inner] along its middle axis, without atomic sums, so every run gives the same
// bits.
//
// With inner = 1 a team of threads takes a row. Otherwise a block takes neighbouring columns, so that loads
// coalesce, and shares out the length. Where that would leave SMs idle, the host splits the length into
// `splits` pieces. A second launch reduces the partial results of rows, and the last block to finish those of
// columns.
//
// A thread keeps several loads in flight: one past the end repeats the last, and is left out afterwards. It
// adds those few as floats, and keeps their running sum in double. So a long sum does not drift, and little
// of it runs at double's speed.
//
// Needs: T, Total, THREADS, MOST_MEMBERS, VECTOR, VECTORS_AT_ONCE, ELEMENTS_AT_ONCE, Source (a type from
// reductions/sources.cuh), and those of reductions/reduce_ops.cuh.

#include "common/divmod.cuh"
#include "common/last_block.cuh"
#include "common/row_teams.cuh"
#include "reductions/reduce_ops.cuh"
#include "reductions/sources.cuh"

using Real = Wide<T>;
template <int WIDTH>
constexpr int AT_ONCE = WIDTH > 1 ? VECTORS_AT_ONCE : ELEMENTS_AT_ONCE;

// A range along the reduced axis. It may be empty.
struct Piece {
  i64 first, length;

  __device__ Piece(i64 split, i64 splits, i64 whole) : first(0), length(whole) {
    if (splits == 1) return;
    const i64 most = ceil_div<i64>(ceil_div(whole, splits), 16) * 16;  // keeps vectors aligned
    first = min(split * most, whole);
    length = min(most, whole - first);
  }
};

template <class Input>
struct Rows {
  Input x;
  Ptr<Real> result;
  Size outer, length, splits;
  Value<Real> start;

  template <int WIDTH>
  __device__ void reduce() const {
    Real* target = result;
    const i64 whole = length, parts = splits, pieces = outer * parts;
    Team<> team;
    const int step = team.size() * WIDTH;

    each_row(pieces, [&](i64 index, bool is_own) {
      i64 row = index;
      const Piece piece(parts > 1 ? divmod(row, parts) : 0, parts, whole);
      const auto line = x.line(row, piece.first, 0, whole, 1);
      Total running = start.value;
#pragma unroll 1
      for (i64 next = team.member() * WIDTH; next < piece.length; next += AT_ONCE<WIDTH> * step) {
        const int reach = min(piece.length - next, i64(AT_ONCE<WIDTH> * step));
        decltype(line.template load<WIDTH>(0)) packs[AT_ONCE<WIDTH>];
#pragma unroll
        for (int k = 0; k < AT_ONCE<WIDTH>; ++k) {
          packs[k] = line.template load<WIDTH>(next + min(k * step, reach - WIDTH));
        }
        Real few = start.value;
#pragma unroll
        for (int k = 0; k < AT_ONCE<WIDTH>; ++k) {
          Real of_pack = widen(packs[k][0]);
#pragma unroll
          for (int i = 1; i < WIDTH; ++i) of_pack = combine<Real>(of_pack, widen(packs[k][i]));
          few = combine(few, k * step < reach ? of_pack : start.value);
        }
        running = combine<Total>(running, few);
      }
      const Real total = team.reduce(Real(running), combine<Real>);
      if (is_own && team.member() == 0) target[index] = total;
    });
  }
};

extern "C" __global__ void __launch_bounds__(MOST_MEMBERS)
    reduce_rows(const Rows<Source> rows, bool has_vectors) {
  await_previous_kernel();
  VECTOR > 1 && has_vectors ? rows.reduce<VECTOR>() : rows.reduce<1>();
}

// The second launch, on what the first made of each piece.
extern "C" __global__ void __launch_bounds__(MOST_MEMBERS) reduce_pieces(const Rows<Stored<Real>> rows) {
  await_previous_kernel();
  rows.reduce<1>();
}

// Combines a thread's WIDTH columns over `length` rows. The threads of the block's first row get the results.
template <int WIDTH, class Line>
__device__ inline Pack<Real, WIDTH> reduce_down(const Line& line, i64 length, Real start) {
  const int across = blockDim.x, down = blockDim.y, thread = threadIdx.y * across + threadIdx.x;
  Total running[WIDTH];
#pragma unroll
  for (Total& total : running) total = start;
#pragma unroll 1
  for (i64 first = threadIdx.y; first < length; first += AT_ONCE<WIDTH> * down) {
    const int reach = min(length - first, i64(AT_ONCE<WIDTH> * down));
    decltype(line.template load<WIDTH>(0)) packs[AT_ONCE<WIDTH>];
#pragma unroll
    for (int k = 0; k < AT_ONCE<WIDTH>; ++k) {
      packs[k] = line.template load<WIDTH>(first + min(k * down, reach - 1));
    }
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      Real few = widen(packs[0][i]);
#pragma unroll
      for (int k = 1; k < AT_ONCE<WIDTH>; ++k) {
        few = combine<Real>(few, k * down < reach ? widen(packs[k][i]) : start);
      }
      running[i] = combine<Total>(running[i], few);
    }
  }

  __shared__ Real of_thread[WIDTH][THREADS];
  Pack<Real, WIDTH> totals;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) totals[i] = of_thread[i][thread] = Real(running[i]);
#pragma unroll 1
  for (int half = across * down / 2; half >= across; half /= 2) {
    __syncthreads();
    if (thread >= half) continue;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      totals[i] = of_thread[i][thread] = combine(totals[i], of_thread[i][thread + half]);
    }
  }
  __syncthreads();
  return totals;
}

// A tile is blockDim.x packs of the flat result.
struct Columns {
  Source x;
  Ptr<Real> pieces;   // [splits, outer, inner], and
  Ptr<u32> counters;  // one for each tile. One split needs neither.
  Ptr<Real> result;
  Size outer, length, inner, splits;
  Value<Real> start;

  template <int WIDTH>
  __device__ void reduce() const {
    using Totals = Pack<Real, WIDTH>;
    const i64 whole = length, columns = inner, parts = splits, size = outer * columns;
    const i64 tiles = ceil_div<i64>(size / WIDTH, blockDim.x);
    await_previous_kernel();

#pragma unroll 1
    for (i64 task = blockIdx.x; task < tiles * parts; task += gridDim.x) {
      i64 split = task;
      const i64 tile = divmod(split, tiles), flat = (tile * blockDim.x + threadIdx.x) * WIDTH;
      i64 matrix = flat;
      const i64 column = divmod(matrix, columns);
      const bool exists = flat < size, writes = exists && threadIdx.y == 0;
      const Piece piece(split, parts, whole);
      const auto line = x.line(matrix, piece.first, column, whole, columns);
      Totals totals = reduce_down<WIDTH>(line, exists ? piece.length : 0, start.value);
      if (parts > 1) {
        if (writes) *reinterpret_cast<Totals*>(pieces + split * size + flat) = totals;
        if (!is_last_block(counters + tile, parts)) continue;
        totals = reduce_down<WIDTH>(Stored<Real>::Line{pieces + flat, size}, exists ? parts : 0, start.value);
      }
      if (writes) *reinterpret_cast<Totals*>(result + flat) = totals;
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    reduce_columns(const Columns columns, bool has_vectors) {
  VECTOR > 1 && has_vectors ? columns.reduce<VECTOR>() : columns.reduce<1>();
}
