// The state of a running kernel. Blocks run one after another, each warp until it has to wait,
// and every instruction handles its 32 lanes at once.
#pragma once
#include "numbers.h"

constexpr int LANES = 32, MAX_WARPS = 32;
constexpr int WARPGROUP = 4, MAX_WARPGROUPS = MAX_WARPS / WARPGROUP;
using Mask = u32;  // a bit for each lane
constexpr Mask ALL_LANES = ~0u;

#define EXPORT extern "C" __attribute__((visibility("default")))
#define FOR_LANES(lane) for (int lane = 0; lane < LANES; lane++)
#define FOR_ACTIVE(lane, mask) \
  for (Mask rest = (mask), lane; rest && (lane = __builtin_ctz(rest), true); rest &= rest - 1)

struct Warp;
struct Instruction;
using Handler = void (*)(Warp&, const Instruction&, Mask);

// ---- What Python hands over; abi.py mirrors this section.

enum Space : u8 { GENERIC, GLOBAL, SHARED, LOCAL, PARAM };
enum Flag : u8 { COHERENT = 1, READ_ONLY_PATH = 2, ACQUIRE = 4, RELEASE = 8 };

// A generic address inside a window is `space * WINDOW_BYTES + offset`.
constexpr u64 WINDOW_BYTES = 1ull << 40;
constexpr u32 SHARED_BYTES = 324 << 10;  // with room for gaps between the variables

constexpr u32 UNGUARDED = 0, NO_TARGET = ~0u;

struct Address {
  u32 base, base_bytes;  // `base_bytes` is 0 where the address is a constant
  s64 offset;
};

struct Instruction {
  Handler run;
  u32 guard, guard_flip;
  u32 operand[14];  // offsets into the warp's registers, where immediates live too
  Address address[2];
  u32 target;
  u8 space, flags, rounding;
};

struct Span {
  u64 begin, end;
};

struct Constant {
  u32 offset, bytes;
  u64 bits;
};

// A range of global memory that this launch may use.
struct Window {
  u64 begin, end;
  u8* host;
  bool writable, on_device;
};

enum Order : u32 { BACKWARD, FORWARD, SCATTERED, ORDERS };

// The bytes of device memory that a kernel touched, as spans in order of address.
struct Footprint {
  const char* kernel;
  const Span *read, *written;
  u64 read_count, written_count;
};

// What a warp of a deadlocked block waits for.
struct Stall {
  u32 pc;
  char awaited[124];
};

struct Launch {
  const Instruction* code;
  const u32* register_lists;  // for instructions with more operands than an Instruction holds
  const Constant* constants;
  const Span* shared_variables;
  const u8* parameters;
  bool (*find_window)(u64 address, u32 bytes, bool write, Window*);
  u64* conflicts_at;  // the bank conflicts of each instruction
  // The kernels that may be running when this one starts. The first few may outlast its wait too.
  const Footprint* earlier;
  u32 earlier_count, outlasting_count;
  u32 code_count, constant_count, shared_variable_count, parameter_bytes;
  u32 register_bytes, local_bytes, dynamic_shared_base, dynamic_shared_bytes;
  u32 capability, registers_per_thread, waits_expire;
  u32 grid[3], block[3];
  Order order;

  u64 bytes_read, bytes_loaded, bytes_written, mma_instructions, bank_conflicts, wgmma_instructions;
  const Span *read_spans, *written_spans;  // its own footprint, valid until the next launch
  u64 read_count, written_count;
  u32 has_waited, has_signalled_early;
  u32 fault_pc, fault_block[3], fault_thread;
  char fault[256];
  Stall stalls[MAX_WARPS];
};

// ---- The interpreter's own state.

// Agents access memory: each warp, each warpgroup's wgmma, and the copies that complete on each mbarrier.
constexpr u32 FIRST_WGMMA_AGENT = MAX_WARPS, FIRST_MBARRIER_AGENT = FIRST_WGMMA_AGENT + MAX_WARPGROUPS;
constexpr u32 MAX_MBARRIERS = 216, MAX_AGENTS = FIRST_MBARRIER_AGENT + MAX_MBARRIERS;
inline u32 agent_count;  // so far in this launch

// A vector clock: what agent `a` did before time `of[a]` is ordered before the holder's next access.
// Up to `fenced[a]`, that order passes through a fence.proxy.async, and so holds for the async proxy too.
struct Seen {
  u32 of[MAX_AGENTS], fenced[MAX_AGENTS];

