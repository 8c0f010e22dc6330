// The inputs of a reduction: a dense tensor, its (value, index) keys for argmax and argmin, or a fused
// elementwise prologue.
//
// Each is [outer, length, inner], and gives lines along its middle axis. A line's `load<W>(k)` has W
// neighbours, which lie along the line if inner = 1, and otherwise across it.
#pragma once

#include "common/divmod.cuh"
#include "common/sort_keys.cuh"
#include "elementwise/chain.cuh"

template <class Element>
struct Stored {
  Ptr<const Element> data;

  struct Line {
    const Element* first;
    i64 stride;

    template <int W>
    __device__ Pack<Element, W> load(i64 k) const {
      return *reinterpret_cast<const Pack<Element, W>*>(first + k * stride);
    }
  };

  __device__ Line line(i64 outer, i64 start, i64 column, i64 length, i64 inner) const {
    return {data.once() + (outer * length + start) * inner + column, inner};
  }
};

// Each element's key above its position, so that reducing these finds the position of an extreme. The least
// is that of the first extreme, or with LAST the greatest is that of the last.
template <class Element, bool SEEKS_MAX, bool LAST>
struct Ranked {
  Stored<Element> stored;

  struct Line {
    typename Stored<Element>::Line elements;
    u32 start;

    template <int W>
    __device__ Pack<u64, W> load(i64 k) const {
      const Pack<Element, W> pack = elements.template load<W>(k);
      Pack<u64, W> ranks;
#pragma unroll
      for (int i = 0; i < W; ++i) {
        const auto value = widen(pack[i]);
        const u32 merit = SEEKS_MAX || value != value ? key_of(value) : ~key_of(value);
        ranks[i] = u64(LAST ? merit : ~merit) << 32 | (start + u32(k) + (elements.stride == 1 ? i : 0));
      }
      return ranks;
    }
  };

  __device__ Line line(i64 outer, i64 start, i64 column, i64 length, i64 inner) const {
    return {stored.line(outer, start, column, length, inner), u32(start)};
  }
};

// The chain's operands have the outer axis as two, so that they can repeat over a batch. Where W is above 1,
// the host has seen that each is broadcast, or comes in aligned packs, along the axis of the neighbours.
template <class Chain, int NEIGHBOUR_AXIS>
struct Computed {
  Chain chain;
  Size minor_outer;

  template <int RANK, int W>
  struct At {
    static constexpr int count = W;
    i64 coordinates[RANK];
    Pack<float, W>& result;

    template <class T>
    __device__ Pack<T, W> load(const Strided<const T, RANK>& operand) const {
      const T* address = operand.data.once();
#pragma unroll
      for (int axis = 0; axis < RANK; ++axis) address += coordinates[axis] * operand.strides[axis].once();
      if (W == 1 || operand.strides[NEIGHBOUR_AXIS].once()) {
        return *reinterpret_cast<const Pack<T, W>*>(address);
      }
      Pack<T, W> repeated;
#pragma unroll
      for (int i = 0; i < W; ++i) repeated[i] = *address;
      return repeated;
    }

    __device__ void store(const Strided<float, RANK>&, const Pack<float, W>& pack) const { result = pack; }
  };

  struct Line {
    const Chain& chain;
    i64 major, minor, start, column;

    template <int W>
    __device__ Pack<float, W> load(i64 k) const {
      Pack<float, W> pack;
      chain.run(At<4, W>{{major, minor, start + k, column}, pack}, nullptr);
      return pack;
    }
  };

  __device__ Line line(i64 outer, i64 start, i64 column, i64, i64) const {
    const i64 minor = divmod(outer, minor_outer.once());
    return {chain, outer, minor, start, column};
  }
};
