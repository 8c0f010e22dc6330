// Bilinear GridSample and deformable attention: result[b, q, g, :] is the sum, over the points p, of
// weights[b, g, q, p] times the image x[b, g] at grid[b, g, q, p].
//
// A thread computes each point's four taps in registers, and applies them to WIDTH channels. With channels
// last those are one vector, and neighbouring threads read neighbouring channels of the same pixel.
// Otherwise neighbouring threads take neighbouring queries, whose pixels tend to be near each other.
//
// Needs: T, Result, THREADS, WIDTH.

#include "common/divmod.cuh"
#include "elementwise/scalar.cuh"

// The two taps of a point along one axis.
struct AxisTaps {
  i64 first;
  float fraction;

  __device__ AxisTaps(float unit, i64 length, bool align_corners, bool clamps) {
    float at = align_corners ? (unit + 1) / 2 * (length - 1) : ((unit + 1) * length - 1) / 2;
    if (clamps) at = scalar::minimum(scalar::maximum(at, 0.0f), float(length - 1));
    at = fminf(fmaxf(at, -2.0f), length);  // which also moves NaN outside
    first = i64(floorf(at));
    fraction = at - floorf(at);
  }

  __device__ float weight(int tap) const { return tap ? fraction : 1 - fraction; }
};

struct GridSample {
  Strided<const T, 5> x;
  Strided<const float, 5> grid;
  Strided<const float, 4> weights;  // absent if all are 1
  Strided<Result, 4> result;
  Size batch, groups, height, width, channels;
  Size queries, points;

  template <class U, int RANK>
  __device__ static U* locate(const Strided<U, RANK>& tensor, i64 i, i64 j, i64 k) {
    const auto stride = [&](int axis) { return tensor.strides[axis].once(); };
    return tensor.data.once() + (i * stride(0) + j * stride(1) + k * stride(2));
  }

  template <bool HAS_VECTORS>
  __device__ void run(bool align_corners, bool clamps) const {
    const i64 bands = ceil_div<i64>(channels.once(), WIDTH);
    const i64 tasks = batch.once() * groups.once() * queries.once() * bands;
    const FastDivmod by_bands = bands, by_groups = groups.once(), by_queries = queries.once();
    await_previous_kernel();

    for (i64 task = thread_index(); task < tasks; task += thread_count()) {
      i64 b = task, q = 0;
      if (!HAS_VECTORS) q = by_queries.divmod(b);
      const i64 c = by_bands.divmod(b) * WIDTH, g = by_groups.divmod(b);
      if (HAS_VECTORS) q = by_queries.divmod(b);
      const int count = HAS_VECTORS ? WIDTH : min(channels.once() - c, i64(WIDTH));
      const T* image = locate(x, b, g, 0) + c * x.strides[4].once();

      float totals[WIDTH] = {};
#pragma unroll 2
      for (i64 p = 0; p < points.once(); ++p) {
        const float* point = locate(grid, b, g, q) + p * grid.strides[3].once();
        const AxisTaps across(point[0], width.once(), align_corners, clamps);
        const AxisTaps down(point[grid.strides[4].once()], height.once(), align_corners, clamps);
        const float* weight_at = locate(weights, b, g, q) + p * weights.strides[3].once();
        const float weight = weights.data.once() ? *weight_at : 1;
        Pack<T, WIDTH> pixels[4];
#pragma unroll
        for (int tap = 0; tap < 4; ++tap) {
          pixels[tap] = load<HAS_VECTORS>(image, down.first + tap / 2, across.first + tap % 2, count);
        }
#pragma unroll
        for (int tap = 0; tap < 4; ++tap) {
          const float factor = weight * down.weight(tap / 2) * across.weight(tap % 2);
#pragma unroll
          for (int i = 0; i < WIDTH; ++i) totals[i] += widen(pixels[tap][i]) * factor;
        }
      }

      Pack<Result, WIDTH> rounded;
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) rounded[i] = narrow<Result>(totals[i]);
      const i64 step = result.strides[3].once();
      store_pack(locate(result, b, q, g) + c * step, rounded, count, step);
    }
  }

  // Returns `count` channels of a pixel, or zeros if it is outside the image.
  template <bool HAS_VECTORS>
  __device__ Pack<T, WIDTH> load(const T* image, i64 row, i64 column, int count) const {
    const bool is_inside = u64(row) < height.once() && u64(column) < width.once();
    const T* pixel = image + row * x.strides[2].once() + column * x.strides[3].once();
    Pack<T, WIDTH> pack = {};
    if constexpr (HAS_VECTORS) {
      if (is_inside) pack = *reinterpret_cast<const Pack<T, WIDTH>*>(pixel);
    } else {
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        if (is_inside && i < count) pack[i] = pixel[i * x.strides[4].once()];
      }
    }
    return pack;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    grid_sample(const GridSample arguments, bool has_vectors, bool align_corners, bool clamps) {
  has_vectors ? arguments.run<true>(align_corners, clamps) : arguments.run<false>(align_corners, clamps);
}
