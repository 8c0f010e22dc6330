// Maps threads to outputs in the direct, depthwise and pooling kernels, in boxes of WIDTH channels by RUN
// pixels of a row. Neighbouring threads follow the input: along a row in NCHW, across channels in NHWC.
#pragma once

#include "conv/window.cuh"

template <int WIDTH, int RUN = 1>
class Boxes {
 public:
  struct Box {
    i64 image, channel, pixel;  // the last is a place in the flattened plane
    int position[RANK];
    int channels, pixels;
  };

  __device__ Boxes(const Window& window, i64 images, i64 channels, bool is_planar)
      : total(images * ceil_div<i64>(channels, WIDTH)),
        channels(channels),
        vectors(ceil_div<i64>(channels, WIDTH)),
        is_planar(is_planar) {
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
      lengths[axis] = window.axes[axis].output;
      const u32 boxes = axis == LAST ? ceil_div<u32>(lengths[axis], RUN) : lengths[axis];
      along[axis] = boxes, total *= boxes;
    }
  }

  __device__ i64 count() const { return total; }

  __device__ Box operator[](i64 index) const {
    Box box;
    if (!is_planar) box.channel = vectors.divmod(index) * WIDTH;
#pragma unroll
    for (int axis = LAST; axis >= 0; --axis) box.position[axis] = along[axis].divmod(index);
    if (is_planar) box.channel = vectors.divmod(index) * WIDTH;
    box.image = index;
    box.position[LAST] *= RUN;
    box.pixel = 0;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) box.pixel = box.pixel * lengths[axis] + box.position[axis];
    box.channels = min(channels - box.channel, i64(WIDTH));
    box.pixels = min(lengths[LAST] - box.position[LAST], RUN);
    return box;
  }

 private:
  i64 total, channels;
  FastDivmod vectors, along[RANK];
  int lengths[RANK];
  bool is_planar;
};
