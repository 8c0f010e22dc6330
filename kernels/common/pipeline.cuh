// Producer-consumer pipelines in shared memory, from sm_90 on: mbarriers, a ring of stages, and bulk copies.
#pragma once

#include "common/mma.cuh"

// A phase completes when all its arrivals, and all the bytes that they announced, have come.
struct Mbarrier {
  u64 state;

  // `publish_mbarriers` must follow.
  __device__ void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Also announces `bytes` of bulk copies.
  __device__ void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's earlier `copy_async`s have landed. It does not publish ordinary stores.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Sleeps a short while for the phase of that parity. The one before the first counts as odd and complete.
  __device__ bool try_wait(u32 parity) {
    u32 is_complete;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
                 "selp.u32 %0, 1, 0, p; }"
                 : "=r"(is_complete)
                 : "r"(address()), "r"(parity)
                 : "memory");
    return is_complete;
  }

  __device__ u32 address() const { return shared_address(this); }
};

// The whole block calls this between the initialisation of its mbarriers and their first use.
__device__ inline void publish_mbarriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
}

// Bounds a thread's waits, so that a mistake fails the run and does not hang the GPU.
//
// A wait expires after very many tries and then some seconds. Neither would do alone: the clock runs on under
// preemption or a debugger, and a try has no fixed length. From then on the thread does not wait at all.
class Watchdog {
 public:
  __device__ explicit Watchdog(const Check& check) : check(check) {}

  __device__ void wait(Mbarrier& barrier, u32 parity) {
    if (__builtin_expect(barrier.try_wait(parity), true)) return;
    u32 start = 0;
#pragma unroll 1
    for (u32 tries = 1; !has_expired && !barrier.try_wait(parity); ++tries) {
      if (tries % TRIES_PER_ROUND) continue;
      if (tries == TRIES_PER_ROUND) start = milliseconds();
      // Blocks that start after an expiry learn of it from the host's record.
      has_expired = milliseconds() - start > PATIENCE_MILLISECONDS || check.record[0] == check.id;
      if (has_expired) check.fail(blockIdx.x);
    }
  }

 private:
  static constexpr u32 TRIES_PER_ROUND = 1 << 16, PATIENCE_MILLISECONDS = 2000;

  const Check& check;
  bool has_expired = false;

  __device__ static u32 milliseconds() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds >> 20;
  }
};

// A thread's place in a `Ring`. Producers and consumers each keep their own.
template <int STAGES>
struct RingCursor {
  u32 stage = 0, parity = 0;

  __device__ void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }

  __device__ void skip(u32 stages) {
    parity ^= (stage + stages) / STAGES % 2;
    stage = (stage + stages) % STAGES;
  }

  __device__ u32 previous_stage() const { return (stage ? stage : STAGES) - 1; }
};

// The barriers of STAGES buffers, which producers fill and consumers release in turn.
template <int STAGES>
struct Ring {
  Mbarrier full[STAGES], empty[STAGES];

  // The block's first STAGES threads do the work. The counts are arrivals for each use of a stage.
  __device__ void init(u32 producers, u32 consumers) {
    if (threadIdx.x < STAGES) {
      full[threadIdx.x].init(producers);
      empty[threadIdx.x].init(consumers);
    }
  }

  __device__ void await_empty(const RingCursor<STAGES>& at, Watchdog& watchdog) {
    watchdog.wait(empty[at.stage], at.parity ^ 1);
  }

  __device__ void await_full(const RingCursor<STAGES>& at, Watchdog& watchdog) {
    watchdog.wait(full[at.stage], at.parity);
  }

  // One arrival for the whole warp.
  __device__ void release(u32 stage) {
    __syncwarp();
    if (threadIdx.x % WARP == 0) empty[stage].arrive();
  }
};

// True in one lane of a converged warp. Unlike a test of the lane's number, it keeps operands uniform.
__device__ inline bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Starts a bulk copy from global to shared memory, of data that is read once and so is evicted from L2 first.
// Size and addresses are multiples of 16, and an arrival at the barrier must announce the bytes. With
// `shared::cluster`, sm_120 would call into the driver.
__device__ inline void stream_bulk(void* target, const void* source, u32 bytes, Mbarrier& barrier) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint "
               "[%0], [%1], %2, [%3], %4;"
               :
               : "r"(shared_address(target)), "l"(__cvta_generic_to_global(source)), "r"(bytes),
                 "r"(barrier.address()), "l"(policy)
               : "memory");
}

// Goes between completed ordinary writes to shared memory, `copy_async` among them, and the use of that
// memory by wgmma or a bulk copy.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A barrier for some of a block's warps. Id 0 is that of `__syncthreads`, and the last is 15.
struct NamedBarrier {
  u32 id, threads;

  __device__ void sync() const { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
  __device__ void arrive() const { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

  // A `sync` that tells whether the condition holds in any of the threads.
  __device__ bool any(bool condition) const {
    u32 holds = condition;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
                 : "+r"(holds)
                 : "r"(id), "r"(threads)
                 : "memory");
    return holds;
  }
};
