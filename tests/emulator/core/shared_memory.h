// Shared memory. Each byte remembers who wrote and read it last, and when, so that a missing barrier is
// found whichever way the warps happened to run.
#pragma once
#include "machine.h"

namespace shared_memory {

// The block's clock, above an author: a thread, or a kind of copy plus the mbarrier that it completed on.
using Stamp = u32;
constexpr int AUTHOR_BITS = 11;
constexpr u32 BY_CP_ASYNC = 1024, BY_BULK_COPY = BY_CP_ASYNC + 512;
// In place of a writer: awaiting a cp.async, or a bulk copy; part of an mbarrier; in no variable.
constexpr Stamp IN_FLIGHT = ~0u, BULK_IN_FLIGHT = ~1u, MBARRIER = ~2u, OUTSIDE = ~3u;
constexpr u32 CLOCK_LIMIT = (1 << (32 - AUTHOR_BITS)) - 2;

alignas(64) inline u8 data[SHARED_BYTES];
// Two readers are enough: a writer that is one of them still conflicts with the other.
alignas(64) inline Stamp writer[SHARED_BYTES], reader[SHARED_BYTES], other_reader[SHARED_BYTES];
// For each 16 bytes, the time of each warpgroup's last wgmma that read them.
alignas(64) inline u32 wgmma_reads[SHARED_BYTES / 16][MAX_WARPGROUPS];
inline bool has_wgmma_reads;
inline u32 static_end, block_start;

inline u32 time_of(Stamp stamp) { return stamp >> AUTHOR_BITS; }
inline u32 author_of(Stamp stamp) { return stamp & ((1 << AUTHOR_BITS) - 1); }
inline Stamp stamp_now(u32 author) { return block.clock << AUTHOR_BITS | author; }
inline Stamp stamp_now(const Warp& warp, u32 lane) { return stamp_now(warp.thread(lane)); }
inline bool is_written(Stamp stamp) { return time_of(stamp) >= block_start; }

inline u32 agent_of(Stamp stamp) {
  u32 author = author_of(stamp);
  return author < BY_CP_ASYNC ? author / LANES : (FIRST_MBARRIER_AGENT + author) % MAX_AGENTS;
}

inline bool happened_before(Stamp stamp, const Warp& warp, u32 lane) {
  return time_of(stamp) < warp.seen.of[agent_of(stamp)] || author_of(stamp) == warp.thread(lane);
}

// A faster form for a reader's stamp, whose author is always a thread.
inline bool was_read_before(Stamp stamp, const Warp& warp, u32 lane) {
  return time_of(stamp) < warp.seen.of[author_of(stamp) / LANES] || author_of(stamp) == warp.thread(lane);
}

// The same for the warp's wgmma and bulk copies, which go through the async proxy.
inline bool reached_async_proxy(Stamp stamp, const Warp& warp) {
  const u32* times = author_of(stamp) >= BY_BULK_COPY ? warp.seen.of : warp.seen.fenced;
  return time_of(stamp) < times[agent_of(stamp)];
}

// Whether N bytes share one history, as they nearly always do, so that checking the first checks them all.
template <int N, class... Stamps>
bool uniform(const Stamps*... stamps) {
  return !__builtin_reduce_or(((vector_at<N>(stamps) ^ stamps[0]) | ...));
}

template <int N>
void fill(Stamp* stamps, Stamp stamp) {
  for (int i = 0; i < N; i++) stamps[i] = stamp;
}

// Describes an address for a fault's message.
struct Place {
  char words[48];
  explicit Place(u64 address);
};

[[noreturn, gnu::cold]] void report_outside(const Warp&, u32 lane, u64 address, const char* access);
[[gnu::cold]] void report_conflict(const Warp&, u32 lane, u64 address, const char* access, Stamp,
                                   const char* earlier_access);
[[gnu::cold]] void report_to_async_proxy(const Warp&, u32 lane, u32 address, const char* access);
[[gnu::cold]] void report_wgmma_read(const Warp&, u32 lane, u32 address);

inline void check_bounds(const Warp& warp, u32 lane, u64 address, u32 bytes, const char* access) {
  u32 base = launch->dynamic_shared_base;
  u64 end = address < base ? static_end : base + launch->dynamic_shared_bytes;
  if (address >= end || bytes > end - address) report_outside(warp, lane, address, access);
}

template <int N> void note_read_of_halves(const Warp&, u32 lane, u32 at);

template <int N>
[[gnu::always_inline]] inline void note_read(const Warp& warp, u32 lane, u32 at) {
  if constexpr (N > 1) {
    if (!uniform<N>(writer + at, reader + at)) [[unlikely]] return note_read_of_halves<N>(warp, lane, at);
  }
  if (writer[at] >= OUTSIDE || !is_written(writer[at]) || !happened_before(writer[at], warp, lane)) {
    report_conflict(warp, lane, at, "read", writer[at], "write");
  }
  Stamp earlier = reader[at];
  if (was_read_before(earlier, warp, lane)) {
    fill<N>(reader + at, stamp_now(warp, lane));
  } else if (author_of(earlier) / LANES == warp.index) {
    // A reader in another warp takes more to order, so a lane of this one must not displace it.
    if (was_read_before(other_reader[at], warp, lane)) fill<N>(other_reader + at, stamp_now(warp, lane));
  } else {
    fill<N>(other_reader + at, earlier);
    fill<N>(reader + at, stamp_now(warp, lane));
  }
}

template <int N>
[[gnu::noinline]] void note_read_of_halves(const Warp& warp, u32 lane, u32 at) {
  note_read<N / 2>(warp, lane, at);
  note_read<N / 2>(warp, lane, at + N / 2);
}

template <int N>
void check_write(const Warp& warp, u32 lane, u32 at, const u8* value) {
  if constexpr (N > 1) {
    if (!uniform<N>(writer + at, reader + at, other_reader + at)) [[unlikely]] {
      check_write<N / 2>(warp, lane, at, value);
      return check_write<N / 2>(warp, lane, at + N / 2, value + N / 2);
    }
  }
  // Threads may all store one value in one place.
  if (!happened_before(writer[at], warp, lane) &&
      ((writer[at] >= OUTSIDE && writer[at] != IN_FLIGHT) || memcmp(data + at, value, N))) {
    report_conflict(warp, lane, at, "write", writer[at], "write");
  }
  if (!was_read_before(reader[at], warp, lane)) report_conflict(warp, lane, at, "write", reader[at], "read");
  if (!was_read_before(other_reader[at], warp, lane)) {
    report_conflict(warp, lane, at, "write", other_reader[at], "read");
  }
}

template <int N>
[[gnu::always_inline]] inline u8* read(const Warp& warp, u32 lane, u64 address) {
  check_bounds(warp, lane, address, N, "read");
  note_read<N>(warp, lane, address);
  return data + address;
}

template <int N>
[[gnu::always_inline]] inline void write(const Warp& warp, u32 lane, u64 address, const u8* value,
                                         Stamp stamp) {
  check_bounds(warp, lane, address, N, "write");
  if (has_wgmma_reads) {
    auto finished = vector_at<MAX_WARPGROUPS>(warp.seen.of + FIRST_WGMMA_AGENT);
    if (__builtin_reduce_or(vector_at<MAX_WARPGROUPS>(wgmma_reads[address / 16]) > finished)) {
      report_wgmma_read(warp, lane, address);
    }
  }
  check_write<N>(warp, lane, address, value);
  fill<N>(writer + address, stamp);
  memcpy(data + address, value, N);
}

// Checks that the last writes to these bytes are ordered before an access through the async proxy.
template <int N>
void check_async_access(const Warp& warp, u32 lane, u32 at, const char* access, bool needs_data) {
  if constexpr (N > 1) {
    if (!uniform<N>(writer + at)) [[unlikely]] {
      check_async_access<N / 2>(warp, lane, at, access, needs_data);
      return check_async_access<N / 2>(warp, lane, at + N / 2, access, needs_data);
    }
  }
  if (is_written(writer[at]) ? !reached_async_proxy(writer[at], warp) : needs_data) {
    report_to_async_proxy(warp, lane, at, access);
  }
}

// The same for the last reads, which a bulk copy could otherwise overtake.
template <int N>
void check_async_overwrite(const Warp& warp, u32 lane, u32 at) {
  if constexpr (N > 1) {
    if (!uniform<N>(reader + at, other_reader + at)) [[unlikely]] {
      check_async_overwrite<N / 2>(warp, lane, at);
      return check_async_overwrite<N / 2>(warp, lane, at + N / 2);
    }
  }
  if (!reached_async_proxy(reader[at], warp) || !reached_async_proxy(other_reader[at], warp)) {
    HAZARD(warp, lane, "missing fence.proxy.async: bulk copy at %s follows a load with no such fence between "
           "them, and could overtake it", Place(at).words);
  }
}

// The 16 bytes at `at`, for a wgmma of the given time.
[[gnu::always_inline]] inline const u8* read_for_wgmma(const Warp& warp, u32 at, u32 time) {
  check_bounds(warp, 0, at, 16, "wgmma's read");
  Stamp stamp = writer[at];
  if (!uniform<16>(writer + at) || !is_written(stamp) || !reached_async_proxy(stamp, warp)) [[unlikely]] {
    check_async_access<16>(warp, 0, at, "wgmma's read", true);
  }
  u32& last = wgmma_reads[at / 16][warp.index / WARPGROUP];
  last = max(last, time);
  return data + at;
}

// Gives bytes a writer, and no readers.
void reset(u64 begin, u64 end, Stamp written = 0);

void begin_launch();
void begin_block();

}  // namespace shared_memory
