// Storage-only element types: the 8-, 6- and 4-bit floats and the 4- and 2-bit integers.
//
// Each element has a byte to itself, with its code in the low bits, as in ml_dtypes. A type is made from a
// number by its constructor, and gives one back from `value()`. Both are plain integer arithmetic, so every
// architecture gives the same bits. Part of common.cuh.
#pragma once

struct Narrow {
  u8 code;
};

// What a format does with the codes that are not finite numbers.
enum class Specials {
  IEEE,           // the highest exponent holds the infinities and the NaNs
  NAN_ONLY,       // all ones is NaN, in either sign
  UNSIGNED_ZERO,  // the code of negative zero is the one NaN
  NONE,
};

template <int EXPONENT_BITS, int FRACTION_BITS, Specials SPECIALS>
struct Minifloat : Narrow {
  static constexpr int BIAS = (1 << (EXPONENT_BITS - 1)) - (SPECIALS != Specials::UNSIGNED_ZERO);
  static constexpr u32 SIGN = 1 << (EXPONENT_BITS + FRACTION_BITS);
  static constexpr u32 LARGEST =
      SIGN - 1 - (SPECIALS == Specials::IEEE ? 1 << FRACTION_BITS : SPECIALS == Specials::NAN_ONLY);

  Minifloat() = default;

  // Rounds to the nearest, ties to even. Past the largest value it gives infinity if the format has one,
  // else NaN if it has that, else the largest value. A caller that wants saturation clips first.
  __device__ explicit Minifloat(float x) { code = encode<23, 127>(__float_as_uint(x)); }
  __device__ explicit Minifloat(double x) { code = encode<52, 1023>(u64(__double_as_longlong(x))); }
  template <class Integer>  // one that a float does not hold exactly is out of range anyway
  __device__ explicit Minifloat(Integer x) : Minifloat(float(x)) {}

  __device__ float value() const {
    constexpr float SMALLEST = 1.0f / (1 << (BIAS + FRACTION_BITS - 1));
    constexpr u32 FLOAT_INFINITY = 0x7f800000, FLOAT_NAN = 0x7fc00000;
    const u32 magnitude = code & (SIGN - 1);
    u32 bits = magnitude >> FRACTION_BITS ? (magnitude << (23 - FRACTION_BITS)) + ((127 - BIAS) << 23)
                                          : __float_as_uint(magnitude * SMALLEST);
    if (SPECIALS == Specials::UNSIGNED_ZERO ? code == SIGN : magnitude > LARGEST) {
      bits = SPECIALS == Specials::IEEE && magnitude == LARGEST + 1 ? FLOAT_INFINITY : FLOAT_NAN;
    }
    return __uint_as_float(bits | u32(code >= SIGN) << 31);
  }

 private:
  template <int WIDE_FRACTION_BITS, int WIDE_BIAS, class Bits>
  __device__ static u32 encode(Bits bits) {
    constexpr Bits ONE = Bits(1) << WIDE_FRACTION_BITS, WIDE_INFINITY = (2 * WIDE_BIAS + 1) * ONE;
    const Bits wide = bits & (~Bits(0) >> 1);
    const u32 sign = wide == bits ? 0 : SIGN;
    if (wide > WIDE_INFINITY) return not_a_number(sign);

    // A subnormal result drops more bits. Zero and the wide subnormals drop all of theirs.
    const int exponent = int(wide >> WIDE_FRACTION_BITS) - WIDE_BIAS + BIAS;
    const int dropped = WIDE_FRACTION_BITS - FRACTION_BITS + min(max(1 - exponent, 0), FRACTION_BITS + 2);
    const Bits significand = ONE | (wide & (ONE - 1));
    const u32 rounded = (significand + (Bits(1) << (dropped - 1)) - 1 + (significand >> dropped & 1)) >> dropped;
    // The leading one, and any carry out of the rounding, add themselves to the exponent.
    const u32 magnitude = (max(exponent - 1, 0) << FRACTION_BITS) + rounded;

    if constexpr (SPECIALS == Specials::UNSIGNED_ZERO) {
      return magnitude > LARGEST ? SIGN : magnitude ? sign | magnitude : 0;
    } else {
      return sign | min(magnitude, LARGEST + (SPECIALS != Specials::NONE));
    }
  }

  __device__ static u32 not_a_number(u32 sign) {
    if constexpr (SPECIALS == Specials::IEEE) return sign | (LARGEST + 1) | 1 << (FRACTION_BITS - 1);
    if constexpr (SPECIALS == Specials::NAN_ONLY) return sign | (LARGEST + 1);
    if constexpr (SPECIALS == Specials::UNSIGNED_ZERO) return SIGN;
    return sign ^ SIGN;  // with no NaN to give, the zero that ml_dtypes gives
  }
};

// 2 to the power of (code - 127), or NaN.
struct PowerOfTwo : Narrow {
  PowerOfTwo() = default;

  // Takes a NaN, or a value that the type holds. ONNX has three roundings, which gpurt/prims/conversions.py
  // makes beforehand.
  template <class Number>
  __device__ explicit PowerOfTwo(Number x) {
    code = __float_as_uint(float(x)) >> 23;
  }

  __device__ float value() const {
    constexpr u32 TOP_OF_FRACTION = 1 << 22;  // makes the lowest code a subnormal, and the highest a NaN
    return __uint_as_float(u32(code) << 23 | (code == 0 || code == 255 ? TOP_OF_FRACTION : 0));
  }
};

template <int BITS, bool SIGNED>
struct SmallInteger : Narrow {
  static constexpr int MASK = (1 << BITS) - 1, LOWEST = SIGNED ? -(1 << (BITS - 1)) : 0;

  SmallInteger() = default;

  // An integer wraps. A real number is truncated, and ONNX's cases expect zero of one out of range.
  template <class Number>
  __device__ explicit SmallInteger(Number x) {
    if constexpr (is_same<Number, float> || is_same<Number, double>) {
      code = x > LOWEST - 1 && x < LOWEST + MASK + 1 ? int(x) & MASK : 0;
    } else {
      code = x & MASK;
    }
  }

  __device__ int value() const { return ((code - LOWEST) & MASK) + LOWEST; }
};

// The names are ml_dtypes', but CUDA has taken `int4` and its like for vectors.
using float8_e4m3fn = Minifloat<4, 3, Specials::NAN_ONLY>;
using float8_e4m3fnuz = Minifloat<4, 3, Specials::UNSIGNED_ZERO>;
using float8_e5m2 = Minifloat<5, 2, Specials::IEEE>;
using float8_e5m2fnuz = Minifloat<5, 2, Specials::UNSIGNED_ZERO>;
using float8_e8m0fnu = PowerOfTwo;
using float6_e2m3fn = Minifloat<2, 3, Specials::NONE>;
using float6_e3m2fn = Minifloat<3, 2, Specials::NONE>;
using float4_e2m1fn = Minifloat<2, 1, Specials::NONE>;
using int4_t = SmallInteger<4, true>;
using uint4_t = SmallInteger<4, false>;
using int2_t = SmallInteger<2, true>;
using uint2_t = SmallInteger<2, false>;

template <class T>
constexpr bool is_narrow = __is_base_of(Narrow, T);
