#include "mbarriers.h"

#include "control.h"
#include "forms.h"
#include "scheduler.h"
#include "shared_memory.h"

using shared_memory::Place;

namespace {

constexpr s64 COUNT_LIMIT = (1 << 20) - 1;  // of arrivals, and of bytes

Mbarrier table[MAX_MBARRIERS];

u32 table_size() { return agent_count - FIRST_MBARRIER_AGENT; }

Mbarrier* lookup(u64 address) {
  for (u32 i = 0; i < table_size(); i++) if (table[i].address == address) return table + i;
  return nullptr;
}

void release_bytes(Mbarrier& barrier, shared_memory::Stamp stamp) {
  shared_memory::reset(barrier.address, barrier.address + 8, stamp);
  barrier.valid = false;
}

void initialise(Warp& warp, const Instruction& in, Mask mask) {
  mbarriers::for_each_address(warp, in, 0, mask, [&](u64 address, Mask lanes) {
    u32 lane = __builtin_ctz(lanes), count = warp.row<u32>(in.operand[0])[lane];
    if (!count || count > COUNT_LIMIT) fault(warp, lane, "wrong count: an mbarrier for %u arrivals", count);
    const u8 opaque[8] = {0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff};
    shared_memory::write<8>(warp, lane, address, opaque, shared_memory::MBARRIER);
    Mbarrier* barrier = lookup(address);
    if (!barrier) {
      if (table_size() == MAX_MBARRIERS) fault(warp, lane, "so many mbarriers are not modelled");
      barrier = table + (agent_count++ - FIRST_MBARRIER_AGENT);
    }
    *barrier = {u32(barrier - table), u32(address), true, shared_memory::stamp_now(warp, lane), count, count};
  });
}

void invalidate(Warp& warp, const Instruction& in, Mask mask) {
  mbarriers::for_each_named(warp, in, 0, mask, [&](Mbarrier& barrier, Mask lanes) {
    u32 lane = __builtin_ctz(lanes);
    if (barrier.copies_in_flight) HAZARD(warp, lane, "an mbarrier is invalidated with copies in flight");
    release_bytes(barrier, shared_memory::stamp_now(warp, lane));
  });
}

s64 total(Warp& warp, u32 offset, Mask lanes) {
  s64 sum = 0;
  FOR_ACTIVE(lane, lanes) sum += warp.row<u32>(offset)[lane];
  return sum;
}

// Its operands are the phase that it returns, the arrivals, and the bytes to expect.
void arrive(Warp& warp, const Instruction& in, Mask mask) {
  order_warp(warp);
  mbarriers::for_each_named(warp, in, 0, mask, [&](Mbarrier& barrier, Mask lanes) {
    u32 first = __builtin_ctz(lanes), arrivals = min(total(warp, in.operand[1], lanes), COUNT_LIMIT + 1);
    barrier.contribute(warp, first);
    barrier.expect_bytes(warp, first, total(warp, in.operand[2], lanes));
    FOR_ACTIVE(lane, lanes) warp.row<u64>(in.operand[0])[lane] = barrier.phase;
    barrier.arrive(warp, first, arrivals);
  });
}

void observe(Warp& warp, u32 lane, Mbarrier& barrier) {
  if (warp.seen.of[barrier.agent()] < barrier.completed_at[1]) {
    HAZARD(warp, lane, "wrong parity: this wait for phase %u of the mbarrier at %s is not ordered after "
           "phase %u, and could pass before it", barrier.phase - 1, Place(barrier.address).words,
           barrier.phase - 2);
  }
  warp.seen.join(barrier.released);
  order_warp(warp);
  barrier.waited_at[warp.index] = block.clock;
}

void describe(Stall& stall, u32 number) {
  const Mbarrier& barrier = table[number];
  snprintf(stall.awaited, sizeof stall.awaited, "phase %u of the mbarrier at %s, which lacks %u of %u "
           "arrivals and %d bytes", barrier.phase, Place(barrier.address).words, barrier.pending,
           barrier.count, barrier.pending_bytes);
}

// `try_wait` sleeps until the phase completes. `test_wait` lets every other warp run, and returns false.
template <bool blocks>
void wait(Warp& warp, const Instruction& in, Mask mask) {
  mbarriers::for_each_named(warp, in, 0, mask, [&](Mbarrier& barrier, Mask lanes) {
    Mask passing = 0;
    FOR_ACTIVE(lane, lanes) {
      u32 parity = warp.row<u32>(in.operand[1])[lane];
      if (parity > 1) fault(warp, lane, "wrong parity: %u is neither 0 nor 1", parity);
      passing |= Mask{parity != barrier.phase % 2} << lane;
    }
    if (passing) observe(warp, __builtin_ctz(passing), barrier);
    Mask sleeping = lanes == passing || wait_has_expired(warp) ? 0 : lanes & ~passing;
    warp.write_predicate(in.operand[0], passing, blocks ? lanes & ~sleeping : lanes);
    if (!sleeping) return;
    warp.polls |= !blocks;
    sleep_at(warp, warp.pc - blocks, sleeping, {describe, barrier.number});
  });
}

}  // namespace

