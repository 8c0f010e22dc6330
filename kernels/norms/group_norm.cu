// Group norm's mean and inverse standard deviation, in one pass over either memory format.
//
// The input is a batch of matrices, and a group is a range of columns. With channels last, a matrix is an
// image and its rows are pixels. With channels first, a matrix is one group, cut into rows of any length.
//
// A block takes a tile of whole groups and one of `splits` ranges of rows, so a single image fills the GPU.
// Each thread owns 16 bytes of columns and updates their moments by Welford's method. The block then
// merges the threads of a group, and the last block to finish merges the splits. Neither subtracts large
// squares, and both go in a fixed order.
//
// Needs: T, THREADS, RESIDENT_BLOCKS, ROWS_IN_FLIGHT, MOMENTS_FIELDS.

#include "common/divmod.cuh"
#include "common/last_block.cuh"

using Real = Wide<T>;
constexpr int WIDTH = 16 / sizeof(T);

struct Moments {
  Real count, mean, squares;  // `squares` sums the squared distances from the mean
};
static_assert(sizeof(Moments) == MOMENTS_FIELDS * sizeof(Real));

struct Matrices {
  Ptr<const T> data;
  Size count, stride, row_stride, columns;
  Size elements;  // of one matrix, whose last row may be short
};

struct Tiling {
  Size group_columns, tile_groups, splits;
};

struct Statistics {
  Ptr<Real> mean, inverse_deviation;
  Size channels;  // of a group, each of which gets a copy
};

// Exact for 1, so that the first value becomes the mean as it is.
__device__ inline Real roughly_inverse(Real count) {
  return sizeof(Real) == 4 ? __fdividef(1, count) : 1 / count;
}

// Leaves in `cells` the moments of this thread's columns over every `row_step`-th row before `end`.
__device__ inline void accumulate(Moments* cells, const T* matrix, const Matrices& x, i64 column, i64 row,
                                  int row_step, i64 end, i64 whole_rows) {
  const i64 columns = x.columns, row_stride = x.row_stride, elements = x.elements;
  const T* source = matrix + row * row_stride + column;
  const i64 step = row_step * row_stride;
  Real means[WIDTH] = {}, squares[WIDTH] = {}, rows_seen = 0;
  int width = min(columns - column, i64(WIDTH));  // of the last row seen
  const auto add = [&](const Pack<T, WIDTH>& pack, int count) {
    const Real share = roughly_inverse(++rows_seen);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      const Real value = i < count ? widen(pack[i]) : means[i], distance = value - means[i];
      means[i] += distance * share;
      squares[i] += distance * (value - means[i]);
    }
  };

  if (width == WIDTH && row_stride % WIDTH == 0 && is_aligned_for<Pack<T, WIDTH>>(source)) {
    const i64 whole_end = min(end, whole_rows);
#pragma unroll 1
    while (row < whole_end) {
      const int reach = min(whole_end - row, i64(ROWS_IN_FLIGHT * row_step));
      Pack<T, WIDTH> packs[ROWS_IN_FLIGHT];
#pragma unroll
      for (int k = 0; k < ROWS_IN_FLIGHT; ++k) {
        packs[k] = *reinterpret_cast<const Pack<T, WIDTH>*>(source + (k * row_step < reach ? k * step : 0));
      }
#pragma unroll
      for (int k = 0; k < ROWS_IN_FLIGHT; ++k) {
        if (k * row_step < reach) add(packs[k], WIDTH), row += row_step, source += step;
      }
    }
  }
#pragma unroll 1
  for (; row < end; row += row_step, source += step) {
    width = max(min(min(columns, elements - row * columns) - column, i64(WIDTH)), i64(0));
    add(load_pack<WIDTH>(source, width), width);
  }
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) cells[i] = {max(rows_seen - (i >= width), Real(0)), means[i], squares[i]};
}

// Sums over each `team` neighbouring threads, a power of two. All of them get the result.
__device__ inline Real sum_in_teams(int team, Real value) {
  __shared__ Real of_warp[THREADS / WARP];
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) {
    if (distance < team) value += __shfl_xor_sync(ALL_LANES, value, distance);
  }
  if (team <= WARP) return value;
  __syncthreads();  // the previous sums have been read
  if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
  __syncthreads();
  value = 0;
