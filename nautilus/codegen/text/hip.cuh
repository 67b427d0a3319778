// Helpers for AMD GPUs.

//: float16
using float16 = _Float16;
