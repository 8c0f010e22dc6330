// Sub-pixel decomposition: one axis of a convolution, in a form that serves the transposed one too.
//
// The outputs of a transposed convolution whose positions are equal modulo the stride form a phase. They all
// use the same few taps, so a phase is an ordinary convolution, and no inserted zero is ever multiplied.
// An ordinary convolution has one phase.
//
// Constants: T, RANK, TRANSPOSED.
#pragma once

#include "conv/window.cuh"

// Widens an operand to the accumulator's type. Integers are unsigned, so that sums wrap around as in numpy.
template <class Operand>
__device__ inline auto to_accumulator(Operand x) {
  if constexpr (sizeof(Operand) == 1) {
    return u32(x);
  } else {
    return widen(x);
  }
}

using Accumulator = decltype(to_accumulator(T()));

// What lies outside the input: zero, or the zero point of 8-bit values.
class Padding {
 public:
  __device__ explicit Padding(const T* zero_point) : word(0) {
    if (sizeof(T) == 1 && zero_point) word = 0x01010101u * *reinterpret_cast<const u8*>(zero_point);
  }

  __device__ T element() const { return narrow<T>(word & 0xff); }
  __device__ uint4 vector() const { return {word, word, word, word}; }

 private:
  u32 word;
};

__device__ inline int phases_of(const Axis& axis) {
  return TRANSPOSED ? min(int(axis.stride), int(axis.output)) : 1;
}

// The outputs of the longest phase.
__device__ inline int count_of(const Axis& axis) {
  return TRANSPOSED ? ceil_div<u32>(axis.output, axis.stride) : int(axis.output);
}

// Tap j of the phase's output q is the input at `origin + q * stride + j * step`. Its weight is the one at
// `first_tap + j * period`.
struct AxisPhase {
  int index, origin, stride, step, taps, first_tap, period;

  __device__ static AxisPhase of(const Axis& axis, int phase) {
    const int taps = axis.taps, stride = axis.stride, dilation = axis.dilation, pad = axis.pad;
    if constexpr (!TRANSPOSED) return {0, -pad, stride, dilation, taps, 0, 1};
    int first = 0, period = 1;
    while (first < taps && (phase + pad - first * dilation) % stride != 0) ++first;
    if (first == taps) return {phase, 0, 1, 0, 0, 0, 1};
    while (period < taps && period * dilation % stride != 0) ++period;
    const int origin = (phase + pad - first * dilation) / stride;
    return {phase, origin, 1, -(period * dilation / stride), ceil_div(taps - first, period), first, period};
  }
};
