// The attention kernels' arguments, and `HeadContext`: the lengths, causal and window mask, and addresses of
// one KV head. gpurt/prims/attention/definition.py defines the letters and the lengths.
//
// Grouped-query attention packs the query heads of a KV head into one matrix, token by token, so that they
// share every read of the KV cache: row r is head r % group_size of token r / group_size.
//
// A KV cache holds every token unless it SLIDES. Then it holds the latest, so rows and positions here count
// from its first row before the call. Without HAS_CACHE, as in gpurt/prims/attention/dense.py, the keys and
// values are read directly from the inputs and nothing is appended.
//
// A PAGED cache is a pool of blocks, [blocks, block size, G, H], and is always updated in place. A batch
// entry is then a sequence, whose rows the block table finds, and whose new tokens are among the packed ones.
//
// Constants: T, WARPS, TILE_KEYS, HAS_CACHE, SLIDES, PAGED, NOWHERE; HEAD_DIM, and PADDED_DIM, to which zeros
// pad a head in shared memory and registers; Stored, IS_INT4 and IS_FLOAT8 for the elements of the cache.
#pragma once

#include "common.cuh"

constexpr int THREADS = WARPS * WARP;
constexpr int CHANNELS_PER_ELEMENT = IS_INT4 ? 2 : 1;
constexpr int STORED_DIM = HEAD_DIM / CHANNELS_PER_ELEMENT;
static_assert(NOWHERE >= 1 << 30);  // past every position

// The shuffle and the vote show the compiler that branches on their results do not divide a warp.
__device__ inline int warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0); }
__device__ inline bool warp_uniform(bool condition) { return __all_sync(ALL_LANES, condition); }

// A pointer, as the host passes it or once resolved.
template <class Number, class Element>
struct Address {
  Number bits;  // 0 for an absent operand
  __device__ bool exists() const { return bits != 0; }
  __device__ operator Element*() const { return global_pointer<Element>(bits); }
};

// A tensor of rank 4 whose last axis is contiguous.
template <class Number, class Element = T>
struct StridedRows {
  Address<Number, const Element> data;
  Number strides[3];
  __device__ const Element* at(int i, int j, int k) const {
    return data + (i * strides[0] + j * strides[1] + k * strides[2]);
  }
};

// The scales of a quantized cache, as [G, H].
template <class Number>
struct Scales {
  Address<Number, const float> data;
  Number strides[2];
  __device__ float at(int kv_head, int channel) const {
    return data[kv_head * strides[0] + channel * strides[1]];
  }
};

// Pointers, strides and sizes, which may change between CUDA graph replays. `Number` is `Size` as the host
// passes it, and `i64` once resolved.
template <class Number>
struct Operands {
  StridedRows<Number> query, key, value;
  StridedRows<Number, MaskElement> bias, fill;
  Scales<Number> key_scales, value_scales;
  Address<Number, const Stored> past_key, past_value;
  Address<Number, T> output;
  Address<Number, Stored> present_key, present_value;
  Address<Number, const i32> last, counts, lengths;
  Address<Number, const i64> positions;
  Address<Number, const T> cos, sin, sinks, query_weight, key_weight;
  Number batch, width, past_rows, rows, shortest, longest, offset;
  Number capacity;  // of a sliding cache, whose present may be a longer, staged one
};

// The operands that only a paged cache has. gpurt/prims/attention/block_table.py defines the arrays.
template <class Number>
struct Paging {
  Address<Number, const i32> starts, past_lengths, block_table, blocks_before, mapped_from;
  Number table_width, block_shift;    // a block has 2^block_shift rows
  Number fewest_tokens, most_tokens;  // this launch skips the sequences with fewer or more new tokens
  Number spare_slots;                 // see ragged_grid.cuh
};

template <class Number>
struct PagedOperands : Operands<Number> {
  Paging<Number> paging;
};

template <class Number>
using KernelOperands = Conditional<PAGED, PagedOperands<Number>, Operands<Number>>;

__device__ inline const Paging<i64>& paging_of(const Operands<i64>& x) {
  return static_cast<const PagedOperands<i64>&>(x).paging;
}

// The scalars that are fixed for a node.
struct Params {
  Value<i32> kv_heads, group_size;
  Value<u32> group_multiplier, group_shift;  // divide by the group size
  Value<i32> window_left, window_right;  // position p sees the keys from p - left to p + right
  Value<i32> rotary_pairs, interleaved;
  Value<i32> copies_keys, copies_values;  // the present cache is another buffer than the past
  Value<float> scale, softcap, query_epsilon, key_epsilon;
  Value<float> masked_row;  // the output of a fully masked row
  Check bad_lengths, bad_counts;
};

