// Shuffles, reductions, barriers and simdgroup_matrix.
#pragma once

#define SIM_LINE int line = __builtin_LINE()

namespace sim {

inline uint lane() { return attribute(Attribute::thread_index_in_simdgroup); }

template <typename T>
inline T shuffled(T value, uint source, int line) {
  static_assert(sizeof(T) <= sizeof(Bits), "the simulator shuffles at most 8 bytes");
  Bits bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  bits = shuffle(bits, source, line);
  __builtin_memcpy(&value, &bits, sizeof(T));
  return value;
}

#if !defined(SIM_PROXY)
template <typename T>
inline T reduced(Reduction kind, T value, int line) {
  return T(reduce(kind, value, !metal::is_integral<T>::value, line));
}

inline bool any_lane(bool x, int line) { return reduced(Reduction::kMax, int(x), line) != 0; }
#endif

// Where element 0 of this lane's part of an 8x8 tile lies. Element 1 is in the next column.
inline uint tile_row() { return (lane() >> 2 & 4) + (lane() >> 1 & 3); }
inline uint tile_column() { return (lane() >> 1 & 4) + (lane() & 1) * 2; }

inline ulong tile_offset(int element, ulong stride, ulong2 origin, bool transpose) {
  const ulong row = tile_row(), column = tile_column() + element;
  return (origin.y + (transpose ? column : row)) * stride + origin.x + (transpose ? row : column);
}

}  // namespace sim

inline ushort __metal_get_thread_index_in_simdgroup(ushort) { return ushort(sim::lane()); }

namespace metal {

template <typename T>
inline T simd_shuffle(T x, ushort lane, SIM_LINE) {
  return sim::shuffled(x, lane, line);
}
template <typename T>
inline T simd_broadcast(T x, ushort lane, SIM_LINE) {
  return sim::shuffled(x, lane, line);
}
template <typename T>
inline T simd_shuffle_xor(T x, ushort mask, SIM_LINE) {
  return sim::shuffled(x, sim::lane() ^ mask, line);
}
template <typename T>
inline T simd_shuffle_down(T x, ushort delta, SIM_LINE) {
  return sim::shuffled(x, sim::lane() + (sim::lane() + delta < 32 ? delta : 0), line);
}
template <typename T>
inline T simd_shuffle_up(T x, ushort delta, SIM_LINE) {
  return sim::shuffled(x, sim::lane() - (sim::lane() >= delta ? delta : 0), line);
}

template <typename T>
inline T simd_sum(T x, SIM_LINE) {
  return sim::reduced(sim::Reduction::kSum, x, line);
}
template <typename T>
inline T simd_max(T x, SIM_LINE) {
  return sim::reduced(sim::Reduction::kMax, x, line);
}
template <typename T>
inline T simd_min(T x, SIM_LINE) {
  return sim::reduced(sim::Reduction::kMin, x, line);
}
inline bool simd_any(bool x, SIM_LINE) { return sim::any_lane(x, line); }
template <typename T>
inline T simd_prefix_inclusive_sum(T x, SIM_LINE) {
  return sim::reduced(sim::Reduction::kInclusiveSum, x, line);
}
template <typename T>
inline T simd_prefix_exclusive_sum(T x, SIM_LINE) {
  return sim::reduced(sim::Reduction::kExclusiveSum, x, line);
}

enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2 };

constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }

inline void simdgroup_barrier(mem_flags flags, SIM_LINE) {
  sim::barrier(false, int(flags) & 2, line);
}
inline void threadgroup_barrier(mem_flags flags, SIM_LINE) {
  sim::barrier(true, int(flags) & 2, line);
}

template <typename T, int Columns, int Rows = Columns>
class simdgroup_matrix {
  static_assert(Columns == 8 && Rows == 8, "simdgroup matrices are 8x8");

 public:
  simdgroup_matrix() : elements_(T(NAN)) {}
  vec<T, 2>& thread_elements() { return elements_; }

 private:
  vec<T, 2> elements_;
};

typedef simdgroup_matrix<float, 8, 8> simdgroup_float8x8;

template <typename T, int Columns, int Rows = Columns, typename U>
inline simdgroup_matrix<T, Columns, Rows> make_filled_simdgroup_matrix(U value) {
  simdgroup_matrix<T, Columns, Rows> filled;
  filled.thread_elements() = vec<T, 2>(T(value));
  return filled;
}

template <typename T, typename Pointer>
inline void simdgroup_load(simdgroup_matrix<T, 8>& to, Pointer from, ulong stride = 8,
                           ulong2 origin = ulong2(0, 0), bool transpose = false) {
  for (int i = 0; i < 2; ++i) {
    to.thread_elements()[i] = from[sim::tile_offset(i, stride, origin, transpose)];
  }
}

template <typename T, typename Pointer>
inline void simdgroup_store(simdgroup_matrix<T, 8> from, Pointer to, ulong stride = 8,
                            ulong2 origin = ulong2(0, 0), bool transpose = false) {
  for (int i = 0; i < 2; ++i) {
    to[sim::tile_offset(i, stride, origin, transpose)] = from.thread_elements()[i];
  }
}

template <typename T, typename A, typename B>
inline void simdgroup_multiply_accumulate(simdgroup_matrix<T, 8>& d, simdgroup_matrix<A, 8> a,
                                          simdgroup_matrix<B, 8> b, simdgroup_matrix<T, 8> c,
                                          SIM_LINE) {
  const float left[] = {float(a.thread_elements()[0]), float(a.thread_elements()[1])};
  const float right[] = {float(b.thread_elements()[0]), float(b.thread_elements()[1])};
  float total[] = {float(c.thread_elements()[0]), float(c.thread_elements()[1])};
  sim::multiply({8, 8, 8, false, false, true, sim::Unit::kSimdgroupMatrix}, left, right, total,
                line);
  d.thread_elements() = vec<T, 2>(total[0], total[1]);
}

template <typename T, typename A, typename B>
inline void simdgroup_multiply(simdgroup_matrix<T, 8>& d, simdgroup_matrix<A, 8> a,
                               simdgroup_matrix<B, 8> b, SIM_LINE) {
  simdgroup_multiply_accumulate(d, a, b, make_filled_simdgroup_matrix<T, 8>(0.0f), line);
}

}  // namespace metal