  static void raise(u32* times, const u32* others) {
    for (u32 a = 0; a < agent_count; a += 8) {
      auto later = __builtin_elementwise_max(vector_at<8>(times + a), vector_at<8>(others + a));
      memcpy(times + a, &later, sizeof later);
    }
  }
  void join(const Seen& other) { raise(of, other.of), raise(fenced, other.fenced); }
  void reset(u32 time = 0) {
    Vector<u32, 8> times = time;
    for (u32 a = 0; a < agent_count; a += 8) {
      memcpy(of + a, &times, sizeof times);
      memcpy(fenced + a, &times, sizeof times);
    }
  }
};

// Lanes that a branch has set aside.
struct Path {
  u32 pc;
  Mask lanes;
  bool blocked;  // at an instruction that needs more lanes
  Mask awaited;  // the lanes that must not exit instead of coming
  bool asleep;   // until another warp or a copy has done something
};

// Describes what a warp waits for, for a deadlock's message.
struct Awaited {
  void (*describe)(Stall&, u32 subject);
  u32 subject;
};

struct Warp {
  u8* registers;
  u8* local;
  u32 index, pc;
  Mask active, live;
  Mask waited;  // the lanes that have run griddepcontrol.wait

  Path parked[LANES];
  u32 parked_count, rejoin_pc;
  int barrier;  // the one it waits at, or -1
  Awaited awaited;
  u64 woke_at, expired_at;  // in the block's events
  bool yields, polls;
  Seen seen;

  u32 thread(u32 lane) const { return index * LANES + lane; }
  Mask& predicate(u32 offset) { return *reinterpret_cast<Mask*>(registers + offset); }
  template <class T>
  Storage<T>* row(u32 offset) {
    return reinterpret_cast<Storage<T>*>(registers + offset);
  }
  template <class T>
  void write(u32 offset, const Storage<T>* __restrict values, Mask mask) {
    Storage<T>* out = row<T>(offset);
    if (mask == ALL_LANES) {
      memcpy(out, values, LANES * sizeof *out);
      return;
    }
    using Eight = Vector<Storage<T>, 8>;
#pragma unroll
    for (int lane = 0; lane < LANES; lane += 8) {
      auto chosen = (Eight(mask) & Eight{1, 2, 4, 8, 16, 32, 64, 128} << lane) != 0;
      // Volatile, or this becomes a masked store, which AMD's processors take several times as long over.
      auto& words = *reinterpret_cast<volatile Eight*>(out + lane);  // rows start on cache lines
      Eight before = words;
      words = chosen ? vector_at<8>(values + lane) : before;
    }
  }
  void write_predicate(u32 offset, Mask values, Mask mask) {
    predicate(offset) = (predicate(offset) & ~mask) | (values & mask);
  }
};

struct Block {
  u32 serial;  // its place in the running order, from 1
  u32 index[3];
  u32 clock;  // ticks at every synchronisation
  u64 events;  // counts whatever may end a warp's sleep
  Order schedule;
  bool timed_out;  // a wait has expired in this launch
  u32 warp_count;
  Warp warps[MAX_WARPS];
};

inline Launch* launch;
inline Block block;

// Ends the launch, blaming the instruction that `warp` is in.
[[noreturn, gnu::format(printf, 3, 4), gnu::cold]] void fault(const Warp&, u32 lane, const char* format, ...);

// Reports a synchronisation fault, unless a wait has timed out, after which such faults are inevitable.
#define HAZARD(...) (block.timed_out ? void() : fault(__VA_ARGS__))

[[noreturn]] inline void give_up(const char* reason) {
  fprintf(stderr, "emulated GPU: %s\n", reason);
  abort();
}

// A growable array of plain data, since the core does without the C++ library.
template <class T>
struct List {
  T* items;
  size_t count, capacity;

  void reserve(size_t wanted) {
    if (wanted <= capacity) return;
    capacity = max(wanted, 2 * capacity);
    items = static_cast<T*>(realloc(items, capacity * sizeof(T)));
  }
  T& add(const T& item) {
    reserve(count + 1);
    return items[count++] = item;
  }
  T& operator[](size_t i) { return items[i]; }
  T* begin() { return items; }
  T* end() { return items + count; }
};
