#include "dependent_launch.h"

#include "forms.h"

namespace {

// Ranges that were found free of conflicts, for reads and for writes. A kernel keeps to a few.
constexpr u32 REMEMBERED = 8;
Span known_free[2][REMEMBERED];
u32 found_count;

// Narrows `free` to the gap between spans that holds the access. False if the access touches a span.
bool narrow_to_gap(const Span* spans, u64 count, Span access, Span& free) {
  u64 low = 0, high = count;
  while (low < high) {
    u64 middle = (low + high) / 2;
    if (spans[middle].end <= access.begin) low = middle + 1;
    else high = middle;
  }
  if (low) free.begin = max(free.begin, spans[low - 1].end);
  if (low < count) free.end = min(free.end, spans[low].begin);
  return access.end <= free.end;
}

const char* explain(const Warp& warp, u32 lane, u32 earlier) {
  if (earlier < launch->outlasting_count) return "a kernel between them never runs griddepcontrol.wait";
  if (warp.waited >> lane & 1) return "ptxas may move ld.global.nc above griddepcontrol.wait";
  return "this thread has not run griddepcontrol.wait";
}

Span find_free(const Warp& warp, u32 lane, Span access, bool write, u32 earlier_count) {
  for (Span known : known_free[write]) {
    if (known.begin <= access.begin && access.end <= known.end) return known;
  }
  Span free = {0, ~u64{0}};
  for (u32 i = earlier_count; i--;) {
    const Footprint& other = launch->earlier[i];
    bool is_written = !narrow_to_gap(other.written, other.written_count, access, free);
    if (is_written || (write && !narrow_to_gap(other.read, other.read_count, access, free))) {
      fault(warp, lane, "dependent launch: %s at %#lx races with a %s by %.60s, %u launch%s back: %s",
            write ? "write" : "read", access.begin, is_written ? "write" : "read", other.kernel,
            launch->earlier_count - i, i + 1 == launch->earlier_count ? "" : "es", explain(warp, lane, i));
    }
  }
  if (earlier_count == launch->earlier_count) known_free[write][found_count++ % REMEMBERED] = free;
  return free;
}

void wait(Warp& warp, const Instruction&, Mask mask) {
  warp.waited |= mask;
  launch->has_waited = true;
}

// Any one thread signals for its block.
void signal(Warp& warp, const Instruction&, Mask mask) {
  launch->has_signalled_early |= (mask & ~warp.waited) != 0;
}

}  // namespace

void dependent_launch::begin_launch() { memset(known_free, 0, sizeof known_free); }

// A block that exits has signalled.
void dependent_launch::end_block() {
  Mask waited = 0;
  for (u32 w = 0; w < block.warp_count; w++) waited |= block.warps[w].waited;
  launch->has_signalled_early |= !waited;
}

void dependent_launch::check(const Warp& warp, u32 lane, u64 address, u32 bytes, bool write, u8 flags,
                             Window& window) {
  bool is_early = flags & READ_ONLY_PATH || !(warp.waited >> lane & 1);
  Span access = {address, address + bytes};
  u32 earlier_count = is_early ? launch->earlier_count : launch->outlasting_count;
  Span free = find_free(warp, lane, access, write, earlier_count);
  if (!is_early && warp.live & ~warp.waited) free = access;
  if (free.begin > window.begin) window.host += free.begin - window.begin, window.begin = free.begin;
  window.end = min(window.end, free.end);
}

void define_dependent_launch_forms() {
  add_form("griddepcontrol.wait", "", wait);
  add_form("griddepcontrol.launch_dependents", "", signal);
}
