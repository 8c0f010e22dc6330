// Moves packed weights to registers or shared memory. A format's header defines `PackedStep` and `Chunk`, and
// then includes this.
#pragma once

using WeightsArgument = Ptr<const PackedStep>;
using WeightsPointer = const PackedStep*;
static_assert(sizeof(PackedStep) == STEP_BYTES);

// Loads one lane's chunks of a weight column from global memory into registers.
class Column {
 public:
  __device__ Column(const WeightsArgument& argument, i64 column, u32 lane = lane_in_quad())
      : steps(argument + u64(column) / STRIP * ALL_STEPS), slot(u64(column) % STRIP * QUAD + lane) {}

  __device__ void prefetch(int step) const {
    if (!is_inside(step)) return;
    prefetch_to_l2(&steps[step].chunks[slot]);
    prefetch_to_l2(&steps[step].scales[slot % STEP_BLOCKS]);
  }

  // WITHIN promises that the chunk does not pass the end of the column, where it would read as zeros.
  template <bool WITHIN>
  __device__ Chunk load(i64 step) const {
    if (!WITHIN && !is_inside(step)) return {};
    return Chunk::with_scales(stream_chunk(&steps[step].chunks[slot]), steps[step], slot);
  }

 private:
  const PackedStep* steps;
  u32 slot;  // among the chunks of a `PackedStep`

  __device__ bool is_inside(int step) const { return step * STEP_K + slot % QUAD * CHUNK_K < K; }
};

// Copies the strip that holds a column to shared memory step by step, with each lane of a warp.
struct StripCopier {
  const Words* source;

  __device__ void start(const WeightsArgument& argument, i64 column, int step) {
    const PackedStep* const packed = argument + u64(column) / STRIP * ALL_STEPS + step;
    source = reinterpret_cast<const Words*>(packed) + threadIdx.x % WARP;
  }

  __device__ void copy(PackedStep& target, int /*step*/) {
    constexpr int PIECES = sizeof(PackedStep) / sizeof(Words);
    Words* const place = reinterpret_cast<Words*>(&target) + threadIdx.x % WARP;
#pragma unroll
    for (int first = 0; first < PIECES; first += WARP) {
      if (first + threadIdx.x % WARP < PIECES) copy_async(place + first, source + first);
    }
    source += PIECES;
  }
};

// STEPS steps of a strip in shared memory, which one bulk copy fills.
template <int STEPS>
struct StagedStrip {
  PackedStep steps[STEPS];

  // Calls `copy(target, source, bytes)` for `count` steps from `step` on, of the strip from `column` on.
  template <class Copy>
  __device__ void fill(WeightsPointer weights, u32 column, u32 /*last*/, int step, int count, Copy copy) {
    copy(steps, weights + u64(column / STRIP) * ALL_STEPS + step, count * sizeof(PackedStep));
  }

  __device__ Chunk chunk(int step) const { return Chunk::of_lane(steps[step]); }
};
