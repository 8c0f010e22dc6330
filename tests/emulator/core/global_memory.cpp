#include "global_memory.h"

#include <sys/mman.h>

namespace global_memory {
namespace {

// One warp's writes between two synchronisations.
struct Batch {
  enum State : u8 { UNFENCED, FENCED, PUBLISHED };
  u32 block, warp, time;
  bool coherent;
  State state;
  u32 fencing_warp, fence_time;
};

constexpr u32 BY_ATOMIC = 0;  // in place of a batch
constexpr size_t BUCKETS = 1 << 16, SHADOW_BYTES = 64ull << 30, RESIDENT_SHADOW_BYTES = 64 << 20;

List<Window> windows;
List<Page*> pages;
Page* buckets[BUCKETS];
u8* shadow;
size_t shadow_used;

List<Batch> batches;
size_t first_unpublished;  // of the running block's batches
u32 open_batch[MAX_WARPS];
bool block_signalled, block_acquired;

void* allocate_shadow(size_t bytes) {
  shadow_used += bytes;
  return shadow + shadow_used - bytes;
}

bool precedes(u32 other_warp, u32 time, const Warp& warp) {
  return other_warp == warp.index || time < warp.seen.of[other_warp];
}

u32 current_batch(const Warp& warp, bool coherent) {
  u32& open = open_batch[warp.index];
  if (!open || batches[open].time < warp.seen.of[warp.index] || batches[open].coherent != coherent) {
    open = batches.count;
    batches.add({block.serial, warp.index, block.clock, coherent});
  }
  return open;
}

// Calls `check` with the batch that wrote each of these bytes, if one did.
template <class Check>
void for_writers(const Page& page, u64 address, u32 bytes, Check check) {
  u32 last = BY_ATOMIC;
  for (u64 at = address % PAGE_BYTES, end = at + bytes; at < end; at++) {
    if (!(page.written[at / 64] >> at % 64 & 1) || page.writer[at] == last) continue;
    if ((last = page.writer[at]) != BY_ATOMIC) check(batches[last]);
  }
}

void check_ordered(const Warp& warp, u32 lane, const Batch& batch, u64 address, const char* access) {
  if (batch.block == block.serial) {
    if (precedes(batch.warp, batch.time, warp)) return;
    HAZARD(warp, lane, "missing barrier: %s at %#lx races with a write by warp %u", access, address,
           batch.warp);
  }
  if (!block_signalled) {
    HAZARD(warp, lane, "race between blocks: %s at %#lx, which another block writes", access, address);
  }
  if (batch.state != Batch::PUBLISHED) {
    HAZARD(warp, lane, "missing fence: %s at %#lx, which another block wrote without a __threadfence "
           "between that write and its atomic operation", access, address);
  }
}

// Appends a page's marked bytes, and returns their number.
u64 add_spans(List<Span>& spans, const Page& page, const u64* marks) {
  u64 total = 0;
  for (u64 word = 0; word < PAGE_WORDS; word++) {
    total += __builtin_popcountll(marks[word]);
    for (u64 bits = marks[word], base = page.number * PAGE_BYTES + 64 * word; bits;) {
      u64 carried = bits + (bits & -bits);  // clears the lowest run of ones, and sets the bit after it
      Span run = {base + __builtin_ctzll(bits), base + (carried ? __builtin_ctzll(carried) : 64)};
      if (spans.count && spans[spans.count - 1].end == run.begin) spans[spans.count - 1].end = run.end;
      else spans.add(run);
      bits &= carried;
    }
  }
  return total;
}

}  // namespace

Window find_window(const Warp& warp, u32 lane, u64 address, u32 bytes, bool write) {
  for (const Window& known : windows) {
    bool inside = address >= known.begin && address < known.end && bytes <= known.end - address;
    if (inside && (known.writable || !write)) return known;
  }
  Window found;
  if (!launch->find_window(address, bytes, write, &found)) fault(warp, lane, "refused access");
  return windows.add(found);
}

Page* find_page(u64 number) {
  Page*& bucket = buckets[number % BUCKETS];
  Page* page = bucket;
  while (page && page->number != number) page = page->next;
  if (!page) {
    page = static_cast<Page*>(allocate_shadow(sizeof(Page)));
    *page = {number, bucket, block.serial};
    pages.add(bucket = page);
  } else if (page->last_block != block.serial) {
    for (u64 i = 0; i < PAGE_WORDS; i++) page->read_by_earlier_blocks[i] |= page->read[i];
    page->last_block = block.serial;
  }
  return page;
}

void check_read_of_written(const Warp& warp, u32 lane, const Page& page, u64 address, u32 bytes, u8 flags) {
  if (flags & READ_ONLY_PATH) {
    fault(warp, lane, "ld.global.nc at %#lx, which this launch has written", address);
  }
  for_writers(page, address, bytes, [&](const Batch& batch) {
    bool is_flag = batch.coherent && flags & COHERENT && !block_signalled;
    if (is_flag) return;
    check_ordered(warp, lane, batch, address, "read");
    if (batch.block != block.serial && !block_acquired && !(flags & COHERENT)) {
      HAZARD(warp, lane, "missing fence: read of another block's write at %#lx may hit a stale cache line; "
             "put a __threadfence after the atomic operation, or use ld.cg", address);
    }
  });
}

void Cursor::mark_written(u64 address, u32 bytes, u32 batch) {
  if (!page->writer) page->writer = static_cast<u32*>(allocate_shadow(PAGE_BYTES * sizeof(u32)));
  page->written[address / 64 % PAGE_WORDS] |= byte_bits(address, bytes);
  for (u32 i = 0; i < bytes; i++) page->writer[address % PAGE_BYTES + i] = batch;
}

void Cursor::write(u32 lane, u64 address, u32 bytes, const u8* value) {
  u8* host = locate(lane, address, bytes, true);
  if (window.on_device) {
    u64 word = address / 64 % PAGE_WORDS, bits = byte_bits(address, bytes);
    bool touched = (page->written[word] | page->read_by_earlier_blocks[word]) & bits;
    // Storing the value that is already there can change nobody's result.
    if (touched && !(flags & COHERENT) && memcmp(host, value, bytes)) {
      for_writers(*page, address, bytes, [&](const Batch& batch) {
        check_ordered(warp, lane, batch, address, "write");
      });
      if (page->read_by_earlier_blocks[word] & bits && !block_signalled) {
        HAZARD(warp, lane, "race between blocks: write at %#lx, which another block reads", address);
      }
    }
    mark_written(address, bytes, current_batch(warp, flags & COHERENT));
  }
  memcpy(host, value, bytes);
}

u8* Cursor::update_atomically(u32 lane, u64 address, u32 bytes) {
  u8* host = locate(lane, address, bytes, true);
  if (window.on_device) {
    read(lane, address, bytes);
    mark_written(address, bytes, BY_ATOMIC);
  }
  return host;
}

void fence(const Warp& warp) {
  for (size_t i = first_unpublished; i < batches.count; i++) {
    Batch& batch = batches[i];
    if (batch.state == Batch::UNFENCED && precedes(batch.warp, batch.time, warp)) {
      batch.state = Batch::FENCED;
      batch.fencing_warp = warp.index;
      batch.fence_time = block.clock;
    }
  }
  open_batch[warp.index] = 0;
  block_acquired |= block_signalled;
}

void signal(const Warp& warp) {
  for (size_t i = first_unpublished; i < batches.count; i++) {
    Batch& batch = batches[i];
    if (batch.state == Batch::FENCED && precedes(batch.fencing_warp, batch.fence_time, warp)) {
      batch.state = Batch::PUBLISHED;
    }
    if (i == first_unpublished && batch.state == Batch::PUBLISHED) first_unpublished++;
  }
  block_signalled = true;
}

void begin_launch() {
  if (!shadow) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    shadow = static_cast<u8*>(mmap(nullptr, SHADOW_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0));
    if (shadow == MAP_FAILED) give_up("cannot reserve address space for the shadow memory");
  }
  windows.count = batches.count = 0;
  batches.add({});  // reserves the index BY_ATOMIC
}

void begin_block() {
  first_unpublished = batches.count;
  memset(open_batch, 0, sizeof open_batch);
  block_signalled = block_acquired = false;
}

void end_launch() {
  qsort(pages.items, pages.count, sizeof(Page*), [](const void* a, const void* b) {
    return (*static_cast<Page* const*>(a))->number < (*static_cast<Page* const*>(b))->number ? -1 : 1;
  });
  static List<Span> read, written;
  read.count = written.count = 0;
  for (Page* page : pages) {
    launch->bytes_read += add_spans(read, *page, page->read);
    if (page->writer) launch->bytes_written += add_spans(written, *page, page->written);
    buckets[page->number % BUCKETS] = nullptr;
  }
  launch->read_spans = read.items, launch->read_count = read.count;
  launch->written_spans = written.items, launch->written_count = written.count;
  if (shadow_used > RESIDENT_SHADOW_BYTES) {
    madvise(shadow + RESIDENT_SHADOW_BYTES, shadow_used - RESIDENT_SHADOW_BYTES, MADV_DONTNEED);
  }
  pages.count = shadow_used = 0;
}

}  // namespace global_memory
