// Greedy non-max suppression (NMS), with one thread block for each list of candidate boxes, best first.
//
// The block takes THREADS candidates at a time, one for each thread, which tests its box's IoU with all that
// were chosen before. The block then walks the survivors in order: it chooses one, and the later ones test
// themselves against that. So there is one barrier for each chosen box, and no matrix of all pairs.
//
// Needs: THREADS.

struct alignas(16) Box {
  float low[2], high[2];
  // The products are rounded by themselves, so that a tie with the threshold falls as it does on the CPU.
  __device__ float area() const { return __fmul_rn(high[0] - low[0], high[1] - low[1]); }

  __device__ float iou(const Box& other) const {
    const auto span = [&](int i) { return fmaxf(fminf(high[i], other.high[i]) - fmaxf(low[i], other.low[i]), 0); };
    const float shared = __fmul_rn(span(0), span(1));
    return shared / (area() + other.area() - shared);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
    non_max_suppression(Ptr<const Box> boxes_at, Ptr<const i64> candidates_at, Ptr<const float> threshold_at,
                        Ptr<i64> result_at, Size batch, Size lists_per_batch, Size box_count,
                        Size most_chosen) {
  __shared__ Box round_boxes[THREADS];
  __shared__ bool survives[THREADS];
  await_previous_kernel();
  const i64 count = box_count, most = most_chosen, lists = batch * lists_per_batch;
  const float threshold = *static_cast<const float*>(threshold_at);
  const int thread = threadIdx.x;

  for (i64 list = blockIdx.x; list < lists; list += gridDim.x) {
    const Box* boxes = static_cast<const Box*>(boxes_at) + list / lists_per_batch * count;
    const i64* candidates = static_cast<const i64*>(candidates_at) + list * count;
    i64* chosen = static_cast<i64*>(result_at) + list * most;
    i64 taken = 0;

    for (i64 first = 0; first < count && taken < most && candidates[first] >= 0; first += THREADS) {
      const i64 index = first + thread < count ? candidates[first + thread] : -1;
      const Box box = boxes[max(index, i64(0))];
      bool alive = index >= 0;
      for (i64 i = 0; alive && i < taken; ++i) alive = !(box.iou(boxes[chosen[i]]) > threshold);
      round_boxes[thread] = box;
      survives[thread] = alive;
      __syncthreads();

      for (int next = 0; next < THREADS && taken < most; ++next) {
        if (!survives[next]) continue;
        if (thread == next) chosen[taken] = index;
        if (thread > next && box.iou(round_boxes[next]) > threshold) survives[thread] = false;
        ++taken;
        __syncthreads();
      }
      __syncthreads();
    }
    for (i64 i = taken + thread; i < most; i += THREADS) chosen[i] = -1;
  }
}
