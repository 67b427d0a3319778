// Helpers for NVIDIA GPUs from Ada on.

//: float8_e4m3fn
// A cast rounds to the nearest, and stops at the largest finite value. The instructions convert pairs.
struct float8_e4m3fn {
  unsigned char bits;
  float8_e4m3fn() = default;
  __device__ explicit float8_e4m3fn(float x) {
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    bits = pair;
  }
  __device__ explicit operator float() const {
    const unsigned short pair = bits;
    unsigned halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
    float16 low;
    low.bits = halves;
    return float(low);
  }
};

//: float8_e5m2
// The upper byte of a float16. A cast rounds to the nearest, and stops at the largest finite value.
struct float8_e5m2 {
  unsigned char bits;
  float8_e5m2() = default;
  __device__ explicit float8_e5m2(float x) {
    unsigned short pair;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    bits = pair;
  }
  __device__ explicit operator float() const {
    float16 whole;
    whole.bits = bits << 8;
    return float(whole);
  }
};