#pragma unroll 1
  for (int warp = 0; warp < team / WARP; ++warp) value += of_warp[(threadIdx.x & -team) / WARP + warp];
  return value;
}

// Each team merges its own parts: first their means, as distances from one of them, and then their squares.
template <class Part>
__device__ inline Moments merge_in_teams(int team, int parts, Part part) {
  const int member = threadIdx.x & (team - 1);
  const Real origin = parts ? part(0).mean : 0;
  Real count = 0, moment = 0, squares = 0;
#pragma unroll 4
  for (int index = member; index < parts; index += team) {
    const Moments each = part(index);
    count += each.count, moment += each.count * (each.mean - origin);
  }
  count = sum_in_teams(team, count), moment = sum_in_teams(team, moment);
  const Real mean = count > 0 ? origin + moment / count : 0;
#pragma unroll 4
  for (int index = member; index < parts; index += team) {
    const Moments each = part(index);
    squares += each.squares + each.count * (each.mean - mean) * (each.mean - mean);
  }
  return {count, mean, sum_in_teams(team, squares)};
}

// `partials` is [matrices, groups, splits], with a counter for each tile. One split needs neither. sm_75 would
// spill for a third block.
extern "C" __global__ void __launch_bounds__(THREADS, __CUDA_ARCH__ >= 800 ? RESIDENT_BLOCKS : 2)
    group_statistics(const __grid_constant__ Matrices x, const Tiling tiling, Ptr<Moments> partials_at,
                     Ptr<u32> counters, const Statistics result, double epsilon) {
  __shared__ Moments cells[THREADS * WIDTH];
  const int group_columns = tiling.group_columns, tile_groups = tiling.tile_groups, splits = tiling.splits;
  const int tile_columns = tile_groups * group_columns, across = tile_columns / WIDTH,
            down = THREADS / across;
  const int team = 1 << (31 - __clz(THREADS / tile_groups));
  const int own_group = threadIdx.x / team, member = threadIdx.x % team;
  const i64 groups = x.columns / group_columns, tiles = ceil_div<i64>(groups, tile_groups);
  const i64 whole_rows = x.elements / x.columns, rows = whole_rows + (whole_rows * x.columns < x.elements);
  const i64 jobs = x.count * tiles * splits, split_rows = ceil_div<i64>(rows, splits);
  const FastDivmod by_group_columns = group_columns;
  await_previous_kernel();

  for (i64 job = blockIdx.x; job < jobs; job += gridDim.x) {
    i64 matrix = job;
    const i64 split = divmod(matrix, splits), tile = matrix;
    const i64 first_group = divmod(matrix, tiles) * tile_groups;
    __syncthreads();  // the previous job's cells have been read
    if (threadIdx.x < across * down) {
      const i64 column = first_group * group_columns + threadIdx.x % across * WIDTH;
      accumulate(cells + threadIdx.x * WIDTH, x.data + matrix * x.stride, x, column,
                 split * split_rows + threadIdx.x / across, down, min((split + 1) * split_rows, rows),
                 whole_rows);
    }
    __syncthreads();

    const bool has_group = own_group < tile_groups && first_group + own_group < groups;
    const i64 group = matrix * groups + first_group + own_group;
    Moments total = merge_in_teams(team, has_group ? down * group_columns : 0, [&](u32 row) {
      const u32 column = by_group_columns.divmod(row);
      return cells[row * tile_columns + own_group * group_columns + column];
    });
    if (splits > 1) {
      Moments* partials = partials_at + group * splits;
      if (has_group && member == 0) partials[split] = total;
      if (!is_last_block(counters + tile, splits)) continue;
      total = merge_in_teams(team, has_group ? splits : 0, [&](int index) { return partials[index]; });
    }

    const i64 channels = has_group ? i64(result.channels) : 0;
    for (i64 channel = member; channel < channels; channel += team) {
      result.mean[group * channels + channel] = total.mean;
      result.inverse_deviation[group * channels + channel] =
          1 / sqrt(total.squares / total.count + Real(epsilon));
    }
  }
}
