#include "bulk_copies.h"

#include "control.h"
#include "forms.h"
#include "global_memory.h"
#include "mbarriers.h"
#include "shared_memory.h"
#include "tensor_maps.h"

namespace {

constexpr u32 UNIT = 16;

struct Copy {
  u32 address, bytes;
  Mbarrier* barrier;
  u32 warp, lane, pc;
  u32 landed_at;

  // Runs `blame(warp)` as if the warp were still at this copy's instruction.
  void at_its_instruction(auto blame) const {
    Warp& issuer = block.warps[warp];
    u32 now_at = issuer.pc;
    issuer.pc = pc;
    blame(issuer);
    issuer.pc = now_at;
  }
};

List<Copy> copies;  // all of the block's
size_t landed;

// The source must lie within one tensor.
u32 checked_size(Warp& warp, const Instruction& in, u32 lane, u64 source) {
  u32 bytes = warp.row<u32>(in.operand[0])[lane];
  if (bytes % UNIT) fault(warp, lane, "a bulk copy of %u bytes, which is no multiple of 16", bytes);
  if (bytes) global_memory::find_window(warp, lane, source, bytes, false);
  return bytes;
}

void write_unit(Warp& warp, u32 lane, u64 at, const u8* value) {
  using namespace shared_memory;
  check_bounds(warp, lane, at, UNIT, "bulk copy");
  check_async_access<UNIT>(warp, lane, at, "bulk copy", false);
  write<UNIT>(warp, lane, at, value, BULK_IN_FLIGHT);
  check_async_overwrite<UNIT>(warp, lane, at);
}

// `write` fills the bytes. The mbarrier's address is the second operand, since an instruction holds only two.
void start(Warp& warp, const Instruction& in, u32 lane, u32 target, u32 bytes, auto write) {
  Mbarrier& barrier = mbarriers::find(warp, lane, warp.row<u32>(in.operand[1])[lane]);
  barrier.contribute(warp, lane);
  write();
  barrier.copies_in_flight++;
  copies.add({target, bytes, &barrier, warp.index, lane, warp.pc});
}

void copy(Warp& warp, const Instruction& in, Mask mask) {
  Addresses to(warp, in.address[0], mask, UNIT), from(warp, in.address[1], mask, UNIT);
  global_memory::Cursor cursor(warp, in);
  FOR_ACTIVE(lane, mask) {
    u32 bytes = checked_size(warp, in, lane, from.of[lane]);
    start(warp, in, lane, to.of[lane], bytes, [&] {
      for (u32 done = 0; done < bytes; done += UNIT) {
        write_unit(warp, lane, to.of[lane] + done, cursor.read(lane, from.of[lane] + done, UNIT));
      }
    });
  }
  if (block.schedule == SCATTERED) while (bulk_copies::land_oldest()) {}
}

TensorMap find_map(Warp& warp, u32 lane, u64 address) {
  u64 offset = address % WINDOW_BYTES;
  if (Addresses::space_of(address) != PARAM || offset + sizeof(TensorMap) > launch->parameter_bytes) {
    fault(warp, lane, "a tensor map is modelled only as a __grid_constant__ parameter");
  }
  TensorMap map;
  memcpy(&map, launch->parameters + offset, sizeof map);
  if (map.magic != TensorMap::MAGIC) fault(warp, lane, "the parameter is no tensor map");
  return map;
}

// To nearest, with ties to even.
u32 rounded_to_tf32(u32 bits) {
  if (bits << 1 > 0xff000000) return 0x7fffe000;
  return (bits + 0xfff + (bits >> 13 & 1)) & ~0x1fff;
}

// 16 bytes of a row from element `first` on, with zeros for what lies outside the tensor.
void read_unit(global_memory::Cursor& cursor, u32 lane, const TensorMap& map, u64 row, s64 first, u32* unit) {
  s64 bytes = row && first >= 0 ? min<s64>((map.sizes[0] - first) * map.element_bytes, UNIT) : 0;
  if (bytes > 0) memcpy(unit, cursor.read(lane, row + first * map.element_bytes, bytes), bytes);
  for (u32 i = 0; map.rounds_to_tf32 && i < UNIT / 4; i++) unit[i] = rounded_to_tf32(unit[i]);
}

// Its operands are the rank, the mbarrier, five coordinates and im2col's three offsets.
template <bool IM2COL>
void copy_tensor(Warp& warp, const Instruction& in, Mask mask) {
  constexpr u32 RANK = TensorMap::MAX_RANK, OFFSET_BITS[] = {0, 0, 0, 16, 8, 5};
  Addresses to(warp, in.address[0], mask, 128), maps(warp, in.address[1], mask, 64);
  global_memory::Cursor cursor(warp, in);
  FOR_ACTIVE(lane, mask) {
    const TensorMap map = find_map(warp, lane, maps.of[lane]);
    if (map.rank != warp.row<u32>(in.operand[0])[lane] || map.is_im2col != IM2COL) {
      fault(warp, lane, "the tensor map has another rank or mode than the copy");
    }
    s64 first[RANK], at[RANK], offsets[RANK] = {};
    for (u32 axis = 0; axis < RANK; axis++) {
      at[axis] = first[axis] = s32(warp.row<u32>(in.operand[2 + axis])[lane]);
    }
    if (first[0] * map.element_bytes % UNIT) fault(warp, lane, "a box starts on no multiple of 16 bytes");
    for (u32 axis = 1; IM2COL && axis + 1 < map.rank; axis++) {
      offsets[axis] = warp.row<u16>(in.operand[1 + RANK + axis])[lane];
      if (offsets[axis] >> OFFSET_BITS[map.rank]) fault(warp, lane, "an im2col offset is out of range");
      if (first[axis] < map.lower[axis - 1] || first[axis] > map.last_window(axis)) {
        fault(warp, lane, "an im2col copy starts outside its bounding box");
      }
    }
    u32 target = to.of[lane];
    start(warp, in, lane, target, map.rows() * map.row_bytes(), [&] {
      for (u32 row = 0; row < map.rows(); row++, map.advance(at, first)) {
        u64 source = map.row_address(at, offsets);
        for (u32 done = 0; done < map.row_bytes(); done += UNIT, target += UNIT) {
          u32 unit[UNIT / 4] = {};
          read_unit(cursor, lane, map, source, first[0] + done / map.element_bytes, unit);
          write_unit(warp, lane, map.swizzled(target), reinterpret_cast<u8*>(unit));
        }
      }
    });
  }
  if (block.schedule == SCATTERED) while (bulk_copies::land_oldest()) {}
}

void prefetch(Warp& warp, const Instruction& in, Mask mask) {
  Addresses from(warp, in.address[0], mask, UNIT);
  FOR_ACTIVE(lane, mask) checked_size(warp, in, lane, from.of[lane]);
}

}  // namespace