// Reads this run's operands into shared memory, one thread each, so that a block waits for the parameter
// block only once. It is safe before the previous kernel has ended.
__device__ inline const Operands<i64>& resolve_operands(const KernelOperands<Size>& operands) {
  __shared__ KernelOperands<i64> resolved;
  if (threadIdx.x < sizeof(resolved) / sizeof(i64)) {
    reinterpret_cast<i64*>(&resolved)[threadIdx.x] = reinterpret_cast<const Size*>(&operands)[threadIdx.x];
  }
  __syncthreads();
  return resolved;
}

// The KV cache of one head of one batch entry: [rows, H], or [H, rows] if it is transposed.
template <class Element, bool IS_PAGED = PAGED>
struct HeadCache {
  Element* data;
  int rows;
  i64 stride = STORED_DIM;  // of the rows, unless it is transposed
};

// One head of one sequence in a paged cache. A slot is a row of the whole pool.
template <class Element>
struct HeadCache<Element, true> {
  Element* data;  // the head in slot 0
  const i32* blocks;
  u32 block_shift, stride;
  int first_live;  // earlier rows lie before the window, and their blocks may be unmapped

  __device__ u32 slot_of(u32 row) const {
    return u32(blocks[row >> block_shift]) << block_shift | row & (1u << block_shift) - 1;
  }
  __device__ Element* in_slot(u32 slot) const { return data + u64(slot) * stride; }
};

struct QueryRow {
  int token, head;
};

struct KeyRange {
  int first, end;  // `first` starts a tile

  __device__ int tiles() const { return ceil_div(end - first, TILE_KEYS); }  // none if it is negative
};

// Which KV head of which batch entry a block works on, and its sequence lengths.
struct HeadExtent {
  int entry, kv_head;
  int end, count;   // T and Q
  int origin = 0;   // the true position of the past's first row
  int evicted = 0;  // how many rows the present drops from the front
};

// A KV head's lengths, with its mask and its addresses.
struct HeadContext : HeadExtent {
  const Operands<i64>& x;
  const Params& params;

  __device__ HeadContext(const Operands<i64>& x, const Params& params, const HeadExtent& extent)
      : HeadExtent(extent), x(x), params(params) {}

  __device__ HeadContext(const Operands<i64>& x, const Params& params, int entry, int kv_head)
      : HeadExtent{entry, kv_head}, x(x), params(params) {
    if constexpr (PAGED) {
      const Paging<i64>& paging = paging_of(x);
      const int tokens = paging.starts[entry + 1] - u32(paging.starts[entry]);
      end = paging.past_lengths[entry] + u32(tokens);
      count = int(paging.fewest_tokens) <= tokens && tokens <= int(paging.most_tokens) ? tokens : 0;
    } else if constexpr (HAS_CACHE) {
      end = x.last[entry] + 1u;
      count = x.counts.exists() ? x.counts[entry] : min(int(x.width), end);
    } else {
      end = x.lengths.exists() ? x.lengths[entry] : int(x.rows);
      count = x.width;
    }
    if constexpr (SLIDES) {
      origin = oldest_position(end - count);
      evicted = x.rows == x.capacity ? oldest_position(end) - origin : 0;
      end -= origin;
    }
  }

  // Checks the lengths of every batch entry, so that one bad length leaves all the KV caches unchanged.
  // A failure is reported only after the previous kernel has ended, whose own would be the likelier cause.
  __device__ bool lengths_are_valid() const {
    bool is_valid = true;
#pragma unroll 1
    for (int other = threadIdx.x; other < x.batch; other += blockDim.x) {
      is_valid &= check_lengths<false>(other);
    }
    if (__syncthreads_and(is_valid)) return true;
    await_previous_grid();
    if (blockIdx.x == 0 && threadIdx.x == 0) {  // a single reporter, so that the message and its value agree
#pragma unroll 1
      for (int other = 0; check_lengths<true>(other);) ++other;
    }
    return false;
  }

  // The position of the first new token.
  __device__ int start() const { return HAS_CACHE || x.lengths.exists() ? end - count : int(x.offset); }
  // The present cache takes the rows below kept() from the past, and new rows from there to filled().
  __device__ int kept() const { return appends() ? start() : end; }
  __device__ int filled() const {
    return appends() && !SLIDES && !PAGED && !x.counts.exists() ? start() + int(x.width) : end;
  }

  // Whether the past's rows have to be written again: to another buffer, or to other rows of their own.
  __device__ bool copies_keys() const { return MAY_COPY && (params.copies_keys.value || evicted); }
  __device__ bool copies_values() const { return MAY_COPY && (params.copies_values.value || evicted); }
  __device__ bool shifts_in_place() const {
    return evicted && !(params.copies_keys.value && params.copies_values.value);
  }

