// Vectorized operand access for packed_map.cu: a thread runs its chain on several vectors of WIDTH elements.
//
// The host gives each operand's layout as a type. So no access checks its alignment, and no branch keeps one
// load from starting before another has ended. Offsets have 32 bits.
//
// Needs: WIDTH, and HAS_WHOLE_PACKS, which says that no vector reaches from one row into the next.
#pragma once

#include "common/divmod.cuh"
#include "elementwise/chain.cuh"

// Aligned, at the flat index itself.
template <class T, int AXES>
struct Dense : Strided<T, AXES> {};
// Aligned, and contiguous along the last axis.
template <class T, int AXES>
struct Contiguous : Strided<T, AXES> {};
// Broadcast along the last axis.
template <class T, int AXES>
struct Repeated : Strided<T, AXES> {};

// W elements in all: whole packs that are a block's threads apart, or else a single element.
template <int AXES, int W>
struct Packs {
  static constexpr int count = W, N = W < WIDTH ? 1 : WIDTH;

  const FastDivmod* extents;
  u32 first, last;  // flat indices. A pack past the last one reads that one's operands, and writes nothing.

  template <template <class, int> class Operand, class T>
  __device__ Pack<T, W> load(const Operand<const T, AXES>& operand) const {
    Pack<T, W> all;
#pragma unroll
    for (int k = 0; k < W / N; ++k) {
      const Pack<T, N> pack = read(operand, min(start_of(k), last));
#pragma unroll
      for (int i = 0; i < N; ++i) all[k * N + i] = pack[i];
    }
    return all;
  }

  template <template <class, int> class Operand, class T>
  __device__ void store(const Operand<T, AXES>& operand, const Pack<T, W>& all) const {
#pragma unroll
    for (int k = 0; k < W / N; ++k) {
      Pack<T, N> pack;
#pragma unroll
      for (int i = 0; i < N; ++i) pack[i] = all[k * N + i];
      if (k == 0 || start_of(k) <= last) write(operand, start_of(k), pack);
    }
  }

 private:
  __device__ u32 start_of(int k) const { return first + k * blockDim.x * N; }

  template <class T>
  __device__ T* locate(const Dense<T, AXES>& operand, u32 index) const {
    return operand.data.once() + index;
  }

  // Of element `i` of the pack at `index`.
  template <class T>
  __device__ T* locate(const Strided<T, AXES>& operand, u32 index, int i = 0) const {
    int offset = HAS_WHOLE_PACKS ? i * int(operand.strides[AXES - 1].once()) : 0;
    if (!HAS_WHOLE_PACKS) index += i;
#pragma unroll
    for (int axis = AXES - 1; axis > 0; --axis) {
      offset += extents[axis].divmod(index) * int(operand.strides[axis].once());
    }
    return operand.data.once() + int(offset + index * int(operand.strides[0].once()));
  }

  template <template <class, int> class Operand, class T>
  __device__ Pack<T, N> read(const Operand<const T, AXES>& operand, u32 index) const {
    using Class = Operand<const T, AXES>;
    Pack<T, N> pack;
    if constexpr (is_same<Class, Strided<const T, AXES>> || is_same<Class, Repeated<const T, AXES>>) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        pack[i] = *locate(operand, index, is_same<Class, Strided<const T, AXES>> * i);
      }
    } else {
      pack = *reinterpret_cast<const Pack<T, N>*>(locate(operand, index));
    }
    return pack;
  }

  template <template <class, int> class Operand, class T>
  __device__ void write(const Operand<T, AXES>& operand, u32 index, const Pack<T, N> pack) const {
    if constexpr (is_same<Operand<T, AXES>, Strided<T, AXES>>) {
#pragma unroll
      for (int i = 0; i < N; ++i) *locate(operand, index, i) = pack[i];
    } else {
      *reinterpret_cast<Pack<T, N>*>(locate(operand, index)) = pack;
    }
  }
};
