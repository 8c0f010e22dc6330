// Direct convolution on CUDA cores, for layers in which a GEMM tile would be nearly empty: those with tiny
// groups that depthwise.cu does not support. It serves float64 too.
//
// A thread sums RUN neighbouring pixels of one channel, so it reads each weight once for them all. Where one
// pixel's next tap is its neighbour's last, the inputs slide through registers and are read once too. The
// cache serves the rest of the overlap.
//
// Constants: T, Weight, Result, RANK, TRANSPOSED, THREADS, RUN, Chain.

#include "conv/boxes.cuh"
#include "conv/phase.cuh"

static_assert(!TRANSPOSED || RUN == 1, "neighbours are in different phases");

// `weights` is [groups, outputs, inputs, taps...].
extern "C" __global__ void __launch_bounds__(THREADS, 4)
    direct_conv(const Strided<const T, 2 + RANK> x, const Strided<const Weight, 3 + RANK> weights,
                Ptr<const Result> bias_at, Ptr<const T> zero_point, const Window window, Size images,
                Size groups, Size outputs, Size group_inputs, Fixed is_planar, const Chain epilogue) {
  await_previous_kernel();
  const Result* bias = bias_at;
  const T padding = Padding(zero_point).element();
  const i64 inputs = group_inputs, channel_stride = x.strides[1];
  const Boxes<1, RUN> boxes(window, images, groups * outputs, is_planar);

  for (i64 index = thread_index(); index < boxes.count(); index += thread_count()) {
    const auto box = boxes[index];
    AxisPhase phases[RANK];
    bool has_taps = inputs > 0;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
      const int count = TRANSPOSED ? int(window.axes[axis].stride) : 1;
      phases[axis] = AxisPhase::of(window.axes[axis], box.position[axis] % count);
      phases[axis].origin += box.position[axis] / count * phases[axis].stride;
      has_taps &= phases[axis].taps > 0;
    }
    i64 group = box.channel;
    const i64 output = divmod(group, outputs);
    const T* source = x.data + box.image * x.strides[0] + group * inputs * channel_stride;
    const Weight* filter = weights.data + group * weights.strides[0] + output * weights.strides[1];

    // A row of taps at a time: the last axis has its own loop.
    Accumulator sums[RUN] = {};
    int tap[RANK] = {};
    const auto rows_along = [&](int axis) { return axis == LAST ? 1 : phases[axis].taps; };
    for (bool more = has_taps; more; more = advance(tap, rows_along)) {
      const T* row = source;
      const Weight* row_weights = filter + phases[LAST].first_tap * weights.strides[3 + LAST];
      bool is_inside = true;
#pragma unroll
      for (int axis = 0; axis < LAST; ++axis) {
        const AxisPhase& phase = phases[axis];
        const int position = phase.origin + tap[axis] * phase.step;
        is_inside &= is_within(position, window.axes[axis].input);
        row += position * x.strides[2 + axis];
        row_weights += (phase.first_tap + tap[axis] * phase.period) * weights.strides[3 + axis];
      }
      const AxisPhase& phase = phases[LAST];
      const int length = is_inside ? int(window.axes[LAST].input) : 0;
      const i64 x_step = x.strides[2 + LAST], weight_step = phase.period * weights.strides[3 + LAST];
      for (i64 input = 0; input < inputs; ++input, row += channel_stride, row_weights += weights.strides[2]) {
        const auto read = [&](int j, int pixel) {
          const int position = u32(phase.origin + j * phase.step) + u32(pixel) * phase.stride;
          return to_accumulator(is_within(position, length) ? row[position * x_step] : padding);
        };
        Accumulator values[RUN] = {};
        for (int j = 0; j < phase.taps; ++j) {
          if (j > 0 && phase.step == phase.stride) {
#pragma unroll
            for (int pixel = 1; pixel < RUN; ++pixel) values[pixel - 1] = values[pixel];
          } else {
#pragma unroll
            for (int pixel = 0; pixel < RUN - 1; ++pixel) values[pixel] = read(j, pixel);
          }
          values[RUN - 1] = read(j, RUN - 1);
          const Accumulator weight = to_accumulator(row_weights[j * weight_step]);
#pragma unroll
          for (int pixel = 0; pixel < RUN; ++pixel) sums[pixel] += weight * values[pixel];
        }
      }
    }
    if (bias) {
#pragma unroll
      for (int pixel = 0; pixel < RUN; ++pixel) sums[pixel] += widen(bias[box.channel]);
    }
#pragma unroll
    for (int pixel = 0; pixel < RUN; ++pixel) {
      if (pixel < box.pixels) {
        epilogue.run(Position<3, 1>{{box.image, box.pixel + pixel, box.channel}, 1}, sums + pixel);
      }
    }
  }
}