  __device__ HeadCache<const Stored> past_keys() const { return source(x.past_key, x.past_rows, x.key); }
  __device__ HeadCache<const Stored> past_values() const {
    return source(x.past_value, x.past_rows, x.value);
  }
  __device__ HeadCache<Stored> present_keys() const { return cache<Stored>(x.present_key, x.rows); }
  __device__ HeadCache<Stored> present_values() const { return cache<Stored>(x.present_value, x.rows); }
  // All the keys and values, once the new ones have been appended.
  __device__ HeadCache<const Stored> all_keys() const { return source(x.present_key, x.rows, x.key); }
  __device__ HeadCache<const Stored> all_values() const { return source(x.present_value, x.rows, x.value); }

  // The index along the first axis of Q, K, V and the output. If PAGED, that axis counts packed tokens.
  __device__ int input_entry() const { return PAGED ? paging_of(x).starts[entry] : entry; }
  // The tokens that have an output row, padding included.
  __device__ int stored_tokens() const { return PAGED ? count : int(x.width); }

  __device__ int real_rows() const { return count * params.group_size.value; }
  __device__ QueryRow query_row(u32 row) const {
    const int token = __umulhi(2 * row, params.group_multiplier.value) >> params.group_shift.value;
    return {token, (kv_head - token) * params.group_size.value + int(row)};
  }
  // A query row's position. Padding rows take the last real token's, so they read nothing more than it does.
  __device__ int position(int row) const { return start() + min(query_row(row).token, count - 1); }
  __device__ int last_position() const { return start() + count - 1; }
  __device__ int first_visible(int position) const { return max(position - params.window_left.value, 0); }
  __device__ int visible_end(int position) const {
    return min(position + params.window_right.value + 1, end);
  }

  // The KV tiles that are not fully masked for `rows` query rows from `first_row` on.
  __device__ KeyRange visible_keys(int first_row, int rows) const {
    return {first_visible(position(first_row)) / TILE_KEYS * TILE_KEYS,
            first_row < real_rows() ? visible_end(position(first_row + rows - 1)) : 0};
  }

  __device__ T* output(QueryRow row) const {
    const int heads = params.kv_heads.value * params.group_size.value;
    return x.output + ((input_entry() * (PAGED ? 1 : x.width) + row.token) * heads + row.head) * HEAD_DIM;
  }

 private:
  static constexpr bool MAY_COPY = HAS_CACHE && !PAGED;

  __device__ bool appends() const { return HAS_CACHE && x.key.data.exists(); }

  // The first position in a sliding cache after `tokens`. It evicts (capacity - window) + 1 rows at a time.
  __device__ int oldest_position(int tokens) const {
    const u32 capacity = x.capacity, batch = capacity - params.window_left.value;
    return tokens > int(capacity) ? ((tokens - capacity - 1) / batch + 1) * batch : 0;
  }

  template <bool REPORTS>
  __device__ bool check_lengths(int entry) const {
    if constexpr (PAGED) return check_blocks<REPORTS>(entry);
    const i64 held = x.last[entry] + 1ll, most = min(x.width, held);
    const i64 fresh = x.counts.exists() ? x.counts[entry] : most;
    if (held < x.shortest || held > x.longest) {
      if (REPORTS) params.bad_lengths.fail(held - 1);
      return false;
    }
    const bool fits = 0 <= fresh && fresh <= most && (SLIDES || held - fresh + x.width <= x.rows);
    if (REPORTS && !fits) params.bad_counts.fail(fresh);
    return fits;
  }

  // Whether a sequence's blocks are mapped from its window on. The table's scan has reported bad lengths.
  template <bool REPORTS>
  __device__ bool check_blocks(int entry) const {
    const Paging<i64>& paging = paging_of(x);
    const int mapped_from = paging.mapped_from[entry];
    if (mapped_from == NOWHERE) return false;
    const bool is_mapped = mapped_from <= first_visible(paging.past_lengths[entry]);
    if (REPORTS && !is_mapped) {
      params.bad_lengths.fail(table_row(entry)[(mapped_from >> paging.block_shift) - 1]);
    }
    return is_mapped;
  }

  __device__ const i32* table_row(int entry) const {
    return paging_of(x).block_table + entry * paging_of(x).table_width;
  }

  template <class Element>
  __device__ HeadCache<Element> cache(Element* whole, i64 rows) const {
    if constexpr (PAGED) {
      return {whole + kv_head * STORED_DIM, table_row(entry), u32(paging_of(x).block_shift),
              u32(params.kv_heads.value * STORED_DIM), first_visible(start())};
    } else {
      return {whole + (i64(entry) * params.kv_heads.value + kv_head) * rows * STORED_DIM, int(rows)};
    }
  }

  template <class Element = const Stored>
  __device__ HeadCache<Element> source(const Stored* whole, i64 rows,
                                       const StridedRows<i64>& uncached) const {
    if constexpr (HAS_CACHE) {
      return cache<Element>(whole, rows);
    } else {
      return {reinterpret_cast<Element*>(uncached.at(entry, 0, kv_head)), int(rows), uncached.strides[1]};
    }
  }
};
