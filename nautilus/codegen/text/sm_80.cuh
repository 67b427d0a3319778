// Helpers for NVIDIA GPUs from Ampere on.

//: bfloat16_bits
__device__ __forceinline__ unsigned short bfloat16_bits(float x) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

//: round_bfloat16
// In one instruction: a pair of the rounded value and 0 has the bits of that value as a float.
__device__ __forceinline__ float round_bfloat16(float x) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(pair) : "f"(x));
  return __uint_as_float(pair);
}

//: round_tf32
// To the nearest float with 11 bits. Tensor cores would just cut the others off.
__device__ __forceinline__ float round_tf32(float x) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return __uint_as_float(bits);
}

//: max_nanf
// Passes a NaN on, which fmaxf would drop.
__device__ __forceinline__ float max_nanf(float a, float b) {
  float greater;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(greater) : "f"(a), "f"(b));
  return greater;
}

//: min_nanf
// Passes a NaN on, which fminf would drop.
__device__ __forceinline__ float min_nanf(float a, float b) {
  float lesser;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(lesser) : "f"(a), "f"(b));
  return lesser;
}

//: copy_async
// Starts a copy from global to shared memory that passes through no register.
template <int bytes> __device__ __forceinline__ void copy_async(void* to, const void* from) {
  const unsigned address = __cvta_generic_to_shared(to);
  if constexpr (bytes == 16) {  // only this size may bypass L1
    asm volatile("cp.async.cg.shared.global [%0], [%1], %2;" : : "r"(address), "l"(from), "n"(bytes));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" : : "r"(address), "l"(from), "n"(bytes));
  }
}

//: copy_or_zero_async
// Starts a copy from global to shared memory. Outside the tensor it reads nothing and writes zeros.
template <int bytes>
__device__ __forceinline__ void copy_or_zero_async(void* to, const void* from, bool inside) {
  const unsigned address = __cvta_generic_to_shared(to), read = inside ? bytes : 0;
  if constexpr (bytes == 16) {  // only this size may bypass L1
    asm volatile("cp.async.cg.shared.global [%0], [%1], %2, %3;"
                 : : "r"(address), "l"(from), "n"(bytes), "r"(read));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 : : "r"(address), "l"(from), "n"(bytes), "r"(read));
  }
}

//: commit_copies
// Closes this thread's group of asynchronous copies.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

//: wait_copies
// Waits until at most `pending` of this thread's groups are still in flight.
template <int pending> __device__ __forceinline__ void wait_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(pending) : "memory");
}

//: fraction_bits
template <typename Half> constexpr int fraction_bits = 10;
template <> constexpr int fraction_bits<bfloat16> = 7;

//: both
template <typename Half>
__device__ __forceinline__ unsigned both(Half x) { return __byte_perm(x.bits, 0, 0x1010); }

//: fma_pair
template <typename Half> __device__ __forceinline__ unsigned fma_pair(unsigned a, unsigned b, unsigned c) {
  unsigned result;
  if constexpr (fraction_bits<Half> == 7) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

//: field_pair
// The bit fields of a word at two shifts, each less the zero point, as 16-bit floats. With its bits inverted,
// a field is the fraction of a negative float whose last digit counts ones. An exact sum does the rest.
template <typename Half, int width, int flip = 0>
__device__ __forceinline__ unsigned field_pair(unsigned word, int first, int second, int zero = 0) {
  constexpr int fraction = fraction_bits<Half>, mask = (1 << width) - 1;
  constexpr unsigned one = 0x4000 - (1 << fraction), large = 0x8000 | one + (fraction << fraction);
  const int choice = first >> 3 | (4 | second >> 3) << 8;
  const unsigned bytes = __byte_perm(word >> (first & 7), word >> (second & 7), choice);
  const unsigned below = and_xor(bytes, mask * 0x10001, (large | mask ^ flip) * 0x10001);
  return fma_pair<Half>(below, one * 0x10001, both(Half(float((1 << fraction) + mask - zero))));
}

//: scale_pair
// Rounds once, as the product in float32 and its cast do. Adding -0 keeps the sign of a zero.
template <typename Half> __device__ __forceinline__ unsigned scale_pair(unsigned pair, Half scale) {
  return fma_pair<Half>(pair, both(scale), 0x80008000);
}
