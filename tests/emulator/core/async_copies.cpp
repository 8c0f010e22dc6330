#include "async_copies.h"

#include "banks.h"
#include "control.h"
#include "forms.h"
#include "global_memory.h"
#include "mbarriers.h"
#include "shared_memory.h"

namespace {

struct Copy {
  u32 address, bytes, lane, group;
};

List<Copy> copies[MAX_WARPS];
u32 open_group[MAX_WARPS][LANES];
// A warp's copies that have left its list. Whatever completes its later copies completes these too.
Seen landed[MAX_WARPS];

template <int N>
void copy_async(Warp& warp, const Instruction& in, Mask mask) {
  Source<u32> source_bytes(warp, in.operand[0]);
  Mask reading = 0;
  FOR_LANES(lane) reading |= Mask{source_bytes[lane] != 0} << lane;
  Addresses to(warp, in.address[0], mask, N), from(warp, in.address[1], mask & reading, N);
  count_bank_conflicts<N>(warp, to, mask);
  global_memory::Cursor cursor(warp, in);
  FOR_ACTIVE(lane, mask) {
    u8 value[N] = {};
    u32 bytes = source_bytes[lane];
    if (bytes > N) fault(warp, lane, "cp.async of %d bytes with a source size of %u", N, bytes);
    if (bytes == N) memcpy(value, cursor.read(lane, from.of[lane], N), N);
    else if (bytes) memcpy(value, cursor.read(lane, from.of[lane], bytes), bytes);
    shared_memory::write<N>(warp, lane, to.of[lane], value, shared_memory::IN_FLIGHT);
    copies[warp.index].add({u32(to.of[lane]), N, lane, open_group[warp.index][lane]});
  }
}

// Gives the warp's copies that `is_due` picks the stamp of `author(copy)`.
void land(const Warp& warp, auto is_due, auto author) {
  List<Copy>& list = copies[warp.index];
  size_t kept = 0;
  for (Copy copy : list) {
    if (is_due(copy)) {
      using namespace shared_memory;
      for (u32 i = 0; i < copy.bytes; i += 4) fill<4>(writer + copy.address + i, stamp_now(author(copy)));
    } else {
      list[kept++] = copy;
    }
  }
  list.count = kept;
}

void commit(Warp& warp, const Instruction&, Mask mask) {
  FOR_ACTIVE(lane, mask) open_group[warp.index][lane]++;
}

void await(Warp& warp, Mask mask, u32 groups_left) {
  auto is_due = [&](Copy copy) {
    return mask >> copy.lane & 1 && open_group[warp.index][copy.lane] - copy.group > groups_left;
  };
  land(warp, is_due, [&](Copy copy) { return warp.thread(copy.lane); });
  u32* times = landed[warp.index].of;
  times[warp.index] = tick(warp);
  if (groups_left) return;
  for (u32 a = FIRST_MBARRIER_AGENT; a < agent_count; a++) warp.seen.of[a] = max(warp.seen.of[a], times[a]);
}

// The mbarrier orders the copies, but not the stores that the warp has made since it last synchronised.
template <bool counts>
void arrive_after_copies(Warp& warp, const Instruction& in, Mask mask) {
  mbarriers::for_each_named(warp, in, 0, mask, [&](Mbarrier& barrier, Mask lanes) {
    u32 author = shared_memory::BY_CP_ASYNC + barrier.number;
    land(warp, [&](Copy copy) { return lanes >> copy.lane & 1; }, [&](Copy) { return author; });
    landed[warp.index].of[barrier.agent()] = tick(warp);
    barrier.contribute(warp, __builtin_ctz(lanes));
    barrier.gathered.join(landed[warp.index]);
    if (counts) barrier.arrive(warp, __builtin_ctz(lanes), __builtin_popcount(lanes));
  });
}

}  // namespace

void async_copies::begin_launch() {
  for (auto& list : copies) list.count = 0;
  memset(landed, 0, block.warp_count * sizeof(Seen));
}

void async_copies::begin_block() {
  for (u32 warp = 0; warp < block.warp_count; warp++) {
    for (Copy copy : copies[warp]) shared_memory::reset(copy.address, copy.address + copy.bytes);
    copies[warp].count = 0;
    landed[warp].reset();
  }
}

void define_async_copy_forms() {
  add_form("_cp.async.4", "@ @ u32", copy_async<4>);
  add_form("_cp.async.8", "@ @ u32", copy_async<8>);
  add_form("_cp.async.16", "@ @ u32", copy_async<16>);
  add_form("cp.async.commit_group", "", commit);
  add_form("cp.async.wait_group", "u32", [](Warp& warp, const Instruction& in, Mask mask) {
    await(warp, mask, warp.row<u32>(in.operand[0])[0]);
  });
  add_form("cp.async.wait_all", "", [](Warp& warp, const Instruction& in, Mask mask) {
    commit(warp, in, mask);
    await(warp, mask, 0);
  });
  // Without `.noinc` the instruction adds an expected arrival of its own, so the count is as it was.
  add_form("_cp.async.mbarrier.arrive", "@", arrive_after_copies<false>);
  add_form("_cp.async.mbarrier.arrive.noinc", "@", arrive_after_copies<true>);
}
