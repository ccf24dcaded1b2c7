// A stand-in for matmul2d on cooperative tensors, with the rules that Apple's header asserts.
#pragma once

#include <metal_stdlib>

namespace metal {
struct execution_simdgroup {};
}  // namespace metal

namespace sim {

enum class Role { kLeft, kRight, kDestination };

template <typename T, int Count, Role>
struct Cooperative {
  static_assert(metal::is_same_v<T, float> || metal::is_same_v<T, half> ||
                    metal::is_same_v<T, bfloat>,
                "the simulator's cooperative tensors hold float, half or bfloat, and not const");
  Cooperative() {
    for (T& x : at) x = T(NAN);
  }
  T& operator[](int i) { return at[i]; }
  T at[Count];
};

}  // namespace sim

namespace mpp::tensor_ops {

struct matmul2d_descriptor {
  enum class mode { multiply, multiply_accumulate };

  constexpr matmul2d_descriptor(int m, int n, int k, bool transpose_left = false,
                                bool transpose_right = false, bool relaxed_precision = false,
                                mode matmul_mode = mode::multiply)
      : m(m),
        n(n),
        k(k),
        transpose_left(transpose_left),
        transpose_right(transpose_right),
        relaxed_precision(relaxed_precision),
        matmul_mode(matmul_mode) {}

  int m, n, k;
  bool transpose_left, transpose_right, relaxed_precision;
  mode matmul_mode;
};

template <matmul2d_descriptor D, typename Scope>
class matmul2d {
  static_assert(metal::is_same_v<Scope, metal::execution_simdgroup>,
                "cooperative inputs need execution_simdgroup");
  static_assert((D.m == 16 || D.m == 32) && (D.n == 16 || D.n == 32) && (D.k == 16 || D.k == 32) &&
                    D.m + D.n + D.k > 48,
                "M, N and K must each be 16 or 32, and at least one must be 32");
  static_assert(D.m + D.n + D.k <= 64, "the simulator does not know the layout of a 32x32 operand");
  static_assert(D.relaxed_precision,
                "the simulator knows the lane layout of relaxed precision only");

  template <typename T>
  using Left = sim::Cooperative<T, D.m * D.k / 32, sim::Role::kLeft>;
  template <typename T>
  using Right = sim::Cooperative<T, D.k * D.n / 32, sim::Role::kRight>;
  template <typename T>
  using Destination = sim::Cooperative<T, D.m * D.n / 32, sim::Role::kDestination>;

 public:
  template <typename A, typename B, typename C>
  Left<A> get_left_input_cooperative_tensor() const {
    return {};
  }
  template <typename A, typename B, typename C>
  Right<B> get_right_input_cooperative_tensor() const {
    return {};
  }
  template <typename LeftTensor, typename RightTensor, typename C>
  Destination<C> get_destination_cooperative_tensor() const {
    return {};
  }

  template <typename A, typename B, typename C>
  void run(Left<A>& a, Right<B>& b, Destination<C>& c, SIM_LINE) const {
    float left[16], right[16], total[16];
    for (int i = 0; i < D.m * D.k / 32; ++i) left[i] = float(a[i]);
    for (int i = 0; i < D.k * D.n / 32; ++i) right[i] = float(b[i]);
    for (int i = 0; i < D.m * D.n / 32; ++i) total[i] = float(c[i]);
    const bool accumulate = D.matmul_mode == matmul2d_descriptor::mode::multiply_accumulate;
    sim::multiply(
        {D.m, D.n, D.k, D.transpose_left, D.transpose_right, accumulate, sim::Unit::kTensorOp},
        left, right, total, line);
    for (int i = 0; i < D.m * D.n / 32; ++i) c[i] = C(total[i]);
  }
};

}  // namespace mpp::tensor_ops
