// Partial im2col: copies an input of few channels so that each window of a convolution is contiguous.
//
// The target is dense [images, outputs along the outer axes..., padded input along the last, PIXEL]. A pixel
// has the channels under every tap of the outer axes, and ends in zeros. A thread gathers a pixel, so that a
// warp reads along the input's rows, and the block writes its pixels out together.
//
// Constants: T, RANK, CHANNELS, PIXEL, THREADS, and OUTER_TAPS and MIDDLE_TAPS for up to two outer axes.
#include "conv/window.cuh"

using Vector = uint4;
constexpr int PIXEL_BYTES = PIXEL * sizeof(T);
constexpr int WIDTH = sizeof(Vector) / sizeof(T);
constexpr int PIECE = PIXEL % WIDTH ? PIXEL & -PIXEL : WIDTH;  // the widest access that divides a pixel

// The window's last axis has one tap, and an output for each pixel of the padded input.
extern "C" __global__ void __launch_bounds__(THREADS)
    fold_windows(Strided<const T, 2 + RANK> x, Window window, Size images, Ptr<Vector> target) {
  __shared__ alignas(Vector) Pack<T, PIECE> staged[THREADS][PIXEL / PIECE];
  i64 pixels = images;
#pragma unroll
  for (int axis = 0; axis < RANK; ++axis) pixels *= window.axes[axis].output;
  const i64 first = i64(blockIdx.x) * THREADS, channel_stride = x.strides[1];

  i64 rest = first + threadIdx.x, strides[RANK];
  int origins[RANK], lengths[RANK];
#pragma unroll
  for (int axis = LAST; axis >= 0; --axis) {
    const Axis& along = window.axes[axis];
    origins[axis] = divmod(rest, along.output) * along.stride - along.pad;
    lengths[axis] = i64(along.input), strides[axis] = x.strides[2 + axis];
  }
  const T* const image = x.data + rest * x.strides[0];
  await_previous_kernel();

  T pixel[PIXEL] = {};
#pragma unroll
  for (int tap = 0; tap < OUTER_TAPS * MIDDLE_TAPS; ++tap) {
    const int taps[] = {tap / MIDDLE_TAPS, tap % MIDDLE_TAPS, 0};
    const T* source = image;
    bool exists = first + threadIdx.x < pixels;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
      const int position = origins[axis] + taps[3 - RANK + axis] * window.axes[axis].dilation;
      exists &= is_within(position, lengths[axis]);
      source += position * strides[axis];
    }
#pragma unroll
    for (int i = 0; i < CHANNELS; ++i) pixel[tap * CHANNELS + i] = exists ? source[i * channel_stride] : T{};
  }
#pragma unroll
  for (int i = 0; i < PIXEL / PIECE; ++i) {
    Pack<T, PIECE> piece;
    memcpy(&piece, pixel + i * PIECE, sizeof piece);
    staged[threadIdx.x][i] = piece;
  }
  __syncthreads();

  const int vectors = min(pixels - first, i64(THREADS)) * PIXEL_BYTES / i64(sizeof(Vector));
  Vector* const run = target + first * PIXEL_BYTES / sizeof(Vector);
  for (int i = threadIdx.x; i < vectors; i += THREADS) run[i] = reinterpret_cast<const Vector*>(staged)[i];
}
