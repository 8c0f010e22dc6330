// One level of the merge sort: every blockDim.x neighbouring runs become one.
//
// A team of threads takes one entry, and finds its rank by counting the entries before it. Each does that
// for one run, by a binary search.
//
// Needs: THREADS.

#include "common/divmod.cuh"
#include "common/row_teams.cuh"
#include "sorting/runs.cuh"

// `merged_keys` is absent at the last level.
extern "C" __global__ void __launch_bounds__(THREADS)
    merge_runs(Ptr<const u64> keys_at, Ptr<const i64> positions_at, Ptr<u64> merged_keys_at,
               Ptr<i64> merged_positions_at, Size rows, Size length, Size wanted, Size span) {
  const u64* keys = keys_at;
  const i64* positions = positions_at;
  u64* merged_keys = merged_keys_at;
  i64* merged_positions = merged_positions_at;
  Team<> team;
  const Runs runs{length, span, wanted}, merged{length, span * team.size(), wanted};
  const i64 count = runs.count(), merged_count = merged.count(), stride = runs.stride();
  await_previous_kernel();

  each_row(rows * count * stride, [&](i64 slot, bool is_own) {
    i64 row = slot;
    const i64 place = divmod(row, stride), run = divmod(row, count);
    i64 group = run;
    const i64 other = run - divmod(group, team.size()) + team.member();
    const bool exists = is_own && place < runs.size_of(run);
    const u64 key = exists ? keys[slot] : 0;
    const u64* others = keys + (row * count + other) * stride;
    i64 low = other == run ? place : 0, high = exists && other != run ? runs.size_of(other) : 0;
    while (low < high) {
      const i64 middle = (low + high) / 2;
      if (other < run ? others[middle] <= key : others[middle] < key) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    const i64 before = team.sum(low), target = (row * merged_count + group) * merged.stride() + before;
    if (!exists || before >= runs.wanted || team.member() > 0) return;
    if (merged_keys) merged_keys[target] = key;
    merged_positions[target] = positions[slot];
  });
}
