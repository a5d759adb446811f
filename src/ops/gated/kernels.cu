#include <cmath>

#include "core/choices.h"
#include "core/cuda/run.h"
#include "core/cuda/runtime.h"
#include "core/long_divisor.h"
#include "ops/gated/activations.h"

namespace fusegrad::gated {
namespace {

constexpr int kMostThreads = 512;
constexpr int kUsualThreads = 128;

// Elements of 16 bits leave no time for the library's functions, and need none of their last bits.
template <class T>
struct ThreadMath {
  using Real = Wide<T>;
  static constexpr bool kIsNarrowed = sizeof(T) == 2;
  static constexpr bool kHasErf = !kIsNarrowed;

  static FUSEGRAD_DEVICE Real exp(Real x) {
    if constexpr (sizeof(T) == 2) return cuda::quick_exp(x);
    return std::exp(x);
  }

  static FUSEGRAD_DEVICE Real reciprocal(Real x) {
    return sizeof(T) == 2 ? cuda::reciprocal(x) : 1 / x;
  }

  static FUSEGRAD_DEVICE Real erf(Real x) { return std::erf(x); }
  static FUSEGRAD_DEVICE Real magnitude(Real x) { return std::fabs(x); }
  static FUSEGRAD_DEVICE Real at_most(Real x, Real most) { return std::fmin(x, most); }

  static FUSEGRAD_DEVICE Real by_sign(Real x, Real if_negative, Real otherwise) {
    return x < 0 ? if_negative : otherwise;
  }
};

// A thread starts the loads of `kDepth` runs before it uses any. Runs are counted row by row, so
// no width leaves threads idle.
template <class T, int kAccess, int kDepth, Activation kActivation, bool kIsBackward>
FUSEGRAD_KERNEL(kMostThreads)
gated_kernel(FUSEGRAD_CONSTANT Pass pass, FUSEGRAD_CONSTANT LongDivisor runs_of_row) {
  using Run = cuda::Run<T, kAccess>;
  const int64_t first =
      int64_t{cuda::block_index()} * cuda::threads_x() * kDepth + cuda::thread_x();
  LongDivisor::Parts places[kDepth];
  FUSEGRAD_UNROLL
  for (int i = 0; i < kDepth; ++i) places[i] = runs_of_row.split(first + i * cuda::threads_x());
  const auto at = [&](const Matrix& matrix, int i) {
    return matrix.at<T>(places[i].quotient, places[i].remainder * kAccess);
  };
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();

  Run gate[kDepth]{}, up[kDepth]{}, d_out[kDepth]{};
  FUSEGRAD_UNROLL
  for (int i = 0; i < kDepth; ++i) {
    if (places[i].quotient >= pass.rows) continue;
    gate[i] = Run::load(at(pass.gate, i));
    if (!kIsBackward || pass.d_gate.data != nullptr) up[i] = Run::load(at(pass.up, i));
    if constexpr (kIsBackward) d_out[i] = Run::load(at(pass.d_out, i));
  }
  FUSEGRAD_UNROLL
  for (int i = 0; i < kDepth; ++i) {
    if (places[i].quotient >= pass.rows) continue;
    Wide<T> product[kAccess], d_gate[kAccess];
    FUSEGRAD_UNROLL
    for (int j = 0; j < kAccess; ++j) {
      const auto activated = activate<kActivation, ThreadMath<T>>(gate[i][j]);
      product[j] = activated.value * (kIsBackward ? d_out[i][j] : up[i][j]);
      d_gate[j] = d_out[i][j] * up[i][j] * activated.slope;
    }
    if (kIsBackward && pass.d_gate.data != nullptr) Run::rounded(d_gate).store(at(pass.d_gate, i));
    if (pass.product.data != nullptr) Run::rounded(product).store(at(pass.product, i));
  }
}

// The most adjacent elements that every row's start is aligned to, among the kernels' choices.
int widest_access(const Pass& pass) {
  if (pass.dtype == DType::kFloat64) return 1;
  const int bytes = size_of(pass.dtype);
  int64_t bits = 0;
  for (const Matrix& each : {pass.gate, pass.up, pass.d_out, pass.product, pass.d_gate}) {
    bits |= reinterpret_cast<int64_t>(each.data) | (pass.rows > 1 ? each.stride * bytes : 0);
  }
  return bits % 16 == 0 ? 16 / bytes : bits % 4 == 0 ? 4 / bytes : 1;
}

template <class T, int kAccess, int kDepth>
void launch(const Context& context, const Pass& pass, int threads) {
  const int64_t runs = pass.columns / kAccess;
  if (runs == 0) return;
  const cuda::Kernel kernel = with_step(pass, [](auto activation, auto is_backward) {
    return cuda::handle_of<&gated_kernel<T, kAccess, kDepth, activation, is_backward>>();
  });
  const int64_t of_block = int64_t{threads} * kDepth;
  const int64_t blocks = ceil_div(pass.rows * runs, of_block);
  cuda::launch(context, kernel, {blocks, threads}, pass, LongDivisor(runs, blocks * of_block));
}

// The columns after the last whole run.
Pass rest_of(Pass pass, int access) {
  const int64_t done = pass.columns / access * access;
  for (Matrix* each : {&pass.gate, &pass.up, &pass.d_out, &pass.product, &pass.d_gate}) {
    if (each->data != nullptr)
      each->data = static_cast<char*>(each->data) + done * size_of(pass.dtype);
  }
  pass.columns -= done;
  return pass;
}

}  // namespace

void run_on_gpu(const Context& context, const Pass& pass) {
  const Choices chosen = choices();
  const int access = lesser(widest_access(pass), chosen.number("access").value_or(16));
  const int threads = lesser(chosen.number("threads").value_or(kUsualThreads), kMostThreads);
  with_float_type(pass.dtype, [&](auto zero) {
    using T = decltype(zero);
    constexpr int kWidest = 16 / sizeof(T);
    if constexpr (sizeof(T) == 8) {
      launch<T, 1, 1>(context, pass, threads);
    } else if (access == kWidest) {
      launch<T, kWidest, 2>(context, pass, threads);
      launch<T, 1, 4>(context, rest_of(pass, kWidest), threads);
    } else if (sizeof(T) == 2 && access >= 2) {
      launch<T, 4 / sizeof(T), 4>(context, pass, threads);
      launch<T, 1, 4>(context, rest_of(pass, 2), threads);
    } else {
      launch<T, 1, 4>(context, pass, threads);
    }
  });
}

}  // namespace fusegrad::gated
