// Programmatic dependent launch. Kernels still run one after another, but an access that could have run
// beside an earlier kernel is checked against that kernel's footprint, which driver/overlap.py keeps.
#pragma once
#include "machine.h"

namespace dependent_launch {

void begin_launch();
void end_block();

// Whether any access of these flags, by this warp, could run beside an earlier kernel.
inline bool may_overlap(const Warp& warp, u8 flags) {
  bool is_early = warp.live & ~warp.waited || flags & READ_ONLY_PATH;
  return is_early ? launch->earlier_count : launch->outlasting_count;
}

// Checks an access, and narrows the window around it to where the warp's other lanes need no check.
void check(const Warp&, u32 lane, u64 address, u32 bytes, bool write, u8 flags, Window&);

}  // namespace dependent_launch
