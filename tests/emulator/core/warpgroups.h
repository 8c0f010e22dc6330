// Warpgroups: four warps, from a multiple of four, that must run the same wgmma and setmaxnreg instructions.
// Each warp runs them on its own, and is checked against a log of what the first of the four did.
#pragma once
#include "machine.h"

namespace warpgroups {

void begin_block();
void end_block();

// The operands that all 128 threads must agree on.
struct Operands {
  u64 a, b, accumulates;
};

// Logs the instruction that a converged warp is in. Returns its time, which the four warps share.
u32 log(Warp&, Operands = {});

// Whether all four warps have run the instruction of that time. If not, this one tries again later.
// If so, it now follows each one's last synchronisation before that instruction.
bool all_reached(Warp&, u32 time);

}  // namespace warpgroups
