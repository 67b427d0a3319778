// Helpers for every GPU. Each starts at a line "//: name", and is printed only where that name is used.

//: int8
using int8 = signed char;

//: uint8
using uint8 = unsigned char;

//: int64
using int64 = long long;

//: uint64
using uint64 = unsigned long long;

//: infinity
__device__ __forceinline__ float infinity() { return __uint_as_float(0x7f800000); }

//: not_a_number
__device__ __forceinline__ float not_a_number() { return __uint_as_float(0x7fc00000); }

//: bfloat16_bits
// Rounds to the nearest, and ties to even.
__device__ __forceinline__ unsigned short bfloat16_bits(float x) {
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

//: bfloat16_value
__device__ __forceinline__ float bfloat16_value(unsigned short bits) {
  return __uint_as_float(unsigned(bits) << 16);
}

//: bfloat16
struct bfloat16 {
  unsigned short bits;
  bfloat16() = default;
  __device__ explicit bfloat16(float x) : bits(bfloat16_bits(x)) {}
  __device__ explicit operator float() const { return bfloat16_value(bits); }
};

//: round_bfloat16
__device__ __forceinline__ float round_bfloat16(float x) { return bfloat16_value(bfloat16_bits(x)); }

//: Float8
// A cast rounds to the nearest, and stops at the code `largest`. The codes above it are not finite.
template <int mantissa, int bias, unsigned largest> struct Float8 {
  unsigned char bits;
  Float8() = default;
  __device__ explicit Float8(float x) {
    const float size = fminf(fabsf(x), decode(largest));
    const int exponent = max(int(__float_as_uint(size) >> 23) - 127, 1 - bias);
    const int steps = int(rintf(size * __uint_as_float(unsigned(127 + mantissa - exponent) << 23)));
    bits = x != x ? 0x7f : (__float_as_uint(x) >> 31 << 7) + ((exponent + bias - 1) << mantissa) + steps;
  }
  __device__ explicit operator float() const {
    const unsigned code = bits & 0x7f;
    const float size = code <= largest ? decode(code) : code == 0x7c ? infinity() : not_a_number();
    return bits & 0x80 ? -size : size;
  }
  static __device__ float decode(unsigned code) {
    if (code < 1u << mantissa) return code / float(1 << (bias - 1 + mantissa));
    return __uint_as_float((code << (23 - mantissa)) + ((127u - bias) << 23));
  }
};

//: float8_e4m3fn
typedef Float8<3, 7, 0x7e> float8_e4m3fn;

//: float8_e5m2
typedef Float8<2, 15, 0x7b> float8_e5m2;

//: and_xor
__device__ __forceinline__ unsigned and_xor(unsigned bits, unsigned mask, unsigned flips) {
  return bits & mask ^ flips;
}

//: bit_field
// float(((word >> shift & (1 << width) - 1) ^ flip) - zero), at a fraction of the cost of a conversion:
// the bits stay where they are in their byte, inside a float whose last whole digit lies just there.
template <int width, int flip = 0>
__device__ __forceinline__ float bit_field(int word, int shift, int zero = 0) {
  const int place = shift & 7;
  const unsigned large = (150 - place) << 23 | 1 << 22;
  const unsigned bits = and_xor(word >> (shift - place), ((1 << width) - 1) << place, large | flip << place);
  return __uint_as_float(bits) - __uint_as_float(large + zero * (1 << place));
}

//: uniform
// The first 24 bits of Philox-4x32-10, with the seed as its key and n as its counter.
__device__ __forceinline__ float uniform(uint64 seed, uint64 n) {
  unsigned a = unsigned(n), b = unsigned(n >> 32), c = 0, d = 0;
  unsigned first_key = unsigned(seed), second_key = unsigned(seed >> 32);
  #pragma unroll
  for (int turn = 0; turn < 10; ++turn, first_key += 0x9e3779b9, second_key += 0xbb67ae85) {
    const uint64 left = uint64(a) * 0xd2511f53, right = uint64(c) * 0xcd9e8d57;
    a = unsigned(right >> 32) ^ b ^ first_key, b = unsigned(right);
    c = unsigned(left >> 32) ^ d ^ second_key, d = unsigned(left);
  }
  return float(a >> 8) * 0x1p-24f;
}

//: atomic_add
template <typename T> __device__ __forceinline__ void atomic_add(T* element, T value) {
  if constexpr (sizeof(T) == 8 && T(0.5) == 0) atomicAdd(reinterpret_cast<uint64*>(element), uint64(value));
  else atomicAdd(element, value);
}

//: round_to_odd
// The last bit records that something was cut off, so that rounding on to bfloat16 is as good as rounding once.
__device__ __forceinline__ float round_to_odd(double x) {
  const float nearest = float(x);
  const unsigned bits = __float_as_uint(nearest);
  if (nearest == x || x != x || bits & 1) return nearest;
  return __uint_as_float(fabs(double(nearest)) < fabs(x) ? bits + 1 : bits - 1);
}
__device__ __forceinline__ float round_to_odd(int x) {
  return float(x >> 24 == x >> 31 || !(x & 255) ? x : (x & ~255) | 256);
}
__device__ __forceinline__ float round_to_odd(int64 x) {
  return round_to_odd(double(x >> 53 == x >> 63 || !(x & 2047) ? x : (x & ~2047LL) | 2048));
}

//: max_nan
// Passes a NaN on, which fmax would drop.
template <typename T> __device__ __forceinline__ T max_nan(T a, T b) { return a > b || a != a ? a : b; }

//: min_nan
// Passes a NaN on, which fmin would drop.
template <typename T> __device__ __forceinline__ T min_nan(T a, T b) { return a < b || a != a ? a : b; }

//: sigmoid
template <typename T> __device__ __forceinline__ T sigmoid(T x) { return 1 / (1 + exp(-x)); }

//: floor_fmod
// The remainder has the divisor's sign, as in NumPy.
template <typename T> __device__ __forceinline__ T floor_fmod(T a, T b) {
  const T rest = fmod(a, b);
  if (rest == 0) return copysign(T(0), b);
  return (rest < 0) != (b < 0) ? rest + b : rest;
}

//: floor_fdiv
// The floor of the exact quotient, as in NumPy. floor(a / b) would round twice.
template <typename T> __device__ __forceinline__ T floor_fdiv(T a, T b) {
  if (b == 0) return a / b;
  const T rest = fmod(a, b);
  const T quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
  if (quotient == 0) return copysign(T(0), a / b);
  return floor(quotient) + (quotient - floor(quotient) > T(0.5));
}

//: saturate_cast
// Rounds toward zero and stops at the type's limits. NaN gives 0.
template <typename To, typename From> __device__ __forceinline__ To saturate_cast(From x) {
  constexpr uint64 limit = uint64(1) << (8 * sizeof(To) - 1);
  return x != x ? 0 : x >= From(limit) ? To(limit - 1) : x <= -From(limit) ? To(limit) : To(x);
}

//: wrap_add
template <typename T> __device__ __forceinline__ T wrap_add(T a, T b) { return T(uint64(a) + uint64(b)); }

//: wrap_sub
template <typename T> __device__ __forceinline__ T wrap_sub(T a, T b) { return T(uint64(a) - uint64(b)); }

//: wrap_mul
template <typename T> __device__ __forceinline__ T wrap_mul(T a, T b) { return T(uint64(a) * uint64(b)); }

//: wrap_neg
template <typename T> __device__ __forceinline__ T wrap_neg(T a) { return T(0 - uint64(a)); }

//: wrap_abs
template <typename T> __device__ __forceinline__ T wrap_abs(T a) { return a < 0 ? wrap_neg(a) : a; }

//: wrap_pow
template <typename T> __device__ __forceinline__ T wrap_pow(T base, T exponent) {
  T power = 1;
  for (; exponent > 0; exponent >>= 1, base = wrap_mul(base, base)) {
    if (exponent & 1) power = wrap_mul(power, base);
  }
  return power;
}

//: floor_div
// Rounds down, as in Python. Division by zero gives 0.
template <typename T> __device__ __forceinline__ T floor_div(T a, T b) {
  if (b == 0 || b == -1) return b == 0 ? 0 : wrap_neg(a);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

//: floor_mod
// The remainder has the divisor's sign, as in Python. Division by zero gives 0.
template <typename T> __device__ __forceinline__ T floor_mod(T a, T b) {
  if (b == 0 || b == -1) return 0;
  const T rest = a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

//: shift_left
template <typename T> __device__ __forceinline__ T shift_left(T a, T count) {
  return uint64(count) < 8 * sizeof(T) ? T(uint64(a) << count) : 0;
}

//: shift_right
template <typename T> __device__ __forceinline__ T shift_right(T a, T count) {
  return uint64(count) < 8 * sizeof(T) ? a >> count : a < 0 ? -1 : 0;
}

//: copy_as
// One load and one store, each as wide as a Vector.
template <typename Vector> __device__ __forceinline__ void copy_as(void* to, const void* from) {
  *static_cast<Vector*>(to) = *static_cast<const Vector*>(from);
}

//: copy_or_zero_as
// One load and one store, each as wide as a Vector. Outside the tensor it reads nothing and writes zeros.
template <typename Vector>
__device__ __forceinline__ void copy_or_zero_as(void* to, const void* from, bool inside) {
  Vector value = {};
  if (inside) value = *static_cast<const Vector*>(from);
  *static_cast<Vector*>(to) = value;
}
