// Copies up to PARTS strided tensors in one launch, such as the inputs of a concat into its output.
//
// Each part has a range of thread blocks of its own, in proportion to its size. It is copied as raw vectors
// of up to 16 bytes, whose width the host has chosen for that part. A thread has AT_ONCE loads in flight.
//
// Needs: THREADS, PARTS, RANK, AT_ONCE.

#include "common/divmod.cuh"
#include "indexing/vector_copy.cuh"

struct Part {
  Size source_at, target_at;
  Size sizes[RANK], source_strides[RANK], target_strides[RANK];  // in vectors
  Value<int> vector_bytes, first_block, blocks;

  template <class Vector>
  __device__ void run() const {
    const Vector* source = global_pointer<const Vector>(source_at);
    Vector* target = global_pointer<Vector>(target_at);
    FastDivmod by_size[RANK];
    i64 from[RANK], to[RANK], tasks = 1;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
      const i64 size = sizes[axis];
      by_size[axis] = size, tasks *= size, from[axis] = source_strides[axis], to[axis] = target_strides[axis];
    }
    const i64 threads = i64(blocks.value) * THREADS;
    await_previous_kernel();

    for (i64 first = thread_index() - i64(first_block.value) * THREADS; first < tasks;
         first += AT_ONCE * threads) {
      Vector values[AT_ONCE];
      i64 places[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        i64 rest = min(first + i * threads, tasks - 1), offset = 0;  // so that the load is unconditional
        places[i] = 0;
#pragma unroll
        for (int axis = RANK - 1; axis >= 0; --axis) {
          const i64 coordinate = axis ? by_size[axis].divmod(rest) : rest;
          offset += coordinate * from[axis], places[i] += coordinate * to[axis];
        }
        values[i] = source[offset];
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        if (first + i * threads < tasks) target[places[i]] = values[i];
      }
    }
  }
};

struct Parts {
  Part each[PARTS];
};

extern "C" __global__ void __launch_bounds__(THREADS) concat(const __grid_constant__ Parts parts) {
  int index = 0;
#pragma unroll
  for (int later = 1; later < PARTS; ++later) index += parts.each[later].first_block.value <= blockIdx.x;
  dispatch_vector_type(parts.each[index].vector_bytes.value, parts.each[index]);
}
