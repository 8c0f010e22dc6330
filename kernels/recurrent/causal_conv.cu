// Causal depthwise convolution over time, whose state holds the earlier samples. A thread takes one channel
// for a stretch of positions, and neighbouring threads take neighbouring channels.
//
// A stretch is at least as long as the state, so only the first one reads it. That same thread then writes
// the next state, oldest sample first, which makes it safe to update the state in place.
//
// Needs: T, THREADS.

// One channel of one sequence, from a tensor that is indexed [sequence, position, channel].
template <class E>
struct Channel {
  E* data;
  i64 step;
  __device__ Channel(const Strided<E, 3>& tensor, i64 sequence, i64 channel)
      : data(static_cast<E*>(tensor.data) + sequence * tensor.strides[0] + channel * tensor.strides[2]),
        step(tensor.strides[1]) {}
  __device__ E& operator[](i64 position) const { return data[position * step]; }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    causal_conv(Strided<const T, 3> x_at, Strided<const T, 3> past_at, Strided<T, 3> y_at,
                Strided<T, 3> present_at, Ptr<const T> weight_at, Ptr<const T> bias_at, Size batch_size,
                Size sequence_length, Size channel_count, Size tap_count, Size held_count, i64 dilation,
                i64 stretch, int silu) {
  await_previous_kernel();
  const T* weight = weight_at;
  const T* bias = bias_at;
  const i64 length = sequence_length, channels = channel_count, taps = tap_count, held = held_count;
  const i64 stretches = max(ceil_div(length, stretch), i64(1));  // even no input has a next state
  const i64 tasks = batch_size * stretches * channels;

  for (i64 task = thread_index(); task < tasks; task += thread_count()) {
    const i64 channel = task % channels, start = task / channels % stretches * stretch;
    const i64 sequence = task / channels / stretches;
    const Channel<const T> x(x_at, sequence, channel), past(past_at, sequence, channel);
    const Channel<T> y(y_at, sequence, channel), present(present_at, sequence, channel);
    const auto sample = [&](i64 position) { return position < 0 ? past[held + position] : x[position]; };

    for (i64 position = start; position < min(start + stretch, length); ++position) {
      float sum = 0;
      for (i64 tap = 0; tap < taps; ++tap) {
        const i64 behind = (taps - 1 - tap) * dilation;
        sum += widen(weight[tap * channels + channel]) * widen(sample(position - behind));
      }
      if (bias) sum += widen(bias[channel]);
      y[position] = narrow<T>(silu ? sum / (1 + expf(-sum)) : sum);
    }
    if (start == 0) {
      for (i64 i = 0; i < held; ++i) present[i] = sample(length - held + i);
    }
  }
}
