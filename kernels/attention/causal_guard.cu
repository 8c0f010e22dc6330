// Repairs strict causal attention (gpurt/prims/attention/dense.py) after the fused kernel. That kernel skips
// masked keys, which is exact unless an input is not finite or a score rivals the mask's fill value.
//
// - The blocks of a key/value head share out its rows, and find the largest norm of a query, of a key and of
//   a value. No score exceeds the product of the first two. For ordinary numbers that is all there is to do.
// - Otherwise the last of them computes the head again over every key, a warp to a row. That is slow, and
//   only a run whose numbers have blown up gets there.
//
// Constants: T, MaskElement, HEAD_DIM, WARPS, ZEROES_NAN_ROWS.
// The grid leaves out keys and queries that cannot matter.

#include "common/last_block.cuh"

constexpr int THREADS = WARPS * WARP;
constexpr int SLICE = 8, TEAM = 8;  // a lane's channels at a time, and the lanes that share a row

struct Operands {
  Strided<const T, 4> query, key, value;     // [B, rows, heads, H]
  Strided<const MaskElement, 4> bias, fill;  // [B, N, S, T]
  Strided<T, 4> output;
  Size batch, width, keys, diagonal;
  Value<i32> kv_heads, group_size;
  Value<float> scale, softcap, future_bias, future_fill, limit;
};

// Two of a tensor's axes: the last, and `row_axis`.
template <class Element>
struct Matrix {
  Element* data;
  i64 row_stride, column_stride;

  __device__ Matrix(const Strided<Element, 4>& x, int entry, int head, int row_axis = 1)
      : data(x.data), row_stride(x.strides[row_axis]), column_stride(x.strides[3]) {
    if (data) data += entry * x.strides[0] + head * x.strides[3 - row_axis];
  }
  __device__ Element& at(i64 i, i64 j) const { return data[i * row_stride + j * column_stride]; }
};

__device__ inline float larger(float a, float b) { return fmaxf(a, b); }

// Returns the largest squared norm among this lane's rows, or infinity if one of them holds a NaN.
__device__ inline float largest_norm(const Matrix<const T>& heads, int rows) {
  constexpr int TEAMS = THREADS / TEAM;
  float largest = 0;
#pragma unroll 4
  for (int first = blockIdx.y * TEAMS; first < rows; first += gridDim.y * TEAMS) {
    const int row = min(first + int(threadIdx.x) / TEAM, rows - 1);
    float squares = 0;
#pragma unroll
    for (int start = 0; start < HEAD_DIM; start += TEAM * SLICE) {
      const int channel = start + threadIdx.x % TEAM * SLICE;
      if (channel >= HEAD_DIM) continue;
      const Pack<T, SLICE> slice = load_pack<SLICE>(&heads.at(row, channel), SLICE, heads.column_stride);
#pragma unroll
      for (int i = 0; i < SLICE; ++i) squares += widen(slice[i]) * widen(slice[i]);
    }
    squares = warp_sum<TEAM>(squares);
    largest = squares == squares ? larger(largest, squares) : infinity();
  }
  return largest;
}

