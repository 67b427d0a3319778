// Helpers for AMD GPUs.

//: float16
using float16 = _Float16;

//: fast_exp2
__device__ __forceinline__ float fast_exp2(float x) { return exp2f(x); }

//: fast_tanh2
__device__ __forceinline__ float fast_tanh2(float x) { return tanhf(x * 0.34657359f); }

//: fast_rsqrt
__device__ __forceinline__ float fast_rsqrt(float x) { return rsqrtf(x); }

//: fast_reciprocal
__device__ __forceinline__ float fast_reciprocal(float x) { return 1 / x; }
