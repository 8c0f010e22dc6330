// int8, int4 and float8 KV caches, with a scale per head and channel: quantization and dequantization.
//
// Tiles move between the cache and shared memory still quantized, so that only their own bytes are ever read
// or written. A `Dequantizer` expands one tile at a time for the GEMMs. New rows are quantized before they
// enter a tile, so they are attended to as they are stored.
#pragma once

#include "attention/tiles.cuh"

constexpr int SLICE = 8;  // the channels that a lane takes at once
using Slice = Pack<T, SLICE>;
constexpr int SLICE_BYTES = SLICE / CHANNELS_PER_ELEMENT;

__device__ inline u32 quantize(float x) {
  if (IS_FLOAT8) return float8_e4m3fn(fabsf(x) > 448 ? copysignf(448, x) : x).code;
  const int nearest = __float2int_rn(x);
  return IS_INT4 ? min(max(nearest, -8), 7) + 8 : min(max(nearest, -128), 127) & 0xff;
}

// These avoid the conversion unit, which would be slower than memory. Under the exponent of 2^23 a bit counts
// one, and a float8 has the fields of a float with another bias.
__device__ inline float dequantize(u32 bits) {
  if (IS_INT4) return __uint_as_float(0x4b000000 | bits) - (0x1p23f + 8);
  if (!IS_FLOAT8) return __uint_as_float(0x4b000080 ^ bits) - (0x1p23f + 128);
  const u32 size = bits & 0x7f;
  return __uint_as_float(size == 0x7f ? 0x7fc00000 : size << 20 | (bits & 0x80) << 24) * 0x1p120f;
}

// Returns a head's slice from `channel` on, in the KV cache's own type.
template <class Element = Stored>
__device__ inline auto quantize_slice(Slice slice, const Scales<i64>& scales, int kv_head, int channel) {
  if constexpr (is_same<Element, T>) {
    return slice;
  } else {
    Pack<Element, SLICE_BYTES> quantized = {};
#pragma unroll
    for (int i = 0; i < SLICE; ++i) {
      const float scale = scales.at(kv_head, channel + i);
      const u32 bits = quantize(widen(slice[i]) / (scale == 0 ? 1 : scale));
      quantized[i / CHANNELS_PER_ELEMENT] |= bits << i % CHANNELS_PER_ELEMENT * 4;
    }
    return quantized;
  }
}

// Dequantizes KV tiles for the GEMMs. The whole block calls each function, once done with its last result.
template <class Element>
class Dequantizer {
 public:
  // A barrier must follow.
  __device__ void load_scales(const HeadContext& ctx) {
    for (int channel = threadIdx.x; channel < HEAD_DIM; channel += THREADS) {
      key_scales[channel] = ctx.x.key_scales.at(ctx.kv_head, channel);
      value_scales[channel] = ctx.x.value_scales.at(ctx.kv_head, channel);
    }
  }

  __device__ const KeyTile& keys(const CacheTiles& tiles) { return expand(tiles.keys, key_scales, key_tile); }
  __device__ const ValueTile& values(const CacheTiles& tiles) {
    return expand(tiles.values, value_scales, value_tile);
  }

 private:
  template <class Quantized, class Tile>
  __device__ static const Tile& expand(const Quantized& quantized, const float* scales, Tile& tile) {
    if constexpr (Tile::IS_TRANSPOSED) {
      for_each_chunk<HEAD_DIM, TILE_KEYS, SLICE>([&](int channel, int row) {
        const float scale = scales[channel];
        pack_at<SLICE>(&tile.at(row, channel)) =
            dequantize_slice(&quantized.at(row, channel), [&](int) { return scale; });
      });
    } else {
      // A thread stays in one column, so it takes its scales once.
      const int column = threadIdx.x % next_power_of_two(HEAD_DIM / SLICE) * SLICE;
      const Pack<float, SLICE> own = pack_at<SLICE>(scales + min(column, HEAD_DIM - SLICE));
      for_each_chunk<TILE_KEYS, HEAD_DIM, SLICE>([&](int row, int channel) {
        const Element* source = &quantized.at(row, channel / CHANNELS_PER_ELEMENT);
        tile.put(row, channel, dequantize_slice(source, [&](int i) { return own[i]; }));
      });
    }
    __syncthreads();
    return tile;
  }

  template <class Scale>
  __device__ static Slice dequantize_slice(const Element* source, Scale scale) {
    constexpr int BITS = 8 / CHANNELS_PER_ELEMENT;
    const Bits<SLICE_BYTES, Element> quantized = bits_at<SLICE_BYTES>(source);
    Slice slice;
#pragma unroll
    for (int i = 0; i < SLICE; ++i) {
      const u32 bits = quantized.words[i * BITS / 32] >> i * BITS % 32 & (1 << BITS) - 1;
      slice[i] = narrow<T>(dequantize(bits) * scale(i));
    }
    return slice;
  }

  KeyTile key_tile;
  ValueTile value_tile;
  alignas(16) float key_scales[HEAD_DIM], value_scales[HEAD_DIM];
};

// A cache of floats is ready as it is. As a base class, this takes no room.
template <>
class Dequantizer<T> {
 public:
  __device__ void load_scales(const HeadContext&) {}
  template <class Tiles>
  __device__ const auto& keys(const Tiles& tiles) {
    return tiles.keys;
  }
  template <class Tiles>
  __device__ const auto& values(const Tiles& tiles) {
    return tiles.values;
  }
};