bool bulk_copies::land_oldest() {
  if (landed == copies.count) return false;
  Copy& copy = copies[landed++];
  Mbarrier& barrier = *copy.barrier;
  using namespace shared_memory;
  Stamp stamp = stamp_now(BY_BULK_COPY + barrier.number);
  for (u32 done = 0; done < copy.bytes; done += UNIT) fill<UNIT>(writer + copy.address + done, stamp);
  copy.landed_at = block.clock;
  barrier.copies_in_flight--;
  copy.at_its_instruction([&](Warp& warp) {
    barrier.expect_bytes(warp, copy.lane, -s64{copy.bytes});
    barrier.complete_if_due(warp, copy.lane);
  });
  return true;
}

void bulk_copies::begin_block() { copies.count = landed = 0; }

void bulk_copies::end_block() {
  for (size_t i = 0; i < copies.count; i++) {
    const Copy& copy = copies[i];
    bool awaited = false;
    for (u32 w = 0; i < landed && !awaited && w < block.warp_count; w++) {
      awaited = copy.landed_at < block.warps[w].seen.of[copy.barrier->agent()];
    }
    if (awaited) continue;
    copy.at_its_instruction([&](Warp& warp) {
      HAZARD(warp, copy.lane, "the block exits with this bulk copy in flight: no thread waits for it");
    });
    shared_memory::reset(copy.address, copy.address + copy.bytes);
  }
}

void define_bulk_copy_forms() {
  add_form("_cp.async.bulk", "@ @ u32 u32", copy);
  constexpr const char* TENSOR_OPERANDS = "@ @ u32 u32 s32 s32 s32 s32 s32 u16 u16 u16";
  add_form("_cp.async.bulk.tensor.tile", TENSOR_OPERANDS, copy_tensor<false>);
  add_form("_cp.async.bulk.tensor.im2col", TENSOR_OPERANDS, copy_tensor<true>);
  add_form("_cp.async.bulk.prefetch", "@ u32", prefetch);
}
