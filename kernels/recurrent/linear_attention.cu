// Linear attention in its recurrent form, one token after another. The columns of a head's state never mix,
// so a team of LANES threads keeps one column in registers from the first token to the last, and reduces its
// dot products by shuffles. Each element of the state is read once and written once, by one thread, so the
// state may be updated in place.
//
// A block takes COLUMNS columns of one head. It stages a tile of tokens in shared memory at a time, as floats
// and with the decay's exponential taken, so that the serial work never waits for global memory.
//
// Needs: Key, Val, State, KEY_SIZE, QUERIES (for each head), DECAYS (0, 1 or KEY_SIZE), DELTA_RULE, TILE,
// LANES, COLUMNS, WIDTH (the rows that a thread holds side by side).

constexpr int THREADS = LANES * COLUMNS;
constexpr int PACKS = ceil_div(KEY_SIZE, LANES * WIDTH);
constexpr int PADDED_SIZE = PACKS * LANES * WIDTH;
constexpr int RESIDENT_BLOCKS = PACKS <= 4 ? 2 : 1;  // so that one computes while another loads
constexpr bool DECAYS_BY_ROW = DECAYS > 1;

using Rows = Pack<float, WIDTH>;

// A float for each row of the state, and zeros beyond them. A team reads neighbouring packs.
struct Vector {
  Rows packs[PACKS][LANES];
  __device__ float& operator[](int row) { return reinterpret_cast<float*>(packs)[row]; }
};

struct Tile {
  Vector keys[TILE];
  Vector queries[TILE * QUERIES];
  Vector row_decays[DECAYS_BY_ROW ? TILE : 1];
  float values[TILE][COLUMNS];
  float decays[TILE];
  float rates[TILE];
};

// One sequence of a tensor that is indexed [batch, token, head, channel].
template <class T>
struct Tokens {
  const T* data;
  i64 token_step, head_step, channel_step;

  __device__ Tokens(const Strided<const T, 4>& tensor, i64 batch)
      : data(static_cast<const T*>(tensor.data) + batch * tensor.strides[0]),
        token_step(tensor.strides[1]),
        head_step(tensor.strides[2]),
        channel_step(tensor.strides[3]) {}

  __device__ float operator()(i64 token, i64 head, i64 channel) const {
    return widen(data[token * token_step + head * head_step + channel * channel_step]);
  }
};

// Has the block fill `count` vectors with `element(vector, row)`.
template <class Element>
__device__ void fill(Vector* vectors, int count, Element element) {
#pragma unroll 4
  for (int i = threadIdx.x; i < count * PADDED_SIZE; i += THREADS) {
    const int vector = i / PADDED_SIZE, row = i % PADDED_SIZE;
    vectors[vector][row] = row < KEY_SIZE ? element(vector, row) : 0.0f;
  }
}

// A thread's share of one column of the state.
struct Column {
  Rows packs[PACKS] = {};
  const int lane = threadIdx.x % LANES;

  // Calls `visit(element, its row)` for the rows that exist. The others stay zero, whatever comes.
  template <class Visit>
  __device__ void each_row(Visit visit) {
#pragma unroll
    for (int pack = 0; pack < PACKS; ++pack) {
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        const int row = (pack * LANES + lane) * WIDTH + i;
        if (KEY_SIZE == PADDED_SIZE || row < KEY_SIZE) visit(packs[pack][i], row);
      }
    }
  }

  __device__ float dot(Vector& vector) {
    float sum = 0;
    each_row([&](float element, int row) { sum += element * vector[row]; });
    return warp_sum<LANES>(sum);
  }

  __device__ void store(State* top, i64 row_step) {
    each_row([&](float element, int row) { top[row * row_step] = narrow<State>(element); });
  }
};

