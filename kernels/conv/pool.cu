// Pooling: reduces each sliding window to its sum, its maximum, or the index of its first maximum.
//
// A thread takes WIDTH channels of one output pixel, which are one 16-byte access if VECTORIZED. It visits
// only the taps that lie in the input, and the cache serves the overlap of the windows. A patch of
// PATCH_ROWS by PATCH_COLUMNS taps loads at once, which is all of a small window. Where a patch overhangs, it
// repeats the last tap, which a sum then leaves out.
//
// Constants: T, RANK, THREADS, WIDTH, VECTORIZED, PATCH_ROWS, PATCH_COLUMNS, Chain, and OP with its values
// SUM, MAX and ARGMAX.

#include "conv/boxes.cuh"

static_assert(OP == SUM || OP == MAX || (OP == ARGMAX && PATCH_ROWS == 1));
constexpr int PATCH = PATCH_ROWS * PATCH_COLUMNS;

__device__ constexpr int patch_along(int axis) {
  return axis == LAST ? PATCH_COLUMNS : axis == LAST - 1 ? PATCH_ROWS : 1;
}

// The part of a window that lies in the input, along one axis.
struct Taps {
  int first, count, dilation;

  Taps() = default;
  __device__ Taps(const Axis& axis, int output) : dilation(axis.dilation) {
    const int origin = i64(output) * axis.stride - axis.pad.once();
    const auto before = [&](int edge) {
      const int distance = max(edge - origin, 0);
      return min(dilation == 1 ? distance : int(ceil_div<u32>(distance, dilation)), int(axis.taps));
    };
    const int skipped = before(0);
    first = origin + skipped * dilation, count = before(axis.input.once()) - skipped;
  }

  __device__ int position(int tap) const { return first + min(tap, count - 1) * dilation; }
};

__device__ inline Pack<T, WIDTH> load_channels(const T* source, int count, i64 stride) {
  if constexpr (VECTORIZED) {
    return *reinterpret_cast<const Pack<T, WIDTH>*>(source);
  } else {
    Pack<T, WIDTH> pack;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) pack[i] = source[min(i, count - 1) * stride];
    return pack;
  }
}

// The epilogue takes [images, pixels, channels]. `start` is the result of a window that holds only padding.
extern "C" __global__ void __launch_bounds__(THREADS)
    pool(const Strided<const T, 2 + RANK> x, const Window window, Size images, Size channels,
         Fixed is_planar, Wide<T> start, const Chain epilogue) {
  const Boxes<WIDTH> boxes(window, images, channels, !VECTORIZED && is_planar);
  const i64 channel_stride = VECTORIZED ? 1 : x.strides[1].once();
  await_previous_kernel();

  for (i64 index = thread_index(); index < boxes.count(); index += thread_count()) {
    const auto box = boxes[index];
    const T* source = x.data.once() + box.image * x.strides[0].once() + box.channel * channel_stride;
    Taps taps[RANK];
    bool more = true;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
      taps[axis] = Taps(window.axes[axis], box.position[axis]);
      more &= taps[axis].count > 0;
    }

    Wide<T> totals[WIDTH];
    i64 found[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) totals[i] = start, found[i] = -1;
    const auto patches_along = [&](int axis) {
      return int(ceil_div<u32>(taps[axis].count, patch_along(axis)));
    };
    for (int patch[RANK] = {}; more; more = advance(patch, patches_along)) {
      Pack<T, WIDTH> values[PATCH];
      i64 places[PATCH] = {};
      bool repeats[PATCH] = {};
#pragma unroll
      for (int k = 0; k < PATCH; ++k) {
        i64 offset = 0;
#pragma unroll
        for (int axis = 0; axis < RANK; ++axis) {
          const int within = (axis == LAST ? k : k / PATCH_COLUMNS) % patch_along(axis);
          const int tap = patch[axis] * patch_along(axis) + within, position = taps[axis].position(tap);
          offset += u32(position) * x.strides[2 + axis].once();
          places[k] = places[k] * window.axes[axis].input.once() + position;
          repeats[k] |= within > 0 && tap >= taps[axis].count;
        }
        values[k] = load_channels(source + offset, box.channels, channel_stride);
      }
#pragma unroll
      for (int k = 0; k < PATCH; ++k) {
#pragma unroll
        for (int i = 0; i < WIDTH; ++i) {
          const Wide<T> value = widen(values[k][i]), total = totals[i];
          if constexpr (OP == SUM) {
            totals[i] = repeats[k] ? total : total + value;
          } else if constexpr (OP == MAX) {
            totals[i] = scalar::maximum(total, value);
          } else if (value > total || (value != value && total == total) || found[i] < 0) {
            totals[i] = value, found[i] = places[k];
          }
        }
      }
    }

    const Position<3, WIDTH> at{{box.image, box.pixel, box.channel}, VECTORIZED ? WIDTH : box.channels};
    OP == ARGMAX ? epilogue.run(at, found) : epilogue.run(at, totals);
  }
}
