// mbarriers. Their state lives here, and the bytes in shared memory are only marked as taken.
//
// A wait names its phase by parity alone, so it is right only while the barrier is less than two phases
// from it. That is checked by what is ordered before what, and so holds whichever way the warps ran.
// A warp counts as one: any lane's arrival releases all the warp's accesses, and any lane's wait serves all.
#pragma once
#include "addresses.h"

struct Mbarrier {
  u32 number, address;
  bool valid;
  u32 initialised;  // the stamp of that write
  u32 count, pending, phase;
  s32 pending_bytes;
  u32 copies_in_flight;
  u32 completed_at[2];       // the last phase, and the one before
  u32 waited_at[MAX_WARPS];  // for the last phase
  Seen gathered, released;   // up to the current phase; up to the last

  u32 agent() const { return FIRST_MBARRIER_AGENT + number; }

  // Makes the current phase follow what the warp has seen. Every arrival and copy starts with this.
  void contribute(const Warp&, u32 lane);
  void arrive(Warp&, u32 lane, u32 arrivals);
  void expect_bytes(const Warp&, u32 lane, s64 bytes);
  void complete_if_due(const Warp&, u32 lane);
};

namespace mbarriers {

void begin_launch();
void begin_block();
Mbarrier& find(const Warp&, u32 lane, u64 address);

// Calls `visit(address, lanes)` for each address in shared memory that an operand gives.
void for_each_address(Warp& warp, const Instruction& in, int operand, Mask mask, auto visit) {
  Addresses at(warp, in.address[operand], mask, 8);
  at.by_space(in.space, mask, [&](u8 space, Mask left) {
    if (space != SHARED) fault(warp, __builtin_ctz(left), "an mbarrier lies outside shared memory");
    while (left) {
      u64 address = at.of[__builtin_ctz(left)];
      Mask lanes = 0;
      FOR_LANES(lane) lanes |= Mask{at.of[lane] == address} << lane;
      visit(address, lanes & left);
      left &= ~lanes;
    }
  });
}

void for_each_named(Warp& warp, const Instruction& in, int operand, Mask mask, auto visit) {
  for_each_address(warp, in, operand, mask, [&](u64 address, Mask lanes) {
    visit(find(warp, __builtin_ctz(lanes), address), lanes);
  });
}

}  // namespace mbarriers
