// Operand access for fused elementwise ops. The host generates them, with their operands, as a `Chain`:
//
//   struct Chain {
//     Strided<const f16, RANK> x0; Value<float> x1; ...; Strided<f16, RANK> result;
//     template <int W, class Sums> void run(const Position<RANK, W>& at, Sums sums) const;
//   };
//
// `run` loads each operand at a position, computes, and stores the result there. map.cu runs a chain over
// a whole tensor. A GEMM kernel runs one as its epilogue, with its accumulators as `sums`:
// W of them for each matmul. `run` is `load` and then `apply`, for a kernel that has work to put between
// them. Any class with the same `load`, `store` and `count` can be the position.
#pragma once

#include "common.cuh"
#include "elementwise/scalar.cuh"

// The coordinates of a vector of `count` elements along the last axis, at most WIDTH of them.
template <int RANK, int WIDTH>
struct Position {
  i64 coordinates[RANK];
  int count;

  template <class T, int AXES>
  __device__ Pack<T, WIDTH> load(const Strided<const T, AXES>& operand) const {
    return load_pack<WIDTH>(locate(operand), count, operand.strides[AXES - 1]);
  }

  template <class T>
  __device__ void store(const Strided<T, RANK>& operand, const Pack<T, WIDTH>& pack) const {
    store_pack(locate(operand), pack, count, operand.strides[RANK - 1]);
  }

  // An operand with fewer axes has the last ones.
  template <class T, int AXES>
  __device__ T* locate(const Strided<T, AXES>& operand) const {
    T* address = operand.data;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) address += coordinates[RANK - AXES + axis] * operand.strides[axis];
    return address;
  }
};

// Runs a GEMM's epilogue on the accumulators of one output element, and stores it.
template <class Epilogue, class Sum>
__device__ inline void apply_epilogue(const Epilogue& epilogue, i64 row, i64 column, const Sum* sums) {
  epilogue.run(Position<2, 1>{{row, column}, 1}, sums);
}
