// Helpers for every NVIDIA GPU.

//: float16
struct float16 {
  unsigned short bits;
  float16() = default;
  __device__ explicit float16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  __device__ explicit float16(double x) { asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(x)); }
  __device__ explicit operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

//: bfloat16_value
// One instruction for either half of a register. Written as a shift, the upper half takes three.
__device__ __forceinline__ float bfloat16_value(unsigned short bits) {
  float x;
  asm("mov.b32 %0, {0, %1};" : "=f"(x) : "h"(bits));
  return x;
}

//: and_xor
// In one instruction. Given two constants, the compiler would take two.
__device__ __forceinline__ unsigned and_xor(unsigned bits, unsigned mask, unsigned flips) {
  unsigned result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(bits), "r"(mask), "r"(flips));
  return result;
}

//: fast_exp2
// The hardware's approximation. A result below 2^-126 becomes 0.
__device__ __forceinline__ float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

//: fast_reciprocal
// The hardware's approximation, within one unit of the last place. A value below 2^-126 counts as 0.
__device__ __forceinline__ float fast_reciprocal(float x) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
  return reciprocal;
}

//: fast_rsqrt
// As rsqrtf, without its three instructions for an operand below 2^-126.
__device__ __forceinline__ float fast_rsqrt(float x) {
  float root;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(x));
  return root;
}

//: fast_tanh2
// tanh in base 2: 1 - 2 / (2^x + 1), or a series near 0, where that cancels. Relative error: below 2^-17.
__device__ __forceinline__ float fast_tanh2(float x) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(__fadd_rn(fast_exp2(x), 1.0f)));
  const float far = fmaf(reciprocal, -2.0f, 1.0f), x2 = x * x;
  return x2 < 0.04f ? __fmul_rn(x, fmaf(x2, -0.013854f, 0.34657359f)) : far;
}

//: shared_address
__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

//: as_words
// An array in registers, as the 32-bit words that the matrix instructions take.
__device__ __forceinline__ unsigned* as_words(void* registers) { return static_cast<unsigned*>(registers); }
