// Prefetches a fused epilogue's operands, by running its generated `Chain` at a position that only loads.
#pragma once

#include "elementwise/chain.cuh"

template <bool REACHES_L1>
struct EpiloguePrefetch {
  template <int RANK, int WIDTH>
  struct At : Position<RANK, WIDTH> {
    template <class Element, int AXES>
    __device__ Pack<Element, WIDTH> load(const Strided<const Element, AXES>& operand) const {
      if constexpr (REACHES_L1) {           // prefetch instructions stop at L2
        __shared__ volatile u8 sink[WARP];  // keeps the load alive
        sink[threadIdx.x % WARP] = *reinterpret_cast<const u8*>(this->locate(operand));
      } else {
        prefetch_to_l2(this->locate(operand));
      }
      return {};
    }

    template <class Element>
    __device__ void store(const Strided<Element, RANK>& result, const Pack<Element, WIDTH>&) const {
      prefetch_to_l2(this->locate(result));
    }
  };
};

using PrefetchToL1 = EpiloguePrefetch<true>;
using PrefetchToL2 = EpiloguePrefetch<false>;
