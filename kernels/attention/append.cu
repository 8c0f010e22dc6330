// KV cache append for several new tokens: writes the present cache before the prefill kernel reads it.
//
// Each thread block assembles one KV tile in shared memory, from past rows and from new ones (normalised,
// rotated and quantized on the way), and stores it coalesced in either layout, BNSH or BNHS. If a sliding
// window may evict rows that the first queries still see, the kernel runs twice: into a longer scratch cache,
// and after the attention from there into the present. One new token is appended by decode.cu itself.
//
// Constants: those of context.cuh, TRANSPOSED_VALUES, TILE_KEYS, SHARED_BYTES.

#include "attention/heads.cuh"
#include "attention/ragged_grid.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    attention_append(const __grid_constant__ KernelOperands<Size> operands,
                     const __grid_constant__ Params params) {
  const Operands<i64>& x = resolve_operands(operands);
  await_previous_kernel();
  const u32 kv_heads = params.kv_heads.value, tasks = u32(x.batch) * kv_heads, task = blockIdx.x % tasks;
  const SequenceSlot slot = sequence_slot(x, 1, TILE_KEYS, blockIdx.x / kv_heads);
  const HeadContext ctx(x, params, PAGED ? slot.entry : task / kv_heads, task % kv_heads);
  if (!ctx.lengths_are_valid()) return;

  const bool copies_keys = ctx.copies_keys(), copies_values = ctx.copies_values();
  const bool copies = copies_keys || copies_values;
  const int kept = ctx.kept(), filled = ctx.filled(), rows = x.rows;
  const int first = PAGED ? kept + slot.index * TILE_KEYS  // paged rows are stored one by one, unaligned
                          : ((copies ? ctx.evicted : kept) / TILE_KEYS + blockIdx.x / tasks) * TILE_KEYS;
  const int target = first - ctx.evicted;
  if (target >= (copies ? rows : filled)) return;

  CacheTiles& tiles = shared_as<CacheTiles>();
  if (copies_keys) tiles.keys.fetch(ctx.past_keys(), first, kept);
  if (copies_values) tiles.values.fetch(ctx.past_values(), first, kept);
  commit_copies();
  await_copies();
  __syncthreads();
  if (copies_values && tiles.values.realign(ctx.past_values())) __syncthreads();
  if (first < filled && first + TILE_KEYS > kept) {
    load_new_rows<TILE_KEYS>(ctx, first, tiles.keys, tiles.values);
  }
  __syncthreads();
  tiles.keys.store(ctx.present_keys(), target, copies_keys ? 0 : kept, copies_keys ? rows : filled);
  tiles.values.store(ctx.present_values(), target, copies_values ? 0 : kept,
                     copies_values ? rows : filled);
}
