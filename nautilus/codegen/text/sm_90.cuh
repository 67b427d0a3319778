// Helpers for Hopper.

//: warp_index
// The shuffle shows the compiler that all lanes agree, so it can keep what follows in uniform registers.
__device__ __forceinline__ int warp_index() { return __shfl_sync(0xffffffff, threadIdx.x / 32, 0); }

//: elect_one
// True in one lane of the warp, always the same. Unlike a test of threadIdx, the compiler knows that it is one.
__device__ __forceinline__ bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff; selp.b32 %0, 1, 0, chosen; }"
               : "=r"(elected));
  return elected;
}

//: sync_role
// A barrier among the threads of one role.
template <int barrier, int threads> __device__ __forceinline__ void sync_role() {
  asm volatile("bar.sync %0, %1;" : : "n"(barrier), "n"(threads) : "memory");
}

//: grow_registers
// Each thread of the warpgroup takes registers that another warpgroup has given up.
template <int count> __device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(count));
}

//: shrink_registers
// Each thread of the warpgroup keeps only so many registers.
template <int count> __device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(count));
}

//: matrix_descriptor
// Tells wgmma where a swizzled matrix lies in shared memory. Adding 1 moves it on by 16 bytes.
template <int swizzle_bytes, int leading_bytes, int stride_bytes>
__device__ __forceinline__ uint64 matrix_descriptor(const void* start) {
  constexpr uint64 mode = swizzle_bytes == 128 ? 1 : swizzle_bytes == 64 ? 2 : 3;
  constexpr uint64 layout = mode << 62 | uint64(stride_bytes / 16) << 32 | leading_bytes / 16 << 16;
  return layout | shared_address(start) % (1 << 18) / 16;
}

//: FOUR_SUMS
#define FOUR_SUMS(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])

//: FOUR_INTEGER_SUMS
#define FOUR_INTEGER_SUMS(i) "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])

//: is_float
template <typename T> constexpr bool is_float = false;
template <> constexpr bool is_float<float> = true;

//: pin
// No instruction: it keeps the compiler from moving accesses to registers that wgmma uses in the background.
template <typename T, int count> __device__ __forceinline__ void pin(T (&registers)[count]) {
  #pragma unroll
  for (int i = 0; i < count * sizeof(T) / 4; ++i) {
    if constexpr (is_float<T>) asm volatile("" : "+f"(registers[i]) : : "memory");
    else asm volatile("" : "+r"(as_words(registers)[i]) : : "memory");
  }
}

//: wgmma_fence
// Orders earlier accesses to registers before the multiplications that follow.
__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }

//: wgmma_commit
// Closes the warpgroup's group of multiplications.
__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
}

//: wgmma_wait
// Waits until at most `pending` groups of multiplications are still running.
template <int pending> __device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(pending) : "memory");
}

//: proxy_fence
// Puts this thread's reads and writes of shared memory before those of wgmma and the copy engine.
__device__ __forceinline__ void proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }

//: signal_init
// A signal is an mbarrier. Each of its phases ends after so many arrivals.
__device__ __forceinline__ void signal_init(int64* signal, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(shared_address(signal)), "r"(arrivals));
  asm volatile("fence.mbarrier_init.release.cluster;" : : : "memory");
}

//: signal_expect
// Arrives, and makes the phase last until the copy engine has delivered so many bytes.
__device__ __forceinline__ void signal_expect(int64* signal, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               : : "r"(shared_address(signal)), "r"(bytes) : "memory");
}

//: signal_arrive
// One lane arrives for the whole warp.
__device__ __forceinline__ void signal_arrive(int64* signal) {
  __syncwarp();
  asm volatile("{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff;"
               "  @chosen mbarrier.arrive.shared::cta.b64 _, [%0]; }"
               : : "r"(shared_address(signal)) : "memory");
}

//: signal_wait
// Waits until the phase of this parity has ended. On a fresh signal, parity 1 passes at once.
__device__ __forceinline__ void signal_wait(int64* signal, int parity) {
  asm volatile("{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
               "  @!ended bra again; }"
               : : "r"(shared_address(signal)), "r"(parity) : "memory");
}

//: TensorMap
// The driver's CUtensorMap: a tensor's address and shape, and the box that the copy engine moves.
struct __align__(64) TensorMap {
  uint64 opaque[16];
};

//: bulk_wait
// Waits until all of this thread's bulk stores have read their shared memory.
__device__ __forceinline__ void bulk_wait() { asm volatile("cp.async.bulk.wait_group.read 0;" : : : "memory"); }

//: encode_tensor_map
// Axes are listed from the innermost. The driver's function is looked up, so there is no library to link.
template <int rank>
static cudaError_t encode_tensor_map(TensorMap* map, const void* tensor, int type, const uint64 (&shape)[rank],
                                     const uint64 (&strides)[rank], const unsigned (&box)[rank], int swizzle) {
  using Encode = int (*)(TensorMap*, int, unsigned, const void*, const uint64*, const uint64*, const unsigned*,
                         const unsigned*, int, int, int, int);
  static const Encode encode = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
    return reinterpret_cast<Encode>(function);
  }();
  if (!encode) return cudaErrorInsufficientDriver;
  const unsigned steps[] = {1, 1, 1, 1, 1};
  const int not_interleaved = 0, fetch_128_bytes = 2, fill_with_zeros = 0;
  return cudaError_t(encode(map, type, rank, tensor, shape, strides + 1, box, steps, not_interleaved, swizzle,
                            fetch_128_bytes, fill_with_zeros));
}
