// Stops the build under --use_fast_math, --ftz=true, --prec-div=false and --prec-sqrt=false, which would change the
// results. nvcc defines no macro for them, but its optimizer knows them, and otherwise removes the false instruction.
#if defined(__NVCC__) && !defined(__CUDACC_DEBUG__)
extern "C" __device__ int __nvvm_reflect(const char*);
__global__ void require_exact_math() {
  if (__nvvm_reflect("__CUDA_FTZ") || !__nvvm_reflect("__CUDA_PREC_DIV") || !__nvvm_reflect("__CUDA_PREC_SQRT"))
    asm volatile("build_these_kernels_without_use_fast_math;");
}
#endif

// What a launcher knows of an array: the bytes from `start` to `end`, counted from `data`.
struct Array {
  const void* data;
  int64_t start, end;
  int alignment;
  bool written;
  const char *misplaced, *overlapping;
};

// The kernels use wide accesses, and take it that nothing aliases.
template <size_t count>
const char* refusal(const Array (&arrays)[count]) {
  for (const Array& a : arrays)
    if (a.start < a.end && (!a.data || (uintptr_t)a.data % a.alignment)) return a.misplaced;
  for (const Array& a : arrays)
    for (const Array& b : arrays) {
      if (!a.written || &a == &b || a.start == a.end || b.start == b.end) continue;
      const int64_t distance = (int64_t)((uintptr_t)b.data - (uintptr_t)a.data);
      if (a.start < distance + b.end && distance + b.start < a.end) return a.overlapping;
    }
  return nullptr;
}

struct Grid {
  int64_t blocks;
  unsigned threads;
  size_t shared_bytes;
};

// The size of a cluster is part of its kernel, so a launch need not give it.
template <class... Parameters, class... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), Grid grid, cudaStream_t stream, Arguments... arguments) {
  if (grid.blocks <= 0) return cudaSuccess;
  cudaLaunchConfig_t config = {dim3((unsigned)grid.blocks), dim3(grid.threads), grid.shared_bytes, stream, nullptr, 0};
  return cudaLaunchKernelEx(&config, kernel, (Parameters)arguments...);
}

inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t floor_remainder(int64_t a, int64_t b) { return b > 0 ? (a % b + b) % b : 0; }
inline int64_t floor_quotient(int64_t a, int64_t b) { return b > 0 ? (a - floor_remainder(a, b)) / b : a; }
