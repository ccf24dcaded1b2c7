// The part of Metal that our kernels use, in CUDA. A simdgroup is a warp, and a threadgroup a
// block.
//
// It includes no header, so NVRTC alone can compile it. `source.py` puts it in a namespace.

typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long long ulong;

constexpr uint kWholeWarp = 0xffffffffu;

struct Float16 {
  ushort bits;

  Float16() = default;
  __device__ explicit Float16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }

  __device__ operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

// It is rounded with integers, because a T4 has no instruction for that.
struct Bfloat16 {
  ushort bits;

  Bfloat16() = default;
  __device__ explicit Bfloat16(float x) {
    const uint word = __float_as_uint(x);
    const uint nearest = word + 0x7fffu + ((word >> 16) & 1u);
    bits = x != x ? ushort(0x7fc0) : ushort(nearest >> 16);
  }

  __device__ operator float() const { return __uint_as_float(uint(bits) << 16); }
};

typedef Float16 float16_t;

template <typename To, typename From>
__device__ inline To as_type(From x) {
  union {
    From from;
    To to;
  } both = {x};
  return both.to;
}

namespace metal {

template <typename T>
__device__ inline T min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
__device__ inline T max(T a, T b) {
  return a < b ? b : a;
}

__device__ inline float abs(float x) { return fabsf(x); }

__device__ inline bool isfinite(float x) { return fabsf(x) < __uint_as_float(0x7f800000u); }

__device__ inline float fma(float a, float b, float c) { return fmaf(a, b, c); }

__device__ inline float rint(float x) { return rintf(x); }

__device__ inline uint ctz(uint x) { return __popc(~x & (x - 1)); }

// For angles of up to about a turn. NVIDIA's exact functions would need a stack.
namespace fast {
__device__ inline float cos(float x) { return __cosf(x); }
__device__ inline float sin(float x) { return __sinf(x); }
}  // namespace fast

namespace precise {
__device__ inline float exp(float x) { return expf(x); }
__device__ inline float rsqrt(float x) { return rsqrtf(x); }
}  // namespace precise

enum class mem_flags { mem_device, mem_threadgroup };

}  // namespace metal

__device__ inline float log1p(float x) { return log1pf(x); }

__device__ inline float simd_shuffle(float x, ushort lane) {
  return __shfl_sync(kWholeWarp, x, lane);
}

__device__ inline float simd_shuffle_xor(float x, ushort distance) {
  return __shfl_xor_sync(kWholeWarp, x, distance);
}

// Unlike Metal's, it needs all 32 lanes.
__device__ inline float simd_sum(float x) {
#pragma unroll
  for (ushort distance = 1; distance < 32; distance *= 2) x += simd_shuffle_xor(x, distance);
  return x;
}

__device__ inline float simd_max(float x) {
#pragma unroll
  for (ushort distance = 1; distance < 32; distance *= 2) {
    x = metal::max(x, simd_shuffle_xor(x, distance));
  }
  return x;
}

__device__ inline bool simd_any(bool x) { return __any_sync(kWholeWarp, x) != 0; }

__device__ inline void threadgroup_barrier(metal::mem_flags) { __syncthreads(); }

struct Position {
  uint x, y, z;
};

// A thread's place in Metal's grid, which has `rows` simdgroups along y. CUDA allows only 65,535
// blocks along y and z, so the blocks are numbered in one run, and both places come from that.
__device__ inline Position position_in_grid(uint rows) {
  const uint block = blockIdx.z * gridDim.x + blockIdx.x;
  const uint blocks_along_y = (rows + blockDim.y - 1) / blockDim.y;
  return Position{threadIdx.x, block % blocks_along_y * blockDim.y + threadIdx.y,
                  block / blocks_along_y};
}

// NVIDIA's compiler joins neighbouring loads only if it knows that they are aligned.
constexpr int kAlignment = 16;

template <typename... Pointers>
__device__ inline bool are_aligned(Pointers... pointers) {
  return (reinterpret_cast<ulong>(pointers) | ...) % kAlignment == 0;
}

template <int Bytes, typename T>
__device__ inline T* known_aligned(T* pointer) {
  return static_cast<T*>(__builtin_assume_aligned(pointer, Bytes));
}

// What a kernel's shared variable is rewritten to, so that its two versions have one between them.
template <typename T, int Index>
__device__ inline T& shared_variable() {
  __shared__ __align__(16) T variable;
  return variable;
}
