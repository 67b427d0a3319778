// Just enough of CUDA for g++ to run printed kernels. A block's threads are fibers that take turns at barriers.
#include <math.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __host__
#define __shared__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __builtin_assume(fact) if (!(fact)) abort()
#define __align__(bytes) __attribute__((aligned(bytes)))

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
dim3 threadIdx, blockIdx, blockDim, gridDim;
extern "C" {
alignas(1024) char shared_memory[256 << 10];
}

template <typename T, int count> struct alignas(sizeof(T) * count) ShimVector { T items[count]; };
using float2 = ShimVector<float, 2>;
using float4 = ShimVector<float, 4>;
using double2 = ShimVector<double, 2>;
using int2 = ShimVector<int, 2>;
using int4 = ShimVector<int, 4>;
using uint2 = ShimVector<unsigned, 2>;
using uint4 = ShimVector<unsigned, 4>;

namespace shim {
struct Copy { unsigned to; const void* from; int bytes, read; };
struct Thread {
  ucontext_t context;
  dim3 index;
  bool done = false;
  int barriers = 0, shuffles = 0;
  unsigned long long offered[2];
  std::deque<std::vector<Copy>> groups{1};
};
std::vector<Thread> threads;
Thread* self;
ucontext_t scheduler;
std::function<void()> kernel;

[[noreturn]] void fail(const char* what) { fprintf(stderr, "%s\n", what), exit(3); }

void await(Thread& other, int Thread::*count) {
  while (other.*count < self->*count) {
    if (other.done) fail("a thread ended while another waits for it");
    swapcontext(&self->context, &scheduler);
  }
}

void run_block(bool cooperative) {
  constexpr size_t stack_bytes = 64 << 10;
  static char stacks[1024 * stack_bytes];
  for (unsigned i = 0; i < blockDim.x * blockDim.y * blockDim.z; ++i) {
    threadIdx = dim3(i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y);
    if (!cooperative) { kernel(); continue; }
    Thread& thread = threads[i] = Thread();
    thread.index = threadIdx;
    getcontext(&thread.context);
    thread.context.uc_stack = {stacks + i * stack_bytes, 0, stack_bytes};
    thread.context.uc_link = &scheduler;
    makecontext(&thread.context, [] { kernel(), self->done = true; }, 0);
  }
  for (bool running = cooperative; running;) {
    running = false;
    for (Thread& thread : threads) {
      if (thread.done) continue;
      running = true, self = &thread, threadIdx = thread.index;
      swapcontext(&scheduler, &thread.context);
    }
  }
}

void launch(std::function<void()> body, dim3 grid, dim3 block, size_t shared_bytes = 0, void* = nullptr) {
  kernel = body, gridDim = grid, blockDim = block;
  threads.resize(block.x * block.y * block.z);
  for (unsigned i = 0; i < grid.x * grid.y * grid.z; ++i) {
    blockIdx = dim3(i % grid.x, i / grid.x % grid.y, i / grid.x / grid.y);
    memset(shared_memory, 0xff, shared_bytes);
    run_block(COOPERATIVE);
  }
}

template <typename To, typename From> To bits_as(From from) {
  To to = {};
  memcpy(&to, &from, std::min(sizeof to, sizeof from));
  return to;
}

// Inline PTX becomes a call with the instruction's text and its operands.
double float8_value(unsigned code, int mantissa) {  // of a finite code
  const int exponent = code % 128 >> mantissa, bias = (1 << (6 - mantissa)) - 1;
  const double size = ldexp(code % (1 << mantissa) + (!!exponent << mantissa), std::max(exponent, 1) - bias - mantissa);
  return code & 128 ? -size : size;
}
unsigned float8_code(double x, int mantissa) {
  const unsigned largest = mantissa == 3 ? 0x7e : 0x7b;
  unsigned code = 0;
  for (; code < largest; ++code) {
    const double middle = (float8_value(code, mantissa) + float8_value(code + 1, mantissa)) / 2;
    if (fabs(x) < middle || (fabs(x) == middle && code % 2 == 0)) break;
  }
  return x != x ? 0x7f : code + 128 * std::signbit(x);
}
void ptx(std::string_view, unsigned& halves, unsigned short code) {
  halves = bits_as<unsigned short>(_Float16(code % 128 == 0x7f ? NAN : float8_value(code, 3)));
}
void ptx(std::string_view text, unsigned short& bits, double x) {
  if (text.find("satfinite") != text.npos) { bits = float8_code(x, text.find("e4m3") == text.npos ? 2 : 3); return; }
  if (text.find(".bf16.") == text.npos) { bits = bits_as<unsigned short>(_Float16(x)); return; }
  const double unit = ldexp(1, std::max(ilogb(x), -126) - 7);
  bits = bits_as<unsigned>(float(std::isnormal(x) ? rint(x / unit) * unit : x)) >> 16;
}
void ptx(std::string_view text, unsigned& rounded, float x) {  // to TF32, or to a pair of a bfloat16 and 0
  if (text.find("tf32") != text.npos) { rounded = (bits_as<unsigned>(x) + (x == x) * 0x1000) & ~0x1fffu; return; }
  unsigned short bits;
  ptx(".bf16.", bits, x);
  rounded = unsigned(bits) << 16;
}
void ptx(std::string_view text, float& x, unsigned short bits) {
  x = text.substr(0, 3) == "mov" ? bits_as<float>(unsigned(bits) << 16) : float(bits_as<_Float16>(bits));
}
void ptx(std::string_view text, unsigned& result, unsigned a, unsigned b, unsigned c) {
  result = text.substr(0, 4) == "lop3" ? a & b ^ c : 0;
  const bool is_bfloat = text.find("bf16") != text.npos;
  for (int shift = 0; shift < 32 && text.substr(0, 3) == "fma"; shift += 16) {
    const auto value = [&](unsigned pair) {
      return is_bfloat ? bits_as<float>(pair >> shift << 16) : double(bits_as<_Float16>(pair >> shift));
    };
    unsigned short bits;
    ptx(is_bfloat ? ".bf16." : "", bits, value(a) * value(b) + value(c));
    result |= unsigned(bits) << shift;
  }
}
void ptx(std::string_view text, float& result, float x) { result = text.substr(0, 3) == "ex2" ? exp2f(x) : 1 / x; }
void ptx(std::string_view text, float& result, float a, float b) {
  result = a != a || b != b ? NAN : text.substr(0, 3) == "max" ? fmaxf(a, b) : fminf(a, b);
}
void ptx(std::string_view, unsigned to, const void* from, int bytes, int read = -1) {
  self->groups.back().push_back({to, from, bytes, read < 0 ? bytes : read});
}
void ptx(std::string_view) { self->groups.emplace_back(); }
void ptx(std::string_view, size_t pending) {  // copies land as late as they may
  for (; self->groups.size() > pending + 1; self->groups.pop_front()) {
    for (const Copy& copy : self->groups.front()) {
      memset(shared_memory + copy.to, 0, copy.bytes);
      if (copy.read) memcpy(shared_memory + copy.to, copy.from, copy.read);
    }
  }
}
}  // namespace shim