// Recomputes one query row over all keys, as the ONNX graph does. A warp's lanes share keys and channels.
__device__ inline void recompute_row(const Operands& x, int entry, int head, int row) {
  const int lane = threadIdx.x % WARP, kv_head = head / x.group_size.value, count = i64(x.keys);
  const Matrix<const T> queries(x.query, entry, head), keys(x.key, entry, kv_head);
  const Matrix<const MaskElement> bias(x.bias, entry, head, 2), fill(x.fill, entry, head, 2);
  const auto filled = [](float score, float fill) { return fill == fill ? fill : score; };
  const auto logit = [&](int key) {
    float score = 0;
#pragma unroll 4
    for (int i = 0; i < HEAD_DIM; ++i) score += widen(queries.at(row, i)) * widen(keys.at(key, i));
    score *= x.scale.value;
    if (x.softcap.value > 0) score = tanhf(score / x.softcap.value) * x.softcap.value;
    if (bias.data) score += widen(bias.at(row, key));
    if (fill.data) score = filled(score, widen(fill.at(row, key)));
    return key > row + x.diagonal ? filled(score + x.future_bias.value, x.future_fill.value) : score;
  };

  float row_max = -infinity(), row_sum = 0, sums[ceil_div(HEAD_DIM, WARP)] = {};
  for (int key = lane; key < count; key += WARP) row_max = larger(row_max, logit(key));
  row_max = warp_reduce(row_max, larger);
  const Matrix<const T> values(x.value, entry, kv_head);
  for (int first = 0; first < count; first += WARP) {
    const float own = first + lane < count ? expf(logit(first + lane) - row_max) : 0;
    row_sum += own;
    for (int other = 0; other < min(WARP, count - first); ++other) {
      const float weight = __shfl_sync(ALL_LANES, own == own ? own : 0, other);
#pragma unroll
      for (int i = 0; i < ceil_div(HEAD_DIM, WARP); ++i) {
        if (i * WARP + lane < HEAD_DIM) sums[i] += weight * widen(values.at(first + other, i * WARP + lane));
      }
    }
  }
  row_sum = warp_sum(row_sum);
  const float factor = ZEROES_NAN_ROWS && row_sum != row_sum ? 0 : 1 / row_sum;
  const Matrix<T> output(x.output, entry, head);
#pragma unroll
  for (int i = 0; i < ceil_div(HEAD_DIM, WARP); ++i) {
    if (i * WARP + lane < HEAD_DIM) output.at(row, i * WARP + lane) = narrow<T>(sums[i] * factor);
  }
}

struct Norms {
  float query = 0, key = 0, value = 0;

  __device__ void raise(const Norms& other) {
    query = larger(query, other.query), key = larger(key, other.key), value = larger(value, other.value);
  }
  __device__ Norms of_warp() const {
    return {warp_reduce(query, larger), warp_reduce(key, larger), warp_reduce(value, larger)};
  }
};

// `partials_at` has room for every warp of the grid, and `counters_at` for every key/value head.
extern "C" __global__ void __launch_bounds__(THREADS)
    causal_guard(const __grid_constant__ Operands x, Ptr<float4> partials_at, Ptr<u32> counters_at) {
  const int entry = blockIdx.x / x.kv_heads.value, kv_head = blockIdx.x % x.kv_heads.value;
  const int group_size = x.group_size.value, width = i64(x.width), keys = i64(x.keys);
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, warps = gridDim.y * gridDim.z * WARPS;
  await_previous_kernel();
  if (entry >= x.batch) return;

  // Along z come the values, the keys, and each head of the queries.
  const int tensor = blockIdx.z, block = blockIdx.y * gridDim.z + tensor;
  const Matrix<const T> heads(tensor > 1 ? x.query : tensor ? x.key : x.value, entry,
                              tensor > 1 ? kv_head * group_size + tensor - 2 : kv_head);
  const float largest = largest_norm(heads, tensor > 1 ? width : keys);
  Norms norms{tensor > 1 ? largest : gridDim.z <= 2, tensor == 1 ? largest : 0, tensor == 0 ? largest : 0};
  norms = norms.of_warp();
  float4* partials = partials_at + i64(blockIdx.x) * warps;
  if (lane == 0) partials[block * WARPS + warp] = {norms.query, norms.key, norms.value};
  if (!is_last_block(counters_at + blockIdx.x, gridDim.y * gridDim.z)) return;

  for (int other = lane; other < warps; other += WARP) {
    const float4 partial = __ldcg(partials + other);
    norms.raise({partial.x, partial.y, partial.z});
  }
  norms = norms.of_warp();
  const float largest_score = sqrtf(norms.query) * sqrtf(norms.key) * larger(fabsf(x.scale.value), 1);
  if (largest_score < x.limit.value && norms.value < infinity()) return;
  for (int row = warp; row < width * group_size; row += WARPS) {
    recompute_row(x, entry, kv_head * group_size + row % group_size, row / group_size);
  }
}
