// Depthwise convolution on CUDA cores, of a channels-last input in aligned 16-byte vectors. It also runs
// grouped convolutions of a few channels, GROUP in and GROUP out.
//
// A thread sums WIDTH channels for RUN neighbouring pixels, so it reads each weight once for them all. The
// last axis's window is a constant, so a row of taps unrolls: its loads are in flight together, and those
// that neighbours share are made once. The cache serves the overlap between rows.
//
// Constants: T, Weight, Result, RANK, TRANSPOSED, THREADS, RESIDENT_BLOCKS, WIDTH, GROUP, RUN, ROW_TAPS,
// ROW_STRIDE, ROW_DILATION, Chain.

#include "conv/boxes.cuh"
#include "conv/phase.cuh"

static_assert(!TRANSPOSED && WIDTH % GROUP == 0);
// So many taps before, a pixel's right-hand neighbour read the same input.
constexpr int LAG = ROW_STRIDE % ROW_DILATION == 0 ? ROW_STRIDE / ROW_DILATION : ROW_TAPS;

using Channels = Pack<T, WIDTH>;
using Weights = Pack<Weight, WIDTH>;
using Biases = Pack<Result, WIDTH>;

// Loads a pixel's channels, or padding. It selects whole words: unpacking in a branch would await each load.
__device__ inline Channels load_if(const T* source, bool exists, Padding padding) {
  using Words = Pack<u32, sizeof(Channels) / 4>;
  Words words;
#pragma unroll
  for (u32& word : words.elements) word = padding.vector().x;
  if (exists) words = *reinterpret_cast<const Words*>(source);
  Channels channels;
  memcpy(&channels, &words, sizeof channels);
  return channels;
}

// `weights` is [GROUP inputs, taps..., channels].
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    depthwise_conv(const Strided<const T, 2 + RANK> x, Ptr<const Weights> weights_at,
                   Ptr<const Biases> bias_at, Ptr<const T> zero_point, const Window window, Size images,
                   Fixed channels, const Chain epilogue) {
  const Weights* weights = weights_at;
  const Biases* bias = bias_at;
  const i64 vectors = u32(channels) / WIDTH, pixel_stride = x.strides[2 + LAST];
  const Boxes<WIDTH, RUN> boxes(window, images, int(channels), false);
  i64 taps = 1;
#pragma unroll
  for (const Axis& axis : window.axes) taps *= axis.taps;
  // A small layer would otherwise wait for memory at each row of taps.
  constexpr int LINE = 128 / sizeof(Weights);
  if (thread_index() * LINE < GROUP * taps * vectors) prefetch_to_l2(weights + thread_index() * LINE);
  await_previous_kernel();
  const Padding padding(zero_point);

  for (i64 index = thread_index(); index < boxes.count(); index += thread_count()) {
    const auto box = boxes[index];
    const auto origin = [&](int axis) -> int {
      return i64(box.position[axis]) * window.axes[axis].stride - window.axes[axis].pad.once();
    };
    const int first = origin(LAST);
    const T* source = x.data.once() + box.image * x.strides[0].once() + box.channel + first * pixel_stride;
    const Weights* filter = weights + box.channel / WIDTH;

    Accumulator sums[RUN][WIDTH];
    const auto biases = bias ? bias[box.channel / WIDTH] : Biases{};
#pragma unroll
    for (int i = 0; i < RUN * WIDTH; ++i) sums[i / WIDTH][i % WIDTH] = widen(biases[i % WIDTH]);
    int tap[RANK] = {};
    const auto rows_along = [&](int axis) { return axis == LAST ? 1 : int(window.axes[axis].taps); };
    for (bool more = true; more; more = advance(tap, rows_along), filter += ROW_TAPS * vectors) {
      const T* row = source;
      int length = window.axes[LAST].input.once();
#pragma unroll
      for (int axis = 0; axis < LAST; ++axis) {
        const int position = origin(axis) + tap[axis] * window.axes[axis].dilation;
        if (!is_within(position, window.axes[axis].input.once())) length = 0;
        row += position * x.strides[2 + axis].once();
      }
      Channels values[ROW_TAPS][RUN];
#pragma unroll
      for (int j = 0; j < ROW_TAPS; ++j) {
#pragma unroll
        for (int pixel = 0; pixel < RUN; ++pixel) {
          const u32 step = u32(j) * ROW_DILATION + u32(pixel) * ROW_STRIDE;
          values[j][pixel] = j >= LAG && pixel + 1 < RUN ? values[j - LAG][pixel + 1]
                                                         : load_if(row + step * pixel_stride,
                                                                   is_within(first + step, length), padding);
        }
#pragma unroll
        for (int input = 0; input < GROUP; ++input) {
          const Weights weight = filter[(input * taps + j) * vectors];
#pragma unroll
          for (int k = 0; k < RUN * WIDTH; ++k) {
            const int pixel = k / WIDTH, i = k % WIDTH;
            sums[pixel][i] +=
                to_accumulator(weight[i]) * to_accumulator(values[j][pixel][i / GROUP * GROUP + input]);
          }
        }
      }
    }

#pragma unroll 1
    for (int pixel = 0; pixel < box.pixels; ++pixel) {
      epilogue.run(Position<3, WIDTH>{{box.image, box.pixel + pixel, box.channel}, WIDTH}, sums[0]);
#pragma unroll
      for (int i = WIDTH; i < RUN * WIDTH; ++i) sums[i / WIDTH - 1][i % WIDTH] = sums[i / WIDTH][i % WIDTH];
    }
  }
}