void __syncthreads() {
  ++shim::self->barriers;
  for (shim::Thread& other : shim::threads) shim::await(other, &shim::Thread::barriers);
}

template <typename T> T __shfl_xor_sync(unsigned, T value, int mask) {
  using namespace shim;
  const int turn = self->shuffles++ % 2, me = self - threads.data();
  self->offered[turn] = bits_as<unsigned long long>(value);
  for (int lane = 0; lane < 32; ++lane) await(threads.at(me / 32 * 32 + lane), &Thread::shuffles);
  return bits_as<T>(threads[me ^ mask].offered[turn]);
}

using std::max, std::min;
unsigned __cvta_generic_to_shared(void* pointer) { return static_cast<char*>(pointer) - shared_memory; }
unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= ((0ull + high << 32 | low) >> (choice >> 4 * i & 7) * 8 & 255) << 8 * i;
  return result;
}
float __uint_as_float(unsigned bits) { return shim::bits_as<float>(bits); }
unsigned __float_as_uint(float x) { return shim::bits_as<unsigned>(x); }
double rsqrt(double x) { return 1 / sqrt(x); }
float rsqrtf(float x) { return rsqrt(x); }
float __frsqrt_rn(float x) { return rsqrt(x); }
#define ROUNDED(name, sign) \
  float __f##name##_rn(float a, float b) { return a sign b; } \
  double __d##name##_rn(double a, double b) { return a sign b; }
ROUNDED(add, +) ROUNDED(sub, -) ROUNDED(mul, *) ROUNDED(div, /)
template <typename T> T atomicAdd(T* place, T amount) { return (*place += amount) - amount; }
template <typename T> T atomicMin(T* place, T other) { return *place = std::min(*place, other); }

// The host's side, for exported files.
enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorMisalignedAddress };
enum { cudaFuncAttributeMaxDynamicSharedMemorySize, cudaMemcpyDefault };
using cudaStream_t = void*;
using cudaEvent_t = void*;
template <typename T> cudaError_t cudaMalloc(T** memory, size_t bytes) {
  return cudaError_t(posix_memalign(reinterpret_cast<void**>(memory), 256, bytes));
}
cudaError_t cudaMemset(void* to, int byte, size_t bytes) { return memset(to, byte, bytes), cudaSuccess; }
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, int) { return memcpy(to, from, bytes), cudaSuccess; }
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t, cudaEvent_t) { return *ms = 1000, cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "an error"; }
template <typename... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, void** table, size_t shared, void*) {
  const std::tuple<Parameters...> arguments{*static_cast<Parameters*>(*table++)...};
  return shim::launch([&] { std::apply(kernel, arguments); }, grid, block, shared), cudaSuccess;
}
cudaError_t pending_error;
cudaError_t cudaGetLastError() { return std::exchange(pending_error, cudaSuccess); }
#define SUCCEEDS(name) template <typename... Any> cudaError_t name(Any...) { return cudaSuccess; }
SUCCEEDS(cudaFuncSetAttribute) SUCCEEDS(cudaDeviceSynchronize)
SUCCEEDS(cudaEventCreate) SUCCEEDS(cudaEventRecord) SUCCEEDS(cudaEventSynchronize)