void Mbarrier::contribute(const Warp& warp, u32 lane) {
  if (warp.seen.of[agent()] < completed_at[0]) {
    HAZARD(warp, lane, "wrong count or parity: this use of the mbarrier at %s is not ordered after a wait "
           "for its phase %u, and could count toward that phase", Place(address).words, phase - 1);
  }
  gathered.join(warp.seen);
}

void Mbarrier::arrive(Warp& warp, u32 lane, u32 arrivals) {
  if (arrivals > pending) {
    HAZARD(warp, lane, "wrong count: %u arrivals at the mbarrier at %s, which lacks only %u of %u", arrivals,
           Place(address).words, pending, count);
  }
  pending -= min(arrivals, pending);
  complete_if_due(warp, lane);
  if (block.schedule == SCATTERED) yield(warp);
}

void Mbarrier::expect_bytes(const Warp& warp, u32 lane, s64 bytes) {
  if (bytes += pending_bytes; bytes > COUNT_LIMIT || bytes < -COUNT_LIMIT) {
    fault(warp, lane, "wrong count: an mbarrier cannot keep count of %ld bytes", bytes);
  }
  pending_bytes = bytes;
}

void Mbarrier::complete_if_due(const Warp& warp, u32 lane) {
  if (pending || pending_bytes > 0) return;
  if (pending_bytes || copies_in_flight) {
    HAZARD(warp, lane, "bulk copies bring bytes that phase %u of the mbarrier at %s did not expect", phase,
           Place(address).words);
  }
  for (u32 waiter = 0; waiter < block.warp_count; waiter++) {
    if (gathered.of[waiter] < waited_at[waiter]) {
      HAZARD(warp, lane, "wrong parity or count: phase %u of the mbarrier at %s completes without regard to "
             "warp %u, which could miss the phase before and hang", phase, Place(address).words, waiter);
    }
    waited_at[waiter] = 0;
  }
  completed_at[1] = completed_at[0];
  completed_at[0] = gathered.of[agent()] = tick(warp);
  released.join(gathered);
  pending = count;
  phase++;
  block.events++;
}

void mbarriers::begin_launch() { agent_count = FIRST_MBARRIER_AGENT; }

void mbarriers::begin_block() {
  for (u32 i = 0; i < table_size(); i++) if (table[i].valid) release_bytes(table[i], 0);
}

Mbarrier& mbarriers::find(const Warp& warp, u32 lane, u64 address) {
  Mbarrier* barrier = lookup(address);
  if (!barrier || !barrier->valid) {
    fault(warp, lane, "no mbarrier is initialised (or a barrier is missing) at %s", Place(address).words);
  }
  if (!shared_memory::happened_before(barrier->initialised, warp, lane)) {
    shared_memory::report_conflict(warp, lane, address, "an mbarrier's use", barrier->initialised, "write");
  }
  return *barrier;
}

void define_mbarrier_forms() {
  add_form("_mbarrier.init", "@ u32", initialise);
  add_form("_mbarrier.inval", "@", invalidate);
  add_form("_mbarrier.arrive", "=u64 @ u32 u32", arrive);
  add_form("_mbarrier.try_wait", "=pred @ u32", wait<true>);
  add_form("_mbarrier.test_wait", "=pred @ u32", wait<false>);
}