// States are indexed [sequence, head, row, column], and snapshots [sequence, snapshot, head, row, column].
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    linear_attention(Strided<const Key, 4> query_at, Strided<const Key, 4> key_at,
                     Strided<const Val, 4> value_at, Strided<const float, 4> decay_at,
                     Strided<const float, 4> rate_at, Strided<const State, 4> past_at,
                     Strided<State, 4> present_at, Strided<State, 5> snapshots_at, Ptr<Val> output_at,
                     Ptr<const i32> starts_at, Size sequence_count, Size token_count, Size snapshot_count,
                     Size head_count, Size query_head_count, Size key_head_count, Size column_count,
                     float scale) {
  __shared__ Tile tile;
  await_previous_kernel();
  const i32* starts = starts_at;
  const i64 length = token_count, heads = head_count, columns = column_count;
  const i64 first_snapshot = length - snapshot_count;
  const i64 groups = ceil_div(columns, i64(COLUMNS)), tasks = sequence_count * heads * groups;
  const int team = threadIdx.x / LANES;

  for (i64 task = blockIdx.x; task < tasks; task += gridDim.x) {
    const i64 sequence = task / groups / heads, head = task / groups % heads;
    const i64 first_column = task % groups * COLUMNS, column = first_column + team;
    const i64 query_head = head * query_head_count / heads, key_head = head * key_head_count / heads;
    const bool has_column = column < columns;  // spare teams still take part in barriers and shuffles
    const i64 batch = starts ? 0 : sequence;
    const i64 begin = starts ? starts[sequence] : 0, end = starts ? starts[sequence + 1] : length;
    const Tokens<Key> query(query_at, batch), key(key_at, batch);
    const Tokens<Val> value(value_at, batch);
    const Tokens<float> decay(decay_at, batch), rate(rate_at, batch);
    Val* output = static_cast<Val*>(output_at) + (batch * length * heads + head) * QUERIES * columns + column;
    const auto top_of = [&](const Size* strides) {
      return sequence * strides[0] + head * strides[1] + column * strides[3];
    };

    Column state;
    if (has_column) {
      const State* top = static_cast<const State*>(past_at.data) + top_of(past_at.strides);
      const i64 row_step = past_at.strides[2];
      state.each_row([&](float& element, int row) { element = widen(top[row * row_step]); });
    }

    for (i64 first = begin; first < end; first += TILE) {
      const int count = min(end - first, i64(TILE));
      __syncthreads();
      fill(tile.keys, count, [&](int t, int row) { return key(first + t, key_head, row); });
      fill(tile.queries, count * QUERIES,
           [&](int i, int row) { return query(first + i / QUERIES, query_head + i % QUERIES, row); });
      if constexpr (DECAYS_BY_ROW) {
        fill(tile.row_decays, count, [&](int t, int row) { return expf(decay(first + t, head, row)); });
      }
      for (int i = threadIdx.x; i < count * COLUMNS; i += THREADS) {
        const int t = i / COLUMNS, c = i % COLUMNS;
        tile.values[t][c] = first_column + c < columns ? value(first + t, head, first_column + c) : 0.0f;
      }
      if (const int t = threadIdx.x; t < count) {
        if constexpr (DECAYS == 1) tile.decays[t] = expf(decay(first + t, head, 0));
        if constexpr (DELTA_RULE) tile.rates[t] = rate(first + t, head, 0);
      }
      __syncthreads();

      for (int t = 0; t < count; ++t) {
        const i64 token = first + t;
        if constexpr (DECAYS_BY_ROW) {
          state.each_row([&](float& element, int row) { element *= tile.row_decays[t][row]; });
        } else if constexpr (DECAYS == 1) {
          state.each_row([&](float& element, int) { element *= tile.decays[t]; });
        }
        float update = tile.values[t][team];
        if constexpr (DELTA_RULE) update = tile.rates[t] * (update - state.dot(tile.keys[t]));
        state.each_row([&](float& element, int row) { element += tile.keys[t][row] * update; });

        for (int q = 0; q < QUERIES; ++q) {
          const float result = scale * state.dot(tile.queries[t * QUERIES + q]);
          if (has_column && state.lane == 0) {
            output[(token * heads * QUERIES + q) * columns] = narrow<Val>(result);
          }
        }
        if (has_column && token >= first_snapshot) {
          const auto& strides = snapshots_at.strides;
          const i64 top = sequence * strides[0] + (token - first_snapshot) * strides[1] + head * strides[2] +
                          column * strides[4];
          state.store(static_cast<State*>(snapshots_at.data) + top, strides[3]);
        }
      }
    }
    if (has_column) {
      state.store(static_cast<State*>(present_at.data) + top_of(present_at.strides), present_at.strides[2]);
    }
  }
}
